"""The index's kernels: extendible hashing, from a key through a directory to a page.

The directory lists each shard's entries in turn, and a page serves a run of consecutive entries. So a
small table is one page, a shard's keys are found without reading the others', and growth splits one page
at a time. A record of four bytes is *inline*: it is its key's payload. For a longer one, the payload is its number
in a pool. A record's address is called its place, and 0 is no place.
"""

from typing import Any, NamedTuple

import numba
import numpy as np

from psrpc.kernels.hashing import mix, shard_of
from psrpc.kernels.jit import INT, Array, called, helper, kernel, reads, writes
from psrpc.kernels.memory import (
    CACHE_LINE,
    address_of,
    call,
    copy,
    on_stack,
    pointer,
    prefetch,
    read_only_view,
    view,
)
from psrpc.store import descriptor as field
from psrpc.store.index import buckets, pool
from psrpc.store.index.buckets import PAGE_BYTES, PAGE_KEYS, PAYLOAD_BYTES, SLOTS

_AHEAD = 24  # Keys between asking for a cache line and reading it.
BLOCK = 1024  # Keys whose cache lines stay close until they are needed again.
DONE, NO_RECORDS = -1, -2
_BLOCK_WORDS_BYTES = 4 * BLOCK
_SPARE_KEYS = PAGE_KEYS + SLOTS
_SPARE_BYTES = 8 * _SPARE_KEYS


class Directory(NamedTuple):
    entries: Array  # uint32: the page that serves each.
    starts: Array  # int64[shards + 1]: each shard's first entry.
    sizes: Array  # int64[shards]: each shard's number of keys.
    fills: Array  # int32: each page's number of keys.
    pages: Array  # The state of the pool of pages.
    records: Array  # The state of the pool of records.
    salt: int


_COUNTS = writes(np.int64)
DIRECTORY = numba.types.NamedTuple(
    (writes(np.uint32), _COUNTS, _COUNTS, writes(np.int32), _COUNTS, _COUNTS, INT), Directory
)
_KEYS = reads(np.uint64)
SPARE = numba.types.Tuple((writes(np.uint64), writes(np.uint32), writes(np.int64)))
Spare = tuple[Array, ...]


def spare() -> Spare:
    """Room for one page's keys, payloads and home buckets."""
    return tuple(np.empty(_SPARE_KEYS, dtype) for dtype in (np.uint64, np.uint32, np.int64))


@helper
def at(table: int) -> Directory:
    """The directory of the table whose descriptor has this address."""
    fields = pointer(table, np.int64)
    return Directory(
        view(fields[field.ENTRIES], fields[field.ENTRY_COUNT], np.uint32),
        view(fields[field.STARTS], fields[field.SHARD_COUNT] + 1, np.int64),
        view(fields[field.SIZES], fields[field.SHARD_COUNT], np.int64),
        view(fields[field.FILLS], fields[field.FILL_COUNT], np.int32),
        view(fields[field.PAGES], pool.STATE_WORDS, np.int64),
        view(fields[field.RECORDS], pool.STATE_WORDS, np.int64),
        fields[field.SALT],
    )


