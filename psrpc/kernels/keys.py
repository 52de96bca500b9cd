"""Routing, deduplication and row shuffles, for clients and servers. Safe in any thread.

Keys are uint64[n] with n below 2^32, and rows are [n, dim]. All are C-contiguous, and may be read-only.
"""

import math
import secrets
import threading
from functools import cache
from typing import Any

import numpy as np

from psrpc.kernels import jit
from psrpc.kernels.hashing import mix, shard_of
from psrpc.kernels.jit import INT, KEY, Array, Kernel, helper, kernel, reads, writes
from psrpc.kernels.memory import address_of, copy, prefetch, prefetch_span

_KEYS, _INDEX = reads(np.uint64), reads(np.uint32)
_AHEAD = 16  # Items between asking for one and using it.
_SALT = np.uint64(secrets.randbits(64))  # So that no choice of keys makes `unique` slow.
_KEPT_WORDS = 2**22  # The most scratch memory that a thread keeps between calls: 16 MiB.
_LONG_BYTES = 2**18  # From here, `copy` beats glibc's on memory that another core has touched.
_thread = threading.local()


def prepare(dtype: str | None = None) -> None:
    """Compile or load the kernels here, with those for values of `dtype`, so that no call has to."""
    kernels = [_route, _partition, _unique, _move_rows, _all_within, _same, _copy_bytes]
    if dtype:
        kernels.append(_add_rows(np.dtype(dtype)))
        if np.dtype(dtype).kind == "f":
            kernels.append(_all_finite(np.dtype(dtype)))
    jit.prepare(*kernels)


def mix64(keys: Array) -> Array:
    """The splitmix64 finalizer. A key's shard is `mix64(key) % shards`."""
    mixed: Array = mix(keys)
    return mixed


def route(keys: Array, owners: Array, count: int) -> tuple[Array, Array]:
    """Group keys by `owners[shard]`, an int32 below `count`, or -1 to leave the shard's keys out.

    Returns `order` and `bounds`: owner i has the positions `order[bounds[i]:bounds[i + 1]]`, ascending.
    """
    order, bounds = np.empty(len(keys), np.uint32), np.zeros(count + 2, np.int64)
    if not _route.run(keys, owners, _scratch(len(keys)), order, bounds):
        raise ValueError(f"every shard needs an owner below {count}, or -1")
    return order[: bounds[count]], bounds[:-1]


def partition(keys: Array, parts: int) -> tuple[Array, Array]:
    """Like `route`, into parts of about one size that each span all shards. Equal keys share a part."""
    if not 0 < parts < 2**32:
        raise ValueError(f"cannot cut keys into {parts} parts")
    order, bounds = np.empty(len(keys), np.uint32), np.zeros(parts + 1, np.int64)
    _partition.run(keys, order, bounds)
    return order, bounds


def unique(keys: Array) -> tuple[Array, Array | None]:
    """The distinct keys in the order first seen, and each key's position among them.

    Returns `(keys, None)` if no key repeats.
    """
    count = len(keys)
    if count < 2:
        return keys, None
    bits = min((3 * count).bit_length(), 32)
    slots = 1 << bits
    scratch = _scratch(slots + 2 * count)
    firsts, inverse = scratch[slots : slots + count], scratch[slots + count :]
    kept = vars(_thread).pop("scratch", _NO_INDEX)  # A signal's handler may call this again.
    distinct = _unique.run(keys, _SALT, bits, scratch[:slots], firsts, inverse)
    found = (keys, None) if distinct == count else (take_rows(keys, firsts[:distinct]), inverse.copy())
    _thread.scratch = kept
    return found


def add_rows(out: Array, index: Array, values: Array, positions: Array | None = None) -> None:
    """`out[index[i]] += values[i]`, or `values[positions[i]]`, for each i in order."""
    sources = _NO_INDEX if positions is None else _as_index(positions)
    if len(index) != len(values if positions is None else positions) or out.shape[1:] != values.shape[1:]:
        raise ValueError(f"cannot add rows of {values.shape} to {out.shape} at {len(index)} places")
    if not _add_rows(out.dtype).run(out, _as_index(index), values, sources):
        raise IndexError("a row's index is out of range")


