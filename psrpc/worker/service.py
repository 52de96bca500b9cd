"""The Worker service, and the process that keeps it registered with the scheduler."""

import asyncio
import contextlib
import logging
import math
import os
import time
from collections.abc import AsyncIterator
from typing import Any

import grpc

from psrpc.client.control import Control, scheduler_address
from psrpc.errors import InvalidArgumentError, UnavailableError
from psrpc.runtime import handlers
from psrpc.runtime.parent import announce_ready
from psrpc.transport.grpc.errors import abort
from psrpc.transport.grpc.fencing import TermGate
from psrpc.transport.grpc.serving import listen, unary
from psrpc.transport.security import Security
from psrpc.v1 import command_pb2, job_pb2, worker_pb2, worker_pb2_grpc
from psrpc.worker.clients import Clients
from psrpc.worker.data_root import resolved
from psrpc.worker.task_runner import TaskRunner

# A stopping worker has this long to finish the task in hand, so that none of it is trained twice.
GRACE_S = 5.0
_RETRY_S = 0.25
_QUIET_S = 3.0

log = logging.getLogger(__name__)


class WorkerService(worker_pb2_grpc.WorkerServicer):
    def __init__(self, scheduler: str, data_root: str) -> None:
        self.clients, self._data_root = Clients(scheduler), data_root
        self._runners: dict[TaskRunner, asyncio.Future[None]] = {}
        self._leaving = False
        self.name = ""
        self.RunCommand = unary(self._run_command)  # type: ignore[method-assign]

    async def Work(
        self, requests: AsyncIterator[worker_pb2.WorkRequest], context: grpc.aio.ServicerContext[Any, Any]
    ) -> AsyncIterator[worker_pb2.WorkResponse]:
        requests = aiter(requests)
        first = await anext(requests, worker_pb2.WorkRequest())
        if not first.HasField("assignment"):
            await abort(context, InvalidArgumentError("a Work stream must begin with an assignment"))
        if self._leaving:
            await abort(context, UnavailableError("it is stopping"))
        runner = TaskRunner(first.assignment, self.clients, self._data_root)
        self._runners[runner] = asyncio.get_running_loop().create_future()
        listening = asyncio.create_task(_take_tasks(requests, runner))
        try:
            while (response := await runner.responses.get()) is not None:
                yield response
        finally:
            runner.cancel()
            listening.cancel()
            self._runners.pop(runner).set_result(None)

    async def leave(self) -> None:
        self._leaving = True
        for runner in self._runners:
            runner.leave()
        if self._runners:
            await asyncio.wait(self._runners.values(), timeout=GRACE_S)
            # Lets the scheduler read the last reports before it hears that this worker is gone.
            await asyncio.sleep(_RETRY_S)

    def abandon(self) -> None:
        """The scheduler has lost sight of this worker, and it or its successor deals the tasks again."""
        for runner in self._runners:
            runner.cancel()
        self.clients.forget()

    async def _run_command(self, request: command_pb2.RunCommandRequest) -> command_pb2.RunCommandResponse:
        return await handlers.run(handlers.Place(self.name, "worker", self.clients.scheduler), request)


async def _take_tasks(requests: AsyncIterator[worker_pb2.WorkRequest], runner: TaskRunner) -> None:
    try:
        async for request in requests:
            runner.add(request.task)
    finally:
        runner.close()


async def serve(
    stop: asyncio.Event,
    *,
    scheduler: str,
    name: str | None,
    address: str,
    advertise: str | None,
    data_root: str,
) -> None:
    """Take tasks until `stop` is set."""
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # Arrow's own keeps what it has freed.
    security = Security.from_environment()
    service = WorkerService(scheduler := scheduler_address(scheduler), resolved(data_root))
    control = Control(scheduler, security)
    add = worker_pb2_grpc.add_WorkerServicer_to_server
    gates = [TermGate(lambda: control.schedulers.term)]
    async with control, listen(address, security, service, "psrpc.v1.Worker", add, gates=gates) as listener:

        async def register() -> None:
            own = await listener.advertised(advertise, scheduler)
            service.name = name or f"worker-{own}"
            request = job_pb2.RegisterWorkerRequest(name=service.name, address=own)
            await _stay_registered(request, service, control)

        registered, stopped = asyncio.create_task(register()), asyncio.create_task(stop.wait())
        try:
            await asyncio.wait([registered, stopped], return_when=asyncio.FIRST_COMPLETED)
            await service.leave()
        finally:
            stopped.cancel()
            registered.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await registered


async def _stay_registered(
    request: job_pb2.RegisterWorkerRequest, service: WorkerService, control: Control
) -> None:
    """Register whenever the scheduler is there. Ends only by raising, if it refuses."""
    warn_at: float | None = None
    while True:
        try:
            async for _ in control.stub.RegisterWorker(request):
                log.info("%s at %s joined %s", request.name, request.address, control.peer)
                announce_ready()
                warn_at = None
        except grpc.aio.AioRpcError as rpc_error:
            if not isinstance(error := await control.explain(rpc_error), UnavailableError):
                raise error from None
            warn_at = warn_at or time.monotonic() + _QUIET_S
            if time.monotonic() > warn_at:
                log.warning("waiting: %s", error)
                warn_at = math.inf
        service.abandon()
        await asyncio.sleep(_RETRY_S)
