"""A cluster and its clients, which stay up between turns. This runs as a job, on either version of psrpc."""

from contextlib import ExitStack
from dataclasses import asdict
from functools import lru_cache
from typing import Any

import psrpc
from benchmarks import origin
from psrpc.bench.drivers import Sparse, temporary_driver
from psrpc.bench.workloads import Driver, Load, Workload

UNTIMED_SHARE = 0.2  # Of a turn. The other side's turn has emptied the caches, and this side's threads sleep.
_load = lru_cache(maxsize=1)(Load)  # Lanes take one workload after another.


class Testbed:
    def __init__(self) -> None:
        self._drivers: dict[str, tuple[Driver, ExitStack]] = {}

    def launch(self, servers: int, replicas: int, max_memory: str | None) -> None:
        flags = [f"--plugin={origin.__name__}", *([f"--max-memory={max_memory}"] if max_memory else [])]
        self._cluster = psrpc.LocalCluster(servers, replicas, server_args=flags)
        self._address = self._cluster.address

    def open(self, side: str, workload: dict[str, Any], lane: str, warmup_s: float) -> None:
        """Connect a client, fill its tables and warm it up."""
        load, stack = _load(Workload(**workload)), ExitStack()
        group = {"group": f"{side}-{lane}", "rank": 0, "workers": 1} if load.workload.sync else {}
        ps = stack.enter_context(psrpc.connect(self._address, transport=lane, **group))
        driver = stack.enter_context(temporary_driver(ps, load))
        driver.run(0)  # The first step may compile or connect, and so use up the warm-up.
        driver.run(warmup_s)
        self._drivers[side] = driver, stack

    def turn(self, side: str, seconds: float) -> dict[str, float]:
        driver, _ = self._drivers[side]
        driver.run(seconds * UNTIMED_SHARE)
        return asdict(driver.run(seconds * (1 - UNTIMED_SHARE)))

    def close(self, side: str) -> None:
        """Check the results of all the client's steps, and drop its tables."""
        driver, stack = self._drivers.pop(side)
        with stack:
            driver.check()
            if isinstance(driver, Sparse):
                driver.check_every_batch()
