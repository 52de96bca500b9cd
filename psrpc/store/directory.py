"""The index's kernels: extendible hashing, from a key through a directory to a page.

The directory lists each shard's entries in turn, and a page serves a run of consecutive entries. So a
small table is one page, a shard's keys are found without reading the others', and growth splits one page
at a time. A record of four bytes is its key's payload; for a longer one the payload is its number in a pool.
A record's address is called its place, and 0 is no place.
"""

from typing import Any, NamedTuple

import numba
import numpy as np

from psrpc.store import buckets, pool
from psrpc.store.buckets import PAGE_BYTES, PAGE_KEYS, PAYLOAD_BYTES
from psrpc.store.hashing import mix, shard_of
from psrpc.store.jit import INT, KEY, Array, helper, kernel, reads, writes
from psrpc.store.memory import CACHE_LINE, address_of, copy, pointer, prefetch

_AHEAD = 32  # Keys between asking for a cache line and reading it.


class Directory(NamedTuple):
    entries: Array  # uint32: the page that serves each.
    starts: Array  # int64[shards + 1]: each shard's first entry.
    sizes: Array  # int64[shards]: each shard's number of keys.
    fills: Array  # int32: each page's number of keys.
    pages: Array  # The state of the pool of pages.
    records: Array  # The state of the pool of records.
    salt: np.uint64


_COUNTS = writes(np.int64)
_DIRECTORY = numba.types.NamedTuple(
    (writes(np.uint32), _COUNTS, _COUNTS, writes(np.int32), _COUNTS, _COUNTS, KEY), Directory
)
_KEYS = reads(np.uint64)
_SPARE = writes(np.uint64), writes(np.uint32)  # Room for `buckets.unpack`.


