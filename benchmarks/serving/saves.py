"""What an increment saves, and what tracking its rows costs."""

import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import psutil

import psrpc
from benchmarks.serving.versions import ROWS, Versions
from psrpc.bench.drivers import Sparse, temporary_driver
from psrpc.bench.workloads import EMBEDDING, SCALAR, Load


def trainers(stack: ExitStack, *flags: str, transport: str = "auto") -> tuple[Any, Any, Path]:
    """A cluster that saves, a client of it, and its folder."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    cluster = stack.enter_context(
        psrpc.LocalCluster(1, scheduler_args=[f"--checkpoint-dir={folder}", *flags])
    )
    return cluster, stack.enter_context(psrpc.connect(cluster.address, transport=transport)), folder


def increments(rounds: int, shrink: int) -> dict[str, Any]:
    rows = ROWS // shrink
    saves: dict[str, Any] = {kind: {"bytes": [], "seconds": []} for kind in ("full", "increment")}
    with ExitStack() as stack:
        _, ps, _ = trainers(stack)
        versions = Versions(ps, rows)
        for index in range(rounds):
            for kind, figures in saves.items():
                versions.change(rows // 1000)
                start_s = time.perf_counter()
                path = Path(ps.checkpoint(f"{kind}-{index}", incremental=kind == "increment"))
                figures["seconds"].append(time.perf_counter() - start_s)
                figures["bytes"].append(
                    sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
                )
        versions.verify(psrpc.read_checkpoint(path)["rows"])
    return saves | {"rows": rows}


def _time_ratio(ours: Sparse, theirs: Sparse, seconds: float, prepare: Callable[[], Any]) -> float:
    """The two take single steps by turns. Each pass over the batches comes after `prepare`."""
    ratios, end_s = [], time.monotonic() + seconds
    while time.monotonic() < end_s or not ratios:
        prepare()
        for _ in range(len(ours.load.batches) // 2):
            first, second, third, fourth = (side.run(0).longest_ms for side in (ours, theirs, theirs, ours))
            ratios.append((first + fourth) / (second + third))
    return median(ratios)


def _step_cost(ps: Any, load: Load, seconds: float, is_first: bool) -> float:
    """Two like tables differ a little in speed, by where they lie in memory. So compare them untracked, too."""
    with temporary_driver(ps, load) as first, temporary_driver(ps, load) as second:
        saved, unsaved = (first, second) if is_first else (second, first)
        before = _time_ratio(saved, unsaved, seconds, lambda: None)
        # A save clears the marks, so that steps must set them again.
        after = _time_ratio(
            saved, unsaved, 3 * seconds, lambda: ps.checkpoint("step", tables=[saved.table.name])
        )
        saved.check()
        unsaved.check()
    return after / before - 1


def _row_bytes(cluster: Any, ps: Any, rows: int) -> float:
    """How much the server grows from before a table's first save to after every row has changed again."""
    (server,) = (psutil.Process(each.pid) for each in cluster.servers.values())
    Versions(
        ps, rows // 4, "first"
    )  # Its saves make the server load its code and buffers, which are no cost of rows.
    versions = Versions(ps, rows)
    for _ in range(2):
        ps.checkpoint("first", tables=["first"])
    before = server.memory_info().rss
    ps.checkpoint("rows", tables=["rows"])
    versions.change(rows)
    return (server.memory_info().rss - before) / rows


def tracking(transport: str, rounds: int, seconds: float, shrink: int) -> dict[str, Any]:
    with ExitStack() as stack:
        cluster, ps, _ = trainers(stack, transport=transport)
        costs = {
            load.workload.name: [_step_cost(ps, load, seconds, index % 2 == 0) for index in range(2 * rounds)]
            for load in (Load(EMBEDDING.shrunk(shrink)), Load(SCALAR.shrunk(shrink)))
        }
        return {"step_costs": costs, "row_bytes": _row_bytes(cluster, ps, ROWS // shrink)}
