"""One table's frames and its file: writes rows out, and keeps the file's size in step with the table's."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Protocol

import numpy as np

from psrpc.errors import ResourceExhaustedError
from psrpc.kernels.columns import PULL, PUSH
from psrpc.kernels.jit import Array
from psrpc.store import batches
from psrpc.store import descriptor as field
from psrpc.store.batches import Rows
from psrpc.store.disk import entries, frames, slots
from psrpc.store.disk.files import FULL, Files
from psrpc.store.disk.jobs import Jobs
from psrpc.store.disk.transfer import PAGE
from psrpc.store.index.buckets import PAGE_KEYS
from psrpc.store.index.index import Index
from psrpc.store.index.pool import COLD
from psrpc.store.layout import blank_record
from psrpc.store.table import Fetch, TableStore

# Slots for each row. A file with fewer than _LEAST grows to _GROWN, and one with more than _MOST shrinks to _LEAST.
# With fewer holes, a write would carry more entries that it does not change.
_LEAST, _GROWN, _MOST = 1.6, 1.7, 1.8
_REFUSING = 1.5  # Below this, a file that cannot grow takes no new rows.
SPARE_BYTES = 2**16
"""What a file may have beyond _MOST."""
SWEEP_PAGES = 128
_NEW_WEIGHT = frames.WEIGHT - frames.TRAILER_BYTES


class Owner(Protocol):
    """What a server's caches share. See spill.py."""

    files: Files
    jobs: Jobs
    step_bytes: int

    def request(self, cache: "Cache", rows: Rows, purpose: int) -> Fetch | None: ...

    def bring(self, cache: "Cache | None", rows: Rows, action: int) -> None: ...

    def evict_first(self, cache: "Cache", keys: Array) -> None: ...

    def schedule(self, address: int = 0) -> None: ...

    def room_on_disk(self) -> int: ...