def take_rows(rows: Array, index: Array) -> Array:
    """`rows[index]`, for keys or rows of any dtype."""
    out = np.empty((len(index), *rows.shape[1:]), rows.dtype)
    _move(out, _as_index(index), np.ascontiguousarray(rows), False)
    return out


def put_rows(out: Array, index: Array, rows: Array) -> None:
    """`out[index[i]] = rows[i]`, for each i in order."""
    if rows.shape != (len(index), *out.shape[1:]) or rows.dtype != out.dtype:
        raise ValueError(
            f"cannot put {rows.dtype}{rows.shape} in {out.dtype}{out.shape} at {len(index)} places"
        )
    if out.flags.c_contiguous:
        _move(out, _as_index(index), np.ascontiguousarray(rows), True)
    else:
        out[index] = rows


def copy_into(target: Array, source: Array) -> None:
    """`target[...] = source`, for arrays of one shape and dtype that share no memory."""
    if source.nbytes >= _LONG_BYTES and target.flags.c_contiguous and source.flags.c_contiguous:
        if target.nbytes != source.nbytes:
            raise ValueError(f"cannot copy {source.nbytes} bytes into {target.nbytes}")
        _copy_bytes.run(np.asarray(target).ravel().view(np.uint8), source.ravel().view(np.uint8))
    else:
        target[...] = source


def same(keys: Array, others: Array) -> bool:
    return bool(_same.run(keys, others))


def all_finite(values: Array) -> bool:
    """Whether there is no NaN and no infinity."""
    return values.dtype.kind != "f" or bool(_all_finite(values.dtype).run(values.ravel()))


def all_within(keys: Array, allowed: Array) -> bool:
    """Whether every key's shard is set in `allowed`, a bool[shards]."""
    return bool(_all_within.run(keys, allowed))


_NO_INDEX = np.empty(0, np.uint32)


