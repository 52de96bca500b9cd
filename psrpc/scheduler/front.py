"""The gRPC methods of a scheduler on etcd. It answers calls while it leads, and otherwise forwards them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import grpc

from psrpc.client.schedulers import DIRECT
from psrpc.errors import UnavailableError
from psrpc.runtime import loop
from psrpc.scheduler.candidate import Candidate
from psrpc.transport.grpc.errors import Context, abort
from psrpc.transport.grpc.serving import streaming
from psrpc.v1 import scheduler_pb2 as pb


class Front:
    candidate: Candidate | None = None

    def __init__(self) -> None:
        for method in pb.DESCRIPTOR.services_by_name["Scheduler"].methods:
            setattr(self, method.name, partial(self._handle, method))
        self.WatchLeader = streaming(self._watch_leader)
        self.news = pb.WatchLeaderResponse(leadership=pb.Leadership())
        self._changes = loop.Changes()
        self._servicer: Any = None
        self._leader: Any = None
        self._calls: set[asyncio.Timeout] = set()

    def route(self, *, servicer: object = None, leader: object = None) -> None:
        """Send calls to this process's `servicer`, or to the `leader`'s stub. Those under way end."""
        self._servicer, self._leader = servicer, leader
        while self._calls:
            self._calls.pop().reschedule(0)

    def announce(self, leadership: pb.Leadership) -> None:
        if (news := pb.WatchLeaderResponse(leads=bool(self._servicer), leadership=leadership)) != self.news:
            self.news = news
            self._changes.notify()

    async def _watch_leader(self, _: pb.WatchLeaderRequest) -> AsyncIterator[pb.WatchLeaderResponse]:
        while True:
            yield (sent := self.news)
            await self._changes.until(partial(self._has_news, sent))

    def _has_news(self, sent: pb.WatchLeaderResponse) -> bool:
        return self.news is not sent

    async def _handle(self, method: Any, request: Any, context: Context) -> Any:
        limit = asyncio.timeout(None)
        try:
            async with limit:
                self._calls.add(limit)
                if self._servicer and self.candidate and self.candidate.is_sure:
                    return await getattr(self._servicer, method.name)(request, context)
                if self._leader and DIRECT not in tuple(context.invocation_metadata() or ()):
                    return await self._forward(method, request, context)
        except TimeoutError:
            if not limit.expired():
                raise
        finally:
            self._calls.discard(limit)
        with contextlib.suppress(grpc.aio.UsageError):  # It was interrupted as it sent an error of its own.
            await abort(context, UnavailableError(self._explain()))

    async def _forward(self, method: Any, request: Any, context: Context) -> Any:
        """With the caller's token, not this scheduler's."""
        given = context.invocation_metadata() or ()
        metadata = (*((k, v) for k, v in given if k == "authorization" or k.startswith("psrpc-")), DIRECT)
        call = getattr(self._leader, method.name)(
            request, timeout=context.time_remaining(), metadata=metadata
        )
        try:
            if not method.server_streaming:
                return await call
            async for response in call:
                await context.write(response)
        except grpc.aio.AioRpcError as failure:
            await context.abort(failure.code(), failure.details() or "", tuple(failure.trailing_metadata()))
        except grpc.aio.InternalError:  # The caller left during a write.
            pass
        finally:
            call.cancel()

    def _explain(self) -> str:
        if self.candidate and not self.candidate.is_sure:
            cause = self.candidate.problem or "etcd has no quorum, or is out of reach"
        elif self._leader:
            return f"this scheduler is a standby, and the one at {self.news.leadership.leader} leads"
        else:
            cause = (self.candidate and self.candidate.problem) or "the schedulers are electing one"
        return f"no scheduler is known to lead: {cause}. Pushes and pulls go on, and other calls wait"
