"""One table's rows on one server."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import numpy as np

from psrpc import optim
from psrpc.kernels import jit
from psrpc.kernels.columns import ASSIGN, CLOCKED, DETAILED, LOAD, PULL, PUSH
from psrpc.kernels.jit import Array
from psrpc.spec import TableSpec, empty_bytes, rows_bytes
from psrpc.store import batches, initializers
from psrpc.store import descriptor as field
from psrpc.store.half import rows as half
from psrpc.store.index import directory, marks
from psrpc.store.index.index import Index
from psrpc.store.layout import blank_record
from psrpc.store.optimizers import custom
from psrpc.store.optimizers.steps import step_for
from psrpc.store.optimizers.update import STACK_DIM, parameter_names, update_for
from psrpc.store.threads import LEAST_BYTES, Team


class Fetch:
    """Rows that are on their way from the disk."""

    is_done = False


class Tier(Protocol):
    """Keeps some of a store's rows on disk. See disk/cache.py."""

    index: Index

    @property
    def nbytes(self) -> int:
        """Its own memory."""

    @property
    def cached_bytes(self) -> int:
        """The part of the index's memory that holds rows."""

    def use(self, rows: batches.Rows, is_write: bool) -> None:
        """The rows are in memory when it returns."""

    def borrow(self, keys: Array) -> Fetch | None: ...

    def exporting(self, keys: Array) -> AbstractContextManager[None]: ...

    def loading(self, keys: Array) -> AbstractContextManager[None]: ...


def prepare(spec: TableSpec) -> None:
    """Compile or load every kernel that a TableStore of `spec` needs. Safe in any thread.

    Raises InvalidArgumentError if this process cannot run the table's optimizer.
    """
    kernels = [*batches.KERNELS, *directory.KERNELS, *marks.KERNELS]
    if isinstance(spec.optimizer, optim.Custom):
        spec.optimizer.definition()  # Fail before the long wait, not after.
    else:
        kernels.append(update_for(spec))
    jit.prepare(*kernels)
    TableStore(spec, shards=1)


