"""Runs one pass of a job: carries the dealer's decisions to workers, and their reports back."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field

import grpc

from psrpc import errors
from psrpc.protocol.cluster.job import MAX_LOSSES, Dealer, from_failure, to_failure
from psrpc.v1 import job_pb2 as pb
from psrpc.v1 import worker_pb2, worker_pb2_grpc

DEFAULT_WAIT_S = 60.0
Excuse = Callable[[str, int, int], None]


@dataclass(eq=False)
class Worker:
    """One registration of a worker."""

    name: str
    address: str
    channel: grpc.aio.Channel
    gone: asyncio.Event = field(default_factory=asyncio.Event)
    jobs: list[str] = field(default_factory=list)
    examples: int = 0


class Pass:
    def __init__(
        self,
        request: pb.TrainRequest,
        live: Callable[[], list[Worker]],
        excuse: Excuse,
        emit: Callable[[pb.TrainResponse], Awaitable[None]],
    ) -> None:
        self._request = request
        self._tasks = {task.id: task for task in request.tasks}
        if len(self._tasks) < len(request.tasks):
            raise errors.InvalidArgumentError("two tasks have the same id; number them apart")
        self._live = live
        self._excuse = excuse
        self._emit = emit
        self._dealer = Dealer(self._tasks, request.by_turns)
        self._lost: dict[Worker, str] = {}
        self._joined = asyncio.Event()

    def worker_joined(self) -> None:
        self._joined.set()
        self._dealer.end_shift()

    async def run(self) -> None:
        needed = max(self._request.min_workers, 1)
        try:
            while True:
                await self._wait_for_workers(needed)
                await self._run_shift(self._available())
                if self._dealer.done:
                    return
                needed = 1
        except errors.Error as error:
            await self._emit(pb.TrainResponse(failure=to_failure(error)))

    def _available(self) -> list[Worker]:
        return [worker for worker in self._live() if worker not in self._lost]

    async def _wait_for_workers(self, needed: int) -> None:
        wait_s = self._request.wait_s if self._request.wait_s > 0 else DEFAULT_WAIT_S
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                while len(self._available()) < needed:
                    self._joined.clear()
                    await self._joined.wait()
                return
        losses = "".join(f"; lost {worker.name} ({reason})" for worker, reason in self._lost.items())
        raise errors.UnavailableError(
            f"the job has {len(self._available())} of the {needed} workers that it needs after "
            f"{wait_s:g} s{losses}; start one with `psrpc worker --scheduler ADDR`"
        )

    async def _run_shift(self, workers: list[Worker]) -> None:
        ranks = self._dealer.begin_shift(len(workers))
        await self._emit(pb.TrainResponse(shift=pb.Shift(workers=[worker.name for worker in workers])))
        group = f"train-{secrets.token_hex(8)}" if self._request.grouped else ""
        try:
            async with asyncio.TaskGroup() as shift:
                for rank, worker in enumerate(workers[:ranks]):
                    assignment = worker_pb2.Assignment(
                        job=self._request.job, plan=self._request.plan, group=group, rank=rank, workers=ranks
                    )
                    shift.create_task(self._employ(worker, assignment))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _employ(self, worker: Worker, assignment: worker_pb2.Assignment) -> None:
        talk = asyncio.create_task(self._talk(worker, assignment))
        gone = asyncio.create_task(worker.gone.wait())
        worker.jobs.append(assignment.job)
        reason = None
        completed = False
        try:
            await asyncio.wait([talk, gone], return_when=asyncio.FIRST_COMPLETED)
            reason = talk.result() if talk.done() and not talk.cancelled() else "it stopped or fell silent"
            completed = reason is None
        finally:
            worker.jobs.remove(assignment.job)
            talk.cancel()
            gone.cancel()
            if assignment.group and not completed:
                # It may never have joined, and the group would wait for it.
                self._excuse(assignment.group, assignment.rank, assignment.workers)
        if reason is not None:
            await self._lose(worker, assignment.rank, reason)

    async def _talk(self, worker: Worker, assignment: worker_pb2.Assignment) -> str | None:
        """Returns why the worker was lost, or None if it did all that it was dealt."""
        dealer, rank = self._dealer, assignment.rank
        if worker.gone.is_set():
            return "it stopped or fell silent"
        # Orders wait here so that a failed write cannot hide the stream's status. A hand bounds it.
        orders: asyncio.Queue[worker_pb2.WorkRequest | None] = asyncio.Queue()

        def send(tasks: list[int]) -> None:
            for task in tasks:
                orders.put_nowait(worker_pb2.WorkRequest(task=self._tasks[task]))
            if dealer.dismissed(rank):
                orders.put_nowait(None)

        async def requests() -> AsyncIterator[worker_pb2.WorkRequest]:
            yield worker_pb2.WorkRequest(assignment=assignment)
            while order := await orders.get():
                yield order

        send(dealer.hand(rank) + dealer.deal(rank))
        call = worker_pb2_grpc.WorkerStub(worker.channel).Work(requests())
        try:
            async for response in call:
                if response.HasField("failure"):
                    raise from_failure(response.failure, f" (reported by {worker.name})")
                if response.HasField("held"):
                    response.held.worker = worker.name
                    await self._emit(pb.TrainResponse(held=response.held))
                    continue
                report = response.report
                report.worker = worker.name
                if report.task not in dealer.hand(rank):
                    continue
                # Emit first: if this is cancelled while it waits, the task is still held and is dealt again.
                await self._emit(pb.TrainResponse(report=report))
                if report.finished and dealer.finish(rank, report.task):
                    worker.examples += report.examples
                    send(dealer.deal(rank))
        except grpc.aio.AioRpcError as error:
            return f"{worker.address}: {error.details()}"
        finally:
            call.cancel()
            orders.put_nowait(None)
        return "it ended its shift early" if dealer.hand(rank) else None

    async def _lose(self, worker: Worker, rank: int, reason: str) -> None:
        self._lost[worker] = reason
        tasks = self._dealer.lose(rank)
        await self._emit(pb.TrainResponse(lost=pb.LostWorker(worker=worker.name, reason=reason, tasks=tasks)))
        if any(map(self._dealer.hopeless, tasks)):
            raise errors.UnavailableError(
                f"{MAX_LOSSES} workers were lost on the same task, the last being {worker.name} ({reason}); "
                "check their logs and their memory"
            )
