"""One table's keys and records: owns the memory that the directory's kernels work in, and makes it room."""

import secrets
from collections.abc import Callable, Iterator

import numpy as np

from psrpc.kernels.jit import Array
from psrpc.kernels.memory import HEADROOM_BYTES
from psrpc.store import descriptor as field
from psrpc.store.index import directory, pool
from psrpc.store.index.buckets import PAGE_BYTES, PAGE_KEYS

_TIDY_KEYS, _TIDY_BYTES = 2**17, 2**24  # A few milliseconds' work.


class Index:
    """Maps keys to the places of their records.

    Attributes:
        abandoned: bool[shards]. Shards whose keys `tidy` has yet to remove.
        peak: The most keys that it has had before a removal, since it last gave memory back.
    """

    def __init__(
        self,
        shards: int,
        record_bytes: int,
        descriptor: Array,
        release: Callable[[Array], None] | None = None,
    ) -> None:
        """It keeps its own fields of `descriptor` up to date. If the table spills, `release` gets removed payloads."""
        self._release = release
        self.sizes = np.zeros(shards, np.int64)
        self._record_bytes = record_bytes
        self._descriptor = descriptor
        descriptor[field.VERSION] = 1
        self._reset()

    def _reset(self) -> None:
        shards = len(self.sizes)
        self.peak = 0
        self.abandoned = np.zeros(shards, np.bool_)
        self._next_to_pack: int | None = None  # A page's number, while records are being packed.
        self._pages, self.records = pool.Pool(PAGE_BYTES), pool.Pool(self._record_bytes, bool(self._release))
        self._pages.take_first()  # An empty page, and no more: a server cannot refuse a table in its view.
        self._set_directory(
            directory.Directory(
                entries=np.zeros(shards, np.uint32),
                starts=np.arange(shards + 1, dtype=np.int64),
                sizes=self.sizes,
                fills=np.zeros(self._pages.capacity, np.int32),
                pages=self._pages.state,
                records=self.records.state,
                salt=secrets.randbits(63),  # So that no choice of keys can crowd one page.
            )
        )

    def _set_directory(self, d: directory.Directory) -> None:
        self.directory = d
        arrays = [field.ENTRIES, field.STARTS, field.SIZES, field.FILLS, field.PAGES, field.RECORDS]
        self._descriptor[arrays] = [array.ctypes.data for array in d[:6]]
        numbers = [field.ENTRY_COUNT, field.SHARD_COUNT, field.FILL_COUNT, field.SALT]
        self._descriptor[numbers] = len(d.entries), len(d.sizes), len(d.fills), d.salt

    @property
    def pages(self) -> int:
        return self._pages.live

    @property
    def nbytes(self) -> int:
        arrays = sum(array.nbytes for array in self.directory[:4])
        return arrays + self._pages.touched * PAGE_BYTES + self.records.touched * self._record_bytes

    def reserve(self, count: int, is_ahead: bool) -> None:
        """Map the memory for `count` new keys, or raise. Unless `is_ahead`, it may take most of the headroom."""
        pages, records = map(int, directory.needs(self.directory, count, is_ahead))
        headroom = HEADROOM_BYTES if is_ahead else HEADROOM_BYTES // 4
        self.records.reserve(records - self.records.live, headroom)
        while self._pages.capacity < pages:
            self._add_pages(headroom)

    def grow(self, lack: int) -> None:
        """Provide what `directory.insert` lacked. No record moves."""
        if lack == directory.NO_RECORDS:
            self.records.reserve(1)
        elif self._pages.live == self._pages.capacity:
            self._add_pages()
        else:
            self._widen(lack)

    def remove(self, keys: Array) -> None:
        self._descriptor[field.VERSION] += 1
        self.peak = max(self.peak, int(self.sizes.sum()))
        count = directory.remove.run(self.directory, keys, payloads := np.empty(len(keys), np.uint32))
        if self._release and count:
            self._release(payloads[:count])
        if not self.sizes.any():
            self._reset()

    def keys(self, chosen: Array) -> Array:
        out = np.empty(self.sizes[chosen].sum(), np.uint64)
        directory.list_keys.run(self.directory, chosen, out, directory.spare())
        return out

    def groups(self, chosen: Array, count: int) -> Iterator[Array]:
        """Split the chosen shards that have keys into runs of about `count` keys, or one shard if it has more."""
        shards = np.flatnonzero(chosen & (self.sizes > 0))
        runs = np.cumsum(self.sizes[shards]) // count
        for run in np.unique(runs):
            group = np.zeros(len(chosen), np.bool_)
            group[shards[runs == run]] = True
            yield group

    def drop(self, chosen: Array) -> None:
        """Remove the chosen shards' keys now. `tidy` gives back the memory of their records."""
        self.abandoned &= ~chosen
        if not self.sizes[chosen].any():
            return
        for group in self.groups(chosen, _TIDY_KEYS):
            self.remove(self.keys(group))
        if self.sizes.any():
            self.peak = 0
            self._pack_pages()
            # Packing reads the whole index, so it waits until it frees enough to be worth that.
            if self.records.live < self.records.touched * 7 // 8:
                self.pack()

    def pack(self) -> None:
        """Have `tidy` move the records to the front of their memory, and give back the rest."""
        self._next_to_pack = 0

    def tidy(self) -> bool:
        """Do a little toward freeing the memory of shards that have gone. Returns whether more is left."""
        if self.abandoned.any():
            sizes = self.sizes * self.abandoned
            self.drop(self.abandoned & (np.cumsum(sizes) - sizes < _TIDY_KEYS))
        elif self._next_to_pack is not None:
            records = max(_TIDY_BYTES // self._record_bytes, 1)
            if self._next_to_pack < self.pages:
                self._descriptor[field.VERSION] += 1
                count = max(min(records, _TIDY_KEYS) // PAGE_KEYS, 1)
                directory.pack_records.run(self.directory, self._next_to_pack, count)
                self._next_to_pack += count
            elif not self.records.truncate(records):
                self._next_to_pack = None
        return self._next_to_pack is not None or bool(self.abandoned.any())

    def _add_pages(self, headroom: int = 0) -> None:
        fills = np.zeros(self._pages.next_capacity, np.int32)
        fills[: self._pages.live] = self.directory.fills[: self._pages.live]
        self._set_directory(self.directory._replace(fills=fills))
        self._pages.reserve(self._pages.capacity - self._pages.live + 1, headroom)

    def _widen(self, shard: int) -> None:
        """Double the entries of this shard, and of the others that will soon need it."""
        d = self.directory
        widths = np.diff(d.starts)
        factors = 1 + (self.sizes / widths >= 0.75 * self.sizes[shard] / widths[shard])
        entries = np.repeat(d.entries, np.repeat(factors, widths))
        self._set_directory(d._replace(entries=entries, starts=_starts(widths * factors)))

    def _pack_pages(self) -> None:
        d = self.directory
        # An empty page's run goes to the page before it, or at the start to the page after.
        filled = d.fills[d.entries] > 0
        entries = d.entries[filled][np.maximum(np.cumsum(filled) - 1, 0)]
        # An empty shard needs one entry only.
        widths = np.diff(d.starts)
        kept = np.repeat(self.sizes > 0, widths)
        kept[d.starts[:-1]] = True
        in_use = d.fills[: self._pages.live] > 0
        used = np.flatnonzero(in_use)
        numbers = np.zeros(len(in_use), np.uint32)
        directory.pack_pages.run(d, np.flatnonzero(~in_use), used)
        numbers[in_use] = used
        starts = _starts(np.where(self.sizes > 0, widths, 1))
        self._set_directory(d._replace(entries=numbers[entries[kept]], starts=starts))
        self._pages.truncate()


def _starts(widths: Array) -> Array:
    return np.concatenate(([0], np.cumsum(widths)))
