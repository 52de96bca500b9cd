"""What one launch of a contender measures. This runs in the contender's own environment."""

import importlib
from contextlib import AbstractContextManager
from dataclasses import asdict, replace

import psutil

from benchmarks.contenders import CONTENDERS, SHARED_WORKLOADS, System, workloads

MEMORY_ROWS = 10_000_000


def _launch(name: str, servers: int) -> AbstractContextManager[System]:
    contender = CONTENDERS[name]
    module = importlib.import_module(f"benchmarks.contenders.{contender.module}")
    return module.launch(servers, *contender.arguments)


def speed(contender: str, names: list[str], seconds: float, shrink: int) -> dict[str, dict[str, float]]:
    (servers,) = {SHARED_WORKLOADS[name].servers for name in names}
    with _launch(contender, servers) as system:
        loads = (workloads.Load(SHARED_WORKLOADS[name].shrunk(shrink)) for name in names)
        return {load.workload.name: asdict(system.driver(load).measure(seconds)) for load in loads}


def bytes_per_row(contender: str, name: str, shrink: int) -> float:
    """Return how much a filled table adds to the server's resident memory."""
    workload = replace(workloads.WORKLOADS[name], rows=MEMORY_ROWS, batch_count=2).shrunk(shrink)
    with _launch(contender, servers=1) as system:
        # A first, small table makes the server load its code and buffers, which are no cost of rows.
        system.driver(workloads.Load(replace(workload, rows=workloads.FILL_ROWS))).measure(0)
        process = psutil.Process(*system.server_pids)
        before = process.memory_info().rss
        system.driver(workloads.Load(workload)).measure(0)
        return (process.memory_info().rss - before) / workload.rows
