"""The scheduler's running totals: failures of servers, and ranks' time in barriers."""

import contextlib
import logging
import time
from collections.abc import Iterator

from psrpc.observe.metrics import Stopwatch
from psrpc.protocol.cluster.membership import LIVE
from psrpc.protocol.wire.shards import from_bitmap
from psrpc.scheduler.state import State
from psrpc.v1 import common_pb2, load_pb2

log = logging.getLogger(__name__)


class Meter:
    def __init__(self, view: common_pb2.View) -> None:
        self.failures = 0
        self.failovers = 0
        self._view = view
        self._live: set[int] = set()
        self._heads: dict[int, int] = {}
        self._draining: set[int] = set()
        self._sessions: set[int] = set()
        self._barriers: dict[int, Stopwatch] = {}

    async def run(self, state: State) -> None:
        while True:
            version = self._view.version
            self.notice_changes()
            await state.until(lambda version=version: self._view.version != version)  # type: ignore[misc]

    def notice_changes(self) -> None:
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
        sessions = {session.id for session in view.sessions}
        for session in sorted(sessions ^ self._sessions):
            log.info("session %d %s", session, "opened" if session in sessions else "ended")
            self._barriers.pop(session, None)
        self._sessions = sessions

    @contextlib.contextmanager
    def in_barrier(self, session: int) -> Iterator[None]:
        watch = self._barriers.setdefault(session, Stopwatch()) if session in self._sessions else Stopwatch()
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
