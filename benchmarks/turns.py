"""Compare clients in short turns, so that a drift in the machine's speed falls on all of them alike."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from statistics import median
from typing import Any, NamedTuple

from benchmarks.cells import Rounds, number, rate
from benchmarks.jobs import Job
from psrpc.bench.workloads import Workload

TURN_S = 0.1
CALL_TIMEOUT_S = 600  # A first launch compiles kernels.

Turns = dict[str, Rounds]
"""By side, each turn's timing. Turns with the same index were taken one after another."""


class Side(NamedTuple):
    testbed: Job
    workload: Workload
    lane: str


def cluster_of(workload: Workload) -> dict[str, Any]:
    return {"servers": workload.servers, "replicas": workload.replicas, "max_memory": workload.max_memory}


def testbed(**options: Any) -> Job:
    return Job("benchmarks.testbed:Testbed", timeout_s=CALL_TIMEOUT_S, **options)


@contextmanager
def launched(workload: Workload, **options: Any) -> Iterator[Job]:
    """Yield a testbed with the cluster that `workload` asks for."""
    with testbed(**options) as job:
        job.call("launch", **cluster_of(workload))
        yield job


def take_turns(
    title: str, sides: dict[str, Side], seconds: float, into: Turns, turn_s: float = TURN_S
) -> None:
    """Give each side `seconds` in all, check its results, and add its timings to `into`."""
    count, turns = max(round(seconds / turn_s), 2), {name: [] for name in sides}
    for name, (job, workload, lane) in sides.items():
        job.call("open", side=name, workload=asdict(workload), lane=lane, warmup_s=seconds / count)
    for index in range(count):
        # Every other pass runs backwards, so that a steady drift favours no side.
        for name in reversed(sides) if index % 2 else sides:
            turns[name].append(sides[name].testbed.call("turn", side=name, seconds=seconds / count))
    for name, side in sides.items():
        side.testbed.call("close", side=name)
        into.setdefault(name, []).extend(turns[name])
    print(
        f"  {title}: " + ", ".join(f"{name} {number(rate(turns[name]))}" for name in sides), file=sys.stderr
    )


def paired_ratio(turns: Turns, side: str, baseline: str) -> float:
    pairs = zip(turns[side], turns[baseline], strict=True)
    return median(ours["steps_per_s"] / theirs["steps_per_s"] for ours, theirs in pairs)
