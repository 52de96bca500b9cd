"""What a server checks before a batch may touch a table. A kernel finds the faults, and Python makes the errors."""

from collections.abc import Callable, Iterable

import numpy as np

from psrpc.errors import Error, InvalidArgumentError
from psrpc.kernels.columns import (
    CLOCKED,
    ENCODED,
    PARTIAL,
    carried,
    count_of,
    header_of,
    padded,
    slot_of,
)
from psrpc.kernels.hashing import shard_of
from psrpc.kernels.jit import INT, helper, kernel
from psrpc.kernels.keys import are_finite
from psrpc.kernels.memory import pointer
from psrpc.kernels.span import IN, OUT, Span
from psrpc.protocol.server.replica import Replica, Session
from psrpc.protocol.server.table_replica import TableReplica
from psrpc.protocol.wire import failures, refusals
from psrpc.protocol.wire.columns import Columns
from psrpc.protocol.wire.failures import ProtocolError
from psrpc.protocol.wire.operation import (
    ASSIGN,
    INSTALL,
    LOAD,
    MAX_BATCH_BYTES,
    MAX_OPERATIONS,
    PULL,
    PUSH,
    READS,
    REFUSE,
    SCAN,
    SET_LR,
    WRITES,
    Operation,
)
from psrpc.protocol.wire.shards import Shards, every_shard, from_bitmap, to_flags
from psrpc.spec import LARGEST_FLOAT16
from psrpc.v1 import common_pb2
from psrpc.v1 import server_pb2 as pb

SCAN_KEYS = 2**20
_MAX_BITMAPS = 256

# What `inspect` finds in a batch: bit k for an operation of kind k, and these.
ANY_READ, ANY_WRITE = (sum(1 << kind for kind in kinds) for kinds in (READS, WRITES))
_UNKNOWN_KIND, _STRAY_KEY, _STRAY_CLOCK = 1 << 16, 1 << 17, 1 << 18
DROPPED = 1 << 19
DOUBTFUL = 1 << 20
"""A write that `decide` must look at."""
_FORBIDDEN = (_STRAY_CLOCK - 1) & ~(ANY_READ | ANY_WRITE)

# Its verdict on each write.
_SOUND, _NO_TABLE, _OUTSIDER, _NOT_PLAIN, _WRONG_WIDTH, _NOT_FINITE, _TOO_LARGE = range(7)
# Its rules for each table, after all the tables' ids.
_ROW_BYTES, _FLOAT_BYTES, _GROUP, _IS_CLOCKED, _IS_FLOAT16, _RULES = range(6)


@helper
def _fit_float16(address: int, count: int) -> bool:
    number, fit = pointer(address, np.float32), True
    for i in range(count):
        fit &= abs(number[i]) <= np.float32(LARGEST_FLOAT16)
    return fit


