"""psrpc status"""

import json
import time
from collections.abc import Iterator
from typing import cast

import click

from psrpc.cli.options import scheduler_option, security_options
from psrpc.errors import DeadlineError, UnavailableError
from psrpc.observe import rates
from psrpc.observe.rates import Row
from psrpc.v1.scheduler_pb2 import GetStatusRequest, GetStatusResponse

_SERVER_RATES = ("keys_pushed_per_s", "keys_pulled_per_s", "bytes_per_s", "busy")


@click.command("status")
@scheduler_option
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object; with --watch, one a line.")
@click.option("--watch", is_flag=True, help="Keep showing it, with rates and the slowest rank, until Ctrl-C.")
@click.option(
    "--interval", type=float, default=1.0, metavar="SECONDS", help="With --watch: the time between readings."
)
@security_options
def command(scheduler: str, as_json: bool, watch: bool, interval: float) -> None:
    """Show a cluster's servers, workers and tables."""
    if not 0.1 <= interval <= 86_400:
        raise click.BadParameter(f"{interval} is not from 0.1 to 86400", param_hint="--interval")
    frames = _watch(scheduler, interval) if watch else iter([summarize(_read(scheduler))])
    if as_json:
        for frame in frames:
            click.echo(json.dumps(frame))
        return
    from rich.console import Console
    from rich.live import Live

    from psrpc.cli.dashboard import draw

    console = Console()
    if watch and console.is_interactive:
        with Live(draw(next(frames)), console=console, auto_refresh=False) as live:
            live.refresh()
            for frame in frames:
                live.update(draw(frame), refresh=True)
        return
    if not console.is_terminal:  # A file has no right edge.
        console.width = 1000
    for frame in frames:
        if watch:
            console.print(time.strftime("\n%Y-%m-%d %H:%M:%S"), highlight=False)
        console.print(draw(frame))


def _read(scheduler: str) -> GetStatusResponse:
    from psrpc.client.control import REACH_S, Control, with_control

    async def read(control: Control) -> GetStatusResponse:
        try:
            status: GetStatusResponse = await control.call("GetStatus", GetStatusRequest(), 10, REACH_S)
        except UnavailableError as error:
            if (leadership := control.schedulers.leadership) is None:
                raise
            return GetStatusResponse(problems=[str(error)], leadership=leadership)  # A standby has said why.
        return status

    return cast(GetStatusResponse, with_control(scheduler, read))


def _watch(scheduler: str, interval_s: float) -> Iterator[Row]:
    """Once it has been reached, a scheduler that goes away is shown as a problem, and waited for."""
    asked_s, status = time.monotonic(), _read(scheduler)
    nothing = GetStatusResponse()
    yield _with_rates(nothing, status, interval_s)
    while True:
        time.sleep(interval_s)
        before, before_s, asked_s = status, asked_s, time.monotonic()
        try:
            status = _read(scheduler)
        except (UnavailableError, DeadlineError) as error:
            status = GetStatusResponse(problems=[str(error)])
        is_same_cluster = status.view.cluster_id == before.view.cluster_id
        yield _with_rates(before if is_same_cluster else nothing, status, asked_s - before_s)


def _with_rates(before: GetStatusResponse, after: GetStatusResponse, seconds: float) -> Row:
    frame, by_name = summarize(after), rates.server_rates(before, after)
    for server in frame["servers"]:
        server |= by_name.get(server["name"], dict.fromkeys(_SERVER_RATES))
    keys = [rate["keys_pushed_per_s"] + rate["keys_pulled_per_s"] for rate in by_name.values()]
    frame["balance"]["traffic"] = rates.imbalance(keys)
    trained = {worker.address: worker.examples for worker in before.workers}
    for worker in frame["workers"]:
        earlier = trained.get(worker["address"])
        worker["examples_per_s"] = None if earlier is None else max(worker["examples"] - earlier, 0) / seconds
    ranks = rates.rank_rates(before, after, seconds)
    return frame | {"ranks": ranks, "slowest_ranks": rates.slowest_ranks(ranks)}


def summarize(status: GetStatusResponse) -> Row:
    servers = [
        {
            "name": server.name,
            "address": server.address,
            "zone": server.zone or None,
            "host_name": server.host_name or None,
            "rows": server.rows if server.HasField("rows") else None,
            "memory_bytes": server.memory_bytes if server.HasField("memory_bytes") else None,
            "disk_rows": server.disk_rows if server.HasField("disk_rows") else None,
            "disk_bytes": server.disk_bytes if server.HasField("disk_bytes") else None,
            "shards": server.shards,
            "draining": server.draining,
            "lanes": dict(sorted(server.lanes.streams.items())) if server.HasField("lanes") else None,
        }
        for server in status.servers
    ]
    tables = [
        {
            "name": spec.name,
            "dim": spec.dim,
            "dtype": spec.dtype,
            "storage": spec.storage or spec.dtype,
            "optimizer": spec.optimizer.name or None,
            "consistency": spec.consistency,
            "rows": status.table_rows.get(spec.name, 0),
        }
        for spec in (table.spec for table in status.view.tables)
    ]
    return {
        "healthy": status.healthy,
        "problems": list(status.problems),
        "warnings": list(status.warnings),
        "epoch": status.view.epoch,
        "replicas": status.view.replicas,
        "schedulers": [
            {"address": address, "role": "leader" if address == status.leadership.leader else "standby"}
            for address in status.leadership.schedulers
        ],
        "servers": servers,
        "balance": {
            "rows": rates.imbalance([server.rows for server in status.servers if server.HasField("rows")])
        },
        "workers": [
            {"name": w.name, "address": w.address, "state": w.state, "examples": w.examples}
            for w in status.workers
        ],
        "tables": tables,
        "follower": _follower(status) if status.HasField("follower") else None,
    }


def _follower(status: GetStatusResponse) -> Row:
    return {
        "directory": status.view.following,
        "checkpoint": status.follower.checkpoint or None,
        "age_s": status.follower.age_s,
        "problem": status.follower.problem or None,
    }
