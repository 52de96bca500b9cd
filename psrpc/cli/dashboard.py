"""A cluster's status, drawn for a terminal."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from psrpc.observe.logs import printable
from psrpc.observe.rates import Row, seconds_per_push

MAX_RANKS = 8


def _count(number: float) -> str:
    for size, unit in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= 10 * size:
            return f"{number / size:.0f}{unit}"
    return f"{number:.0f}" if number >= 10 else f"{number:.2g}"


def _duration(seconds: float) -> str:
    for size, unit in ((86_400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.1f} s"


def _streams(lanes: dict[str, int]) -> str:
    return printable(", ".join(f"{count} {lane}" for lane, count in sorted(lanes.items()))) or "none"


_NUMBERS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "rows": ("rows", "{:,}".format),
    "memory_bytes": ("memory", decimal),
    "disk_bytes": ("disk", decimal),
    "shards": ("shards", str),
    "lanes": ("lanes", _streams),
    "dim": ("dim", str),
    "rank": ("rank", str),
    "examples": ("examples", "{:,}".format),
    "examples_per_s": ("examples/s", _count),
    "keys_pushed_per_s": ("pushed/s", _count),
    "keys_pulled_per_s": ("pulled/s", _count),
    "bytes_per_s": ("MB/s", lambda rate: f"{rate / 1e6:.1f}"),
    "pushes_per_s": ("pushes/s", _count),
    "busy": ("busy", "{:.0%}".format),
    "waiting": ("waiting", "{:.0%}".format),
}


def draw(status: Row) -> RenderableType:
    """`status` is what `psrpc status --json` prints."""
    parts: list[RenderableType] = [Text(printable(line)) for line in _headlines(status)]
    # With rates there is no room for addresses or lanes in 80 columns.
    hidden = {"address", "lanes", "host_name"} if "ranks" in status else set()
    hidden |= {"draining", "disk_rows"}
    hidden |= {key for key in ("zone", "host_name") if len({server[key] for server in status["servers"]}) < 2}
    if all(server["disk_bytes"] is None for server in status["servers"]):
        hidden.add("disk_bytes")
    servers = [
        {key: value for key, value in server.items() if key not in hidden}
        | {"name": server["name"] + " (draining)" * server["draining"]}
        for server in status["servers"]
    ]
    tables = status["tables"]
    if all(table["storage"] == table["dtype"] for table in tables):
        tables = [{key: value for key, value in table.items() if key != "storage"} for table in tables]
    ranks = sorted(status.get("ranks", []), key=seconds_per_push, reverse=True)
    more = f" (the slowest {MAX_RANKS} of {len(ranks)})" * (len(ranks) > MAX_RANKS)
    sections = {
        "schedulers": status["schedulers"],
        "servers": servers,
        "workers": status["workers"],
        "ranks" + more: sorted(ranks[:MAX_RANKS], key=lambda rank: (rank["group"], rank["rank"])),
        "tables": tables,
    }
    for title, rows in sections.items():
        if rows:
            parts += [Text(f"\n{title}", "bold"), _table(rows)]
    return Group(*parts)


def _headlines(status: Row) -> Iterator[str]:
    yield "healthy" if status["healthy"] else "not healthy: " + "; ".join(status["problems"])
    yield from (f"warning: {warning}" for warning in status["warnings"])
    if follower := status["follower"]:
        age = _duration(follower["age_s"])
        if follower["checkpoint"]:
            yield f"follower: serves {follower['checkpoint']}, age {age}"
        else:
            yield f"follower: has loaded nothing from {follower['directory']} for {age}"
        if follower["problem"]:
            yield f"follower: cannot load: {follower['problem']}"
    shares = [f"{share:.2f}x the mean {what}" for what, share in status["balance"].items() if share]
    if shares and len(status["servers"]) > 1:
        yield "balance: the largest share is " + ", ".join(shares)
    if lanes := sum((Counter(server["lanes"]) for server in status["servers"]), Counter[str]()):
        yield f"streams by lane: {_streams(lanes)}"
    for rank in status.get("slowest_ranks", []):
        pace = (
            f"{1000 * seconds_per_push(rank):,.1f} ms of work a push" if rank["pushes_per_s"] else "no pushes"
        )
        yield f"slowest rank: {rank['rank']} of group {rank['group']} ({pace})"


def _table(rows: list[Row]) -> Table:
    table = Table(box=None, header_style="dim")
    columns = {key: _NUMBERS.get(key, (key, printable)) for key in rows[0]}
    for key, (heading, _) in columns.items():
        table.add_column(heading, justify="right" if key in _NUMBERS else "left", overflow="fold")
    for row in rows:
        table.add_row(
            *(Text("-" if row[key] is None else show(row[key])) for key, (_, show) in columns.items())
        )
    return table
