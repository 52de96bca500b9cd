"""The scheduler's side of training: the live workers and the passes that run on them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable

import grpc

from psrpc.errors import InvalidArgumentError, ResourceExhaustedError, UnavailableError
from psrpc.scheduler.job_pass import Excuse, Pass, Worker
from psrpc.v1 import job_pb2 as pb

MAX_WORKERS = 4096
MAX_PASSES = 8
"""Each costs every worker a shuffle buffer."""
_QUEUED_EVENTS = 64

log = logging.getLogger(__name__)


class Jobs:
    def __init__(self, open_channel: Callable[[str], grpc.aio.Channel], excuse: Excuse) -> None:
        self._open_channel = open_channel
        self._excuse = excuse
        self._workers: dict[str, Worker] = {}
        self._passes: dict[Pass, asyncio.Task[None]] = {}

    def workers(self) -> list[pb.WorkerStatus]:
        return [
            pb.WorkerStatus(
                name=worker.name,
                address=worker.address,
                state="working" if worker.jobs else "idle",
                jobs=worker.jobs,
                examples=worker.examples,
            )
            for worker in self._live()
        ]

    async def register_worker(
        self, request: pb.RegisterWorkerRequest
    ) -> AsyncIterator[pb.RegisterWorkerResponse]:
        if not (0 < len(request.name) <= 200 and 0 < len(request.address) <= 300):
            raise InvalidArgumentError("a worker needs a name and an address, both short")
        if len(self._workers) >= MAX_WORKERS:
            raise ResourceExhaustedError(f"a cluster takes at most {MAX_WORKERS} workers")
        if earlier := self._workers.get(request.address):
            earlier.gone.set()
        worker = Worker(request.name, request.address, self._open_channel(request.address))
        self._workers[worker.address] = worker
        log.info("worker %s joined from %s", worker.name, worker.address)
        try:
            for running in self._passes:
                running.worker_joined()
            yield pb.RegisterWorkerResponse()
            await worker.gone.wait()
        finally:
            worker.gone.set()
            if self._workers.get(worker.address) is worker:
                del self._workers[worker.address]
            log.info("worker %s left", worker.name)
            await worker.channel.close()

    async def train(self, request: pb.TrainRequest) -> AsyncIterator[pb.TrainResponse]:
        if len(self._passes) >= MAX_PASSES:
            raise ResourceExhaustedError(f"{MAX_PASSES} jobs are running already; wait for one to end")
        events: asyncio.Queue[pb.TrainResponse] = asyncio.Queue(_QUEUED_EVENTS)
        running = Pass(request, self._live, self._excuse, events.put)
        self._passes[running] = task = asyncio.create_task(running.run())
        event: asyncio.Task[pb.TrainResponse] | None = None
        try:
            while not (task.done() and events.empty()):
                event = asyncio.create_task(events.get())
                await asyncio.wait([event, task], return_when=asyncio.FIRST_COMPLETED)
                if not event.cancel():
                    yield event.result()
            if task.cancelled():
                raise UnavailableError("the scheduler is stopping")
            task.result()
        finally:
            del self._passes[running]
            task.cancel()
            if event:
                event.cancel()

    async def close(self) -> None:
        tasks = list(self._passes.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for worker in self._workers.values():
            worker.gone.set()

    def _live(self) -> list[Worker]:
        live = (worker for worker in self._workers.values() if not worker.gone.is_set())
        return sorted(live, key=lambda worker: (worker.name, worker.address))
