"""Kernels on a whole request: measure it, find its repeats, route it, and move rows in and out of it.

A request is three columns. `headers` has a HEADER for each operation, `keys` has all their keys, and `values` has
their rows, each operation's padded to 8 bytes. The answer has the rows of the pulls, padded in the same way.

A selection names some keys of a request. It is uint32: a count for each operation, then the keys' positions, each
within its operation. Only `measure` and `put_answer` check sizes; the others trust their callers.
"""

import struct
from typing import Any

import numpy as np

from psrpc.kernels.hashing import mix, shard_of
from psrpc.kernels.jit import KEY, called, helper, kernel
from psrpc.kernels.memory import copy, pointer, prefetch, prefetch_span
from psrpc.kernels.span import IN, OUT, Span
from psrpc.v1 import server_pb2 as pb

HEADER = struct.Struct("<QIIIIQQ")
"""Table, kind, flags, count, width, and the clock's generation and step. See Batch.columns in server.proto."""
HEADER_BYTES = HEADER.size
FLAGS_OFFSET = 12
CLOCKED, PARTIAL, ENCODED, DETAILED = 1, 2, 4, 8

PUSH, PULL = pb.OPERATION_KIND_PUSH, pb.OPERATION_KIND_PULL
ASSIGN, LOAD = pb.OPERATION_KIND_ASSIGN, pb.OPERATION_KIND_LOAD
COUNT, SCAN, ENTER = pb.OPERATION_KIND_COUNT, pb.OPERATION_KIND_SCAN, pb.OPERATION_KIND_ENTER

HAS_WRITE, HAS_PULL, HAS_QUERY = 1, 2, 4
"""A request's traits. A query is any other read."""
IS_FOR_ALL = 8
"""Every server must get it, for a clock's sake or because an operation has no keys."""
IS_ALIKE = 16
"""With the same keys as the earlier request, it would have the same repeats."""

_AHEAD = 16  # Items between asking for one and using it.
_FLOAT32, _FLOAT64, _INT32 = map(ord, "fdi")


@helper
def count_of(headers: Span) -> int:
    return headers.size // HEADER_BYTES


@helper
def header_of(headers: Span, position: int) -> tuple[Any, Any, Any, Any, Any]:
    """An operation's table, kind, flags, count and width."""
    start = headers.address + HEADER_BYTES * position
    words = pointer(start + 8, np.uint32)
    table = pointer(start, np.int64)[0]
    return table, np.int64(words[0]), np.int64(words[1]), np.int64(words[2]), np.int64(words[3])


@helper
def _word(address: int, position: int) -> Any:
    return np.int64(pointer(address, np.uint32)[position])


@helper
def padded(size: int) -> int:
    return (size + 7) & -8


@helper
def carried(kind: int, count: int, width: int) -> int:
    """What an operation takes of `values`. A pull's width is that of the rows that it asks for."""
    return 0 if kind == PULL else padded(count * width)


@helper
def slot_of(ids: int, count: int, table: int) -> int:
    """The position of `table` among `count` ascending int64 at `ids`, or -1."""
    known, low, high = pointer(ids, np.int64), 0, count
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if known[middle] < table else (low, middle)
    return low if low < count and known[low] == table else -1


@kernel(IN)
def measure(headers: Span) -> tuple[int, int, int]:
    """The bytes of keys and of values that these headers claim, and all their flags."""
    key_bytes = value_bytes = all_flags = 0
    for position in range(count_of(headers)):
        _, kind, flags, count, width = header_of(headers, position)
        key_bytes += 8 * count
        value_bytes += carried(kind, min(count, 2**24), min(width, 2**26))  # No message holds more.
        all_flags |= flags
    return key_bytes, value_bytes, all_flags


@kernel(IN, IN)
def describe(headers: Span, earlier: Span) -> tuple[int, int, int]:
    """The bytes of a request's keys and rows in both directions, those of its answer alone, and its traits."""
    size = answer_bytes = 0
    traits = IS_ALIKE if earlier.size == headers.size else 0
    for position in range(count_of(headers)):
        _, kind, flags, count, width = header_of(headers, position)
        size += count * (8 + width)
        answer_bytes += padded(count * width) if kind == PULL else 0
        traits |= HAS_PULL if kind == PULL else HAS_QUERY if kind in (COUNT, SCAN, ENTER) else HAS_WRITE
        if not count or (kind == PUSH and flags & (CLOCKED | PARTIAL) == CLOCKED):
            traits |= IS_FOR_ALL
        if traits & IS_ALIKE:
            _, other_kind, _, other_count, _ = header_of(earlier, position)
            if count != other_count or (kind in (PUSH, PULL)) != (other_kind in (PUSH, PULL)):
                traits ^= IS_ALIKE
    return size, answer_bytes, traits