@helper
def _route(d: Directory, key: Any) -> tuple[Any, Any, Any]:
    """A key's shard, entry and home bucket."""
    shard = shard_of(key, len(d.sizes))
    hashed = mix(key ^ d.salt)
    # x + x^2/2, scaled to 0..1, sends twice as many keys to a shard's first entry as to its last. Pages
    # then split at different times, and memory follows the number of rows instead of doubling in steps.
    x = np.int64(hashed >> np.uint64(33))
    position = ((x + (x * x >> 32)) * (2**32 // 3)) >> 31
    start = d.starts[shard]
    entry = start + ((d.starts[shard + np.uint64(1)] - start) * position >> 31)
    return shard, entry, buckets.home(pool.address(d.pages, np.int64(d.entries[np.uint64(entry)])), hashed)


@helper
def _is_inline(d: Directory) -> Any:
    return d.records[pool.ITEM_BYTES] == PAYLOAD_BYTES


@helper
def _record(payload: int) -> Any:
    return np.int64(pointer(payload, np.uint32)[0])


@kernel(_DIRECTORY, _KEYS, writes(np.int64), writes(np.uint16))
def find(d: Directory, keys: Array, places: Array, shards: Array) -> int:
    """Write each key's place and shard. Returns how many keys have no place.

    A key goes through three stages, _AHEAD keys apart, so that none waits for memory. Between them,
    `places` holds the bucket to read next, negated.
    """
    inline, missing, total = _is_inline(d), 0, np.uint64(len(keys))
    lag = np.uint64(min(_AHEAD, len(keys)))
    for i in range(total + lag + lag):
        if i < total:
            shards[i], _, bucket = _route(d, keys[i])
            prefetch(bucket)
            places[i] = -bucket
        j = i - lag  # Unsigned, so it is past `total` until its stage begins.
        if j < total:
            bucket = -places[j]
            payload = buckets.match(bucket, keys[j])
            if not payload and buckets.was_passed(bucket):
                bucket = buckets.following(bucket)
                prefetch(bucket)
                prefetch(buckets.following(bucket))
                payload = -bucket
            places[j] = payload
        k = j - lag
        if k < total:
            payload = places[k]
            if payload < 0:
                payload = buckets.search(-payload, keys[k])
            missing += payload == 0
            places[k] = payload if inline or not payload else pool.address(d.records, _record(payload))
    return missing


@helper
def _split(d: Directory, entry: int, keys: Array, payloads: Array) -> bool:
    """Give half of a page's run to a new page, unless that needs a wider directory or more memory."""
    old = np.int64(d.entries[entry])
    low, high = entry, entry + 1
    while low > 0 and d.entries[low - 1] == old:
        low -= 1
    while high < len(d.entries) and d.entries[high] == old:
        high += 1
    if high - low == 1 or d.pages[pool.LIVE] == d.pages[pool.CAPACITY]:
        return False
    new = pool.take(d.pages)
    for moved in range((low + high) // 2, high):
        d.entries[moved] = new
    total = buckets.unpack(pool.address(d.pages, old), keys, payloads)
    for page in (old, new):
        buckets.clear(pool.address(d.pages, page))
        d.fills[page] = 0
    for i in range(total):
        _, entry, bucket = _route(d, keys[i])
        pointer(buckets.add(bucket, keys[i]), np.uint32)[0] = payloads[i]
        d.fills[d.entries[entry]] += 1
    return True


@kernel(_DIRECTORY, _KEYS, reads(np.uint8), *_SPARE)
def insert(
    d: Directory, keys: Array, blank: Array, spare_keys: Array, spare_payloads: Array
) -> tuple[int, int]:
    """Give each new key a copy of `blank`, from records that were reserved.

    Returns how many keys were dealt with and, if that is not all, the shard whose page could not split.
    """
    done = 0
    while done < len(keys):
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
        elif not _split(d, entry, spare_keys, spare_payloads):
            return done, np.int64(shard)  # type: ignore[return-value]
    return done, -1


@kernel(_DIRECTORY, _KEYS)
def remove(d: Directory, keys: Array) -> None:
    for key in keys:
        shard, entry, bucket = _route(d, key)
        payload = buckets.search(bucket, key)
        if payload:
            if not _is_inline(d):
                pool.free(d.records, _record(payload))
            buckets.discard(bucket, payload)
            d.fills[d.entries[entry]] -= 1
            d.sizes[shard] -= 1


@kernel(_DIRECTORY, INT, writes(np.uint64), *_SPARE)
def list_keys(d: Directory, shard: int, out: Array, keys: Array, payloads: Array) -> None:
    """Fill `out`, which has the shard's size, with its keys."""
    total, previous = 0, -1
    for entry in range(d.starts[shard], d.starts[shard + 1]):
        page = np.int64(d.entries[entry])
        if page != previous:
            previous = page  # type: ignore[assignment]
            for i in range(buckets.unpack(pool.address(d.pages, previous), keys, payloads)):
                if np.int64(shard_of(keys[i], len(d.sizes))) == shard:
                    out[total] = keys[i]
                    total += 1


@kernel(_DIRECTORY, reads(np.int64), writes(np.int64))
def pack_pages(d: Directory, unused: Array, used: Array) -> None:
    """Free the `unused` pages and move the `used` ones to the front, writing their new numbers over the old."""
    for page in unused:
        pool.free(d.pages, page)
    for i in range(len(used)):
        page = pool.settle(d.pages, used[i])
        d.fills[page] = d.fills[used[i]]
        used[i] = page


@kernel(_DIRECTORY)
def pack_records(d: Directory) -> None:
    """Move the live records to the front of their pool. The pages must be packed."""
    for number in range(d.pages[pool.LIVE]):
        page = pool.address(d.pages, number)
        for bucket in range(page, page + PAGE_BYTES, CACHE_LINE):
            for slot in range(buckets.count(bucket)):
                payload = buckets.payload_at(bucket, slot)
                pointer(payload, np.uint32)[0] = pool.settle(d.records, _record(payload))


KERNELS = find, insert, remove, list_keys, pack_pages, pack_records
