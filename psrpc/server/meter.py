"""A server's running totals. They are always kept, since `psrpc status` reads them too."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros

from psrpc.kernels.columns import HEADER, HEADER_BYTES, count_of, header_of, slot_of
from psrpc.kernels.jit import Array, kernel
from psrpc.kernels.memory import pointer
from psrpc.kernels.span import IN, OUT, Span
from psrpc.observe import trace
from psrpc.observe.metrics import Buckets, Histogram, Stopwatch
from psrpc.protocol.cluster.changes import find
from psrpc.protocol.server.observer import Observer
from psrpc.protocol.wire.columns import Columns
from psrpc.protocol.wire.operation import ASSIGN, DELETE, LOAD, PULL, PUSH, READS
from psrpc.spec import TableSpec
from psrpc.v1 import common_pb2, load_pb2, server_pb2
from psrpc.v1.scheduler_pb2 import ViewChange

_MAX_UNCOUNTED = 64
_STALENESS = (0, *(2**power for power in range(11)))
# A table's totals. The last are the counts of a histogram, which has a bucket for values past its bounds too.
_KEYS_PUSHED, _BYTES_PUSHED, _KEYS_PULLED, _PUSHES, _STALENESS_SUM, _BUCKETS = range(6)
_LAST_BUCKET = len(_STALENESS)
_TOTALS = _BUCKETS + _LAST_BUCKET + 1


@kernel(IN, IN, OUT, OUT)
def tally(headers: Span, ids: Span, totals: Span, seen: Span) -> bool:
    """Add a batch to its tables' totals. Returns whether it has a push.

    `seen` has a number for each table: 0 until this session has pulled from it, and then 1 + the pushes that the
    session knows of. Those are the pushes before its last pull, and its own pushes since.
    """
    has_push, last = False, pointer(seen.address, np.int64)
    for position in range(count_of(headers)):
        table, kind, _, count, width = header_of(headers, position)
        slot = slot_of(ids.address, ids.size // 8, table)
        total = pointer(totals.address + 8 * _TOTALS * slot, np.int64)
        if slot >= 0 and kind == PULL:
            total[_KEYS_PULLED] += count
            last[slot] = total[_PUSHES] + 1
        elif slot >= 0 and kind in (PUSH, ASSIGN, DELETE, LOAD):
            total[_KEYS_PUSHED] += count
            total[_BYTES_PUSHED] += count * (8 + width)
            has_push |= kind == PUSH
            if kind == PUSH and count:
                total[_PUSHES] += 1
                if last[slot]:
                    others = total[_PUSHES] - last[slot]
                    total[_STALENESS_SUM] += others
                    bucket = min(65 - leading_zeros(others - 1), _LAST_BUCKET) if others else 0
                    total[_BUCKETS + bucket] += 1
                    last[slot] += 1
    return has_push


class TableLoad(NamedTuple):
    name: str
    keys_pushed: int
    bytes_pushed: int
    keys_pulled: int
    bytes_pulled: int
    staleness: Buckets | None

    def add_to(self, load: load_pb2.ServerLoad) -> None:
        load.keys_pushed += self.keys_pushed
        load.keys_pulled += self.keys_pulled
        load.bytes_moved += self.bytes_pushed + self.bytes_pulled


@dataclass(slots=True)
class SessionLoad:
    group: str
    rank: int
    pushes: int = 0
    waited: Stopwatch = field(default_factory=Stopwatch)
    seen: Array | None = None
    """See `tally`."""


class Meter(Observer):
    def __init__(self) -> None:
        self.sessions: dict[int, SessionLoad] = {}
        self.seconds = Histogram()
        self.disk_s = 0.0
        """Spent on evicting rows, and on batches once their rows had been read."""
        self._specs: dict[int, TableSpec] = {}
        self._ids: Array = np.zeros(0, np.int64)
        self._totals: Array = np.zeros((0, _TOTALS), np.int64)
        self._dropped = load_pb2.ServerLoad()
        self._started_s = time.monotonic()
        self._version = 0
        self._uncounted: list[tuple[int, bytes]] = []

    def set_view(self, view: common_pb2.View, changes: Sequence[ViewChange] = ()) -> None:
        """Call before the node hears of it."""
        if view.version <= self._version:
            return
        self._version = view.version
        self._catch_up()
        opened = [session for change in changes for session in change.sessions] if changes else view.sessions
        removed = {at for change in changes for at in change.removed}
        for session in opened:
            if session.id not in self.sessions:
                group = find(view.groups, session.group)
                self.sessions[session.id] = SessionLoad(group.name if group else "", session.rank)
        for at in removed if changes else self.sessions.keys() - {session.id for session in opened}:
            self.sessions.pop(at, None)
        if (
            not changes
            or any(change.tables for change in changes)
            or any(at in self._specs for at in removed)
        ):
            self._set_tables(view)

    def _set_tables(self, view: common_pb2.View) -> None:
        tables = {table.id: table for table in view.tables}
        if tables.keys() == self._specs.keys():
            return
        ids = np.array(sorted(tables), np.int64)
        is_kept, was_known = np.isin(self._ids, ids), np.isin(ids, self._ids)
        for slot in np.flatnonzero(~is_kept).tolist():
            self._table(slot).add_to(self._dropped)

        def moved(by_table: Array) -> Array:
            new = np.zeros((len(ids), *by_table.shape[1:]), np.int64)
            new[was_known] = by_table[is_kept]
            return new

        self._specs = {
            at: self._specs.get(at) or TableSpec.from_proto(table.spec) for at, table in tables.items()
        }
        self._ids, self._totals = ids, moved(self._totals)
        for session in self.sessions.values():
            session.seen = None if session.seen is None else moved(session.seen)

    def served(
        self, request: server_pb2.ExchangeRequest, payload: memoryview, started_s: float, now_s: float
    ) -> None:
        self.seconds.add(now_s - started_s)
        if trace.is_on and (operations := _kinds_and_counts(request.batch, payload)):
            name = "lookup" if all(kind in READS for kind, _ in operations) else "apply"
            keys = sum(count for _, count in operations)
            trace.add(name, started_s, now_s, keys=keys, replica=request.batch.HasField("stamp"))

    def count(self, session: int, columns: Columns) -> None:
        self._uncounted.append((session, columns.headers))
        if len(self._uncounted) == _MAX_UNCOUNTED:  # One at a time, on cold caches, costs more.
            self._catch_up()

    def tables(self) -> list[TableLoad]:
        self._catch_up()
        return [self._table(slot) for slot in range(len(self._ids))]

    def hold(self, session: int) -> None:
        if client := self.sessions.get(session):
            client.waited.start(time.monotonic())

    def release(self, session: int) -> None:
        now_s = time.monotonic()
        if (client := self.sessions.get(session)) and (since_s := client.waited.stop(now_s)):
            trace.add("wait", since_s, now_s, overlaps=True, cause="round", rank=client.rank)

    def load(self) -> load_pb2.ServerLoad:
        load = load_pb2.ServerLoad(
            uptime_s=time.monotonic() - self._started_s, busy_s=self.seconds.read().total + self.disk_s
        )
        load.MergeFrom(self._dropped)
        for table in self.tables():
            table.add_to(load)
        return load

    def ranks(self) -> list[load_pb2.RankLoad]:
        self._catch_up()
        return [
            load_pb2.RankLoad(
                session=number, group=s.group, rank=s.rank, pushes=s.pushes, waited_s=s.waited.read()
            )
            for number, s in self.sessions.items()
            if s.group
        ]

    def _catch_up(self) -> None:
        for session, headers in self._uncounted:
            if client := self.sessions.get(session):
                if client.seen is None:
                    client.seen = np.zeros_like(self._ids)
                client.pushes += tally.run(headers, self._ids, self._totals, client.seen)
        self._uncounted.clear()

    def _table(self, slot: int) -> TableLoad:
        spec, totals = self._specs[int(self._ids[slot])], self._totals[slot].tolist()
        staleness = None
        if spec.consistency != "sync":
            staleness = Buckets(_STALENESS, list(accumulate(totals[_BUCKETS:])), totals[_STALENESS_SUM])
        keys, nbytes, pulled = totals[_KEYS_PUSHED], totals[_BYTES_PUSHED], totals[_KEYS_PULLED]
        return TableLoad(spec.name, keys, nbytes, pulled, pulled * (8 + spec.row_bytes), staleness)


def _kinds_and_counts(batch: server_pb2.Batch, payload: memoryview) -> list[tuple[int, int]]:
    if not batch.columns:
        return [(operation.kind, operation.count) for operation in batch.operations]
    size = min(batch.columns, len(payload) // HEADER_BYTES) * HEADER_BYTES
    return [(kind, count) for _, kind, _, count, *_ in HEADER.iter_unpack(payload[:size])]
