"""Sets of shards as bit masks, so that work on a set costs the same whatever its size."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

Shards = int
"""Bit s is set if shard s is in the set."""

T = TypeVar("T", bound=Any)


def every_shard(count: int) -> Shards:
    return (1 << count) - 1


@lru_cache(maxsize=1024)
def to_bitmap(shards: Shards) -> bytes:
    return shards.to_bytes((shards.bit_length() + 7) // 8, "little")


def from_bitmap(bitmap: bytes) -> Shards:
    return int.from_bytes(bitmap, "little")


@lru_cache(maxsize=1024)
def to_flags(shards: Shards, count: int) -> NDArray[np.bool_]:
    """The set as bool[count], which is shared: do not change it."""
    packed = np.frombuffer(shards.to_bytes((count + 7) // 8, "little"), np.uint8)
    return np.unpackbits(packed, count=count, bitorder="little").view(np.bool_)


def each_shard(shards: Shards) -> Iterator[int]:
    while shards:
        lowest = shards & -shards
        yield lowest.bit_length() - 1
        shards ^= lowest


class ShardValues(Generic[T]):
    """One rising value per shard. Shards with equal values share an entry, and usually all do."""

    __slots__ = ("_entries", "_zero")

    def __init__(self, zero: T) -> None:
        self._zero = zero
        self._entries: dict[T, Shards] = {}

    def below(self, shards: Shards, value: T) -> Shards:
        """Those of `shards` that have not reached `value`."""
        if value <= self._zero:
            return 0
        for held, holders in self._entries.items():
            if held >= value:
                shards &= ~holders
        return shards

    def raise_to(self, shards: Shards, value: T) -> Shards:
        """Raise those of `shards` that are below `value`, and return them."""
        if len(self._entries) == 1:
            ((held, holders),) = self._entries.items()
            if holders == shards and held < value:
                self._entries = {value: shards}
                return shards
        if shards := self.below(shards, value):
            self.reset(shards)
            self._entries[value] = self._entries.get(value, 0) | shards
        return shards

    def reset(self, shards: Shards) -> None:
        kept = ~shards
        self._entries = {value: rest for value, holders in self._entries.items() if (rest := holders & kept)}

    def split(self, shards: Shards) -> list[tuple[Shards, T]]:
        """`shards`, grouped by value."""
        groups = []
        for value, holders in self._entries.items():
            if holders & shards:
                groups.append((holders & shards, value))
                shards &= ~holders
        return [*groups, (shards, self._zero)] if shards else groups

    def highest(self, shards: Shards) -> T:
        return max((value for _, value in self.split(shards)), default=self._zero)
