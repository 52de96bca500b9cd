"""Long calls from the scheduler to servers, which end as soon as their server is no longer live."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

import grpc

from psrpc.errors import Error, UnavailableError
from psrpc.protocol.cluster.membership import LIVE
from psrpc.protocol.wire.shard_map import describe
from psrpc.scheduler.state import State
from psrpc.transport.grpc.rpc import translate
from psrpc.v1 import common_pb2 as pb

TIMEOUT_S = 600.0
"""For a live server whose storage hangs. Each call does a bounded amount of work."""
Hand = TypeVar("Hand")
Job = TypeVar("Job")


class ServerCalls:
    def __init__(self, state: State) -> None:
        self._state = state

    def reachable(self) -> dict[int, pb.Member]:
        """By id, the live servers that are connected, rather than only remembered from before a restart."""
        detached = {member.id for member in self._state.cluster.servers.detached()}
        return {m.id: m for m in self._state.view.servers if m.state == LIVE and m.id not in detached}

    async def ask(self, member: pb.Member, method: str, request: Any) -> Any:
        """Errors name the server."""
        member_id, who, view = member.id, describe(member), self._state.view
        call = getattr(self._state.stub(member), method)(request, timeout=TIMEOUT_S)
        answer = asyncio.ensure_future(call)
        loss = asyncio.ensure_future(
            self._state.until(lambda: not any(m.id == member_id and m.state == LIVE for m in view.servers))
        )
        try:
            await asyncio.wait([answer, loss], return_when=asyncio.FIRST_COMPLETED)
            if not answer.done() or answer.cancelled():  # Closing a channel cancels its calls.
                raise UnavailableError(f"{who} stopped answering")
            return answer.result()
        except grpc.aio.AioRpcError as error:
            failure = translate(error, who)
            raise (failure if who in str(failure) else type(failure)(f"{who}: {failure}")) from None
        finally:
            answer.cancel()
            loss.cancel()


async def share_out(
    jobs: Iterable[Job], hands: Iterable[Hand], work: Callable[[Hand, Job], Awaitable[None]]
) -> None:
    """Each hand does one job at a time. After an error none is begun, and it is raised when all end."""
    waiting = iter(jobs)
    errors: list[Error] = []

    async def keep_busy(hand: Hand) -> None:
        try:
            for job in waiting:
                if not errors:
                    await work(hand, job)
        except Error as error:
            errors.append(error)

    async with asyncio.TaskGroup() as group:
        for hand in hands:
            group.create_task(keep_busy(hand))
    if errors:
        raise errors[0]
