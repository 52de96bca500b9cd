"""Kernels that find, read or write the rows of a whole batch, in any number of tables.

`tables` is int64: the tables' ids in ascending order, then their descriptors' addresses. `lookup` starts as zeros and
remembers where the batch's keys are, so a push can reuse that of the pull before it. It has a place (int64) for each
key, a summary of each operation, each key's shard (uint16) and, at its end, room to list each key as unmarked (int64).

`team` is 0, or the address of a `threads.Team`, whose `finish` must follow.
"""

from typing import Any, NamedTuple

import numpy as np

from psrpc.kernels.columns import (
    ASSIGN,
    HEADER,
    LOAD,
    PULL,
    PUSH,
    carried,
    count_of,
    header_of,
    padded,
    slot_of,
)
from psrpc.kernels.jit import INT, Array, called, helper, kernel
from psrpc.kernels.memory import CACHE_LINE, call, copy, pointer, prefetch, prefetch_span
from psrpc.kernels.span import IN, OUT, Span
from psrpc.spec import IDLE_BYTES
from psrpc.store import descriptor as field
from psrpc.store.index import buckets, directory, pool
from psrpc.store.index.directory import BLOCK

AHEAD = 32  # Records between asking for one and using it.
# An operation's summary in a lookup, as int64.
_TABLE, _COUNT, _VERSION, _MISSING, _UNMARKED = range(5)
_SUMMARY_BYTES = 40
_KEY = np.dtype(np.uint64)


class Rows(NamedTuple):
    """What names a batch's rows to a kernel."""

    headers: bytes
    keys: Any
    tables: Any
    lookup: bytearray


def one_operation(kind: int, keys: Array, width: int, tables: Array) -> Rows:
    """A batch of one operation, on the table whose id in `tables` is 0."""
    if keys.dtype != _KEY:
        raise TypeError(f"keys must be uint64, not {keys.dtype}")
    header = HEADER.pack(0, kind, 0, len(keys), width, 0, 0)
    return Rows(header, keys, tables, new_lookup(header, keys.nbytes))


