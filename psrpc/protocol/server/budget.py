"""Whether a server has the room for a write: under --max-memory and --max-disk, and from the system.

Only a head refuses. It keeps its shards within their share of every limit along the chain (see wire/capacity.py).
A replica must repeat what its head has ordered. So each server maps memory ahead of need, and when the system
refuses that, a replica says so in its acks while it still has room for what is on the way.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from psrpc.errors import ResourceExhaustedError
from psrpc.kernels.columns import CLOCKED
from psrpc.kernels.memory import check_headroom
from psrpc.protocol.server.replica import Replica, Warnings
from psrpc.protocol.server.rounds import most_bytes
from psrpc.protocol.wire import capacity, failures
from psrpc.protocol.wire.columns import Columns
from psrpc.protocol.wire.operation import LOAD, PUSH, Operation
from psrpc.protocol.wire.shard_map import Duties
from psrpc.spec import empty_bytes, rows_bytes
from psrpc.v1 import common_pb2, server_pb2

LEAST_QUEUE_BYTES = 2**26
"""Writes to stored rows may wait in this much memory, however full the share is."""
RESTORE_MARGIN = 0.02
"""Of a share, for loads alone: another cluster groups the shards otherwise, and not quite as evenly."""
CHECK_BYTES = 2**24
"""After this much has arrived, the system is asked again whether it has memory left."""


@dataclass
class _Limit:
    """What is left of a head's share, in one of `capacity.MEASURES`."""

    is_resident: bool
    counts_waiting: bool
    """Not on a server that spills, where writes that wait take their room from the rows in use."""
    cause: str
    row_room: float
    """Beside its rows alone."""
    room: float
    """Beside all that it holds."""
    queue_room: float


