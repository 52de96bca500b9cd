"""A page of the index: a small hash table of buckets, each one cache line.

A bucket holds five keys, a 32-bit payload and a mark for each, its count, and how many keys passed over it
because it was full. A search ends at a bucket that none passed, so no key is reserved and a delete leaves no trace.
Pages, buckets and payloads are named by their addresses.
"""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from psrpc.kernels.jit import helper
from psrpc.kernels.memory import CACHE_LINE, matches, pointer

SLOTS = 5
PAYLOAD_BYTES = 4
PAGE_BYTES = 2**14
BUCKETS = PAGE_BYTES // CACHE_LINE
PAGE_KEYS = BUCKETS * SLOTS * 77 // 100  # A fuller page would save memory and lengthen searches.

# Within a bucket: offsets in bytes, and then the position of a uint16.
_PAYLOADS, _COUNT, _MARKS = 8 * SLOTS, 60, 61
_PASSED = 31


@helper
def home(page: int, hashed: Any) -> Any:
    """The bucket where the search for a key begins."""
    return page + (np.int64(hashed) & (PAGE_BYTES - CACHE_LINE))


@helper
def following(bucket: int) -> int:
    return (bucket & -PAGE_BYTES) | ((bucket + CACHE_LINE) & (PAGE_BYTES - 1))


@helper
def count(bucket: int) -> Any:
    return np.int64(pointer(bucket, np.uint8)[_COUNT])


@helper
def marks(bucket: int) -> Any:
    """A bit for each slot."""
    return np.int64(pointer(bucket, np.uint8)[_MARKS])


@helper
def set_mark(bucket: int, slot: int, bit: int) -> None:
    pointer(bucket, np.uint8)[_MARKS] = marks(bucket) & ~(1 << slot) | bit << slot


@helper
def _bit(payload: int) -> int:
    return 1 << ((payload >> 2) - _PAYLOADS // 4 & 7)


@helper
def is_marked(payload: int) -> Any:
    return marks(payload & -CACHE_LINE) & _bit(payload) != 0


@helper
def mark(payload: int) -> None:
    pointer(payload & -CACHE_LINE, np.uint8)[_MARKS] |= _bit(payload)


@helper
def was_passed(bucket: int) -> Any:
    return pointer(bucket, np.uint16)[_PASSED] != 0


@helper
def key_at(bucket: int, slot: int) -> Any:
    return pointer(bucket, np.uint64)[slot]


@helper
def payload_at(bucket: int, slot: int) -> int:
    return bucket + _PAYLOADS + PAYLOAD_BYTES * slot


@helper
def slot_of(bucket: int, key: Any) -> Any:
    """The key's slot in this bucket, or SLOTS. It has no branch to mispredict."""
    used = (1 << (count(bucket) & 7)) - 1
    return trailing_zeros(matches(bucket, key) & used | 1 << SLOTS)


@helper
def search(bucket: int, key: Any) -> int:
    """The key's payload if it is in this bucket or went on from it, else 0."""
    start = bucket
    while True:
        slot = slot_of(bucket, key)
        if slot < SLOTS:
            return payload_at(bucket, slot)
        if not was_passed(bucket) or following(bucket) == start:
            return 0
        bucket = following(bucket)


@helper
def add(bucket: int, key: Any) -> int:
    """Add a new key at or after its home, in a page with room. Returns its payload."""
    while count(bucket) == SLOTS:
        pointer(bucket, np.uint16)[_PASSED] += 1
        bucket = following(bucket)
    slot = count(bucket)
    pointer(bucket, np.uint64)[slot] = key
    pointer(bucket, np.uint8)[_COUNT] = slot + 1
    return payload_at(bucket, slot)


@helper
def discard(bucket: int, payload: int) -> None:
    """Remove the key that has this home and payload."""
    while bucket != payload & -CACHE_LINE:
        pointer(bucket, np.uint16)[_PASSED] -= 1
        bucket = following(bucket)
    slot, last = (payload - payload_at(bucket, 0)) // PAYLOAD_BYTES, count(bucket) - 1
    set_mark(bucket, slot, marks(bucket) >> last & 1)
    set_mark(bucket, last, 0)
    pointer(bucket, np.uint64)[slot] = key_at(bucket, last)
    pointer(payload, np.uint32)[0] = pointer(payload_at(bucket, last), np.uint32)[0]
    pointer(bucket, np.uint8)[_COUNT] = last


@helper
def clear(page: int) -> None:
    for word in range(PAGE_BYTES // 8):
        pointer(page, np.uint64)[word] = 0


@helper
def unpack(page: int, keys: Any, payloads: Any) -> int:
    """Copy out a page's keys and payloads, into arrays of PAGE_KEYS + SLOTS. Returns how many."""
    total = 0
    for bucket in range(page, page + PAGE_BYTES, CACHE_LINE):
        for slot in range(SLOTS):  # Copying empty slots too is faster than a branch that cannot be predicted.
            keys[total + slot] = key_at(bucket, slot)
            payloads[total + slot] = pointer(payload_at(bucket, slot), np.uint32)[0]
        total += count(bucket)
    return total


@helper
def unpack_marks(page: int, flags: Any) -> None:
    """In the order of `unpack`."""
    total = 0
    for bucket in range(page, page + PAGE_BYTES, CACHE_LINE):
        for slot in range(SLOTS):
            flags[total + slot] = marks(bucket) >> slot & 1
        total += count(bucket)
