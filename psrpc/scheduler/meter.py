"""The scheduler's running totals: failures of servers, and ranks' time in barriers."""

import contextlib
import logging
import time
from collections.abc import Iterator

from psrpc.observe.metrics import Stopwatch
from psrpc.protocol.cluster.membership import LIVE
from psrpc.protocol.wire.shards import from_bitmap
from psrpc.v1 import common_pb2, load_pb2
from psrpc.v1.scheduler_pb2 import ViewChange

log = logging.getLogger(__name__)


class Meter:
    def __init__(self, view: common_pb2.View) -> None:
        self.failures = 0
        self.failovers = 0
        self._view = view
        self._live: set[int] = set()
        self._heads: dict[int, int] = {}
        self._draining: set[int] = set()
        self._barriers = {session.id: Stopwatch() for session in view.sessions if not session.of_server}
        self.notice_changes()

    def notice(self, change: ViewChange) -> None:
        if change.HasField("head"):
            self.notice_changes()
        for session in change.sessions:
            if not session.of_server:
                log.info("session %d opened", session.id)
                self._barriers[session.id] = Stopwatch()
        for removed in change.removed:
            if self._barriers.pop(removed, None):
                log.info("session %d ended", removed)

    def notice_changes(self) -> None:
        """To servers and chains."""
        view = self._view
        live = {member.id for member in view.servers if member.state == LIVE}
        heads: dict[int, int] = {}
        for chain in view.chains:
            heads[chain.servers[0]] = heads.get(chain.servers[0], 0) + from_bitmap(chain.shards).bit_count()
        # A drain ends with its server leaving, but only once it heads nothing.
        self.failures += sum(m not in self._draining or m in self._heads for m in self._live - live)
        if view.tables:
            self.failovers += sum(
                m not in live and heads.get(m, 0) < count for m, count in self._heads.items()
            )
        self._live, self._heads = live, heads
        self._draining = {member.id for member in view.servers if member.draining}

    @contextlib.contextmanager
    def in_barrier(self, session: int) -> Iterator[None]:
        watch = self._barriers.get(session) or Stopwatch()
        watch.start(time.monotonic())
        try:
            yield
        finally:
            watch.stop(time.monotonic())

    def ranks(self) -> list[load_pb2.RankLoad]:
        """With only the time waited in barriers."""
        groups, never = {group.id: group.name for group in self._view.groups}, Stopwatch()
        ranks = [
            load_pb2.RankLoad(
                session=session.id,
                group=groups[session.group],
                rank=session.rank,
                waited_s=self._barriers.get(session.id, never).read(),
            )
            for session in self._view.sessions
            if session.group in groups
        ]
        return sorted(ranks, key=lambda rank: (rank.group, rank.rank))
