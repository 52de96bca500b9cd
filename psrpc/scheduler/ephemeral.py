"""Ending a cluster that exists for one group of workers, as under a ps-lite tracker, or for one LocalCluster."""

import asyncio
import contextlib
import time

import grpc

from psrpc.errors import DataLostError
from psrpc.protocol.cluster.membership import GONE
from psrpc.protocol.cluster.sessions import AWAITED, FAILED
from psrpc.runtime import parent
from psrpc.scheduler.checkpoints import Checkpoints
from psrpc.scheduler.shell import StateShell
from psrpc.scheduler.state import State
from psrpc.v1 import command_pb2, common_pb2, scheduler_pb2

FAREWELL_S = 10.0
RETRY_S = 20.0
"""For a tracker to start a worker again, and for that to import what it needs."""
IDLE_S = 3.0
"""A program may be between two connections."""


async def end_with_workers(state: State, checkpoints: Checkpoints) -> None:
    """Return once the cluster's users have come and gone and the servers have been told. In others, never."""
    if (name := parent.only_group()) is None:
        await parent.until_abandoned()
        await _until_idle(state)
        await checkpoints.save_last()
        return

    job = TrackedJob(state, name)
    checkpoints.has_job_failed = job.has_failed
    await job.follow()
    try:
        await checkpoints.save_last()
    except DataLostError as error:
        await _dismiss_servers(state, str(error))
        raise
    await _dismiss_servers(state, "")


class TrackedJob:
    """A group of workers, and the groups that their retries form once it has ended."""

    def __init__(self, state: State, name: str) -> None:
        self._state, self._name = state, name
        self._unfinished: dict[int, scheduler_pb2.Ending] = {}

    def has_failed(self, is_ending: bool) -> bool:
        """Workers that go on without one that has failed still get their periodic checkpoints."""
        return FAILED in self._unfinished.values() and (is_ending or self._group() is None)

    async def follow(self) -> None:
        state, sessions = self._state, self._state.cluster.clients
        await state.until(self._group)
        deadline_s, earlier = 0.0, self._unfinished
        while group := self._group():
            group_id, workers = group.id, len(group.ranks)
            self._unfinished = sessions.unfinished(group_id)

            def awaited(group_id: int = group_id) -> list[int]:
                group = sessions.group(group_id)
                return [rank for rank, state in enumerate(group.ranks if group else ()) if state == AWAITED]

            if earlier:  # Some may not be retried, and the others must not wait for them.
                self._unfinished.update({rank: earlier[rank] for rank in awaited() if rank in earlier})
                await StateShell(state).until(lambda: not awaited(), deadline_s - time.monotonic())
                for rank in awaited():
                    sessions.excuse(self._name, rank, workers)
                state.publish()
            await state.until(lambda group_id=group_id: sessions.group(group_id) is None)  # type: ignore[misc]
            deadline_s, earlier = time.monotonic() + RETRY_S, self._unfinished
            if not earlier:
                break
            for rank in set(range(workers)) - earlier.keys():
                sessions.excuse(self._name, rank, workers)
            await StateShell(state).until(self._group, RETRY_S)
        # A server that had not joined would never hear of the end.
        await state.until(lambda: state.view.epoch)

    def _group(self) -> common_pb2.Group | None:
        return next((group for group in self._state.view.groups if group.name == self._name), None)


async def _dismiss_servers(state: State, failure: str) -> None:
    request = command_pb2.RunCommandRequest(name=parent.DISMISSAL, body=failure.encode(errors="replace"))

    async def dismiss(member: common_pb2.Member) -> None:
        with contextlib.suppress(grpc.RpcError):  # It may exit before it has answered.
            await state.stub(member).RunCommand(request, timeout=FAREWELL_S)

    parent.hush()
    await asyncio.gather(*(dismiss(member) for member in state.view.servers if member.state != GONE))


async def _until_idle(state: State) -> None:
    sessions = state.cluster.clients
    while await StateShell(state).until(lambda: sessions.client_count, IDLE_S):
        await state.until(lambda: not sessions.client_count)
