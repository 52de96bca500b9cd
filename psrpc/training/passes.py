"""Asks the scheduler to run a pass, and follows it to its end."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import grpc

from psrpc.client.control import Control, scheduler_address
from psrpc.errors import DeadlineError, Error, UnavailableError
from psrpc.protocol.cluster.job import from_failure
from psrpc.protocol.cluster.origin import Origin
from psrpc.protocol.wire.failures import SessionEndedError
from psrpc.runtime.loop import run
from psrpc.training.old_workers import refusing_worker, version_1
from psrpc.training.plan import Plan
from psrpc.transport.grpc.errors import translate
from psrpc.transport.security import Security
from psrpc.v1 import checkpoint_pb2, scheduler_pb2
from psrpc.v1 import job_pb2 as pb

_RETRY_S = 0.1

log = logging.getLogger("psrpc.training")


class Passes:
    """One job's connection to the scheduler.

    Attributes:
        workers: How many there were when last seen.
    """

    def __init__(self, address: str, security: Security, wait_s: float) -> None:
        async def connect() -> Control:
            return Control(scheduler_address(address), security)

        self._wait_s = wait_s
        self._cluster_id = ""
        self._old_worker: str | None = None
        self._control = run(connect())
        self.workers = 0

    def close(self) -> None:
        run(self._control.close())

    def status(self, wait_s: float | None = None) -> scheduler_pb2.GetStatusResponse:
        """Waits for a scheduler that is not there yet, but not for one that refuses."""
        request = scheduler_pb2.GetStatusRequest(skip_rows=True)
        try:
            return run(self._control.call("GetStatus", request, wait_s or self._wait_s))  # type: ignore[no-any-return]
        except (UnavailableError, DeadlineError) as error:
            raise UnavailableError(f"{error}; check the address, and that it is running") from None

    def servers(self) -> Sequence[scheduler_pb2.ServerStatus]:
        """With their load. Empty if the scheduler is away, since a job can do without."""
        try:
            status = run(self._control.call("GetStatus", scheduler_pb2.GetStatusRequest(), self._wait_s, 0))
        except (UnavailableError, DeadlineError):
            return []
        return list(status.servers)

    def restore(self, checkpoint: str) -> None:
        request = checkpoint_pb2.RestoreCheckpointRequest(path=checkpoint)
        run(self._control.call("RestoreCheckpoint", request, math.inf, self._wait_s))

    def tables(self) -> list[str]:
        return [table.spec.name for table in self.status().view.tables]

    def wait_for_workers(self, workers: int, wait_s: float) -> None:
        self._follow(pb.TrainRequest(min_workers=workers, wait_s=wait_s), lambda event: None)

    def run(
        self, job: str, plan: Plan, tasks: Sequence[pb.Task], handle: Callable[[pb.TrainResponse], None]
    ) -> None:
        """`handle` sees each task finish once. An exception, Ctrl-C included, cancels the pass."""
        consistency = plan.recipe.consistency if plan.epoch else "async"
        request = pb.TrainRequest(
            job=job,
            plan=plan.to_bytes(),
            tasks=tasks,
            wait_s=self._wait_s,
            grouped=consistency != "async",
            by_turns=consistency == "sync",
        )
        if not tasks:
            return
        if self._old_worker is None:
            try:
                return self._follow(request, handle)
            except Error as error:
                if (worker := refusing_worker(error)) is None:
                    raise
            self._old_worker = worker
            log.warning(
                "Worker %s is of an older release, which works out each file's layout by itself", worker
            )
        request.plan = version_1(plan, tasks, self._old_worker)
        self._follow(request, handle)

    def _follow(self, request: pb.TrainRequest, handle: Callable[[pb.TrainResponse], None]) -> None:
        """Leaves in the request only the tasks that are not finished."""
        # Asked again of a new or a restored cluster, a pass would leave out tasks whose pushes are gone.
        view, deadline = self.status().view, None
        self._cluster_id = self._cluster_id or view.cluster_id
        origin = Origin(self._cluster_id, version=view.version)
        while True:
            call, finished = run(self._start(request, origin)), set[int]()
            try:
                while (event := run(_read(call))) is not grpc.aio.EOF:
                    if event.HasField("failure"):
                        raise from_failure(event.failure)
                    if event.HasField("shift"):
                        self.workers = len(event.shift.workers)
                    if event.report.finished:
                        finished.add(event.report.task)
                        deadline = None
                    handle(event)
                return
            except grpc.aio.AioRpcError as failure:
                error = translate(failure, self._control.peer)
                if not isinstance(error, UnavailableError) or isinstance(error, SessionEndedError):
                    raise error from None
                # The scheduler may be restarting. It keeps nothing about a pass, so ask again for the rest.
                deadline = deadline or time.monotonic() + self._wait_s
                if time.monotonic() > deadline:
                    raise UnavailableError(
                        f"{self._control.peer} has been out of reach for {self._wait_s:g} s; check that it is running"
                    ) from None
                time.sleep(_RETRY_S)
            finally:
                run(_cancel(call))
                for at in reversed(range(len(request.tasks))):
                    if request.tasks[at].id in finished:
                        del request.tasks[at]

    async def _start(self, request: pb.TrainRequest, origin: Origin) -> Any:
        return self._control.stub.Train(request, metadata=origin.to_metadata())


async def _read(call: Any) -> Any:
    return await call.read()


async def _cancel(call: Any) -> None:
    call.cancel()
