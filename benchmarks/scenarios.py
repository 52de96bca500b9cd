"""Measurements of psrpc alone on a healthy cluster. Each runs as one job."""

import os
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

import psutil

import psrpc
from psrpc.bench.drivers import Sparse, temporary_driver
from psrpc.bench.workloads import EMBEDDING, SCALAR, ZIPF, Driver, Load

Timings = dict[str, list[dict[str, float]]]


def alternate(drivers: dict[str, Driver], rounds: int, seconds: float) -> Timings:
    """Time the drivers in turn, so that a change in the machine's speed falls on all of them."""
    timings: Timings = {name: [] for name in drivers}
    for _ in range(rounds):
        for name, driver in drivers.items():
            timings[name].append(asdict(driver.measure(seconds)))
    return timings


def _drive(stack: ExitStack, cluster: psrpc.LocalCluster, lane: str, load: Load) -> Driver:
    ps = stack.enter_context(psrpc.connect(cluster.address, transport=lane))
    return stack.enter_context(temporary_driver(ps, load))


def growth(transport: str, rounds: int, seconds: float, shrink: int) -> dict[str, Any]:
    small = SCALAR.shrunk(shrink)
    sizes = {"small": small, "large": replace(small, rows=10 * small.rows)}
    with psrpc.LocalCluster(servers=1) as cluster, psrpc.connect(cluster.address, transport=transport) as ps:
        with temporary_driver(ps, Load(SCALAR.shrunk(100))) as first:
            first.measure(0)  # Loading the kernels is no cost of growing.
        drivers = {name: Sparse(ps, name, Load(workload)) for name, workload in sizes.items()}
        return {
            "rows": {name: workload.rows for name, workload in sizes.items()},
            "longest_fill_ms": {name: driver.fill() for name, driver in drivers.items()},
            "timings": alternate(drivers, rounds, seconds),
        }


def loss(lanes: list[str], rounds: int, seconds: float, shrink: int) -> Timings:
    load, drivers = Load(EMBEDDING.shrunk(shrink)), {}
    with ExitStack() as stack:
        for percent in ("0", "1"):
            os.environ["PS_DROP_MSG"] = percent  # Clusters and clients read it as they start.
            cluster = stack.enter_context(psrpc.LocalCluster(servers=1))
            drivers |= {f"{lane} {percent}": _drive(stack, cluster, lane, load) for lane in lanes}
        return alternate(dict(sorted(drivers.items())), rounds, seconds)


def zipf(lanes: list[str], rounds: int, seconds: float, shrink: int) -> dict[str, Any]:
    loads = {"uniform": Load(EMBEDDING.shrunk(shrink)), "zipf": Load(ZIPF.shrunk(shrink))}
    batch = loads["zipf"].batches[0]
    with ExitStack() as stack:
        cluster = stack.enter_context(psrpc.LocalCluster(servers=1))
        drivers = {f"{n} {keys}": _drive(stack, cluster, n, loads[keys]) for n in lanes for keys in loads}
        return {"distinct": len(set(batch)) / len(batch), "timings": alternate(drivers, rounds, seconds)}


def replicas(transport: str, rounds: int, seconds: float, shrink: int) -> Timings:
    load, drivers = Load(EMBEDDING.shrunk(shrink)), {}
    with ExitStack() as stack:
        for count in (1, 2):
            cluster = stack.enter_context(psrpc.LocalCluster(servers=2, replicas=count))
            drivers[str(count)] = _drive(stack, cluster, transport, load)
        return alternate(drivers, rounds, seconds)


def idle(transport: str, seconds: float, shrink: int) -> dict[str, float]:
    """Return each process's share of one core, in percent, after work has stopped."""
    with ExitStack() as stack:
        cluster = stack.enter_context(psrpc.LocalCluster(servers=2))
        _drive(stack, cluster, transport, Load(EMBEDDING.shrunk(shrink))).measure(0.2)
        pids = {"scheduler": cluster.scheduler.pid, "connected client": os.getpid()}
        pids |= {f"server {n}": server.pid for n, server in enumerate(cluster.servers.values(), 1)}
        processes = {name: psutil.Process(pid) for name, pid in pids.items()}
        for process in processes.values():
            process.cpu_percent()
        time.sleep(seconds)
        return {name: process.cpu_percent() for name, process in processes.items()}