@helper
def needs(d: Directory, count: int, is_ahead: bool) -> tuple[Any, Any]:
    """The pages and the records that `count` new keys may bring the pools to. It works outside kernels too.

    With `is_ahead`, it gives a quarter more. Pages fill up together, but it is safe to assume that at most one key in
    32 splits a page.
    """
    pages, records = d.pages[pool.LIVE], d.records[pool.LIVE] + count
    pages += min(count // 32, pages + 3 * count // PAGE_KEYS) + 16
    if d.records[pool.ITEM_BYTES] == PAYLOAD_BYTES:
        records = 0
    if is_ahead:
        return pages + pages // 4, max(records, min(records + records // 4, pool.MAX_ITEMS))
    return pages, records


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
def route(d: Directory, key: Any) -> tuple[Any, Any, Any]:
    """A key's shard, entry and home bucket."""
    shard, entry, hashed = _locate(d, key)
    return shard, entry, _home(d, entry, hashed)


@helper
def prefetch_home(d: Directory, keys: Array, position: int) -> None:
    if position < len(keys):
        prefetch(route(d, keys[position])[2])


@helper
def _is_inline(d: Directory) -> Any:
    return d.records[pool.ITEM_BYTES] == PAYLOAD_BYTES


@helper
def _read(payload: int) -> Any:
    return np.int64(pointer(payload, np.uint32)[0])


@called
def find(table: int, keys: int, total: int, places: int, shards: int, unmarked: int) -> tuple[int, int]:
    """Write each key's place (int64) and shard (uint16). Returns how many keys have no place, and how many no mark.

    If the table tracks its changes, the payloads of those with no mark are listed at `unmarked` (int64). Their buckets
    are in the cache now, so a write must come back to a bucket only once between two saves.
    """
    d, missing = at(table), 0
    # An inline record is not listed, since its write goes to the bucket anyway.
    tracks = pointer(table, np.int64)[field.TRACKS] and not _is_inline(d)
    to_mark, listed = pointer(unmarked, np.int64), 0
    words = pointer(on_stack(_BLOCK_WORDS_BYTES), np.uint32)
    strays = pointer(on_stack(_BLOCK_WORDS_BYTES), np.uint32)
    for start in range(0, total, BLOCK):
        key, place = pointer(keys + 8 * start, np.uint64), pointer(places + 8 * start, np.int64)
        shard, length, count = pointer(shards + 2 * start, np.uint16), min(BLOCK, total - start), 0
        # Each loop is short, so that the processor has many keys' cache misses under way at once.
        for i in range(length):
            shard[i], entry, place[i] = _locate(d, key[i])
            words[i] = entry
            prefetch(address_of(d.entries) + 4 * entry)
        for i in range(length):
            place[i] = _home(d, np.int64(words[i]), place[i])
        for i in range(min(_AHEAD, length)):
            prefetch(place[i])
        for i in range(length):
            if i + _AHEAD < length:
                prefetch(place[i + _AHEAD])
            # Assume that the key is in its home bucket, as 19 in 20 are, and list it if not.
            slot = buckets.slot_of(place[i], key[i])
            payload = buckets.payload_at(place[i], slot)
            if tracks:
                to_mark[listed] = payload
                listed += ~(buckets.marks(place[i]) | 1 << SLOTS) >> slot & 1
            place[i], words[i], strays[count] = payload, _read(payload), i
            count += slot == SLOTS
        for stray in range(count):
            prefetch(buckets.following(place[strays[stray]] & -CACHE_LINE))
        for stray in range(count):
            which = strays[stray]
            bucket = place[which] & -CACHE_LINE
            place[which] = (
                buckets.search(buckets.following(bucket), key[which]) if buckets.was_passed(bucket) else 0
            )
            if place[which]:
                words[which] = _read(place[which])
                if tracks and not buckets.is_marked(place[which]):
                    to_mark[listed] = place[which]
                    listed += 1
            else:
                missing += 1
        if not _is_inline(d):
            for i in range(length):
                place[i] = pool.address(d.records, np.int64(words[i])) if place[i] else 0
    return missing, listed


@helper
def _split(d: Directory, entry: int) -> bool:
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
    keys, homes = pointer(on_stack(_SPARE_BYTES), np.uint64), pointer(on_stack(_SPARE_BYTES), np.int64)
    payloads, marks = pointer(on_stack(_SPARE_BYTES), np.uint32), pointer(on_stack(_SPARE_KEYS), np.uint8)
    total = buckets.unpack(pool.address(d.pages, old), keys, payloads)
    buckets.unpack_marks(pool.address(d.pages, old), marks)
    buckets.clear(pool.address(d.pages, old))
    buckets.clear(pool.address(d.pages, new))
    for i in range(total):
        _, entry, homes[i] = route(d, keys[i])
        kept += entry < middle
    for i in range(total):
        payload = buckets.add(homes[i], keys[i])
        pointer(payload, np.uint32)[0] = payloads[i]
        if marks[i]:
            buckets.mark(payload)
    d.fills[old], d.fills[new] = kept, total - kept
    return True


@called
def insert(table: int, keys: int, count: int, places: int, initialize: bool) -> int:
    """Give a new record to each key whose place is 0. All places must be found again afterwards.

    Returns DONE, or what it lacks: NO_RECORDS, or else room for a page of this shard to split.
    """
    d, fields, known = at(table), pointer(table, np.int64), pointer(places, np.int64)
    given, done = read_only_view(keys, count, np.uint64), 0
    fields[field.VERSION] += 1
    while done < count:
        if known[done]:
            done += 1
            continue
        prefetch_home(d, given, done + _AHEAD // 2)
        key = given[done]
        shard, entry, bucket = route(d, key)
        place = buckets.search(bucket, key)
        if place:
            known[done] = place
        elif d.fills[d.entries[entry]] >= PAGE_KEYS:
            if not _split(d, entry):
                return np.int64(shard)  # type: ignore[return-value]
        elif not _is_inline(d) and d.records[pool.LIVE] == d.records[pool.CAPACITY]:
            return NO_RECORDS
        else:
            known[done] = place = buckets.add(bucket, key)
            if not _is_inline(d):
                record = pool.take(d.records)
                pointer(place, np.uint32)[0] = record
                place = pool.address(d.records, record)
            copy(place, fields[field.BLANK], d.records[pool.ITEM_BYTES])
            if initialize and fields[field.DRAW]:
                call(fields[field.DRAW], (table, np.int64(key), place))
            d.fills[d.entries[entry]] += 1
            d.sizes[shard] += 1
    return DONE


@kernel(DIRECTORY, _KEYS, writes(np.uint32))
def remove(d: Directory, keys: Array, payloads: Array) -> int:
    """Returns how many were stored, and lists their payloads. Their records are freed, but still intact."""
    total = 0
    for i, key in enumerate(keys):
        prefetch_home(d, keys, i + _AHEAD // 2)
        shard, entry, bucket = route(d, key)
        payload = buckets.search(bucket, key)
        if payload:
            payloads[total], total = _read(payload), total + 1
            if not _is_inline(d) and _read(payload) < d.records[pool.TOUCHED]:
                pool.free(d.records, _read(payload))
            buckets.discard(bucket, payload)
            d.fills[d.entries[entry]] -= 1
            d.sizes[shard] -= 1
    return total


@kernel(DIRECTORY, reads(np.bool_), writes(np.uint64), SPARE)
def list_keys(d: Directory, chosen: Array, out: Array, spare: Spare) -> None:
    """Fill `out`, which has the chosen shards' size, with their keys."""
    keys, payloads, _ = spare
    total, previous = 0, -1
    for shard in range(len(chosen)):
        for entry in range(d.starts[shard], d.starts[shard + 1] if chosen[shard] else 0):
            page = np.int64(d.entries[entry])
            if page != previous:  # A page serves one run of entries, so it is read once.
                previous = page  # type: ignore[assignment]
                for i in range(buckets.unpack(pool.address(d.pages, previous), keys, payloads)):
                    if chosen[shard_of(keys[i], len(d.sizes))]:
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


KERNELS = remove, list_keys, pack_pages, pack_records, pool.drop_last_holes
