"""Repeats and row shuffles in one array, for clients and servers. Safe in any thread.

Keys are uint64[n] with n below 2^32, and rows are [n, dim]. All are C-contiguous, and may be read-only.
"""

import math
import secrets
from functools import cache
from typing import Any

import numpy as np

from psrpc.kernels import columns, jit
from psrpc.kernels.hashing import mix
from psrpc.kernels.jit import INT, Array, Kernel, called, helper, kernel, reads, writes
from psrpc.kernels.memory import address_of, copy, pointer
from psrpc.kernels.span import IN, OUT, Span

_INDEX = reads(np.uint32)
_SALT = secrets.randbits(64)  # So that no choice of keys makes the search for repeats slow.
_KEPT_BYTES = 2**24  # The most scratch memory that is kept between calls.
_spare: list[Array] = []  # Fresh memory would cost more than the work done in it. Its user takes it out.


def prepare(dtype: str | None = None) -> None:
    """Compile or load the kernels that a client needs, with those for values of `dtype`."""
    kernels = [*columns.KERNELS, _partition, _take_rows, all_finite, copy_into]
    jit.prepare(*kernels, *([_add_rows(np.dtype(dtype))] if dtype else []))


def mix64(keys: Array) -> Array:
    """The splitmix64 finalizer. A key's shard is `mix64(key) % shards`."""
    mixed: Array = mix(keys)
    return mixed


def partition(keys: Array, parts: int) -> tuple[Array, Array]:
    """Group keys into parts of about one size that each span all shards. Equal keys share a part.

    Returns `order` and `bounds`: part i has the positions `order[bounds[i]:bounds[i + 1]]`, ascending.
    """
    if not 0 < parts < 2**32:
        raise ValueError(f"cannot cut keys into {parts} parts")
    order, bounds = np.empty(len(keys), np.uint32), np.zeros(parts + 1, np.int64)
    _partition.run(keys, order, bounds)
    return order, bounds


def find_repeats(headers: bytes, keys: Any, count: int) -> tuple[Array, Array] | None:
    """None if none of a request's `count` keys repeats, or else the selections of `columns.find_repeats`."""
    try:
        scratch = _spare.pop()
    except IndexError:
        scratch = np.empty(0, np.uint32)
    while (distinct := columns.find_repeats.run(headers, keys, _SALT, scratch)) < 0:
        scratch = np.empty(-distinct * 9 // 32 + 1, np.uint32)
    found = None
    if distinct < count:
        operations = len(headers) // columns.HEADER_BYTES
        end = operations + count
        found = scratch[:end].copy(), scratch[end : end + operations + distinct].copy()
    if not _spare and scratch.nbytes <= _KEPT_BYTES:
        _spare.append(scratch)
    return found


def unique(keys: Array) -> tuple[Array, Array | None]:
    """The distinct keys in the order first seen, and each key's position among them.

    Returns `(keys, None)` if no key repeats.
    """
    if keys.dtype != np.uint64:
        raise TypeError(f"keys must be uint64, not {keys.dtype}")
    repeats = find_repeats(columns.HEADER.pack(0, columns.PULL, 0, len(keys), 0, 0, 0), keys, len(keys))
    return (take_rows(keys, repeats[1][1:]), repeats[0][1:]) if repeats else (keys, None)


def add_rows(out: Array, index: Array, values: Array) -> None:
    """`out[index[i]] += values[i]`, for each i in order."""
    if len(index) != len(values) or out.shape[1:] != values.shape[1:]:
        raise ValueError(f"cannot add rows of {values.shape} to {out.shape} at {len(index)} places")
    if not _add_rows(out.dtype).run(out, _as_index(index), values):
        raise IndexError("a row's index is out of range")


def take_rows(rows: Array, index: Array) -> Array:
    """`rows[index]`, for keys or rows of any dtype."""
    out = np.empty((len(index), *rows.shape[1:]), rows.dtype)
    size = math.prod(rows.shape[1:]) * rows.itemsize
    if not _take_rows.run(out.ravel().view(np.uint8), _as_index(index), rows.ravel().view(np.uint8), size):
        raise IndexError("a row's index is out of range")
    return out


def _as_index(index: Array) -> Array:
    if index.dtype != np.uint32 and len(index) and not 0 <= index.min() <= index.max() < 2**32:
        raise IndexError("a row's index is out of range")
    return np.ascontiguousarray(index, np.uint32)


@helper
def _part_of(key: Any, parts: int) -> Any:
    return (mix(mix(key)) >> np.uint64(32)) * np.uint64(parts) >> np.uint64(32)


@kernel(reads(np.uint64), writes(np.uint32), writes(np.int64))
def _partition(keys: Array, order: Array, bounds: Array) -> None:
    ends, total = bounds[1:], 0
    for key in keys:
        ends[_part_of(key, len(ends))] += 1
    for part in range(len(ends)):  # Filling each part from its start then leaves its end.
        ends[part], total = total, total + ends[part]
    for i in range(len(keys)):
        own = _part_of(keys[i], len(ends))
        order[min(ends[own], len(keys) - 1)] = i  # In bounds even if another thread changes the keys.
        ends[own] += 1


@helper
def _all_below(index: Array, limit: int) -> bool:
    highest = np.uint32(0)
    for i in range(len(index)):
        highest = max(highest, index[i])
    return len(index) == 0 or bool(highest < limit)


@kernel(writes(np.uint8), _INDEX, reads(np.uint8), INT)
def _take_rows(out: Array, index: Array, rows: Array, size: int) -> bool:
    if size and not _all_below(index, len(rows) // size):
        return False
    columns.move_rows(address_of(out), address_of(rows), address_of(index), len(index), size, False)
    return True


@cache
def _add_rows(dtype: np.dtype[Any]) -> Kernel:
    @kernel(writes(dtype, 2), _INDEX, reads(dtype, 2), variant=dtype.name)
    def add_rows(out: Array, index: Array, values: Array) -> bool:
        if not _all_below(index, len(out)):
            return False
        for i in range(len(index)):
            row, value = out[index[i]], values[i]
            if len(row) == 1:
                row[0] += value[0]
            else:
                for column in range(len(row)):
                    row[column] += value[column]
        return True

    return add_rows


@helper
def _are_finite(address: int, count: int, number: Any) -> bool:
    values, finite = pointer(address, number), True
    for i in range(count):
        finite &= values[i] - values[i] == 0
    return finite


@called
def are_finite(address: int, size: int, itemsize: int) -> bool:
    """Whether `size` bytes of floats hold no NaN and no infinity."""
    if itemsize == 4:
        return _are_finite(address, size // 4, np.float32)
    return _are_finite(address, size // 8, np.float64)


@kernel(IN, INT)
def all_finite(values: Span, itemsize: int) -> bool:
    return are_finite(values.address, values.size, itemsize)


@kernel(OUT, INT, IN)
def copy_into(target: Span, offset: int, source: Span) -> int:
    """Returns where the copy ends. It beats glibc on memory that another core has touched."""
    if not 0 <= offset <= target.size - source.size:
        raise ValueError("a copy does not fit its target")
    copy(target.address + offset, source.address, source.size)
    return offset + source.size
