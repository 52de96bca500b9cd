"""The protocol's `SchedulerShell`, on asyncio and gRPC."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

import grpc

from psrpc.checkpoint import folder
from psrpc.protocol.shell import Result
from psrpc.protocol.wire.shard_map import describe
from psrpc.runtime.shell import AsyncioShell
from psrpc.scheduler.state import State
from psrpc.transport.grpc.errors import translate, unavailable_if_cancelled
from psrpc.v1 import common_pb2 as pb

TIMEOUT_S = 600.0
"""For a live server whose storage hangs. Each call does a limited amount of work."""


class StateShell(AsyncioShell):
    def __init__(self, state: State) -> None:
        super().__init__(state.until)
        self.cluster = state.cluster
        self._state = state

    def unix_time(self) -> float:
        return time.time()

    def publish(self) -> None:
        self._state.publish()

    async def blocking(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """A deposed leader must not commit a checkpoint, nor sweep away the parts of its successor's."""
        store = self._state.store
        with folder.guarded(store.confirm) if store else contextlib.nullcontext():
            return await super().blocking(function, *arguments)

    async def ask(self, member: pb.Member, method: str, request: Any) -> Any:
        member_id, who, state = member.id, describe(member), self._state
        call = getattr(state.stub(member), method)(request, timeout=TIMEOUT_S)
        answer = asyncio.ensure_future(call)
        loss = asyncio.ensure_future(state.until_head(lambda: member_id not in state.live))
        loss.add_done_callback(lambda _: answer.cancel())
        try:
            with unavailable_if_cancelled("it stopped answering"):
                return await answer
        except grpc.aio.AioRpcError as error:
            failure = translate(error, who)
            raise (failure if who in str(failure) else type(failure)(f"{who}: {failure}")) from None
        finally:
            loss.cancel()