def _scratch(words: int) -> Array:
    """uint32 memory for one call. Fresh memory would cost more than the work done in it."""
    kept: Array = getattr(_thread, "scratch", _NO_INDEX)
    if len(kept) < words:
        kept = np.empty(words * 9 // 8, np.uint32)
        if words <= _KEPT_WORDS:
            _thread.scratch = kept
    return kept[:words]


def _as_index(index: Array) -> Array:
    if index.dtype != np.uint32 and len(index) and not 0 <= index.min() <= index.max() < 2**32:
        raise IndexError("a row's index is out of range")
    return np.ascontiguousarray(index, np.uint32)


def _move(out: Array, index: Array, rows: Array, put: bool) -> None:
    size = math.prod(rows.shape[1:]) * rows.itemsize
    if not _move_rows.run(out.ravel().view(np.uint8), index, rows.ravel().view(np.uint8), size, put):
        raise IndexError("a row's index is out of range")


@helper
def _counts_to_starts(bounds: Array) -> None:
    """Turn group g's count, at g + 1, into its start. Filling the groups then leaves their bounds."""
    total = 0
    for group in range(1, len(bounds)):
        bounds[group], total = total, total + bounds[group]


@kernel(_KEYS, reads(np.int32), writes(np.uint32), writes(np.uint32), writes(np.int64))
def _route(keys: Array, owners: Array, groups: Array, order: Array, bounds: Array) -> bool:
    left_out, low, high = len(bounds) - 2, 2**31, -2
    for owner in owners:
        low, high = min(low, owner), max(high, owner)
    if not -1 <= low <= high < left_out:
        return False
    if low == high >= 0:
        for i in range(len(keys)):
            order[i] = i
        for group in range(low + 1, len(bounds)):
            bounds[group] = len(keys)
        return True
    for i in range(len(keys)):
        owner = owners[shard_of(keys[i], len(owners))]
        groups[i] = 1 + (owner if owner >= 0 else left_out)
        bounds[groups[i]] += 1
    _counts_to_starts(bounds)
    for i in range(len(keys)):
        position = bounds[groups[i]]
        bounds[groups[i]] = position + 1
        order[np.uint64(position)] = i
    return True


@helper
def _part_of(key: Any, parts: int) -> Any:
    return (mix(mix(key)) >> np.uint64(32)) * np.uint64(parts) >> np.uint64(32)


@kernel(_KEYS, writes(np.uint32), writes(np.int64))
def _partition(keys: Array, order: Array, bounds: Array) -> None:
    ends = bounds[1:]
    for key in keys:
        ends[_part_of(key, len(ends))] += 1
    _counts_to_starts(bounds)
    for i in range(len(keys)):
        part = _part_of(keys[i], len(ends))
        order[min(ends[part], len(keys) - 1)] = i  # In bounds even if another thread changes the keys.
        ends[part] += 1


@kernel(_KEYS, KEY, INT, writes(np.uint32), writes(np.uint32), writes(np.uint32))
def _unique(keys: Array, salt: Any, bits: int, slots: Array, firsts: Array, inverse: Array) -> int:
    """Linear probing. A slot holds 0, or 1 + the position where its key was first seen."""
    for i in range(len(slots)):
        slots[i] = 0
    for i in range(len(keys)):  # Each key's first slot waits in `inverse`, so that it can be prefetched.
        inverse[i] = mix(keys[i] ^ salt) >> np.uint64(64 - bits)
    distinct, one, mask = 0, np.uint64(1), np.uint64(len(slots) - 1)
    for i in range(len(keys)):
        if i + _AHEAD < len(keys):
            prefetch(address_of(slots) + 4 * np.int64(inverse[i + _AHEAD]))
        slot = np.uint64(inverse[i])
        while slots[slot] and keys[slots[slot] - one] != keys[i]:
            slot = (slot + one) & mask
        if slots[slot]:
            inverse[i] = inverse[slots[slot] - one]
        else:
            slots[slot], firsts[np.uint64(distinct)], inverse[i] = i + 1, i, distinct
            distinct += 1
    return distinct


@helper
def _all_below(index: Array, limit: int) -> bool:
    highest = np.uint32(0)
    for i in range(len(index)):
        highest = max(highest, index[i])
    return len(index) == 0 or bool(highest < limit)


@kernel(writes(np.uint8), _INDEX, reads(np.uint8), INT, reads(np.bool_).dtype)
def _move_rows(out: Array, index: Array, rows: Array, size: int, put: bool) -> bool:
    if size and not _all_below(index, (len(out) if put else len(rows)) // size):
        return False
    target, source = address_of(out), address_of(rows)
    for i in range(len(index)):
        if size > 8 and i + _AHEAD < len(index):
            prefetch_span((target if put else source) + index[i + _AHEAD] * size, size)
        if put:
            copy(target + index[i] * size, source + i * size, size)
        else:
            copy(target + i * size, source + index[i] * size, size)
    return True


@cache
def _add_rows(dtype: np.dtype[Any]) -> Kernel:
    @kernel(writes(dtype, 2), _INDEX, reads(dtype, 2), _INDEX, variant=dtype.name)
    def add_rows(out: Array, index: Array, values: Array, positions: Array) -> bool:
        if not (_all_below(index, len(out)) and _all_below(positions, len(values))):
            return False
        for i in range(len(index)):
            row, value = out[index[i]], values[positions[i] if len(positions) else np.uint32(i)]
            if len(row) == 1:
                row[0] += value[0]
            else:
                for column in range(len(row)):
                    row[column] += value[column]
        return True

    return add_rows


@cache
def _all_finite(dtype: np.dtype[Any]) -> Kernel:
    @kernel(reads(dtype), variant=dtype.name)
    def all_finite(values: Array) -> bool:
        finite = True
        for i in range(len(values)):
            finite &= values[i] - values[i] == 0
        return finite

    return all_finite


@kernel(_KEYS, reads(np.bool_))
def _all_within(keys: Array, allowed: Array) -> bool:
    everywhere = True
    for shard in range(len(allowed)):
        everywhere &= allowed[shard]
    within = len(allowed) > 0
    if within and not everywhere:
        for i in range(len(keys)):
            within &= allowed[shard_of(keys[i], len(allowed))]
    return within


@kernel(_KEYS, _KEYS)
def _same(keys: Array, others: Array) -> bool:
    if len(keys) != len(others) or (len(keys) and keys[0] != others[0]):
        return False
    differences = np.uint64(0)
    for i in range(len(keys)):  # With no early exit, this is vectorised.
        differences |= keys[i] ^ others[i]
    return bool(differences == 0)


@kernel(writes(np.uint8), reads(np.uint8))
def _copy_bytes(target: Array, source: Array) -> None:
    copy(address_of(target), address_of(source), len(source))