class TableStore:
    """Rows by key, with their optimizer state. For one thread at a time.

    Keys are uint64[n], values are [n, dim] of the table's dtype, and `chosen` is bool[shards]. All are
    C-contiguous and may be read-only, and none is kept after the call. Each call is a batch of one
    operation, for the same kernels that `Tables` runs.

    Attributes:
        address: Of its descriptor.
        tier: Set if its cold rows lie on disk.
        team: Set if large writes are spread over threads.
        rates: float64[shards]. The learning rate of each shard, which the caller may write.
        record_bytes: The size of a row with its state, as `layout.record_dtype` names it.
        key_bytes: The most that a new key counts against --max-memory.
    """

    def __init__(self, spec: TableSpec, shards: int) -> None:
        self.spec = spec
        self.tier: Tier | None = None
        self.team: Team | None = None
        self._lr = spec.optimizer.lr if spec.optimizer else 0.0
        self.rates = np.full(shards, self._lr)
        self._blank = blank_record(spec)
        self.record_bytes = self._blank.nbytes
        self.descriptor = descriptor = np.zeros(field.FIELDS, np.int64)
        self.address = descriptor.ctypes.data
        self._tables = np.array([0, self.address], np.int64)
        self._index = Index(shards, self.record_bytes, descriptor)
        descriptor[[field.BLANK, field.RATES]] = self._blank.ctypes.data, self.rates.ctypes.data
        descriptor[[field.ROW_BYTES, field.RECORD_BYTES]] = spec.row_bytes, self.record_bytes
        descriptor[[field.DIM, field.STATE_SIZE]] = spec.dim, spec.state_size
        descriptor[field.KEY_BYTES] = self.key_bytes = rows_bytes(spec, 1, int(spec.admit_after > 1))
        # A sync table's writes wait for their round.
        descriptor[field.MANUAL_FLAGS] = DETAILED | CLOCKED * (spec.consistency == "sync")
        initializers.describe(spec, descriptor)
        if spec.storage:
            half.describe(spec, descriptor)
        if spec.storage and spec.dim > STACK_DIM:
            self._scratch = np.empty(spec.dim, np.float32)
            descriptor[field.SCRATCH] = self._scratch.ctypes.data
        self._plugin = None
        if isinstance(spec.optimizer, optim.Custom):
            self._plugin = custom.Update(spec, spec.optimizer, self.address)
            descriptor[field.IS_MANUAL] = True
        else:
            step, given = step_for(spec.optimizer), spec.optimizer.parameters() if spec.optimizer else {}
            self._parameters = np.array([given[name] for name in parameter_names(step)], np.float64)
            descriptor[field.PARAMETERS] = self._parameters.ctypes.data
            descriptor[field.UPDATE] = update_for(spec).address

    @property
    def addresses(self) -> list[int]:
        """Of its descriptor, and that of any store within it."""
        return [address for address in (self.address, int(self.descriptor[field.CANDIDATES])) if address]

    def set_tier(self, tier: Tier) -> None:
        assert not self._index.sizes.any()
        self.tier, self._index = tier, tier.index

    def pull(self, keys: Array) -> Array:
        """The keys' rows. An unknown key gets its initial value, and is not stored."""
        out = np.empty((len(keys), self.spec.dim), self._blank.dtype)
        batches.read.run(*self._rows(PULL, keys, 0), out, field.ROW_BYTES, 0)
        return out

    def push(self, keys: Array, values: Array) -> str | None:
        """Take one optimizer step, or add, for each entry in order. A repeated key steps again.

        If a user's optimizer raises, that entry is skipped, and the result says why.
        """
        self._check(keys, values)
        lookup = self._write(PUSH, keys, values, self.spec.row_bytes)
        if self._plugin:
            return self._plugin(keys, *batches.places_and_shards(lookup, len(keys)), values, self.rates)
        return None

    def assign(self, keys: Array, values: Array) -> None:
        """Overwrite rows, and keep their optimizer state. Of a repeated key, the last value stays."""
        self._check(keys, values)
        self._write(ASSIGN, keys, values, self.spec.row_bytes)

    def delete(self, keys: Array) -> None:
        """Forget rows and their state. Later rows reuse the memory."""
        self._index.remove(keys)

    @property
    def sizes(self) -> Array:
        """int64[shards]. The number of rows stored in each shard."""
        return np.where(self._index.abandoned, 0, self._index.sizes)

    def size(self, chosen: Array | None = None) -> int:
        """The number of rows stored, in all shards or the chosen ones."""
        kept = ~self._index.abandoned
        return int(self._index.sizes[kept if chosen is None else kept & chosen].sum())

    @property
    def nbytes(self) -> int:
        """The memory held."""
        return self._index.nbytes + self.rates.nbytes + (self.tier.nbytes if self.tier else 0)

    def counted_bytes(self, chosen: Array | None = None, is_resident: bool = False) -> int:
        """`rows_bytes` for all shards, or for the chosen ones."""
        return rows_bytes(self.spec, self.size(chosen), 0, is_resident)

    @property
    def held_bytes(self) -> int:
        """What it counts against this server's --max-memory, beyond an empty table."""
        return self._in_use_bytes + self.spare_bytes

    @property
    def spare_bytes(self) -> int:
        """The memory held beyond what is counted: that of removed rows, and of an index emptier than most."""
        return max(self.nbytes - empty_bytes(self.spec, len(self.rates)) - self._in_use_bytes, 0)

    @property
    def _in_use_bytes(self) -> int:
        return self.counted_bytes(None, bool(self.tier)) + (self.tier.cached_bytes if self.tier else 0)

    @property
    def deleted_rows(self) -> int:
        """How many new rows fit in the memory that deleted ones have left."""
        return max(self._index.peak - self.size(), 0)

    def growth_bytes(self, keys: Array) -> int:
        """About what storing the keys adds to `nbytes`. 0 only if each is stored or replaces a deleted one."""
        return rows_bytes(self.spec, max(self.missing(keys) - self.deleted_rows, 0))

    def reserve(self, count: int, is_ahead: bool) -> None:
        """Map the memory for `count` new keys, with `is_ahead` for more, or raise ResourceExhaustedError."""
        self._index.reserve(count, is_ahead)

    def expect(self, count: int) -> None:
        """This many keys will be written later. `Tables.find` asks for room for those too."""
        self.descriptor[field.HELD_KEYS] = count

    def missing(self, keys: Array) -> int:
        """How many of the keys have no row."""
        return len(keys) - int(np.count_nonzero(self.stored(keys))) if len(keys) else 0

    def stored(self, keys: Array) -> Array:
        """Whether each key has a row."""
        batches.find.run(*(rows := batches.one_operation(PUSH, keys, 0, self._tables)))
        found: Array = batches.places_and_shards(rows.lookup, len(keys))[0] != 0
        return found

    def shard_keys(self, shard: int) -> Array:
        """A shard's keys, in no set order."""
        chosen = np.zeros(len(self.rates), np.bool_)
        chosen[shard] = True
        return self._index.keys(chosen)

    def key_runs(self, chosen: Array, count: int) -> Iterator[Array]:
        """The keys of the chosen shards that have any now, at most `count` at a time. Writes may come in between."""
        for group in self._index.groups(chosen, count):
            keys = self._index.keys(group)
            yield from (keys[start : start + count] for start in range(0, len(keys), count))

    def track(self) -> None:
        """From now on, every write marks its keys."""
        self.descriptor[field.TRACKS] = True
        self.descriptor[field.VERSION] += 1  # Earlier lookups have not listed the keys to mark.

    def mark(self, keys: Array) -> None:
        """Mark those of the keys that are stored."""
        marks.mark.run(self._index.directory, keys)

    def take_marks(self, chosen: Array, *, is_marked: bool = True) -> Array:
        """Clear the chosen shards' marks. Returns the keys that had one, or else those that had none."""
        self.descriptor[field.VERSION] += 1
        keys = np.empty(self._index.sizes[chosen].sum(), np.uint64)
        return keys[: marks.take.run(self._index.directory, chosen, is_marked, keys)].copy()

    def fetch(self, keys: Array) -> Fetch | None:
        """None if `export` would not wait for the disk. Else keep the result until it is done, and ask again."""
        return self.tier.borrow(keys) if self.tier else None

    def export(self, keys: Array) -> tuple[Array, Array]:
        """Those of the keys that are stored, and their records as uint8[n, record_bytes]."""
        out = np.empty((len(keys), self.record_bytes), np.uint8)
        rows = batches.one_operation(PULL, keys, 0, self._tables)
        with self.tier.exporting(keys) if self.tier else nullcontext():
            batches.read.run(*rows, out, field.RECORD_BYTES, 0)
        found = batches.places_and_shards(rows.lookup, len(keys))[0] != 0
        return (keys.copy(), out) if found.all() else (keys[found], out[found])

    def load(self, keys: Array, records: Array) -> None:
        """Insert or overwrite records that `export` gave."""
        if records.dtype != np.uint8 or records.shape != (len(keys), self.record_bytes):
            raise ValueError(
                f"expected uint8{[len(keys), self.record_bytes]}, not {records.dtype}{list(records.shape)}"
            )
        with self.tier.loading(keys) if self.tier else nullcontext():
            self._write(LOAD, keys, np.ascontiguousarray(records), self.record_bytes)

    def drop(self, chosen: Array) -> None:
        """Empty the chosen shards, and reset their rates. `tidy` frees the rest of their memory."""
        self.abandon(chosen)
        self._index.drop(chosen)

    def abandon(self, chosen: Array) -> None:
        """Leave the chosen shards for `tidy` to empty. They may be used again only after a `drop`."""
        self.rates[chosen] = self._lr
        self._index.abandoned |= chosen

    def tidy(self) -> bool:
        """Free memory for a few milliseconds. Returns whether more is left to free."""
        return self._index.tidy()

    def _check(self, keys: Array, values: Array) -> None:
        shape = len(keys), self.spec.dim  # Kernels check no bounds.
        if values.shape != shape or values.dtype != self._blank.dtype or not values.flags.c_contiguous:
            raise ValueError(
                f"expected contiguous {self.spec.dtype}{list(shape)}, not {values.dtype}{list(values.shape)}"
            )

    def _rows(self, kind: int, keys: Array, width: int) -> batches.Rows:
        rows = batches.one_operation(kind, keys, width, self._tables)
        if self.tier and kind != LOAD:
            self.tier.use(rows, kind != PULL)
        return rows

    def _write(self, kind: int, keys: Array, values: Array, width: int) -> bytearray:
        header, _, _, lookup = self._rows(kind, keys, width)
        team = self.team if values.nbytes >= LEAST_BYTES else None
        address = team.address if team else 0
        while (
            lack := batches.write.run(header, keys, values, self._tables, lookup, 0, 1, address)[1]
        ) != directory.DONE:
            self._index.grow(lack)
        if team:
            team.finish()
        return lookup