@kernel(IN, IN, IN, IN, IN, INT, OUT)
def inspect(
    headers: Span, keys: Span, values: Span, tables: Span, allowed: Span, group: int, verdicts: Span
) -> tuple[int, int, int]:
    """Returns what it found, the bytes that the batch holds once decoded, and those that its pulls ask for.

    `allowed` flags the batch's shards, unless it has them all. `group` is its sender's.
    """
    found, held, asked, value = 0, keys.size, 0, values.address
    key, is_allowed, is_within = pointer(keys.address, np.uint64), pointer(allowed.address, np.uint8), True
    for i in range(keys.size // 8 if allowed.size else 0):
        is_within &= is_allowed[shard_of(key[i], allowed.size)] != 0
    known = tables.size // (8 + 8 * _RULES)
    for position in range(count_of(headers)):
        table, kind, flags, count, width = header_of(headers, position)
        slot, verdict, bit = slot_of(tables.address, known, table), _SOUND, 1 << min(kind, 16)
        rules = pointer(tables.address + 8 * (known + _RULES * slot), np.int64)
        has_clock = flags & CLOCKED != 0 and slot >= 0 and group != 0 and rules[_GROUP] == group
        found |= bit | (_STRAY_CLOCK if flags & CLOCKED and not has_clock else 0)
        if slot < 0:
            found, verdict = found | DROPPED, _NO_TABLE
        elif kind == PULL:
            asked += padded(count * rules[_ROW_BYTES])
        elif rules[_IS_CLOCKED] and not has_clock and (kind == PUSH or rules[_GROUP]):
            verdict = _OUTSIDER
        elif flags & ENCODED or kind in (SET_LR, LOAD):
            verdict = _NOT_PLAIN
        elif count and width != (rules[_ROW_BYTES] if kind in (PUSH, ASSIGN) else 0):
            verdict = _WRONG_WIDTH
        elif rules[_FLOAT_BYTES] and not are_finite(value, count * width, rules[_FLOAT_BYTES]):
            verdict = _NOT_FINITE
        elif rules[_IS_FLOAT16] and kind == ASSIGN and not _fit_float16(value, count * width // 4):
            verdict = _TOO_LARGE
        held += carried(
            kind, count, max(width, rules[_ROW_BYTES]) if slot >= 0 and flags & ENCODED else width
        )
        held += 8 * SCAN_KEYS if kind == SCAN else 0
        found |= DOUBTFUL if verdict and bit & ANY_WRITE else 0
        pointer(verdicts.address, np.uint8)[position], value = verdict, value + carried(kind, count, width)
    return found | (0 if is_within else _STRAY_KEY), held, asked


class Validator:
    def __init__(self, replica: Replica, me: common_pb2.Member) -> None:
        self._replica, self._me = replica, me
        self._rules: dict[int, bytes] = {}
        self._verdicts = bytearray(MAX_OPERATIONS)
        self.set_view(common_pb2.View(), 0, ())

    def set_view(self, view: common_pb2.View, headed: Shards, changed: Iterable[int]) -> None:
        """Call when the chains or these tables have changed, once the replica has heard."""
        self._epoch, self._shard_count, self._headed = view.epoch, view.shards, headed
        self._bitmaps: dict[bytes, tuple[Shards, bytes]] = {}
        for table_id in changed:
            if table := self._replica.tables.get(table_id):
                spec, group = table.spec, table.group
                float_bytes = table.dtype.itemsize if spec.is_finite else 0
                rules = spec.row_bytes, float_bytes, group, spec.clocked, spec.storage == "float16"
                self._rules[table_id] = np.array(rules, np.int64).tobytes()
            else:
                self._rules.pop(table_id, None)
        ids = sorted(self._rules)
        self._tables = np.array(ids, np.int64).tobytes() + b"".join(map(self._rules.__getitem__, ids))
        # A replica repeats its head's decisions, so only sizes are checked.
        sizes = np.frombuffer(self._tables, np.int64).copy()
        sizes[len(ids) :].reshape(-1, _RULES)[:, _ROW_BYTES + 1 :] = 0
        self._sizes = sizes.tobytes()

    def check_batch(
        self, batch: pb.Batch, columns: Columns, session: Session | None
    ) -> tuple[Columns, Shards, int, int, int]:
        """Refuse what no correct client sends, and keep only the clocks of a table's own group.

        Returns the batch's columns and shards, then the results of `inspect`.
        """
        shards, allowed = self._bitmaps.get(batch.shards) or self._read_bitmap(batch.shards)
        group = session.group if session and columns.flags & CLOCKED else 0
        found, held, asked = inspect.run(
            columns.headers, columns.keys, columns.values, self._tables, allowed, group, self._verdicts
        )
        if found & (_FORBIDDEN | 1 << SCAN):
            _check_framing(columns, shards, found)
        if held > MAX_BATCH_BYTES or asked > MAX_BATCH_BYTES:
            raise ProtocolError(
                f"a batch carries or asks for over {MAX_BATCH_BYTES} bytes; send it in chunks"
            )
        if session and group:
            columns.rank, columns.workers = session.rank, self._replica.groups[group].size
        if found & _STRAY_CLOCK:
            operations = columns.operations()
            for operation in operations:
                table = self._replica.tables.get(operation.table)
                if not group or not table or table.group != group:
                    operation.clock = None
            columns = columns.replaced(operations)
        return columns, shards, found, held, asked

    def decide(self, writes: Columns, group: int) -> Columns:
        """Decode what is encoded, so that replicas never do, and refuse what is wrong."""
        inspect.run(writes.headers, writes.keys, writes.values, self._tables, b"", group, self._verdicts)
        verdicts = iter(self._verdicts)
        return self.screen(writes, lambda write: self._check(write, next(verdicts)))

    def screen(self, writes: Columns, check: Callable[[Operation], Operation]) -> Columns:
        """Replace each write by what `check` makes of it, or by a record of the error that it raises."""
        given, tables = writes.operations(), self._replica.tables
        operations = list(given)
        is_ragged = any(tables[write.table].spec.max_length for write in given if write.table in tables)
        for position, write in enumerate(given):
            try:
                operations[position] = check(write)
            except Error as error:
                # A ragged value lies in several tables, and a part of it would be a wrong value.
                if is_ragged:
                    return writes.replaced([_refusal(each, at, error) for at, each in enumerate(given)])
                operations[position] = _refusal(write, position, error)
        return writes if operations == given else writes.replaced(operations)

    def check_entry(self, columns: Columns) -> None:
        """A replica trusts its head's decisions, but kernels must never meet an array of the wrong size."""
        found = inspect.run(
            columns.headers, columns.keys, columns.values, self._sizes, b"", 0, self._verdicts
        )[0]
        if found & _UNKNOWN_KIND:
            raise ProtocolError("an entry has an operation of no known kind")
        if not found & (DOUBTFUL | 1 << INSTALL):
            return
        for operation in columns.operations():
            if table := self._replica.tables.get(operation.table):
                _check_width(operation, table, ProtocolError)
            states = operation.detail.state.tables if operation.kind == INSTALL else ()
            if any(len(state.rates) not in (1, self._shard_count) for state in states):
                raise ProtocolError("a copy must give one rate, or one per shard")
            if any(len(state.times) not in (0, 3, 3 * self._shard_count) for state in states):
                raise ProtocolError("a copy must give three times, three per shard, or none")

    def _read_bitmap(self, bitmap: bytes) -> tuple[Shards, bytes]:
        shards, count = from_bitmap(bitmap) or self._headed, self._shard_count
        if not shards or shards & ~self._headed:
            raise ProtocolError(
                f"server {self._me.name} does not head the batch's shards in epoch {self._epoch}"
            )
        if len(self._bitmaps) == _MAX_BITMAPS:
            self._bitmaps.clear()
        found = shards, b"" if shards == every_shard(count) else to_flags(shards, count).tobytes()
        return self._bitmaps.setdefault(bitmap, found) if len(bitmap) <= count else found

    def _check(self, operation: Operation, verdict: int) -> Operation:
        if verdict == _SOUND:
            return operation
        if verdict == _NO_TABLE:
            raise refusals.dropped_error(operation.table)
        spec = (table := self._replica.tables[operation.table]).spec
        if verdict == _OUTSIDER:
            raise refusals.outsider_error(spec.name, spec.consistency)
        if operation.flags & ENCODED:
            operation = _decoded(operation, table)
            values = operation.values
            if spec.is_finite and values is not None and not np.isfinite(values).all():
                verdict = _NOT_FINITE
        _check_width(operation, table, InvalidArgumentError)
        if operation.kind == SET_LR:
            refusals.check_lr(operation.detail.lr, spec.name, spec.optimizer is not None)
        if verdict == _NOT_FINITE:
            raise refusals.not_finite_error(spec.name)
        if verdict == _TOO_LARGE:
            raise refusals.too_large_error(spec.name)
        return operation


def _check_framing(columns: Columns, shards: Shards, found: int) -> None:
    for _, kind, *_ in columns.each_header():
        if kind not in READS and kind not in WRITES:
            raise ProtocolError(f"a client cannot send an operation of kind {kind}")
    if found & _STRAY_KEY:
        raise ProtocolError("a key lies outside its batch's shards; route by mix64(key) % shards")
    if shards.bit_count() != 1:
        raise ProtocolError("a scan covers exactly one shard")


def _check_width(operation: Operation, table: TableReplica, error: Callable[[str], Error]) -> None:
    spec, kind = table.spec, operation.kind
    needed = (
        spec.row_bytes if kind in (PUSH, ASSIGN) else table.record_bytes(operation) if kind == LOAD else 0
    )
    if len(operation.keys) and operation.width != needed:
        raise error(
            f"table {spec.name!r} ({spec.dim} x {spec.dtype}) takes {needed} bytes per key, not {operation.width}"
        )


def _decoded(push: Operation, table: TableReplica) -> Operation:
    if push.kind != PUSH or table.codec is None:
        raise InvalidArgumentError(
            f"only a push to a table with a codec may be encoded; send plain values to {table.spec.name!r}"
        )
    plain = Operation(
        push.table, PUSH, push.keys, None if push.values is None else table.codec.decode(push.values)
    )
    plain.clock, plain.flags = push.clock, push.flags & ~ENCODED
    return plain


def stand_in(write: Operation, kind: int) -> Operation:
    """An operation with no keys, in place of a write that is left out. A push still ticks its worker's clock."""
    empty = Operation(write.table, kind)
    empty.clock, empty.flags = write.clock, write.flags & PARTIAL if write.kind == PUSH else PARTIAL
    return empty


def _refusal(write: Operation, position: int, error: Error) -> Operation:
    refusal = stand_in(write, REFUSE)
    refusal.detail = pb.Operation(refusal=failures.refusal(position, error))
    return refusal