def new_lookup(headers: bytes, key_bytes: int) -> bytearray:
    return bytearray(2 * key_bytes + key_bytes // 4 + len(headers) + 8)  # A header is as long as a summary.


def places_and_shards(lookup: bytearray, count: int) -> tuple[Array, Array]:
    """What the lookup of a single operation holds."""
    places = np.ndarray(count, np.int64, lookup)
    return places, np.ndarray(count, np.uint16, lookup, places.nbytes + _SUMMARY_BYTES)


@helper
def descriptor_of(tables: Span, table: int) -> int:
    slot = slot_of(tables.address, tables.size // 16, table)
    return pointer(tables.address + tables.size // 2, np.int64)[slot] if slot >= 0 else 0


@called
def bind(headers: Span, keys: Span, lookup: Span) -> tuple[int, int, int]:
    """Forget what `lookup` knows of other operations. Returns the addresses of its summaries, shards and unmarked."""
    summaries, is_same = lookup.address + keys.size, True
    shards = summaries + _SUMMARY_BYTES * count_of(headers)
    unmarked = lookup.address + lookup.size - keys.size & -8
    if shards + keys.size // 4 > unmarked:
        raise ValueError("a lookup is too small for its batch")
    for position in range(count_of(headers)):
        table, _, _, count, _ = header_of(headers, position)
        summary = pointer(summaries + _SUMMARY_BYTES * position, np.int64)
        is_same = is_same and summary[_TABLE] == table and summary[_COUNT] == count
        if not is_same:
            summary[_TABLE], summary[_COUNT], summary[_VERSION] = table, count, 0
    return summaries, shards, unmarked


@helper
def _find(table: int, summary: Any, keys: int, places: int, shards: int, unmarked: int) -> None:
    version = pointer(table, np.int64)[field.VERSION]
    if summary[_VERSION] != version:
        summary[_MISSING], summary[_UNMARKED] = directory.find(
            table, keys, summary[_COUNT], places, shards, unmarked
        )
        summary[_VERSION] = version


@helper
def find_again(
    table: int, summaries: int, position: int, keys: int, places: int, shards: int, unmarked: int
) -> Any:
    """Bring one operation's part of a lookup up to date. Returns how many of its keys have no row."""
    summary = pointer(summaries + _SUMMARY_BYTES * position, np.int64)
    _find(table, summary, keys, places, shards, unmarked)
    return summary[_MISSING]


@helper
def prefetch_first(places: int, count: int, size: int) -> None:
    for i in range(min(count, AHEAD)):
        prefetch_span(pointer(places, np.int64)[i], size)


@helper
def mark(payloads: int, i: int, count: int) -> None:
    payload = pointer(payloads, np.int64)
    if i + AHEAD < count:
        prefetch(payload[i + AHEAD])
    buckets.mark(payload[i])


@helper
def _gather(places: int, count: int, blank: int, out: int, size: int) -> None:
    place = pointer(places, np.int64)
    for i in range(count):
        if size > 4 and i + AHEAD < count and place[i + AHEAD]:
            prefetch_span(place[i + AHEAD], size)
        copy(out + i * size, place[i] if place[i] else blank, size)


@helper
def _defer(team: int, operation: tuple[int, ...]) -> None:
    call(pointer(team, np.int64)[0], (team,) + operation)  # noqa: RUF005


@helper
def read_rows(
    table: int, keys: int, count: int, places: int, shards: int, unmarked: int, row: int, size_field: int
) -> tuple[int, int]:
    """Find keys and copy out their rows. Returns what `directory.find` does."""
    fields, missing, listed = pointer(table, np.int64), 0, 0
    size, blank = fields[size_field], fields[field.BLANK]
    # A short record lies in its bucket, so it is read while that is still in the cache.
    for start in range(0, count, BLOCK):
        key, place, length = keys + 8 * start, places + 8 * start, min(BLOCK, count - start)
        absent, more = directory.find(table, key, length, place, shards + 2 * start, unmarked + 8 * listed)
        if fields[field.GATHER] and size_field == field.ROW_BYTES:
            prefetch_first(place, length, fields[field.RECORD_BYTES])
            call(fields[field.GATHER], (table, key, place, length, row))
        elif size == 4:
            _gather(place, length, blank, row, 4)
        elif size == CACHE_LINE:  # A common size, and a known one needs no tests for each row.
            prefetch_first(place, length, CACHE_LINE)
            _gather(place, length, blank, row, CACHE_LINE)
        else:
            prefetch_first(place, length, size)
            _gather(place, length, blank, row, size)
        for i in range(length if absent and fields[field.DRAW] and not fields[field.GATHER] else 0):
            if not pointer(place, np.int64)[i]:
                call(fields[field.DRAW], (table, pointer(key, np.int64)[i], row + i * size))
        row, missing, listed = row + length * size, missing + absent, listed + more
    return missing, listed


@helper
def note_found(address: int, unmarked: int, first: int, missing: int, listed: int) -> None:
    """Add to an operation's summary what `read_rows` gave for its keys from the `first` on."""
    summary, payloads = pointer(address, np.int64), pointer(unmarked, np.int64)
    for i in range(listed):
        payloads[summary[_UNMARKED] + i] = payloads[first + i]
    summary[_MISSING] += missing
    summary[_UNMARKED] += listed


@helper
def assign_rows(table: int, places: int, rows: int, count: int, width: int, is_values: bool) -> None:
    fields, place = pointer(table, np.int64), pointer(places, np.int64)
    prefetch_first(places, count, fields[field.RECORD_BYTES])
    if is_values and fields[field.SCATTER]:
        call(fields[field.SCATTER], (table, places, rows, count))
        return
    for i in range(count):
        if i + AHEAD < count:
            prefetch_span(place[i + AHEAD], width)
        copy(place[i], rows + i * width, width)


@kernel(IN, IN, IN, OUT, OUT, INT, INT)
def read(
    headers: Span, keys: Span, tables: Span, lookup: Span, out: Span, size_field: int, team: int
) -> None:
    """Answer the pulls whose tables exist, with ROW_BYTES or RECORD_BYTES for each key."""
    (summaries, all_shards, all_unmarked), seen, row = bind(headers, keys, lookup), 0, out.address
    for position in range(count_of(headers)):
        table_id, kind, _, count, _ = header_of(headers, position)
        table = descriptor_of(tables, table_id)
        if table and kind == PULL:
            fields, address = pointer(table, np.int64), summaries + _SUMMARY_BYTES * position
            summary, size = pointer(address, np.int64), count * fields[size_field]
            if row + size > out.address + out.size:
                raise ValueError("an answer does not fit its buffer")
            key, places = keys.address + 8 * seen, lookup.address + 8 * seen
            shards, unmarked = all_shards + 2 * seen, all_unmarked + 8 * seen
            summary[_VERSION], summary[_MISSING], summary[_UNMARKED] = fields[field.VERSION], 0, 0
            if team:
                _defer(team, (kind, table, key, places, shards, row, count, address, unmarked))
            else:
                summary[_MISSING], summary[_UNMARKED] = read_rows(
                    table, key, count, places, shards, unmarked, row, size_field
                )
            for padding in range(row + size, min(row + padded(size), out.address + out.size)):
                pointer(padding, np.uint8)[0] = 0
            row += padded(size)
        seen += count


@kernel(IN, IN, IN, OUT)
def find(headers: Span, keys: Span, tables: Span, lookup: Span) -> tuple[int, bool]:
    """Look up the keys that writes would store.

    Returns the most that the new ones count against --max-memory, and whether a table must `reserve` for them.
    """
    (summaries, shards, unmarked), size, is_short = bind(headers, keys, lookup), 0, False
    # A table may have several writes. So the first pass adds up their keys, and the second takes them off again.
    for sign in (1, -1):
        seen = 0
        for position in range(count_of(headers) if sign > 0 or size else 0):
            table_id, kind, _, count, _ = header_of(headers, position)
            table = descriptor_of(tables, table_id)
            if table and kind in (PUSH, ASSIGN, LOAD):
                fields, at = pointer(table, np.int64), 8 * seen
                summary = pointer(summaries + _SUMMARY_BYTES * position, np.int64)
                _find(
                    table, summary, keys.address + at, lookup.address + at, shards + 2 * seen, unmarked + at
                )
                fields[field.HELD_KEYS] += sign * summary[_MISSING]
                while sign > 0 and summary[_MISSING] and table:
                    d = directory.at(table)
                    pages, rows = directory.needs(d, fields[field.HELD_KEYS], True)
                    is_short |= pages > d.pages[pool.CAPACITY] or rows > d.records[pool.CAPACITY]
                    table = pointer(table, np.int64)[field.CANDIDATES]
                size += (sign > 0) * summary[_MISSING] * fields[field.KEY_BYTES]
            seen += count
    return size, is_short


@kernel(IN, IN, IN, IN, OUT, INT, INT, INT)
def write(
    headers: Span, keys: Span, values: Span, tables: Span, lookup: Span, first: int, is_manual: int, team: int
) -> tuple[int, int]:
    """Apply pushes and assigns from the `first` on, up to any operation that its caller must apply.

    Returns that one's position, or -1, and what `directory.insert` lacked if that was the reason.
    With `is_manual`, the caller is a table's own store. It may then load whole records, or assign no values.
    """
    (summaries, all_shards, all_unmarked), seen, value = bind(headers, keys, lookup), 0, values.address
    for position in range(count_of(headers)):
        table_id, kind, flags, count, width = header_of(headers, position)
        key, places, unmarked = keys.address + 8 * seen, lookup.address + 8 * seen, all_unmarked + 8 * seen
        shards, rows = all_shards + 2 * seen, value
        seen, value = seen + count, value + carried(kind, count, width)
        if position < first:
            continue
        table = descriptor_of(tables, table_id)
        if not table or not (kind in (PUSH, ASSIGN) or is_manual):
            return position, directory.DONE
        fields, summary = pointer(table, np.int64), pointer(summaries + _SUMMARY_BYTES * position, np.int64)
        if not is_manual and (fields[field.IS_MANUAL] or flags & fields[field.MANUAL_FLAGS]):
            return position, directory.DONE
        if count and not is_manual and width != fields[field.ROW_BYTES]:
            raise ValueError("a write's rows do not have their table's size")
        _find(table, summary, key, places, shards, unmarked)
        while summary[_MISSING]:  # Once, unless another process rewrites the keys in shared memory.
            lack = directory.insert(table, key, count, places, kind == PUSH)
            if lack != directory.DONE:
                summary[_VERSION] = fields[field.VERSION]  # So that the next try goes on from here.
                return position, lack
            summary[_VERSION] = 0
            _find(table, summary, key, places, shards, unmarked)
        place, listed = pointer(places, np.int64), summary[_UNMARKED]
        is_inline = fields[field.RECORD_BYTES] == buckets.PAYLOAD_BYTES
        steps = kind == PUSH and fields[field.UPDATE] != 0
        # An inline record moves with its key, and SCRATCH is for one thread.
        is_deferred = team != 0 and (steps or kind == ASSIGN) and not is_inline and not fields[field.SCRATCH]
        if fields[field.TRACKS] and is_inline:
            unmarked, listed = places, count
        for i in range(0 if steps and not is_deferred else listed):
            mark(unmarked, i, listed)
        if is_deferred:
            _defer(team, (kind, table, key, places, shards, rows, count, 0, 0))
        elif kind != PUSH:
            assign_rows(table, places, rows, count, width, kind == ASSIGN)
        else:
            prefetch_first(places, count, fields[field.RECORD_BYTES])
            if steps:
                call(fields[field.UPDATE], (table, key, places, shards, rows, count, unmarked, listed))
        if fields[field.TIMES] and kind != LOAD:  # A loaded record has its own time.
            times_ns, offset = pointer(fields[field.TIMES], np.int64), fields[field.RECORD_BYTES] - IDLE_BYTES
            for i in range(count):
                pointer(place[i] + offset, np.int64)[0] = times_ns[pointer(shards, np.uint16)[i]]
    return -1, directory.DONE


KERNELS = read, find, write
