"""Kernels that move rows between memory and their table's file.

A key's payload is the number of its *frame* in memory or, from COLD on, its slot in the file. A cold key's place is
negative. A frame is a record and a trailer, which holds the slot of its copy, its state and its weight.

Eviction is CLOCK with counts. A pull adds to a row's weight, and a sweep through the index takes from it. A row with
no weight left goes. It keeps its frame until its write has ended, so a refused write loses nothing.
"""

from typing import Any

import numpy as np

from psrpc.kernels.columns import ASSIGN, LOAD, PULL, PUSH, count_of, header_of
from psrpc.kernels.jit import INT, called, helper, kernel
from psrpc.kernels.memory import copy, on_stack, pointer, prefetch, prefetch_span, read_only_view
from psrpc.kernels.span import IN, OUT, Span
from psrpc.spec import IDLE_BYTES
from psrpc.store import batches
from psrpc.store import descriptor as field
from psrpc.store.disk import entries, slots
from psrpc.store.disk.entries import COPY, HEAD_BYTES, KEY, TABLE, WHERE
from psrpc.store.index import buckets, directory, pool
from psrpc.store.index.pool import COLD

TRAILER_BYTES = 8
WEIGHT, _STATE, _PURPOSE = 4, 5, 6  # Bytes of the trailer, after the slot.
_DIRTY, _WRITING, _CLEAN = range(3)
"""A frame's state: it has no slot; its slot is being written; its slot has the same record."""
USED, FETCHED, BORROWED, MOVING = range(4)
"""Why a row is in memory: it has served a request; it is about to; it is to be exported; its slot is to go."""
MOST_WEIGHT = 7
_AHEAD = 12
_PAGE_BYTES = 8 * (buckets.PAGE_KEYS + buckets.SLOTS)

LOOK, KEEP, READ, WRITE = range(4)
"""What `visit` does to the rows in memory: nothing; keep them for now; count a pull's use; a write's."""


@helper
def _trailer(table: int, place: int) -> Any:
    return pointer(place + pointer(table, np.int64)[field.RECORD_BYTES], np.uint8)


@helper
def _home(table: int, place: int) -> Any:
    return pointer(place + pointer(table, np.int64)[field.RECORD_BYTES], np.uint32)


@helper
def _drop_copy(table: int, place: int) -> None:
    trailer = _trailer(table, place)
    if trailer[_STATE] != _DIRTY:
        slots.free(slots.of(table), np.int64(_home(table, place)[0]))
        trailer[_STATE] = _DIRTY


@called
def _search(table: int, keys: int, count: int, stride: int, position: int) -> tuple[int, int]:
    """A key's payload and its place, or 0 for both. It readies the caches for the keys that follow."""
    d, key = directory.at(table), pointer(keys, np.uint64)
    if position + _AHEAD < count:
        prefetch(directory.route(d, key[(position + _AHEAD) * stride])[2])
    payload = buckets.search(directory.route(d, key[position * stride])[2], key[position * stride])
    return payload, pool.address(d.records, np.int64(pointer(payload, np.uint32)[0])) if payload else 0


@kernel(IN, IN, IN, OUT, INT, OUT)
def visit(
    headers: Span, keys: Span, tables: Span, lookup: Span, action: int, cold: Span
) -> tuple[int, int, int, int]:
    """Go through the rows that a batch needs, and list the cold ones while `cold` has room.

    Returns how many are cold, the bytes of their entries and of their values, and how many rows it may add.
    """
    (summaries, shards, unmarked), seen = batches.bind(headers, keys, lookup), 0
    total = size = asked = new = 0
    for position in range(count_of(headers)):
        table_id, kind, _, count, _ = header_of(headers, position)
        table, first, seen = batches.descriptor_of(tables, table_id), seen, seen + count
        is_write = kind in (PUSH, ASSIGN)
        new += count * (kind == LOAD)
        if not table or not ((is_write and action != READ) or (kind == PULL and action != WRITE)):
            continue
        key, places = keys.address + 8 * first, lookup.address + 8 * first
        fields, place = pointer(table, np.int64), pointer(places, np.int64)
        missing = batches.find_again(
            table, summaries, position, key, places, shards + 2 * first, unmarked + 8 * first
        )
        new += missing * is_write
        for i in range(count if fields[field.SLOTS] else 0):
            if place[i] < 0:
                if total < entries.length(cold):
                    entry = entries.item(cold, total)
                    slot = pool.slot_at(directory.at(table).records, place[i])
                    entry[WHERE] = fields[field.FILE] << 32 | slot
                    entry[TABLE], entry[KEY], entry[COPY] = table, pointer(key, np.int64)[i], size
                total, asked = total + 1, asked + fields[field.ROW_BYTES]
                size += HEAD_BYTES + fields[field.RECORD_BYTES]
            if action != LOOK and i + batches.AHEAD < count:
                prefetch(max(place[i + batches.AHEAD], 0) + fields[field.RECORD_BYTES])
            if action != LOOK and place[i] > 0:
                trailer = _trailer(table, place[i])
                gain = action == READ and trailer[_PURPOSE] == USED
                trailer[WEIGHT] = max(min(trailer[WEIGHT] + gain, MOST_WEIGHT), 1)
                if action != KEEP:
                    trailer[_PURPOSE] = USED
                if action == WRITE:
                    _drop_copy(table, place[i])
    return total, size, asked, new


