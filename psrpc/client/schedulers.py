"""Finding the leader among a cluster's schedulers.

Every scheduler is watched, since a leader that is frozen or cut off cannot say that another has taken over.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from functools import partial
from typing import Any

import grpc

from psrpc.errors import InvalidArgumentError
from psrpc.runtime import loop
from psrpc.transport import addresses
from psrpc.transport.grpc.channels import open_channel
from psrpc.transport.grpc.errors import unavailable_if_cancelled
from psrpc.transport.security import Security
from psrpc.transport.tokens import Metadata
from psrpc.v1.scheduler_pb2 import Leadership, WatchLeaderRequest, WatchLeaderResponse
from psrpc.v1.scheduler_pb2_grpc import SchedulerStub

DIRECT = ("psrpc-direct", "1")
"""Asks a standby to refuse a call. One that it forwards would end with it."""
DIRECT_S = 1.0
"""A leader that others have named for this long, and that has not answered, is called through them."""
RETRY_PAUSE_S = 0.2
TAKEOVER_S = 6.0


class _Scheduler:
    def __init__(self, address: str, security: Security) -> None:
        self.address = address
        self.channel = open_channel(address, security)
        self.stub: Any = SchedulerStub(self.channel)
        self.news: WatchLeaderResponse | None = None
        """None while it does not answer."""
        self.call_failed = asyncio.Event()

    @property
    def peers(self) -> set[str]:
        return set(self.news.leadership.schedulers if self.news else ())

    @property
    def rank(self) -> tuple[int, bool]:
        return (self.news.leadership.term, self.news.leads) if self.news else (-1, False)


class Schedulers:
    """Make and use it on the loop."""

    def __init__(self, given: str, security: Security) -> None:
        self.stub: Any = _Stub(self._call)
        """Like a SchedulerStub. Its calls go to the leader, and fail with UNAVAILABLE once another leads."""
        self.on_move: Callable[[], None] = lambda: None
        """Called when `own_address` changes, or calls go to another scheduler."""
        self._security = security
        self._given = addresses.split_list(given)
        self._watches: dict[str, tuple[_Scheduler, asyncio.Task[None]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._calls: set[_Call] = set()
        self._peers: set[str] = set()
        self._term_since_s, self._led_until_s = math.inf, -math.inf
        self._watch_only(self._given)
        self._chosen = self._watches[self._given[0]][0]
        self.own_address = self._chosen.address
        """For a further connection. `address` may be a Service, which would lead it to another scheduler."""
        self.term = 0
        """Of the latest leader that was named. It may fall, as a new etcd starts again from 1."""

    @property
    def address(self) -> str:
        return self._chosen.address

    @property
    def leadership(self) -> Leadership | None:
        """None unless a scheduler on etcd answers."""
        news = self._chosen.news
        return news.leadership if news and news.HasField("leadership") else None

    @property
    def takeover_ends_s(self) -> float:
        """Until when a call should wait for a new leader, as the last was lost and a standby still answers."""
        return -math.inf if self.leadership is None else self._led_until_s + TAKEOVER_S

    @property
    def _metadata(self) -> Metadata:
        is_out_of_reach = not self._chosen.rank[1] and time.monotonic() > self._term_since_s + DIRECT_S
        return () if is_out_of_reach else (DIRECT,)

    def check_one_cluster(self) -> None:
        first, *others = [each for a in self._given if (each := self._watches[a][0]).peers] or [self._chosen]
        if stranger := next((each for each in others if not each.peers & first.peers), None):
            raise InvalidArgumentError(
                f"the schedulers at {first.address} and {stranger.address} run different clusters; name only one's"
            )

    async def close(self) -> None:
        channels = [each.channel for each, _ in self._watches.values()]
        await loop.cancel(*self._tasks)
        for channel in channels:  # A task that had not begun has not closed its own.
            await channel.close()

    def _call(self, method: str, request: Any, metadata: Metadata = (), **options: Any) -> "_Call":
        call = getattr(self._chosen.stub, method)(request, metadata=metadata + self._metadata, **options)
        kind = _UnaryCall if hasattr(call, "__await__") else _StreamCall
        self._calls.add(followed := kind(call, self._chosen))
        call.add_done_callback(lambda _: self._calls.discard(followed))
        return followed

    def _watch_only(self, wanted: list[str]) -> None:
        for address in self._watches.keys() - set(wanted):
            self._watches.pop(address)[1].cancel()
        for address in wanted:
            if address not in self._watches:
                task = asyncio.create_task(self._watch(each := _Scheduler(address, self._security)))
                self._watches[address] = each, task
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

    async def _watch(self, scheduler: _Scheduler) -> None:
        try:
            while True:
                scheduler.call_failed.clear()
                if await self._is_alone(scheduler):  # It stays so until it restarts.
                    self._hear(scheduler, WatchLeaderResponse(leads=True))
                    await scheduler.call_failed.wait()
                self._hear(scheduler, None)
                await asyncio.sleep(RETRY_PAUSE_S)
        finally:
            await scheduler.channel.close()

    async def _is_alone(self, scheduler: _Scheduler) -> bool:
        """Follow its news for as long as they last."""
        try:
            async for news in scheduler.stub.WatchLeader(WatchLeaderRequest()):
                self._hear(scheduler, news)
        except grpc.RpcError as failure:
            return failure.code() is grpc.StatusCode.UNIMPLEMENTED
        return True

    def _hear(self, scheduler: _Scheduler, news: WatchLeaderResponse | None) -> None:
        leader = self._chosen if self._chosen.rank[1] else None
        scheduler.news = news
        watched = [each for each, _ in self._watches.values()]
        ours = [each for each in watched if each.peers & self._peers]  # Terms of two clusters do not compare.
        best = max([self._chosen, *(ours or watched)], key=lambda each: each.rank)
        self._peers = best.peers or self._peers
        if best.rank > (0, False) and best.rank[0] != self.term:
            self.term, self._term_since_s = best.rank[0], time.monotonic()
        if leader and not (best is leader and leader.rank[1]):
            self._led_until_s = time.monotonic()
        if has_moved := best is not self._chosen:
            self._chosen, self._term_since_s = best, time.monotonic()
            for call in list(self._calls):
                call.cancel()
        own, _ = self._watches.get(best.news.leadership.leader if best.news else "", (best, None))
        if (address := (own if own.rank == best.rank else best).address) != self.own_address or has_moved:
            self.own_address = address
            self.on_move()
        if best.news and (named := best.news.leadership).schedulers:
            learned = [*filter(_is_address, [named.leader, *named.schedulers])][: addresses.MAX_SCHEDULERS]
            self._watch_only([*self._given, best.address, *learned])


def _is_address(text: str) -> bool:
    with contextlib.suppress(InvalidArgumentError):
        return bool(addresses.split(text))
    return False


class _Stub:
    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __getattr__(self, method: str) -> Any:
        return partial(self._call, method)


class _Call:
    def __init__(self, call: Any, scheduler: _Scheduler) -> None:
        self._call, self._scheduler = call, scheduler

    def cancel(self) -> None:
        self._call.cancel()

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        with unavailable_if_cancelled("it no longer leads, or no longer answers"):
            try:
                yield
            except grpc.RpcError as failure:
                if failure.code() is grpc.StatusCode.UNAVAILABLE:
                    self._scheduler.call_failed.set()
                raise


class _UnaryCall(_Call):
    def __await__(self) -> Generator[Any, None, Any]:
        with self._translating():
            return (yield from self._call.__await__())


class _StreamCall(_Call):
    async def read(self) -> Any:
        with self._translating():
            return await self._call.read()

    async def __aiter__(self) -> AsyncIterator[Any]:
        try:
            while (response := await self.read()) is not grpc.aio.EOF:
                yield response
        finally:
            self.cancel()
