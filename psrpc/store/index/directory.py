"""The index's kernels: extendible hashing, from a key through a directory to a page.

The directory lists each shard's entries in turn, and a page serves a run of consecutive entries. So a
small table is one page, a shard's keys are found without reading the others', and growth splits one page
at a time. A record of four bytes is its key's payload; for a longer one the payload is its number in a pool.
A record's address is called its place, and 0 is no place.
"""

from typing import Any, NamedTuple

import numba
import numpy as np

from psrpc.kernels.hashing import mix, shard_of
from psrpc.kernels.jit import INT, Array, helper, kernel, reads, writes
from psrpc.kernels.memory import CACHE_LINE, address_of, copy, pointer, prefetch
from psrpc.store.index import buckets, pool
from psrpc.store.index.buckets import PAGE_BYTES, PAGE_KEYS, PAYLOAD_BYTES, SLOTS

_AHEAD = 24  # Keys between asking for a cache line and reading it.
BLOCK = 1024  # Keys whose cache lines stay close until they are needed again.


class Directory(NamedTuple):
    entries: Array  # uint32: the page that serves each.
    starts: Array  # int64[shards + 1]: each shard's first entry.
    sizes: Array  # int64[shards]: each shard's number of keys.
    fills: Array  # int32: each page's number of keys.
    pages: Array  # The state of the pool of pages.
    records: Array  # The state of the pool of records.
    salt: int


_COUNTS = writes(np.int64)
_FIELDS = numba.types.Tuple((writes(np.uint32), _COUNTS, _COUNTS, writes(np.int32), _COUNTS, _COUNTS, INT))
DIRECTORY = numba.types.NamedTuple(_FIELDS.types, Directory)
_KEYS = reads(np.uint64)
SPARE = numba.types.Tuple((writes(np.uint64), writes(np.uint32), writes(np.int64)))
Spare = tuple[Array, ...]


def spare() -> Spare:
    """Room for one page's keys, payloads and home buckets."""
    return tuple(np.empty(PAGE_KEYS + SLOTS, dtype) for dtype in (np.uint64, np.uint32, np.int64))


