"""A server's node at work: its streams in and out, its timer, and its own client."""

import asyncio
import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

from psrpc.client.driver import Driver
from psrpc.codecs import RowCodec
from psrpc.errors import Error
from psrpc.kernels import jit, keys
from psrpc.protocol.cluster.state import MAX_TABLES, kind_of
from psrpc.protocol.server import validation
from psrpc.protocol.server.node import Node
from psrpc.protocol.wire.inbox import Inbox
from psrpc.protocol.wire.mute_links import MuteLinks
from psrpc.protocol.wire.operation import Reserve, Send
from psrpc.runtime import loop
from psrpc.server.meter import Meter, tally
from psrpc.server.own_session import OwnSession
from psrpc.spec import TableSpec
from psrpc.store import limited
from psrpc.store.disk.spill import DiskError
from psrpc.store.tables import Tables
from psrpc.transport import registry
from psrpc.transport.dialer import Dialer
from psrpc.transport.lane import Lane, tapped
from psrpc.transport.security import Security
from psrpc.transport.settings import Settings
from psrpc.transport.spin import BusyPoll
from psrpc.v1 import common_pb2, server_pb2
from psrpc.v1.scheduler_pb2 import ViewChange

_RECHECK_S = 0.05
_ACTIVE_S = 2.0
"""A client that waits for an answer probes several times in this long."""
_prepared: set[bytes] = set()

log = logging.getLogger(__name__)


async def prepare(definition: common_pb2.TableSpec) -> None:
    """Compile a table's kernels off the loop, once for its kind."""
    if (kind := kind_of(definition)) in _prepared:
        return
    spec = TableSpec.from_proto(definition)
    if spec.codec:
        await asyncio.to_thread(RowCodec, spec.codec, spec.dim, spec.dtype)
    await asyncio.to_thread(keys.prepare, spec.dtype)
    await asyncio.to_thread(limited.prepare, spec)
    await asyncio.to_thread(jit.prepare, validation.inspect, tally)
    if len(_prepared) >= MAX_TABLES:
        _prepared.clear()
    _prepared.add(kind)


def _crash() -> NoReturn:
    """Bad input never raises. After anything else a push may be recorded but not applied, so this copy must go."""
    if isinstance(error := sys.exception(), DiskError):
        log.critical("%s; this server stops, so that its replicas take over", error)
    else:
        log.critical("failed halfway through a change, and must stop", exc_info=True)
    os._exit(1)


