"""Numbered items of one size, in memory that grows without moving or copying them.

Each mapping doubles the capacity, so the bit length of an item's number names its mapping. Only touched
memory is resident. Freed items form a list through their own first four bytes.
"""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros

from psrpc.errors import ResourceExhaustedError
from psrpc.store.jit import Array, helper
from psrpc.store.memory import HUGE_PAGE, Mapping, copy, pointer

MAX_ITEMS = 2**32
_FIRST_BYTES = 2 * HUGE_PAGE

# A pool's state is one int64 array. Entry b, up to 32, is where item 0 would be if the mapping of the
# b-bit numbers reached down to it. Then come:
ITEM_BYTES = 33
CAPACITY = 34
TOUCHED = 35  # Items below this are live, or on the free list.
LIVE = 36
FREE = 37  # The head of the free list, when TOUCHED > LIVE.


class Pool:
    """Owns the memory. Kernels get `state`, and use it through the functions below."""

    def __init__(self, item_bytes: int) -> None:
        self.state = np.zeros(FREE + 1, np.int64)
        self.state[ITEM_BYTES] = self.item_bytes = item_bytes
        self._mappings: list[tuple[int, Mapping]] = []  # Each with the number of its first item.

    @property
    def capacity(self) -> int:
        return int(self.state[CAPACITY])

    @property
    def live(self) -> int:
        return int(self.state[LIVE])

    @property
    def touched(self) -> int:
        return int(self.state[TOUCHED])

    def reserve(self, count: int) -> None:
        """Make sure that `count` more items can be taken."""
        if self.live + count > MAX_ITEMS:
            raise ResourceExhaustedError(f"a server holds at most {MAX_ITEMS} rows of a table; add servers")
        while self.live + count > (first := self.capacity):
            end = 2 * first or 1 << max((_FIRST_BYTES // self.item_bytes).bit_length() - 1, 0)
            # A small table would not fill a huge page, so the first mapping has none.
            mapping = Mapping((end - first) * self.item_bytes, alignment=2**16, huge=first > 0)
            self._mappings.append((first, mapping))
            self.state[first.bit_length() : end.bit_length()] = mapping.address - first * self.item_bytes
            self.state[CAPACITY] = end

    def truncate(self) -> None:
        """Give back the memory past the live items, once `settle` has been called on each of them."""
        self.state[TOUCHED] = live = self.live
        while self._mappings and self._mappings[-1][0] >= live:
            self.state[CAPACITY], _ = self._mappings.pop()
        if self._mappings:
            first, mapping = self._mappings[-1]
            mapping.release_after((live - first) * self.item_bytes)


@helper
def address(pool: Array, item: Any) -> int:
    return pool[np.uint64(64 - leading_zeros(item))] + item * pool[ITEM_BYTES]  # type: ignore[no-any-return]


@helper
def take(pool: Array) -> int:
    """Take an item that was reserved. Its contents are undefined."""
    item: int = pool[TOUCHED]
    if item > pool[LIVE]:
        item = pool[FREE]
        pool[FREE] = pointer(address(pool, item), np.uint32)[0]
    else:
        pool[TOUCHED] += 1
    pool[LIVE] += 1
    return item


@helper
def free(pool: Array, item: int) -> None:
    pointer(address(pool, item), np.uint32)[0] = pool[FREE]
    pool[FREE] = item
    pool[LIVE] -= 1


@helper
def settle(pool: Array, item: int) -> int:
    """Move a live item into a hole if its number is not below the live count. Returns its number."""
    target = item
    while target >= pool[LIVE]:
        target = pool[FREE]
        pool[FREE] = pointer(address(pool, target), np.uint32)[0]
    if target != item:
        copy(address(pool, target), address(pool, item), pool[ITEM_BYTES])
    return target