@helper
def _locate(d: Directory, key: Any) -> tuple[Any, Any, Any]:
    """A key's shard, entry and hash."""
    shard = shard_of(key, len(d.sizes))
    hashed = mix(key ^ np.uint64(d.salt))
    # x + x^2/2, scaled to 0..1, sends twice as many keys to a shard's first entry as to its last. Pages
    # then split at different times, and memory follows the number of rows instead of doubling in steps.
    x = np.int64(hashed >> np.uint64(33))
    position = ((x + (x * x >> 32)) * (2**32 // 3)) >> 31
    start = d.starts[shard]
    return shard, start + ((d.starts[shard + np.uint64(1)] - start) * position >> 31), np.int64(hashed)


@helper
def _home(d: Directory, entry: Any, hashed: Any) -> Any:
    return buckets.home(pool.address(d.pages, np.int64(d.entries[np.uint64(entry)])), hashed)


@helper
def _route(d: Directory, key: Any) -> tuple[Any, Any, Any]:
    """A key's shard, entry and home bucket."""
    shard, entry, hashed = _locate(d, key)
    return shard, entry, _home(d, entry, hashed)


@helper
def _prefetch_home(d: Directory, keys: Array, position: int) -> None:
    if position < len(keys):
        prefetch(_route(d, keys[position])[2])


@helper
def _is_inline(d: Directory) -> Any:
    return d.records[pool.ITEM_BYTES] == PAYLOAD_BYTES


@helper
def _read(payload: int) -> Any:
    return np.int64(pointer(payload, np.uint32)[0])


@kernel(_FIELDS, _KEYS, writes(np.int64), writes(np.uint16), writes(np.uint32), writes(np.uint32))
def find(fields: Any, keys: Array, places: Array, shards: Array, payloads: Array, strays: Array) -> int:
    """Write each key's place and shard, and its payload if it has one. Returns how many keys have none.

    `fields` is the directory as a plain tuple, which crosses from Python much faster. `strays` is room
    for a block. Positions are unsigned, which spares a test for negative ones at every use.
    """
    d, total, missing = Directory(*fields), np.uint64(len(keys)), 0
    for start in range(np.uint64(0), total, np.uint64(BLOCK)):
        end, count = min(start + np.uint64(BLOCK), total), np.uint64(0)
        # Each loop is short, so that the processor has many keys' cache misses under way at once.
        for i in range(start, end):
            shards[i], entry, places[i] = _locate(d, keys[i])
            payloads[i] = entry
            prefetch(address_of(d.entries) + 4 * entry)
        for i in range(start, end):
            places[i] = _home(d, np.int64(payloads[i]), places[i])
        for i in range(start, min(start + np.uint64(_AHEAD), end)):
            prefetch(places[i])
        for i in range(start, end):
            if i + np.uint64(_AHEAD) < end:
                prefetch(places[i + np.uint64(_AHEAD)])
            # Assume that the key is in its home bucket, as 19 in 20 are, and list it if not.
            slot = buckets.slot_of(places[i], keys[i])
            payload = buckets.payload_at(places[i], slot)
            places[i], payloads[i], strays[count] = payload, _read(payload), i
            count += np.uint64(slot == SLOTS)
        for stray in range(count):
            prefetch(buckets.following(places[strays[stray]] & -CACHE_LINE))
        for stray in range(count):
            i = strays[stray]
            bucket = places[i] & -CACHE_LINE
            places[i] = (
                buckets.search(buckets.following(bucket), keys[i]) if buckets.was_passed(bucket) else 0
            )
            if places[i]:
                payloads[i] = _read(places[i])
            else:
                missing += 1
        if not _is_inline(d):
            for i in range(start, end):
                places[i] = pool.address(d.records, np.int64(payloads[i])) if places[i] else 0
    return missing


@helper
def _split(d: Directory, entry: int, spare: Spare) -> bool:
    """Give half of a page's run to a new page, unless that needs a wider directory or more memory."""
    old = np.int64(d.entries[entry])
    low, high = entry, entry + 1
    while low > 0 and d.entries[low - 1] == old:
        low -= 1
    while high < len(d.entries) and d.entries[high] == old:
        high += 1
    if high - low == 1 or d.pages[pool.LIVE] == d.pages[pool.CAPACITY]:
        return False
    new, middle, kept = pool.take(d.pages), (low + high) // 2, 0
    for moved in range(middle, high):
        d.entries[moved] = new
    keys, payloads, homes = spare
    total = buckets.unpack(pool.address(d.pages, old), keys, payloads)
    buckets.clear(pool.address(d.pages, old))
    buckets.clear(pool.address(d.pages, new))
    for i in range(total):
        _, entry, homes[i] = _route(d, keys[i])
        kept += entry < middle
    for i in range(total):
        pointer(buckets.add(homes[i], keys[i]), np.uint32)[0] = payloads[i]
    d.fills[old], d.fills[new] = kept, total - kept
    return True


@kernel(DIRECTORY, _KEYS, reads(np.uint8), SPARE)
def insert(d: Directory, keys: Array, blank: Array, spare: Spare) -> tuple[int, int]:
    """Give each new key a copy of `blank`, from records that were reserved.

    Returns how many keys were dealt with and, if that is not all, the shard whose page could not split.
    """
    done = 0
    while done < len(keys):
        _prefetch_home(d, keys, done + _AHEAD // 2)
        key = keys[done]
        shard, entry, bucket = _route(d, key)
        if buckets.search(bucket, key):
            done += 1
        elif d.fills[d.entries[entry]] < PAGE_KEYS:
            place = buckets.add(bucket, key)
            if not _is_inline(d):
                record = pool.take(d.records)
                pointer(place, np.uint32)[0] = record
                place = pool.address(d.records, record)
            copy(place, address_of(blank), len(blank))
            d.fills[d.entries[entry]] += 1
            d.sizes[shard] += 1
            done += 1
        elif not _split(d, entry, spare):
            return done, np.int64(shard)  # type: ignore[return-value]
    return done, -1


@kernel(DIRECTORY, _KEYS)
def remove(d: Directory, keys: Array) -> None:
    for i, key in enumerate(keys):
        _prefetch_home(d, keys, i + _AHEAD // 2)
        shard, entry, bucket = _route(d, key)
        payload = buckets.search(bucket, key)
        if payload:
            if not _is_inline(d):
                pool.free(d.records, _read(payload))
            buckets.discard(bucket, payload)
            d.fills[d.entries[entry]] -= 1
            d.sizes[shard] -= 1


@kernel(DIRECTORY, INT, writes(np.uint64), SPARE)
def list_keys(d: Directory, shard: int, out: Array, spare: Spare) -> None:
    """Fill `out`, which has the shard's size, with its keys."""
    keys, payloads, _ = spare
    total, previous = 0, -1
    for entry in range(d.starts[shard], d.starts[shard + 1]):
        page = np.int64(d.entries[entry])
        if page != previous:
            previous = page  # type: ignore[assignment]
            for i in range(buckets.unpack(pool.address(d.pages, previous), keys, payloads)):
                if np.int64(shard_of(keys[i], len(d.sizes))) == shard:
                    out[total] = keys[i]
                    total += 1


@kernel(DIRECTORY, reads(np.int64), writes(np.int64))
def pack_pages(d: Directory, unused: Array, used: Array) -> None:
    """Free the `unused` pages and move the `used` ones to the front, overwriting their numbers."""
    for page in unused:
        pool.free(d.pages, page)
    for i in range(len(used)):
        page = pool.settle(d.pages, used[i])
        d.fills[page] = d.fills[used[i]]
        used[i] = page


@kernel(DIRECTORY, INT, INT)
def pack_records(d: Directory, first: int, count: int) -> None:
    """Move the records of `count` pages, from the `first` on, to the front of their pool."""
    for number in range(first, min(first + count, d.pages[pool.LIVE])):
        page = pool.address(d.pages, number)
        for bucket in range(page, page + PAGE_BYTES, CACHE_LINE):
            for slot in range(buckets.count(bucket)):
                payload = buckets.payload_at(bucket, slot)
                pointer(payload, np.uint32)[0] = pool.settle(d.records, _read(payload))


KERNELS = find, insert, remove, list_keys, pack_pages, pack_records, pool.drop_last_holes