class Host:
    def __init__(
        self, me: common_pb2.Member, scheduler: str, security: Security, settings: Settings, stores: Tables
    ) -> None:
        self.me = me
        self.meter = Meter()
        self.node = Node(me, settings.resend, self.meter, stores)
        self.checkpoint_roots: list[str] = []
        self.finished_moves: list[common_pb2.Chain] = []
        """Replaced, never changed, so that the heartbeat's thread can read it."""
        self.on_move_finished: Callable[[], None] = lambda: None
        self.ran_s = time.monotonic()
        """When the loop last showed that it runs."""
        self.mute_links = MuteLinks(self.node.outbox)
        self.session = OwnSession(security, settings)
        self.changes = loop.Changes()
        """Notified after each view, and at each `wake`."""
        self._settings = settings
        self._lanes: dict[Inbox, Lane] = {}
        self._heard_s: dict[Lane, float] = {}
        self._dialer = Dialer(self, registry.AUTO, security, settings.drop_percent)
        self._alarm = loop.Alarm(self._tick)
        self._busy_poll = BusyPoll()

    async def set_view(self, view: common_pb2.View, changes: Sequence[ViewChange] = ()) -> None:
        """`changes`, if given, lead from the last view to this one."""
        node = self.node
        tables = [table for change in changes for table in change.tables] if changes else view.tables
        for definition in tables:
            if definition.id not in node.replica.tables:
                await prepare(definition.spec)
        self.meter.set_view(view, changes)
        node.set_view(view, time.monotonic(), changes)
        self.session.set_view(node.view)
        self._dialer.set_peers(member for member in node.view.servers if member.id in node.outbox.links)
        self._close_broken()
        self._report_moves()
        self.wake()

    def wake(self) -> None:
        """The node was changed, or has committed something, outside a request."""
        self._tick()
        self.changes.notify()

    def on_disk(self) -> None:
        """The store has work that waited for the disk, or for the end of a request."""
        started_s = time.monotonic()
        self.wake()
        self._close_broken()
        self.ran_s = now_s = time.monotonic()
        self.meter.disk_s += now_s - started_s

    def on_scheduler(self, is_answering: bool) -> None:
        self.node.heed_ceilings(is_answering, time.monotonic())
        self._tick()

    async def until(self, condition: Callable[[], object]) -> None:
        """For a condition that a request may make true. Requests notify nobody, so it looks again now and then."""
        while not condition():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.changes.until(condition), _RECHECK_S)

    async def serve(self, lane: Lane, peer: str) -> None:
        """Serve one stream to its end. It raises the Error that ended it, if any."""
        inbox = self.node.open_inbox(lane.send, lane.reserve, lane.read_only)
        self._lanes[inbox], outbox, alarm = lane, self.node.outbox, self._alarm

        def receive(request: server_pb2.ExchangeRequest, payload: memoryview) -> None:
            started_s = time.monotonic()
            try:
                inbox.receive(request, payload, started_s)
            except Exception:
                _crash()
            now_s = time.monotonic()
            self.ran_s = self._heard_s[lane] = now_s
            self.meter.served(request, payload, started_s, now_s)
            if inbox.broken:
                raise inbox.broken
            if outbox.due_s < alarm.due_s:
                alarm.set(outbox.due_s)
            self._busy_poll.renew(now_s)

        log.info("a %s lane from %s opened", lane.name, peer)
        try:
            await lane.run(tapped(receive, peer, self._settings.drop_percent))
        except Error as error:
            log.warning("ended the stream from %s: %s", peer, error)
            raise
        finally:
            log.info("a %s lane from %s closed", lane.name, peer)
            del self._lanes[inbox]
            self._heard_s.pop(lane, None)
            self.node.close_inbox(inbox)

    def active_streams(self) -> int:
        lately_s = time.monotonic() - _ACTIVE_S
        return sum(heard_s > lately_s for heard_s in self._heard_s.values())

    async def client(self) -> Driver:
        """A session of this server's own, for work that spans servers."""
        return await self.session.driver()

    async def close(self) -> None:
        for lane in list(self._lanes.values()):
            lane.close()
        await self._dialer.close()
        self.node.replica.drop_tables()  # The process may go on to another cluster.

    def on_lane(self, peer: int, send: Send | None, reserve: Reserve | None = None) -> None:
        self.node.outbox.connect(peer, send, time.monotonic(), reserve)
        self._tick()

    def on_response(self, peer: int, response: server_pb2.ExchangeResponse, payload: memoryview) -> None:
        now_s = self.ran_s = time.monotonic()
        self.mute_links.answered.add(peer)
        try:
            self.node.outbox.receive(peer, response, payload, now_s)
            if self.node.moves:
                self.node.advance_moves(now_s)
                self._report_moves()
        except Exception:
            _crash()
        self._tick()

    def on_refusal(self, error: Error) -> None:
        log.error("cannot replicate: %s", error)

    def _close_broken(self) -> None:
        for inbox, lane in self._lanes.items():
            if inbox.broken:
                lane.close(inbox.broken)

    def _report_moves(self) -> None:
        if (finished := self.node.finished_moves()) != self.finished_moves:
            self.finished_moves = finished
            self.on_move_finished()

    def _tick(self) -> None:
        try:
            self._alarm.set(self.node.tick(time.monotonic()))
        except Exception:
            _crash()