class Cache:
    """The `Tier` of a table's store. It has one write in progress at most.

    Attributes:
        refusal: Why the file cannot grow or be written. It is empty while the file can.
        writing_bytes: Of the frames that the write in progress will free.
    """

    def __init__(self, store: TableStore, owner: Owner) -> None:
        self.name, self.address, self._owner = store.spec.name, store.address, owner
        self.entry_bytes = entries.HEAD_BYTES + store.record_bytes
        self.frame_bytes = store.record_bytes + frames.TRAILER_BYTES
        self.refusal, self._may_retry, self._is_unwritable = "", True, False
        self.is_writing, self.writing_bytes, self.rows_written = False, 0, 0
        self._slots = slots.Slots(store.spec.has_limits)
        self._blank = np.pad(blank_record(store.spec).view(np.uint8), (0, frames.TRAILER_BYTES))
        self._blank[_NEW_WEIGHT] = 1
        self._descriptor = descriptor = store.descriptor
        descriptor[[field.BLANK, field.SLOTS]] = self._blank.ctypes.data, self._slots.state.ctypes.data
        descriptor[field.FILE] = -1
        self.index = Index(
            len(store.rates), self.frame_bytes, descriptor, partial(_release, self.address, owner)
        )
        self._tables = np.array([0, self.address], np.int64)
        self._next_to_move = 0
        self._moving: Fetch | None = None

    @property
    def nbytes(self) -> int:
        return int(self._slots.state[slots.NBYTES])

    @property
    def cached_bytes(self) -> int:
        return self.index.records.touched * self.frame_bytes

    @property
    def disk_bytes(self) -> int:
        return -(-self._slots.capacity * self.entry_bytes // PAGE) * PAGE

    @property
    def cold_rows(self) -> int:
        return int(self.index.sizes.sum()) - self.index.records.live

    @property
    def rows_read(self) -> int:
        return int(self._slots.state[slots.READS])

    @property
    def is_full(self) -> bool:
        """Whether new rows must be refused. The file still has holes for writes on their way, and for swaps."""
        return bool(self.refusal) and (
            self._is_unwritable or self._slots.capacity < _REFUSING * (self.cold_rows + 1)
        )

    @property
    def may_evict(self) -> bool:
        has_holes = self._may_retry if self._is_unwritable else self._slots.live < self._slots.limit
        return not self.refusal or has_holes or self._slots.live > self.cold_rows

    def use(self, rows: Rows, is_write: bool) -> None:
        self._owner.bring(self, rows, frames.WRITE if is_write else frames.READ)

    def borrow(self, keys: Array) -> Fetch | None:
        return self._owner.request(self, self._rows(PULL, keys), frames.BORROWED)

    @contextmanager
    def exporting(self, keys: Array) -> Iterator[None]:
        self._owner.bring(self, self._rows(PULL, keys), frames.LOOK)
        yield
        frames.evict.run(self.address, keys, True, np.empty_like(keys))

    @contextmanager
    def loading(self, keys: Array) -> Iterator[None]:
        rows = self._rows(PUSH, keys)
        cold, *_ = frames.visit.run(*rows, frames.WRITE, bytearray())
        if cold:  # These rows are replaced whole, so they need not be read.
            self.index.remove(keys[batches.places_and_shards(rows.lookup, len(keys))[0] < 0])
        self._blank[_NEW_WEIGHT] = 0
        try:
            yield
        finally:
            self._blank[_NEW_WEIGHT] = 1
        self._owner.evict_first(self, keys.copy())

    def keep(self, keys: Array) -> None:
        frames.visit.run(*self._rows(PULL, keys), frames.KEEP, bytearray())

    def evict(self, keys: Array) -> bool:
        """Evict those of the keys that have no weight. Returns whether any has gone, or is being written."""
        dirty = np.empty_like(keys)
        evicted, count = frames.evict.run(self.address, keys, False, dirty)
        return bool((count and self._write(dirty[:count])) or evicted)

    def sweep(self, page: int, is_shortening: bool = False) -> tuple[Array, int]:
        """A step of `frames.sweep`. After the last page, the next is 0."""
        keys = np.empty(self._owner.step_bytes // self.frame_bytes + PAGE_KEYS, np.uint64)
        count, page = frames.sweep.run(self.address, page, SWEEP_PAGES, is_shortening, keys)
        return keys[:count], page if page < self.index.pages else 0

    def retry(self) -> None:
        """See whether the file can grow now. A refused write is tried again by the next eviction."""
        self._may_retry = True
        if not self.is_writing and not self._is_unwritable:
            self._write(np.empty(0, np.uint64))

    def shorten(self) -> bool:
        """Take a step toward a file that suits the rows that are left. Returns whether it is to be called again."""
        held, rows = self._slots, int(self.index.sizes.sum())
        if self.is_writing or (self._moving and not self._moving.is_done):
            return True
        if (held.limit - _MOST * rows) * self.entry_bytes > SPARE_BYTES * bool(rows):
            held.state[slots.LIMIT], self._next_to_move = math.ceil(_LEAST * rows), 0
        if held.limit == held.capacity:
            return False
        if not self._next_to_move and held.is_within_limit:
            held.resize(held.limit)
            self._start(entries.new_list(0), None, held.capacity, self.disk_bytes)
            return True
        keys, self._next_to_move = self.sweep(self._next_to_move, is_shortening=True)
        self._moving = self._owner.request(self, self._rows(PULL, keys), frames.MOVING)
        if not self._moving:
            self._owner.schedule()
        return True

    def _rows(self, kind: int, keys: Array) -> Rows:
        return batches.one_operation(kind, keys, 0, self._tables)

    def _write(self, keys: Array) -> int:
        """Start a write, which first lengthens the file if need be. Returns how many of the rows it takes."""
        held = self._slots
        before, needed = held.capacity, held.live + max(len(keys), 1)
        if self._is_unwritable and not self._may_retry:
            return 0
        if held.limit < _LEAST * needed:
            held.state[slots.LIMIT] = before
        if before >= _LEAST * needed and not self._is_unwritable:
            self.refusal, self._may_retry = "", True
        elif before < _LEAST * needed and self._may_retry:
            self._lengthen(math.ceil(_GROWN * needed))
        listed, copies = entries.new_list(len(keys)), np.empty(len(keys) * self.entry_bytes, np.uint8)
        count: int = frames.stage.run(self.address, keys, listed, copies)
        if count or held.capacity > before:
            self._start(listed[:count], copies, before, self.disk_bytes if held.capacity > before else None)
        return count

    def _lengthen(self, wanted: int) -> None:
        allowed = (self.disk_bytes + self._owner.room_on_disk()) // PAGE * PAGE // self.entry_bytes
        if (capacity := min(wanted, allowed, COLD)) < wanted:
            self._refuse(
                "its --max-disk is used up" if capacity < COLD else f"table {self.name!r} has too many rows"
            )
        try:
            if capacity > self._slots.capacity:
                self._slots.resize(capacity)
        except ResourceExhaustedError as error:
            self._refuse(str(error))

    def _refuse(self, cause: str) -> None:
        self.refusal, self._may_retry = cause, False
        self._owner.schedule(self.address)

    def _start(self, listed: Array, copies: Array | None, before: int, size: int | None) -> None:
        self.is_writing, self.writing_bytes = True, len(listed) * self.frame_bytes
        self._owner.schedule(self.address)
        self._owner.jobs.write(partial(self._run, listed, copies, size), partial(self._end, listed, before))

    def _run(self, listed: Array, _copies: Array | None, size: int | None) -> tuple[OSError | None, bool]:
        """In the writing thread. Returns any error, and whether the file has its new size."""
        files, is_sized = self._owner.files, False
        try:
            if (file := int(self._descriptor[field.FILE])) < 0:
                self._descriptor[field.FILE] = file = files.create()
                self._owner.jobs.close_with(self, file)
            if size is not None:
                files.resize(file, size)
            is_sized = True
            ordered = listed[np.argsort(listed[:, entries.WHERE])]
            ordered[:, entries.WHERE] |= file << 32
            entries.seal.run(ordered)
            files.write(ordered)
        except OSError as error:
            return error.with_traceback(None), is_sized
        return None, True

    def _end(self, listed: Array, before: int, outcome: tuple[OSError | None, bool]) -> None:
        error, is_sized = outcome
        if error and error.errno not in FULL:
            raise OSError(error.errno, f"cannot write table {self.name!r}: {error.strerror}")
        keys = listed[:, entries.KEY].copy()
        frames.settle.run(self.address, keys, not error)
        if error:
            self._refuse(f"{error.strerror} in {self._owner.files.folder}")
            if not is_sized:
                self._slots.resize(before)
        else:
            if self._may_retry and (self._is_unwritable or self._slots.capacity > before):
                self.refusal = ""
            self.rows_written += len(keys)
            frames.evict.run(self.address, keys, False, np.empty_like(keys))
        self.is_writing, self.writing_bytes, self._is_unwritable = False, 0, bool(error and is_sized)
        self._owner.schedule(self.address)


def _release(address: int, owner: Owner, payloads: Array) -> None:
    """Not a method, since the index would then keep its cache alive, and a dropped table its file."""
    frames.release.run(address, payloads)
    owner.schedule(address)
