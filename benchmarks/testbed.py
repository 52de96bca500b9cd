"""A cluster and its clients, which stay up between turns. This runs as a job, on either version of psrpc."""

import asyncio
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any

import psrpc
from benchmarks import origin
from benchmarks.asyncio_driver import AsyncioTables
from benchmarks.timing import timed_turn
from psrpc.bench.drivers import Sparse, open_driver, temporary_driver
from psrpc.bench.workloads import Driver, Load, Workload

_load = lru_cache(maxsize=8)(Load)  # Each lane takes the same batches.


class Testbed:
    def __init__(self) -> None:
        self._drivers: dict[str, tuple[Driver, ExitStack]] = {}
        self._server_pids: list[int] = []

    def launch(self, servers: int, replicas: int, max_memory: str | None, address: str | None = None) -> None:
        """Start a cluster on loopback, or with its scheduler at `address`."""
        flags = [f"--plugin={origin.__name__}", *([f"--max-memory={max_memory}"] if max_memory else [])]
        listen = [f"--listen={address}"] if address else []
        if address:
            flags += [f"--scheduler={address}", f"--listen={address.rpartition(':')[0]}:0", "--tcp-port=0"]
        cluster = psrpc.LocalCluster(servers, replicas, scheduler_args=listen, server_args=flags)
        self._cluster = cluster  # One that nothing refers to would end.
        self._server_pids = [server.pid for server in cluster.servers.values()]
        self.use(address or cluster.address)

    def use(self, address: str) -> None:
        """Choose the cluster that clients connect to, which another job may have launched."""
        self._address = address

    def open(self, side: str, workload: dict[str, Any], lane: str, warmup_s: float) -> None:
        """Connect a client, fill its tables and warm it up."""
        load, stack = _load(Workload(**workload)), ExitStack()
        group = {"group": f"{side}-{lane}", "rank": 0, "workers": 1} if load.workload.sync else {}
        ps = stack.enter_context(psrpc.connect(self._address, transport=lane, **group))
        make = open_driver
        if load.workload.calls == "asyncio":
            runner = stack.enter_context(asyncio.Runner())
            client = runner.run(psrpc.aio.connect(self._address, transport=lane))
            stack.callback(lambda: runner.run(client.close()))
            make = partial(AsyncioTables, runner, client)
        driver = stack.enter_context(temporary_driver(ps, load, make))
        driver.run(0)  # The first step may compile or connect, and so use up the warm-up.
        driver.run(warmup_s)
        self._drivers[side] = driver, stack

    def turn(self, side: str, seconds: float) -> dict[str, float]:
        return timed_turn(self._drivers[side][0], seconds, self._server_pids)

    def close(self, side: str) -> None:
        """Check the results of all the client's steps, and drop its tables."""
        driver, stack = self._drivers.pop(side)
        with stack:
            driver.check()
            if isinstance(driver, Sparse):
                driver.check_every_batch()
