"""What a server does unasked: evict and expire rows as a head, and free the memory of shards that have left.

Only the head chooses which keys go. It orders their deletion like any other change, so the chain repeats it.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from psrpc.protocol.server.replica import Entry, Replica
from psrpc.protocol.server.table_replica import TableReplica
from psrpc.protocol.wire.columns import Columns
from psrpc.protocol.wire.operation import DELETE, NO_DETAIL, NO_KEYS, Array, Operation
from psrpc.protocol.wire.shard_map import Duties
from psrpc.protocol.wire.shards import Shards, each_shard, to_flags
from psrpc.store.ages import AgedStore
from psrpc.store.limited import LimitedStore
from psrpc.v1 import server_pb2 as pb

LEAST_CANDIDATES = 2**20
EVICTIONS_AT_ONCE = 2**15
SWEEPS_PER_EXPIRY = 8
SHORTEST_SWEEP_S = 0.05
REST_S = 0.002
"""Between steps of a long task, so that requests are served."""
LONGEST_REST_S = 10.0
"""A shard's time reaches the replicas at least this often, which limits what a new head misses of it."""


@lru_cache(maxsize=1024)
def share(limit: int, shards: Shards, count: int) -> int:
    """Some shards' part of a table's limit. The parts of all `count` shards add up to exactly the limit."""
    return sum((shard + 1) * limit // count - shard * limit // count for shard in each_shard(shards))


@dataclass
class _Tended:
    id: int
    table: TableReplica
    store: LimitedStore
    due_s: float = -math.inf
    is_in_flight: bool = False

    def committed(self) -> None:
        self.is_in_flight = False


class Eviction:
    def __init__(self, replica: Replica, order: Callable[[Entry, float], None]) -> None:
        self.tables: dict[int, _Tended] = {}
        """Those with limits. While one is being restored, its time stands still and no row goes."""
        self._replica = replica
        self._order = order
        self._head = 0
        self._headed: Shards = 0
        self._shards: Shards = 0  # Those headed that may be changed now.
        self._held: Shards = 0
        self._reading_ns = 0
        self._untidy: list[int] = []
        self._tidy_s = -math.inf

    @property
    def has_work(self) -> bool:
        return bool(self.tables or self._untidy)

    def set_duties(self, duties: Duties) -> None:
        """Call once the replica has the new view."""
        shards = duties.headed & ~duties.paused
        self.tables = {
            table_id: self.tables.get(table_id) or _Tended(table_id, table, table.limited)
            for table_id, table in self._replica.tables.items()
            if table.limited and not table.restoring
        }
        if (shards, duties.headed) != (self._shards, self._headed):
            for tended in self.tables.values():
                tended.due_s = -math.inf
        if duties.held != self._held:
            self._untidy = list(self._replica.tables)
        self._head, self._headed, self._shards, self._held = duties.member, duties.headed, shards, duties.held

    def date(self, entry: Entry, now_s: float) -> list[int]:
        """Put the time on an entry's changes to tables with limits. Returns those that it may make larger."""
        columns, details = entry.columns, {}
        growing: dict[int, bool] = {}
        for position, (table, kind, *_) in enumerate(columns.each_header()):
            if table in self.tables:
                # The time holds for the table's later operations too, unless they could name another.
                if table not in growing or position in columns.details:
                    details[position] = detail = pb.Operation()
                    detail.CopyFrom(columns.details.get(position, NO_DETAIL))
                    detail.time.head, detail.time.ns = self._head, self._read_clock(now_s)
                growing[table] = growing.get(table, False) or kind != DELETE
        if details:
            entry.columns = columns.with_details(details)
        return [table for table, may_grow in growing.items() if may_grow]

    def evict(self, table_id: int, now_s: float) -> None:
        """Bring the shards that this server heads within their share of a table's limits."""
        tended = self.tables[table_id]
        chosen = tended.table.flags(self._shards)
        for store, over in _excesses(tended.store, self._headed):
            if over <= 0:
                continue
            for excess in range(min(over, store.size(chosen)), 0, -EVICTIONS_AT_ONCE):
                times_ns = tended.store.times.at(self._head, self._read_clock(now_s))
                keys = store.coldest(chosen, times_ns, min(excess, EVICTIONS_AT_ONCE))
                tended.store.evicted += len(keys) if store is tended.store else 0
                self._order(self._deletion(tended, keys), now_s)

    def tick(self, now_s: float) -> float:
        """Take the steps that are due, and return when to call again. Call after an ack, too."""
        if self._untidy and self._tidy_s <= now_s:
            self._tidy(now_s)
        due_s = self._tidy_s if self._untidy else math.inf
        for tended in self.tables.values() if self._shards else ():
            # One step at a time, so that none pile up behind a replica that does not answer.
            if tended.due_s <= now_s and not tended.is_in_flight:
                self._tend(tended, now_s)
            if not tended.is_in_flight:
                due_s = min(due_s, tended.due_s)
        return due_s

    def _tidy(self, now_s: float) -> None:
        for _ in range(min(len(self._untidy), 8)):
            if (table := self._replica.tables.get(self._untidy[-1])) and table.store.tidy():
                break
            self._untidy.pop()
        self._tidy_s = now_s + REST_S

    def _tend(self, tended: _Tended, now_s: float) -> None:
        """Expire the next rows, and tell the replicas the time."""
        store, chosen = tended.store, tended.table.flags(self._shards)
        stores = [each for each in (store.candidates, store) if each and each.size(chosen)]
        keys, rest_s = [NO_KEYS], LONGEST_REST_S
        if expiry_s := store.spec.expire_after_s:
            times_ns = store.times.at(self._head, self._read_clock(now_s))
            for each in stores:
                keys.append(each.sweep(chosen, times_ns, int(expiry_s * 1e9)))
                store.expired += len(keys[-1]) if each is store else 0
            steps = max((each.sweep_steps for each in stores), default=1)
            rest_s = max(expiry_s / SWEEPS_PER_EXPIRY, SHORTEST_SWEEP_S) / steps
        tended.due_s = now_s + min(max(rest_s, REST_S), LONGEST_REST_S)
        if stores:
            entry = self._deletion(tended, np.concatenate(keys))
            tended.is_in_flight, entry.on_commit = True, tended.committed
            self._order(entry, now_s)
            self.evict(tended.id, now_s)  # A server's share changes with its shards.

    def _deletion(self, tended: _Tended, keys: Array) -> Entry:
        return Entry(self._shards, Columns.of([Operation(tended.id, DELETE, keys)]))

    def _read_clock(self, now_s: float) -> int:
        """No two readings are equal, so a later write is always the warmer."""
        self._reading_ns = max(self._reading_ns + 1, int(now_s * 1e9))
        return self._reading_ns


def _excesses(store: LimitedStore, shards: Shards) -> Iterator[tuple[AgedStore, int]]:
    """How far the rows, and then the candidates, are over these shards' share."""
    count, max_rows = len(store.rates), store.spec.max_rows
    chosen = to_flags(shards, count)
    if max_rows:
        yield store, store.size(chosen) - share(max_rows, shards, count)
    if store.candidates:
        limit = max(share(max(max_rows or 0, LEAST_CANDIDATES), shards, count), store.size(chosen))
        yield store.candidates, store.candidates.size(chosen) - limit