@helper
def _slot_bits(count: int) -> int:
    bits = 2
    while 1 << bits < 3 * count:
        bits += 1
    return min(bits, 32)


@called
def _find_distinct(keys: int, count: int, salt: Any, slots: int, firsts: int, inverse: int) -> int:
    """Linear probing. A slot holds 0, or 1 + the position where its key was first seen."""
    key, slot_at = pointer(keys, np.uint64), pointer(slots, np.uint32)
    first, place = pointer(firsts, np.uint32), pointer(inverse, np.uint32)
    bits, distinct = _slot_bits(count), 0
    for i in range(1 << bits):
        slot_at[i] = 0
    for i in range(count):  # Each key's first slot waits in `inverse`, so that it can be prefetched.
        place[i] = mix(key[i] ^ salt) >> np.uint64(64 - bits)
    for i in range(count):
        if i + _AHEAD < count:
            prefetch(slots + 4 * np.int64(place[i + _AHEAD]))
        slot = np.int64(place[i])
        while slot_at[slot] and key[np.int64(slot_at[slot]) - 1] != key[i]:
            slot = (slot + 1) & ((1 << bits) - 1)
        if slot_at[slot]:
            place[i] = place[np.int64(slot_at[slot]) - 1]
        else:
            slot_at[slot], first[distinct], place[i] = i + 1, i, distinct
            distinct += 1
    return distinct


@kernel(IN, IN, KEY, OUT)
def find_repeats(headers: Span, keys: Span, salt: Any, scratch: Span) -> int:
    """Return how many keys are left once the repeats within each push and pull are taken out.

    It leaves two selections in `scratch`, the second as far in as the first is long. The first gives the request
    from the keys that are left, and the second gives those from the request.
    If `scratch` is too small, the result is minus the bytes needed.
    """
    operations, longest = count_of(headers), 0
    for position in range(operations):
        longest = max(longest, header_of(headers, position)[3])
    selection_bytes = 4 * operations + keys.size // 2
    needed = 2 * selection_bytes + (4 << _slot_bits(longest))
    if needed > scratch.size:
        return -needed
    inverse = scratch.address
    firsts, slots = inverse + selection_bytes, inverse + 2 * selection_bytes
    seen = kept = 0
    for position in range(operations):
        _, kind, _, count, _ = header_of(headers, position)
        first, place, distinct = firsts + 4 * (operations + kept), inverse + 4 * (operations + seen), count
        if kind in (PUSH, PULL):
            distinct = _find_distinct(keys.address + 8 * seen, count, salt, slots, first, place)
        else:
            for i in range(count):
                pointer(first, np.uint32)[i] = pointer(place, np.uint32)[i] = i
        pointer(inverse, np.uint32)[position], pointer(firsts, np.uint32)[position] = count, distinct
        seen, kept = seen + count, kept + distinct
    return kept


