"""The cluster's decisions, and telling everyone of them in the safe order: first the store, then the streams."""

import asyncio
import contextlib
import copy
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import grpc

from psrpc.errors import Error, UnavailableError
from psrpc.protocol.cluster.state import Cluster
from psrpc.protocol.cluster.state_store import StateStore
from psrpc.protocol.wire.shard_map import describe
from psrpc.runtime import loop
from psrpc.scheduler.feeds import Feed
from psrpc.scheduler.pace import Pace
from psrpc.transport import addresses
from psrpc.transport.grpc.channels import open_channel
from psrpc.transport.grpc.fencing import term_metadata
from psrpc.transport.security import Security
from psrpc.v1 import common_pb2 as pb
from psrpc.v1.scheduler_pb2 import ViewChange
from psrpc.v1.server_pb2_grpc import ServerStub

TICK_S = 0.1
_HEAD, _ANY_CHANGE = "head", "any change"
_NEWS = {
    pb.MEMBER_STATE_LIVE: "is live",
    pb.MEMBER_STATE_SILENT: "is silent",
    pb.MEMBER_STATE_GONE: "has gone",
}

log = logging.getLogger(__name__)


class State:
    def __init__(self, cluster: Cluster, store: StateStore | None, security: Security, term: int = 0) -> None:
        self.cluster = cluster
        self.view = cluster.view
        self.live: dict[int, pb.Member] = {}
        """By id, as last published. Replaced, never changed."""
        self.listeners: list[Callable[[ViewChange], None]] = []
        self.before_failover: Callable[[], None] = lambda: None
        """Called before a change that gives up a server which may be alive. If it raises, this `State` fails."""
        self._suspicions = cluster.servers.suspicions
        self.store = store
        self._security, self.term = security, term
        self.flag = "--etcd-prefix" if term else "--state-dir"
        """For messages: the one that says where the state is stored."""
        self._published = -1
        self.feed = Feed(self.view)
        self._writes = Pace(2)
        self._timer: asyncio.TimerHandle | None = None
        self._conditions = _Waiters()
        self._topics = _Waiters()  # Sessions, _HEAD and _ANY_CHANGE. A new head wakes them all.
        self._channels: dict[str, grpc.aio.Channel] = {}
        self._members: dict[int, pb.Member] = {}
        self._failure: Error | None = None
        self._note_servers()

    def publish(self) -> None:
        """Call after every change, before the next await."""
        self._announce()
        for condition in self._conditions.waited_for():
            if condition():
                self._conditions.wake(condition)

    async def publish_together(self) -> None:
        """Like `publish`, but calls that arrived together share one write."""
        try:
            await self._writes.turn()
        finally:
            self.flush()

    def publish_within(self, delay_s: float) -> None:
        """For a change that no answer depends on, and that its caller makes again after a crash."""

        def publish() -> None:
            self._timer = None
            with contextlib.suppress(Error):  # `run` raises it.
                self.flush()

        self._timer = self._timer or asyncio.get_running_loop().call_later(delay_s, publish)

    def flush(self) -> None:
        """Publish what was put off. Call before showing the view to anyone."""
        if self._failure or self.view.version != self._published:
            self.publish()

    def fail(self, error: Error) -> NoReturn:
        """Stop the scheduler with `error`. Callers are told to try again, as if it had been killed."""
        self._failure = error
        raise UnavailableError(f"the scheduler is stopping: {error}")

    async def until(self, condition: Callable[[], object]) -> None:
        """Each `publish` checks it, once for all who wait for an equal one. It must be quick, and not raise."""
        while self._failure or not condition():
            await self._conditions.wait(condition)

    async def until_head(self, condition: Callable[[], object]) -> None:
        """Like `until`, but not checked for changes to tables, sessions and groups."""
        while self._failure or not condition():
            await self._topics.wait(_HEAD)

    async def until_newer(self, version: int) -> None:
        """Until a later view has been published."""
        while self._failure or self._published <= version:
            await self._topics.wait(_ANY_CHANGE)

    async def until_session(self, session: int, condition: Callable[[], object]) -> None:
        """Like `until`, but checked only when the session ends, its barrier is released, or the routes change."""
        while self._failure or not condition():
            await self._topics.wait(session)

    def stub(self, member: pb.Member) -> Any:
        self.flush()  # A request may name the view's version, and the server would wait for it.
        if member.incarnation not in self._channels:
            self._channels[member.incarnation] = self.open_channel(member.address)
        return ServerStub(self._channels[member.incarnation])

    def open_channel(self, address: str) -> grpc.aio.Channel:
        """To a server or a worker, which refuses it once it has heard of a later term."""
        return open_channel(address, self._security, term_metadata(self.term))

    async def run(self) -> None:
        """Keep time, and look for servers that have ended. It raises if the view cannot be saved."""
        try:
            await loop.race(self._keep_time(), self._check_detached_ports())
        finally:
            while self._channels:
                await self._channels.popitem()[1].close()

    async def _keep_time(self) -> None:
        while not self._failure:
            version = self.view.version
            self.cluster.tick(time.monotonic())
            if self.view.version != version:
                self.publish()
            for incarnation in self._channels.keys() - {member.incarnation for member in self.view.servers}:
                await self._channels.pop(incarnation).close()
            await asyncio.sleep(TICK_S)
        raise self._failure

    async def _check_detached_ports(self) -> None:
        servers = self.cluster.servers
        while True:
            await self.until(servers.detached)
            await asyncio.gather(*(self._check_port(m.incarnation, m.address) for m in servers.detached()))
            await asyncio.sleep(TICK_S)

    async def _check_port(self, incarnation: str, address: str) -> None:
        """Only a refusal shows that a process has ended. Silence may be a freeze or a partition."""
        if isinstance(await asyncio.to_thread(addresses.connection_error, address), ConnectionRefusedError):
            self.cluster.servers.found_gone(incarnation, time.monotonic())
            self.publish()

    def _announce(self) -> None:
        if self._failure:
            self.fail(self._failure)
        if self.view.version == self._published:
            return
        change = self.cluster.journal.take()
        try:
            if self._suspicions != self.cluster.servers.suspicions:
                self._suspicions = self.cluster.servers.suspicions
                self.before_failover()
            if self.store:
                self.store.save(self.view, change)
        except Error as error:
            self.fail(error)
        self._published = change.version
        if change.HasField("head"):
            self._note_servers()
            woken = self._topics.waited_for()
        else:
            members = self.cluster.clients.members
            woken = [
                _ANY_CHANGE,
                *change.removed,
                *(session for group in change.groups for session in members(group.id)),
            ]
        for topic in woken:
            self._topics.wake(topic)
        for listener in self.listeners:
            listener(change)
        self.feed.add(change)

    def _note_servers(self) -> None:
        before, self._members = self._members, {m.id: copy.copy(m) for m in self.view.servers}
        self.live = {m.id: m for m in self._members.values() if m.state == pb.MEMBER_STATE_LIVE}
        for member_id, member in self._members.items():
            if member_id not in before or before[member_id].state != member.state:
                is_bad = member.state != pb.MEMBER_STATE_LIVE and not member.draining
                level = logging.WARNING if is_bad else logging.INFO
                log.log(level, "%s %s", describe(member), _NEWS[member.state])
        for member_id in before.keys() - self._members.keys():
            is_bad = before[member_id].state == pb.MEMBER_STATE_LIVE and not before[member_id].draining
            log.log(logging.WARNING if is_bad else logging.INFO, "%s has left", describe(before[member_id]))


class _Waiters:
    """Tasks that wait, by key, so that a change wakes only those that it concerns."""

    def __init__(self) -> None:
        self._futures: defaultdict[Hashable, dict[asyncio.Future[None], None]] = defaultdict(dict)

    def waited_for(self) -> list[Any]:
        return list(self._futures)

    async def wait(self, key: Hashable) -> None:
        futures, future = self._futures[key], asyncio.get_running_loop().create_future()
        futures[future] = None
        try:
            await future
        finally:
            del futures[future]
            if not futures:
                del self._futures[key]

    def wake(self, key: Hashable) -> None:
        for future in self._futures.get(key, ()):
            if not future.done():
                future.set_result(None)