class Budget:
    def __init__(
        self, me: common_pb2.Member, replica: Replica, queued: Callable[[], tuple[int, int]]
    ) -> None:
        """`queued` gives the bytes of this head's unacknowledged entries, and of all unanswered batches."""
        self.shortage: list[server_pb2.Result] = []
        """What the system has refused this server, if anything."""
        self.warnings = Warnings()
        """The same from the rest of the chain, by its last ack."""
        self.check_system: Callable[[int], None] = check_headroom
        """Raises unless this many more bytes can be had."""
        self.queue_room = math.inf
        self._me, self._replica, self._queued = me, replica, queued
        self._short_table = self._unchecked = 0
        self._new_rows = Counter[int]()
        self._counted_for: int | None = None
        self._view, self._duties = common_pb2.View(), Duties(0, 0, 0, 0, 0, {})
        self._spent, self._room = 0, math.inf
        self._limits: list[_Limit] = []

    def set_view(
        self, view: common_pb2.View, duties: Duties, changed: Iterable[int], may_have_freed: bool
    ) -> None:
        """Call when the chains or these tables have changed."""
        self._view, self._duties = view, duties
        if may_have_freed:
            self._counted_for = None
            self.warnings.clear()
        else:
            self._spent += sum(
                empty_bytes(self._replica.tables[table].spec, view.shards) for table in changed
            )

    def surely_fits(self, writes: Columns) -> bool:
        """Reserve for a head's batch, and charge the most that it can take. If False, `recount` and `take` decide."""
        growth = self._reserve(writes)
        if self._counted_for != self._limit():
            return False
        # Twice, since an index may be emptier than rows_bytes has it.
        self._spent += 2 * growth
        if self._duties.forwarded or writes.flags & CLOCKED:
            self._spent += self._queue_bytes(writes.flags, writes.nbytes, len(writes.keys) // 8, len(writes))
        return self._spent <= (self._room if growth else self.queue_room)

    def recount(self) -> None:
        """Add up what the shards that this server heads hold."""
        duties, tables = self._duties, self._replica.tables
        self._counted_for, self._spent, self._limits = self._limit(), 0, []
        self._new_rows.clear()
        shares, specs = [], [table.spec for table in tables.values()]
        any_spills = any(member.spills for member in [self._me, *self._view.servers])
        for is_resident in capacity.MEASURES if any_spills else capacity.MEASURES[:1]:
            by_head = capacity.shares(self._view, specs, {duties.member: self._me}, is_resident)
            share, server = by_head[duties.member]
            flag, limit = capacity.flag_of(server, is_resident)
            cause = f"server {server.name} would pass its {flag} of {limit} bytes"
            for result in self.shortage or self.warnings:
                share, cause = 0, result.failure.message
            if share < math.inf:
                shares.append((is_resident, not server.spills, cause, share))
        rows, spare, held = Counter[bool](), 0, 0
        for table_id, table in tables.items() if shares else ():
            round_bytes, keys = table.rounds.measure(duties.headed)
            self._new_rows[table_id] = promised = table.store.missing(keys)
            for is_resident, *_ in shares:
                rows[is_resident] += table.store.counted_bytes(table.flags(duties.headed), is_resident)
                rows[is_resident] += rows_bytes(
                    table.spec, promised, promised * (table.spec.admit_after > 1), is_resident
                )
            spare, held = spare + table.store.spare_bytes, held + round_bytes
        unacknowledged, unanswered = self._queued()
        for is_resident, counts_waiting, cause, share in shares:
            row_room = share - rows[is_resident]
            left = row_room - spare * duties.headed.bit_count() / duties.held.bit_count()
            room = left - share * RESTORE_MARGIN - counts_waiting * (held + max(unacknowledged, unanswered))
            queue_room = max(left, LEAST_QUEUE_BYTES) - held - unacknowledged
            self._limits.append(_Limit(is_resident, counts_waiting, cause, row_room, room, queue_room))
        self._find_least()

    def take(self, write: Operation) -> Operation:
        """Charge one write of the batch that `recount` preceded, or raise."""
        if write.values is None:  # Deletes and the ticks of clocks always pass.
            return write
        table = self._replica.tables[write.table]
        spec, store = table.spec, table.store
        if write.kind == LOAD and write.detail.candidates:
            rows, candidates = 0, table.stores()[0].missing(write.keys)
        else:
            rows = store.missing(write.keys)
            candidates = rows * (write.kind == PUSH and spec.admit_after > 1)
        is_held = spec.consistency == "sync" and write.clock is not None
        queued = self._queue_bytes(CLOCKED * is_held, write.nbytes, len(write.keys), 1)
        is_fresh = self._new_rows[write.table] + rows > store.deleted_rows
        growths = [(limit, rows_bytes(spec, rows, candidates, limit.is_resident)) for limit in self._limits]
        for limit, growth in growths:
            # A load is judged by its rows alone, so what fitted once fits again, in batches of any size.
            waiting = limit.counts_waiting * (self._spent + queued)
            is_crowded = write.kind != LOAD and is_fresh and growth + waiting > limit.room
            if growth and (is_crowded or growth > limit.row_room):
                raise ResourceExhaustedError(
                    f"{limit.cause}, so it takes no new rows; delete rows, add a server or give it more room"
                )
            if write.kind != LOAD and queued and self._spent + queued > limit.queue_room:
                raise ResourceExhaustedError(
                    f"{limit.cause} with the writes that wait for a sync round or a replica; "
                    "push less at a time, add a server or give it more memory"
                )
        self._new_rows[write.table] += rows
        self._spent += queued
        for limit, growth in growths:
            limit.row_room -= growth
            limit.room -= growth * is_fresh
            limit.queue_room -= growth * is_fresh
        self._find_least()
        return write

    def make_room(self, entry: Columns) -> bool:
        """Reserve for a replica's entry, if need be from the headroom. False if it must wait."""
        try:
            if self._reserve(entry) and self.shortage:
                self._map(entry, False)
        except ResourceExhaustedError:
            return False
        return True

    def _find_least(self) -> None:
        self._room = min((min(limit.row_room, limit.room) for limit in self._limits), default=math.inf)
        self.queue_room = min((limit.queue_room for limit in self._limits), default=math.inf)

    def _reserve(self, writes: Columns) -> int:
        """Returns the most that new rows add."""
        growth, lacks_mappings = (stores := self._replica.stores).find(writes)
        self._unchecked += growth + writes.nbytes
        if stores.spills and (refusal := stores.shortage()):
            cause = ResourceExhaustedError(f"server {self._me.name} has no room on disk ({refusal})")
            self.shortage = [failures.refusal(0, cause)]
        elif lacks_mappings or self.shortage or self._unchecked > CHECK_BYTES:
            self._unchecked, self.shortage = 0, []
            try:
                # Closing a round takes up to as much again as it holds.
                self.check_system(sum(table.rounds.nbytes for table in self._replica.tables.values()))
                self._map(writes if lacks_mappings else Columns.of([]), True)
            except ResourceExhaustedError as error:
                cause = ResourceExhaustedError(f"server {self._me.name} is out of memory ({error})")
                self.shortage = [failures.refusal(0, cause)]
        return growth

    def _map(self, writes: Columns, is_ahead: bool) -> None:
        tables, counts = self._replica.tables, Counter({self._short_table: 0} if is_ahead else {})
        for write in writes.operations():
            if write.values is not None and write.table in tables:
                counts[write.table] += tables[write.table].store.missing(write.keys)
        for table_id in counts.keys() & tables.keys():
            try:
                tables[table_id].reserve(counts[table_id], is_ahead)
            except ResourceExhaustedError:
                self._short_table = table_id  # The shortage lasts until this one has its room.
                raise

    def _limit(self) -> int:
        return -1 if self.shortage or self.warnings else self._me.max_memory_bytes

    def _queue_bytes(self, flags: int, nbytes: int, keys: int, operations: int) -> int:
        """The most that writes take while they wait for the chain and for their round."""
        held = most_bytes(nbytes, keys, operations) if flags & CLOCKED else 0
        return held + nbytes if self._duties.forwarded else held