@kernel(IN, INT, INT)
def install(listed: Span, first: int, purpose: int) -> int:
    """Give frames to the entries that were read and are still wanted.

    Returns the position of one that is damaged or has no room in its pool, or -1.
    """
    for position in range(first, entries.length(listed)):
        entry = entries.item(listed, position)
        table, slot = entry[TABLE], entries.slot_of(entry)
        fields, records = pointer(table, np.int64), directory.at(table).records
        payload, _ = _search(
            table, listed.address + 8 * KEY, entries.length(listed), entries.COLUMNS, position
        )
        if not payload or pointer(payload, np.uint32)[0] != COLD + slot:
            continue
        if not entry[COPY] or records[pool.LIVE] == records[pool.CAPACITY]:
            return position
        pointer(payload, np.uint32)[0] = frame = pool.take(records)
        place, held = pool.address(records, frame), slots.of(table)
        copy(place, entry[COPY] + HEAD_BYTES, fields[field.RECORD_BYTES])
        _home(table, place)[0], trailer = slot, _trailer(table, place)
        trailer[WEIGHT], trailer[_STATE], trailer[_PURPOSE] = purpose != MOVING, _CLEAN, purpose
        # A copy saves a write later, but a file that cannot grow needs its holes more.
        if slot >= held[slots.LIMIT] or (purpose == FETCHED and 3 * held[slots.LIVE] > 2 * held[slots.LIMIT]):
            _drop_copy(table, place)
        fields[field.VERSION] += 1
        held[slots.READS] += 1
    return -1


@kernel(INT, INT, INT, INT, OUT)
def sweep(table: int, page: int, pages: int, is_shortening: int, out: Span) -> tuple[int, int]:
    """Age the rows of up to `pages` pages, and list the keys that have no weight left, until `out` is nearly full.

    With `is_shortening`, it ages nothing. It drops the copies beyond the file's limit, and lists the cold keys there.
    Returns how many keys, and the next page.
    """
    d, found, total = directory.at(table), pointer(out.address, np.uint64), 0
    keys, payloads = pointer(on_stack(_PAGE_BYTES), np.uint64), pointer(on_stack(_PAGE_BYTES), np.uint32)
    places, limit = pointer(on_stack(_PAGE_BYTES), np.int64), slots.of(table)[slots.LIMIT]
    end = min(page + pages, d.pages[pool.LIVE])
    while page < end and total + buckets.PAGE_KEYS <= out.size // 8:
        hot = 0
        for i in range(buckets.unpack(pool.address(d.pages, page), keys, payloads)):
            payload = np.int64(payloads[i])
            if is_shortening and payload >= COLD + limit:
                found[total], total = keys[i], total + 1
            keys[hot], payloads[hot] = keys[i], payload
            hot += int(payload < COLD)
        for i in range(hot):
            places[i] = pool.address(d.records, np.int64(payloads[i]))
            prefetch(places[i] + pointer(table, np.int64)[field.RECORD_BYTES])
        for i in range(hot):
            trailer = _trailer(table, places[i])
            if is_shortening:
                if _home(table, places[i])[0] >= limit:
                    _drop_copy(table, places[i])
            elif trailer[_STATE] != _WRITING:
                found[total], weight = keys[i], int(trailer[WEIGHT])
                total, trailer[WEIGHT] = total + (weight == 0), max(weight - 1, 0)
        page += 1
    return total, page