@kernel(IN, IN, IN, OUT, OUT, OUT)
def route(headers: Span, keys: Span, owners: Span, scratch: Span, out: Span, ends: Span) -> None:
    """Write a selection for each owner, end to end in `out`, and where each ends, in words.

    `owners` is int32[shards]. `out` and `ends` (int64) start as zeros, and `scratch` has four bytes for each key.
    """
    operations, total = count_of(headers), keys.size // 8
    key, owner_of = pointer(keys.address, np.uint64), pointer(owners.address, np.int32)
    owner, word = pointer(scratch.address, np.int32), pointer(out.address, np.uint32)
    groups = ends.size // 16  # The second half of `ends` has the starts.
    end, start = pointer(ends.address, np.int64), pointer(ends.address + 8 * groups, np.int64)
    for i in range(total):
        owner[i] = owner_of[shard_of(key[i], owners.size // 4)]
        end[owner[i]] += 1
    used = 0
    for group in range(groups):
        start[group], end[group], used = used, used + operations, used + operations + end[group]
    seen = 0
    for position in range(operations):
        count = header_of(headers, position)[3]
        for group in range(groups):
            word[start[group] + position] = end[group]
        for i in range(count):
            at = end[owner[seen + i]]
            word[at], end[owner[seen + i]] = i, at + 1
        for group in range(groups):
            word[start[group] + position] = end[group] - word[start[group] + position]
        seen += count


@helper
def _move(listed: int, whole: int, index: int, count: int, size: int, is_put: bool) -> None:
    for i in range(count):
        if size > 8 and i + _AHEAD < count:
            later = whole + _word(index, i + _AHEAD) * size
            prefetch_span(later, size)
            prefetch(later + size - 1)  # A user's rows seldom start at a cache line.
        row, item = whole + _word(index, i) * size, listed + i * size
        copy(row if is_put else item, item if is_put else row, size)


@called
def move_rows(listed: int, whole: int, index: int, count: int, size: int, is_put: bool) -> None:
    """`listed[i] = whole[index[i]]`, or the reverse. A size that is known needs no tests for each row."""
    if size == 4:
        _move(listed, whole, index, count, 4, is_put)
    elif size == 8:
        _move(listed, whole, index, count, 8, is_put)
    elif size == 64:
        _move(listed, whole, index, count, 64, is_put)
    elif size:
        _move(listed, whole, index, count, size, is_put)


@kernel(IN, IN, IN, IN, OUT)
def take(headers: Span, keys: Span, values: Span, selection: Span, out: Span) -> int:
    """Write the selected part of a request, as headers, keys and values. With no `keys`, it has none either.

    Returns its size, having written nothing if `out` is smaller.
    """
    operations, counts = count_of(headers), selection.address
    key_bytes = size = 2 * (selection.size - 4 * operations) if keys.size else 0
    for position in range(operations):
        _, kind, _, _, width = header_of(headers, position)
        size += HEADER_BYTES + carried(kind, _word(counts, position), width)
    if size > out.size:
        return size
    copy(out.address, headers.address, headers.size)
    key, value, index = keys.address, values.address, selection.address + 4 * operations
    to_key, to_value = out.address + headers.size, out.address + headers.size + key_bytes
    for position in range(operations):
        _, kind, _, count, width = header_of(headers, position)
        taken = _word(counts, position)
        pointer(out.address + HEADER_BYTES * position + 16, np.uint32)[0] = taken
        if keys.size:
            move_rows(to_key, key, index, taken, 8, False)
        taken_bytes = carried(kind, taken, width)
        if taken_bytes:
            pointer(to_value + taken_bytes - 8, np.int64)[0] = 0
            move_rows(to_value, value, index, taken, width, False)
        key, value, index = key + 8 * count, value + carried(kind, count, width), index + 4 * taken
        to_key, to_value = to_key + 8 * taken, to_value + taken_bytes
    return size


@called
def _move_answer(headers: Span, selection: int, listed: int, whole: int, is_put: bool) -> None:
    counts, index = selection, selection + 4 * count_of(headers)
    for position in range(count_of(headers)):
        _, kind, _, count, width = header_of(headers, position)
        chosen = _word(counts, position)
        if kind == PULL:
            move_rows(listed, whole, index, chosen, width, is_put)
            listed, whole = listed + padded(chosen * width), whole + padded(count * width)
        index += 4 * chosen


@kernel(IN, IN, IN, OUT)
def put_answer(headers: Span, selection: Span, payload: Span, rows: Span) -> int:
    """Put one server's rows in their places among a request's. An empty selection stands for all keys.

    Returns the bytes that those take, having written nothing if `payload` is shorter.
    """
    size = 0
    for position in range(count_of(headers)):
        _, kind, _, count, width = header_of(headers, position)
        if kind == PULL:
            size += padded(width * (_word(selection.address, position) if selection.size else count))
    if size <= payload.size and selection.size:
        _move_answer(headers, selection.address, payload.address, rows.address, True)
    elif size <= payload.size:
        copy(rows.address, payload.address, min(size, rows.size))  # The last padding may have no room.
    return size


@kernel(IN, IN, IN, OUT)
def take_answer(headers: Span, selection: Span, rows: Span, out: Span) -> None:
    _move_answer(headers, selection.address, out.address, rows.address, False)


@helper
def _add(listed: int, whole: int, index: int, count: int, dim: int, number: Any) -> None:
    value, total, seen = pointer(listed, number), pointer(whole, number), 0
    for i in range(count):
        row = _word(index, i)
        if row < seen:
            for column in range(dim):
                total[row * dim + column] += value[i * dim + column]
        else:
            seen += 1


@kernel(IN, IN, IN, IN, OUT)
def add_repeats(headers: Span, inverse: Span, types: Span, values: Span, totals: Span) -> None:
    """Add each repeated key's later rows, in order, to its first, which `totals` holds.

    `headers` are those of the keys that are left. `types` has a NumPy type code for each operation.
    """
    index, value, total = inverse.address + 4 * count_of(headers), values.address, totals.address
    for position in range(count_of(headers)):
        _, kind, _, distinct, width = header_of(headers, position)
        count, code = _word(inverse.address, position), pointer(types.address, np.uint8)[position]
        if kind == PUSH and distinct < count:
            if code == _FLOAT32:
                _add(value, total, index, count, width // 4, np.float32)
            elif code == _FLOAT64:
                _add(value, total, index, count, width // 8, np.float64)
            elif code == _INT32:
                _add(value, total, index, count, width // 4, np.int32)
            else:
                _add(value, total, index, count, width // 8, np.int64)
        index += 4 * count
        value, total = value + carried(kind, count, width), total + carried(kind, distinct, width)


KERNELS = measure, describe, find_repeats, route, take, put_answer, take_answer, add_repeats
