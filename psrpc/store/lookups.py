"""Remembers where the keys of recent calls were, since a push usually repeats the keys of a pull."""

import numpy as np

from psrpc.kernels.jit import Array
from psrpc.kernels.keys import same
from psrpc.store.index import directory
from psrpc.store.index.index import Index

_REMEMBERED = 4  # Lookups, for workers whose pulls and pushes interleave.
_FEW_KEYS = 64  # Finding this many again is as quick as recognising them.
_MANY_KEYS = 2**18  # Bounds what is kept between calls.


class Lookup:
    """The places and shards of some keys, in arrays that may be longer than the keys.

    `payloads` are as they were when the keys were found, so they hold only if `fresh`.
    """

    def __init__(self, capacity: int) -> None:
        self.keys = np.empty(capacity, np.uint64)
        self.places = np.empty(capacity, np.int64)
        self.shards = np.empty(capacity, np.uint16)
        self.payloads = np.empty(capacity, np.uint32)
        self.strays = np.empty(min(capacity, directory.BLOCK), np.uint32)
        self.nbytes = 22 * capacity + self.strays.nbytes
        self.count = self.missing = 0
        self.fresh = False
        self.version = -1

    def absent(self) -> Array:
        """The positions of the keys that have no place."""
        return np.flatnonzero(self.places[: self.count] == 0)


class Lookups:
    def __init__(self, index: Index) -> None:
        self._index = index
        self._few = Lookup(_FEW_KEYS)
        self._recent: list[Lookup] = []  # The first is the next to be overwritten.
        self._spent: Lookup | None = None

    @property
    def nbytes(self) -> int:
        return sum(lookup.nbytes for lookup in self._recent)

    def find(self, keys: Array, again: bool) -> Lookup:
        """Look keys up. The result holds until the next call. `again` says if a repeat is likely."""
        index, count = self._index, len(keys)
        if count <= _FEW_KEYS:
            lookup = self._few
        elif count > _MANY_KEYS:
            lookup = Lookup(count)
        else:
            lookup, known = self._recall(keys)
            self._recent.append(lookup)
            self._spent = None if again else lookup
            if known:
                lookup.fresh = False
                return lookup
            lookup.version = -1
            lookup.keys[:count] = keys
        lookup.missing = directory.find.run(
            index.directory[:], keys, lookup.places, lookup.shards, lookup.payloads, lookup.strays
        )
        lookup.count, lookup.version, lookup.fresh = count, index.version, True
        return lookup

    def forget(self) -> None:
        self._recent, self._spent = [], None

    def _recall(self, keys: Array) -> tuple[Lookup, bool]:
        """Take out the lookup of these keys, or else one to overwrite."""
        unwanted = self._spent
        for lookup in self._recent:
            if lookup.version != self._index.version:
                unwanted = lookup
            elif lookup.count == len(keys) and same(lookup.keys[: lookup.count], keys):
                self._recent.remove(lookup)
                return lookup, True
        if unwanted is None and len(self._recent) == _REMEMBERED:
            unwanted = self._recent[0]
        if unwanted is not None:
            self._recent.remove(unwanted)
            if len(unwanted.keys) >= len(keys):
                return unwanted, False
        return Lookup(len(keys) * 9 // 8), False
