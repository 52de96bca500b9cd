"""The real steps and the five basic workloads, beside the release on each lane."""

from contextlib import ExitStack
from typing import Any

from benchmarks import release
from benchmarks.cells import at_least, number, paragraphs, rate, table
from benchmarks.contenders import LANES
from benchmarks.turns import Side, cluster_of, launched, paired_ratio, take_turns
from psrpc.bench.workloads import REAL_STEPS, WORKLOADS, Workload

# Steps per second over the release's: on tcp and shm, then on grpc.
TARGETS = {
    "small": (2, 1.25),
    "small_async": (3, 1.5),
    "small_sync": (3, 1.6),
    "small_replicated": (2.5, 1.4),
    "tables": (2, 1.7),
    "spread": (1.6, 1.2),
    "tables_spread": (5.5, 2.3),
} | dict.fromkeys(WORKLOADS, (1, 1))


def measure(settings: Any) -> dict[str, Any]:
    trees, skipped = release.versions()
    timings = {name: {lane: {} for lane in settings.lanes} for name in settings.workloads}
    by_cluster: dict[str, list[Workload]] = {}
    for name in timings if settings.lanes else ():
        workload = (REAL_STEPS | WORKLOADS)[name].shrunk(settings.shrink)
        by_cluster.setdefault(str(cluster_of(workload)), []).append(workload)
    # Each round launches afresh, since two launches of the same code are never equally fast.
    for index in range(settings.rounds):
        for workloads in by_cluster.values():
            with ExitStack() as stack:
                jobs = {
                    v: stack.enter_context(launched(workloads[0], tree=tree)) for v, tree in trees.items()
                }
                for workload in workloads:
                    for lane, turns in timings[workload.name].items():
                        sides = {version: Side(job, workload, lane) for version, job in jobs.items()}
                        take_turns(
                            f"round {index + 1}, {workload.name}, {lane}", sides, settings.seconds, turns
                        )
    return {"timings": timings, "skipped": skipped}


def report(data: dict[str, Any]) -> str:
    def cell(name: str, lane: str) -> str:
        if not (turns := data["timings"][name].get(lane)):
            return ""
        present = number(rate(turns["present"]))
        if "release" not in turns:
            return present
        ratio = at_least(paired_ratio(turns, "present", "release"), TARGETS[name][lane == "grpc"], "x")
        return f"{present}; {ratio}"

    rows = ([name, *(cell(name, lane) for lane in LANES)] for name in data["timings"])
    return paragraphs(table(["Steps per second; over the first release", *LANES], rows), data["skipped"])