@kernel(INT, IN, INT, OUT)
def evict(table: int, keys: Span, only_borrowed: int, dirty: Span) -> tuple[int, int]:
    """Free the frames of those keys that have no weight and a copy. Returns how many, and how many lack the copy.

    Those are listed in `dirty`.
    """
    fields, records, evicted, listed = pointer(table, np.int64), directory.at(table).records, 0, 0
    for position in range(keys.size // 8):
        payload, place = _search(table, keys.address, keys.size // 8, 1, position)
        if place <= 0:
            continue
        trailer, slot = _trailer(table, place), np.int64(_home(table, place)[0])
        if trailer[_PURPOSE] != BORROWED if only_borrowed else trailer[WEIGHT] != 0:
            continue
        if trailer[_STATE] == _CLEAN:
            if fields[field.TIMES]:
                time = place + fields[field.RECORD_BYTES] - IDLE_BYTES
                copy(slots.time_address(slots.of(table), slot), time, IDLE_BYTES)
            pool.free(records, np.int64(pointer(payload, np.uint32)[0]))
            pointer(payload, np.uint32)[0], evicted = COLD + slot, evicted + 1
        elif trailer[_STATE] == _DIRTY:
            pointer(dirty.address, np.uint64)[listed] = pointer(keys.address, np.uint64)[position]
            listed += 1
    fields[field.VERSION] += evicted
    return evicted, listed


@kernel(INT, IN, OUT, OUT)
def stage(table: int, keys: Span, listed: Span, copies: Span) -> int:
    """Give slots to dirty rows while there are any, and copy the rows out for a write. Returns how many."""
    count, size, held = 0, pointer(table, np.int64)[field.RECORD_BYTES], slots.of(table)
    for position in range(keys.size // 8):  # Until they have slots, entries hold their places.
        _, place = _search(table, keys.address, keys.size // 8, 1, position)
        if _trailer(table, place)[_STATE] == _DIRTY:  # Unless the key came before.
            _trailer(table, place)[_STATE] = _WRITING
            entry, count = entries.item(listed, count), count + 1
            entry[TABLE], entry[KEY], entry[COPY] = table, pointer(keys.address, np.int64)[position], place
    taken = slots.take(held, pointer(copies.address, np.uint32), count)
    for position in range(count):
        entry = entries.item(listed, position)
        if position < taken:
            _home(table, entry[COPY])[0] = entry[WHERE] = pointer(copies.address, np.uint32)[position]
        else:
            _trailer(table, entry[COPY])[_STATE] = _DIRTY
    for position in range(taken):
        if position + 4 < taken:
            prefetch_span(entries.item(listed, position + 4)[COPY], size)
        entry, target = entries.item(listed, position), copies.address + position * (HEAD_BYTES + size)
        copy(target + HEAD_BYTES, entry[COPY], size)
        entry[COPY] = target
    return taken


@kernel(INT, IN, INT)
def settle(table: int, keys: Span, is_written: int) -> None:
    """The write of these keys has ended. A table has one write at a time."""
    for position in range(keys.size // 8):
        _, place = _search(table, keys.address, keys.size // 8, 1, position)
        if place > 0 and _trailer(table, place)[_STATE] == _WRITING:
            if is_written:
                _trailer(table, place)[_STATE] = _CLEAN
            else:
                _drop_copy(table, place)


@kernel(INT, IN)
def release(table: int, payloads: Span) -> None:
    """Free the slots of keys that have been removed."""
    for payload in read_only_view(payloads.address, payloads.size // 4, np.uint32):
        if payload >= COLD:
            slots.free(slots.of(table), np.int64(payload) - COLD)
        else:
            _drop_copy(table, pool.address(directory.at(table).records, np.int64(payload)))


@kernel(IN, OUT)
def measure(descriptors: Span, holes: Span) -> tuple[int, int, int]:
    """The bytes that must stay in memory, of frames, and of holes between frames. `holes` gets each table's."""
    fixed = frames = unused = 0
    for position in range(descriptors.size // 8):
        table = pointer(descriptors.address, np.int64)[position]
        d, is_spilling = directory.at(table), pointer(table, np.int64)[field.SLOTS] != 0
        touched = d.records[pool.TOUCHED] * d.records[pool.ITEM_BYTES]
        live = d.records[pool.LIVE] * d.records[pool.ITEM_BYTES]
        fixed += d.pages[pool.TOUCHED] * buckets.PAGE_BYTES + 4 * (len(d.entries) + len(d.fills))
        fixed += slots.of(table)[slots.NBYTES] if is_spilling else touched
        pointer(holes.address, np.int64)[position] = (touched - live) * is_spilling
        frames, unused = frames + live * is_spilling, unused + (touched - live) * is_spilling
    return fixed, frames, unused


KERNELS = visit, install, sweep, evict, stage, settle, release, measure
