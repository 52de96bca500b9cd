"""The asyncio client beside the blocking one, on `tables`."""

from dataclasses import replace
from typing import Any

from benchmarks.cells import at_least, number, rate, table
from benchmarks.turns import Side, Turns, launched, paired_ratio, take_turns
from psrpc.bench.workloads import TABLES

MIN_RATE_KEPT = 0.8


def measure(settings: Any) -> dict[str, Turns]:
    workload = TABLES.shrunk(settings.shrink)
    timings: dict[str, Turns] = {lane: {} for lane in settings.lanes}
    for index in range(settings.rounds):
        with launched(workload) as job:
            for lane, turns in timings.items():
                sides = {
                    calls: Side(job, replace(workload, calls=calls), lane)
                    for calls in ("blocking", "asyncio")
                }
                take_turns(f"round {index + 1}, {lane}", sides, settings.seconds, turns)
    return timings


def report(timings: dict[str, Turns]) -> str:
    rows = (
        [
            lane,
            number(rate(turns["blocking"])),
            number(rate(turns["asyncio"])),
            at_least(paired_ratio(turns, "asyncio", "blocking"), MIN_RATE_KEPT),
        ]
        for lane, turns in timings.items()
    )
    return table(["Lane", "Blocking, steps per second", "asyncio", "Rate kept"], rows)
