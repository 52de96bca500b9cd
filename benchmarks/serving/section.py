"""The serving section's parts, their targets and their reports. Each part runs as jobs of its own."""

import shutil
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from statistics import fmean, median
from typing import Any

from benchmarks.cells import at_least, at_most, number, p99, paragraphs, rate, table
from benchmarks.environments import peer_python
from benchmarks.jobs import Job
from benchmarks.turns import CALL_TIMEOUT_S, Side, Turns, paired_ratio, take_turns
from psrpc.bench.workloads import EMBEDDING

MAX_INCREMENT_BYTES_PERCENT, MAX_INCREMENT_TIME_PERCENT = 1, 10
MAX_TRACKING_PERCENT, MAX_TRACKING_BYTES = 3, 2
MAX_DELAY_S = 3
MAX_P99_RATIO = 2
MIN_MILLIONS_HASHED = 20
LOOKUP = replace(EMBEDDING, name="lookup", batch_rows=200, batch_count=4096)


def _lookups(settings: Any) -> dict[str, Any]:
    workload, turns, skipped = LOOKUP.shrunk(settings.shrink), {}, None
    if not shutil.which("valkey-server"):
        skipped = "`valkey-server` is not on `PATH`"
    elif not (python := peer_python("redis")):
        skipped = "its client could not be installed"
    for index in range(settings.rounds):
        with ExitStack() as stack:
            ours = stack.enter_context(Job("benchmarks.serving.lookups:Lookups", timeout_s=CALL_TIMEOUT_S))
            sides = {lane: Side(ours, workload, lane) for lane in settings.lanes}
            if not skipped:
                theirs = Job("benchmarks.serving.valkey:Lookups", timeout_s=CALL_TIMEOUT_S, python=python)
                sides["valkey"] = Side(stack.enter_context(theirs), workload, "tcp")
            take_turns(f"round {index + 1}", sides, settings.seconds, turns)
    return {"turns": turns, "skipped": skipped}


def _increments(data: dict[str, Any]) -> str:
    full, increment = data["full"], data["increment"]

    def row(title: str, figure: str, unit: float, target: float) -> list[str]:
        share = 100 * median(
            ours / whole for ours, whole in zip(increment[figure], full[figure], strict=True)
        )
        sizes = (number(median(save[figure]) / unit) for save in (full, increment))
        return [title, *sizes, at_most(share, target, "%")]

    return table(
        [f"Saving {data['rows']:,} rows, 0.1% changed", "Full", "Increment", "Share"],
        [
            row("MB", "bytes", 1e6, MAX_INCREMENT_BYTES_PERCENT),
            row("Milliseconds", "seconds", 1e-3, MAX_INCREMENT_TIME_PERCENT),
        ],
    )


def _tracking(data: dict[str, Any]) -> str:
    rows = [
        [
            f"Time of a step, {name}",
            at_most(100 * fmean(costs), MAX_TRACKING_PERCENT, "%"),
            f"{min(costs):.1%} to {max(costs):.1%}",
        ]
        for name, costs in data["step_costs"].items()
    ]
    rows.append(["Resident bytes a row", at_most(data["row_bytes"], MAX_TRACKING_BYTES), ""])
    return table(["Tracking changes", "Cost", "Range over rounds"], rows)


def _freshness(data: dict[str, Any]) -> str:
    delays_s, full_s = data["delays_s"], data["during_full_s"]
    rows = [["Increments", str(len(delays_s)), number(median(delays_s)), at_most(max(delays_s), MAX_DELAY_S)]]
    if full_s:
        rows.append(["Behind a full save", str(len(full_s)), number(median(full_s)), number(max(full_s))])
    return table(
        [f"From a push to its being served, {data['rows']:,} rows", "Pushes", "Median, s", "Longest, s"], rows
    )


def _loading(data: dict[str, dict[str, Any]]) -> str:
    return table(
        [
            "Rows in an increment",
            "Load, ms",
            "Pulls meanwhile",
            "Idle p99, ms",
            "Loading p99, ms",
            "Over idle",
            "Longest, ms",
        ],
        (
            [
                f"{int(rows):,}",
                number(run["load_ms"]),
                f"{run['loading']['pulls']:,}",
                number(run["idle"]["p99_ms"]),
                number(run["loading"]["p99_ms"]),
                at_most(run["loading"]["p99_ms"] / run["idle"]["p99_ms"], MAX_P99_RATIO, "x"),
                number(run["loading"]["longest_ms"]),
            ]
            for rows, run in data.items()
        ),
    )


def _beside_valkey(data: dict[str, Any]) -> str:
    turns: Turns = data["turns"]
    rows = (
        [
            "Valkey, `MGET`" if side == "valkey" else f"psrpc {side}",
            number(rate(timings)),
            p99(timings),
            number(1e6 * median(timing["server_cpu_s"] for timing in timings)),
            "-" if data["skipped"] else f"{number(paired_ratio(turns, side, 'valkey'))}x",
        ]
        for side, timings in turns.items()
    )
    header = ["Lookups of 200 rows", "Per second", "p99, ms", "Server's processor time, µs", "Over Valkey"]
    return paragraphs(
        table(header, rows), f"Valkey was skipped: {data['skipped']}." if data["skipped"] else ""
    )


def _hashing(data: dict[str, list[float]]) -> str:
    rows = ([kind, at_least(median(rates) / 1e6, MIN_MILLIONS_HASHED)] for kind, rates in data.items())
    return table(["`hash_keys` of", "Millions a second"], rows)


def _job(function: str, *shared: str) -> Callable[[Any], Any]:
    return lambda settings: settings.job(f"serving.{function}", *shared)


PARTS = {
    "increments": (_job("saves:increments", "rounds"), _increments),
    "tracking": (_job("saves:tracking", "transport", "rounds", "seconds"), _tracking),
    "freshness": (_job("following:freshness", "transport", "rounds"), _freshness),
    "loading": (_job("following:loading", "transport", "rounds"), _loading),
    "lookups": (_lookups, _beside_valkey),
    "hashing": (_job("hashing:measure", "rounds"), _hashing),
}


def measure(settings: Any) -> dict[str, Any]:
    data = {}
    for part in settings.parts:
        print(f"  {part}", file=sys.stderr)
        data[part] = PARTS[part][0](settings)
    return data


def report(data: dict[str, Any]) -> str:
    return paragraphs(*(PARTS[part][1](figures) for part, figures in data.items()))
