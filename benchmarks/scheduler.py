"""The scheduler's processor time with 1,000 workers, 100 servers and 1,000 tables. All but it are stand-ins."""

import asyncio
import contextlib
import resource
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from statistics import median
from typing import Any

import psutil

from benchmarks.cells import at_most, number, table
from benchmarks.jobs import Job
from benchmarks.stand_ins import TIMEOUT_S, Worker
from psrpc.client.control import Control
from psrpc.runtime import loop
from psrpc.transport.addresses import reserve_port
from psrpc.transport.security import Security
from psrpc.v1.scheduler_pb2 import GetStatusRequest

WORKERS, SERVERS, TABLES = 1000, 100, 1000
SPREAD_S = 5.0
POLL_S = 0.25
MAX_BARRIER_S = 1.0
EVENTS = {
    "servers": "The servers join",
    "workers": "The workers connect",
    "tables": "One worker makes the tables",
    "open": "Every worker opens a sync table",
    "barrier": "A barrier",
    "spread": f"A barrier that ranks enter over {SPREAD_S:g} s",
    "idle": f"{SPREAD_S:g} s with only heartbeats",
    "failover": "A server dies, until every shard has two replicas again",
    "restart": "The scheduler is killed and starts again, until all are back",
    "leave": "The workers close",
}
Costs = dict[str, dict[str, float]]


class Run:
    def __init__(self, address: str, state_dir: str, servers: Job, shrink: int) -> None:
        self.costs: Costs = {}
        self._address, self._servers = address, servers
        self._live, self._size, self._tables = (max(n // shrink, 3) for n in (SERVERS, WORKERS, TABLES))
        self._command = [sys.executable, "-m", "psrpc", "scheduler", f"--listen={address}"]
        self._command += [f"--state-dir={state_dir}", f"--servers={self._live}", "--replicas=2"]
        self.scheduler = psutil.Popen(self._command)

    async def run(self) -> None:
        self._control = Control(self._address, Security())
        await self._status()
        self._workers = workers = [Worker(self._address) for _ in range(self._size)]
        async with self._measuring("servers"):
            await asyncio.to_thread(self._servers.call, "start", scheduler=self._address, count=self._live)
            await self._heal()
        async with self._measuring("workers"):
            await asyncio.gather(*(worker.connect(rank, len(workers)) for rank, worker in enumerate(workers)))
            await _until(lambda: all(worker.streams for worker in workers))
        async with self._measuring("tables"):
            for index in range(1, self._tables):
                await workers[0].open_table(f"table-{index}", "async")
        async with self._measuring("open"):
            await asyncio.gather(*(worker.open_table("weights", "sync") for worker in workers))
        async with self._measuring("barrier"):
            await asyncio.gather(*(worker.barrier() for worker in workers))
        async with self._measuring("spread"):
            await asyncio.gather(*(w.barrier(SPREAD_S * rank / WORKERS) for rank, w in enumerate(workers)))
        async with self._measuring("idle"):
            await asyncio.sleep(SPREAD_S * len(workers) / WORKERS)
        async with self._measuring("failover"):
            await asyncio.to_thread(self._servers.call, "stop", count=1)
            self._live -= 1
            epoch = (await self._heal()).epoch
            await _until(lambda: all(worker.epoch == epoch for worker in workers))
        self.scheduler.kill()
        self.scheduler.wait()
        self.scheduler = psutil.Popen(self._command)
        async with self._measuring("restart"):
            await _until(lambda: all(worker.streams > 1 for worker in workers))
            view = await self._heal()
        if (view.epoch, len(view.sessions)) != (epoch, len(workers)):
            raise AssertionError("the scheduler gave up a server or a worker that was alive")
        async with self._measuring("leave"):
            await asyncio.gather(*(worker.close() for worker in workers))
        await self._control.close()

    @contextlib.asynccontextmanager
    async def _measuring(self, event: str) -> AsyncIterator[None]:
        """An event ends when every server has its last view."""
        cpu_s, started_s = sum(self.scheduler.cpu_times()[:2]), time.monotonic()
        yield
        view = (await self._status()).view
        expected = [[view.version, len(view.tables), len(view.sessions)]]
        await _until(lambda: self._servers.call("sizes") == expected)
        self.costs[event] = {
            "cpu_s": sum(self.scheduler.cpu_times()[:2]) - cpu_s,
            "wall_s": time.monotonic() - started_s,
        }

    async def _status(self) -> Any:
        return await self._control.call("GetStatus", GetStatusRequest(skip_rows=True), TIMEOUT_S)

    async def _heal(self) -> Any:
        async with asyncio.timeout(TIMEOUT_S):
            while not ((status := await self._status()).healthy and len(status.view.servers) == self._live):
                await asyncio.sleep(POLL_S)
        return status.view


async def _until(condition: Callable[[], bool]) -> None:
    async with asyncio.timeout(TIMEOUT_S):
        while not condition():
            await asyncio.sleep(POLL_S / 10)


def one_round(shrink: int) -> Costs:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 2**16), most_files))
    reservation, port = reserve_port("127.0.0.1")
    with (
        reservation,
        tempfile.TemporaryDirectory() as state_dir,
        Job("benchmarks.stand_ins:Servers", timeout_s=TIMEOUT_S) as servers,
    ):
        run = Run(f"127.0.0.1:{port}", state_dir, servers, shrink)
        try:
            loop.run(run.run())
        finally:
            run.scheduler.kill()
            run.scheduler.wait()
    return run.costs


def measure(settings: Any) -> list[Costs]:
    return [settings.job("scheduler:one_round") for _ in range(settings.rounds)]


def report(rounds: list[Costs]) -> str:
    def row(event: str) -> list[str]:
        cpu_s, wall_s = (median(costs[event][kind] for costs in rounds) for kind in ("cpu_s", "wall_s"))
        cpu = at_most(cpu_s, MAX_BARRIER_S, " s") if event == "barrier" else f"{number(cpu_s)} s"
        return [EVENTS[event], cpu, f"{number(wall_s)} s"]

    return table(["Event", "Scheduler's processor time", "Elapsed"], map(row, EVENTS))
