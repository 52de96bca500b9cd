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


@lru_cache(maxsize=256)
def to_owners(groups: tuple[Shards, ...], count: int) -> NDArray[np.int32]:
    """Each shard's position among `groups`, or their number if it is in none. It is shared: do not change it."""
    owners = np.full(count, len(groups), np.int32)
    for owner, shards in enumerate(groups):
        owners[to_flags(shards, count)] = owner
    return owners


def each_shard(shards: Shards) -> Iterator[int]:
    while shards:
        lowest = shards & -shards
        yield lowest.bit_length() - 1
        shards ^= lowest


class ShardValues(Generic[T]):
    """One rising value per shard. Shards that were raised together share an entry, and usually come again so."""

    __slots__ = ("_values", "_zero")

    def __init__(self, zero: T) -> None:
        self._zero = zero
        self._values: dict[Shards, T] = {}

    def below(self, shards: Shards, value: T) -> Shards:
        """Those of `shards` that have not reached `value`."""
        if (held := self._values.get(shards)) is not None:
            return shards if held < value else 0
        for holders, held in self._values.items():
            if held >= value:
                shards &= ~holders
        return shards if value > self._zero else 0

    def raise_to(self, shards: Shards, value: T) -> Shards:
        """Raise those of `shards` that are below `value`, and return them."""
        if (held := self._values.get(shards)) is not None and held < value:
            self._values[shards] = value
        elif shards := self.below(shards, value):
            self.reset(shards)
            self._values[shards] = value
        return shards

    def reset(self, shards: Shards) -> None:
        kept = ~shards
        self._values = {rest: value for holders, value in self._values.items() if (rest := holders & kept)}

    def split(self, shards: Shards) -> list[tuple[Shards, T]]:
        """`shards`, grouped by value."""
        if (held := self._values.get(shards)) is not None:
            return [(shards, held)]
        groups: dict[T, Shards] = {}
        for holders, value in [*self._values.items(), (shards, self._zero)]:
            if holders & shards:
                groups[value] = groups.get(value, 0) | holders & shards
                shards &= ~holders
        return [(holders, value) for value, holders in groups.items()]

    def highest(self, shards: Shards) -> T:
        return max((value for _, value in self.split(shards)), default=self._zero)
