"""Batches: some rows of a block, with each distinct key listed once."""

import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from psrpc.data import Examples
from psrpc.kernels.jit import KEY, Array, kernel, reads, writes
from psrpc.kernels.keys import unique
from psrpc.kernels.memory import address_of, pointer, prefetch_span

# The bias is a row like any other, which saves a table. A feature with this key would only share its weight.
BIAS_KEY = np.uint64(0xB1A5_7C3D_9E21_64F5)
# So that no choice of keys makes batching slow. It does not affect the result.
_SALT = np.uint64(secrets.randbits(64) | 1)
_ROWS_AHEAD = 4
_CACHE_BITS = 15
_FEW_KEYS = 512
_SLOTS, _BIAS_KEYS = np.arange(_FEW_KEYS, dtype=np.uint32), np.array([BIAS_KEY])


@dataclass(frozen=True, eq=False)
class Batch:
    """Examples whose keys have been replaced by `slots` into `keys`. The last key is the bias."""

    labels: Array
    offsets: Array
    slots: Array
    values: Array
    keys: Array
    weights: Array | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def total_weight(self) -> float:
        return len(self) if self.weights is None else float(self.weights.sum(dtype=np.float64))


def in_order(block: Examples, size: int) -> Iterator[Batch]:
    """Batches of at most `size` rows."""
    rows = np.arange(len(block))
    return _batches(block, (rows[start : start + size] for start in range(0, len(block), size)))


def to_score(block: Examples, size: int) -> Iterable[Batch]:
    """Like `in_order`, but a few keys may repeat, since looking for that takes longer than scoring them."""
    if len(block.keys) > _FEW_KEYS or len(block) > size:
        return in_order(block, size)
    keys = np.concatenate([block.keys, _BIAS_KEYS])
    return [Batch(block.labels, block.offsets, _SLOTS[: len(block.keys)], block.values, keys, block.weights)]


def shuffled(block: Examples, size: int, random: np.random.Generator) -> Iterator[Batch]:
    """Even batches of at most `size` rows. Within one, rows keep their order, which is quicker to read."""
    return _batches(
        block, map(np.sort, np.array_split(random.permutation(len(block)), -(-len(block) // size)))
    )


def _batches(block: Examples, choices: Iterable[Array]) -> Iterator[Batch]:
    for rows in choices:
        starts = block.offsets[rows]
        offsets = np.zeros(len(rows) + 1, np.int64)
        np.cumsum(block.offsets[rows + 1] - starts, out=offsets[1:])
        entries = int(offsets[-1])
        slots, values, misses = (np.empty(entries + 1, dtype) for dtype in (np.uint32, np.float32, np.uint64))
        cache = np.zeros((2 ** min(entries.bit_length() + 1, _CACHE_BITS), 2), np.uint64)
        count = _gather.run(starts, offsets, block.keys, block.values, _SALT, cache, misses, slots, values)
        keys, inverse = unique(misses[:count])
        if inverse is not None:
            _renumber.run(slots[:-1], inverse)
        weights = None if block.weights is None else block.weights[rows]
        yield Batch(block.labels[rows], offsets, slots[:-1], values[:-1], np.append(keys, BIAS_KEY), weights)


@kernel(
    *(reads(np.int64), reads(np.int64), reads(np.uint64), reads(np.float32), KEY),
    *(writes(np.uint64, 2), writes(np.uint64), writes(np.uint32), writes(np.float32)),
)
def _gather(
    starts: Array,
    offsets: Array,
    keys: Array,
    values: Array,
    salt: Any,
    cache: Array,
    misses: Array,
    out_slots: Array,
    out_values: Array,
) -> int:
    """Copies rows, with each key replaced by a place in `misses`. Returns how many of those there are.

    Most keys repeat, and a small cache finds nearly all repeats with no branch and no wait for memory. The few
    that it has forgotten are listed again. An entry is a key and 1 + its place, or zeros.
    """
    count, one, mask = np.uint64(0), np.uint64(1), np.uint64(len(cache) - 1)
    entries = pointer(address_of(cache), np.uint64)
    for row in range(len(starts)):
        later = row + _ROWS_AHEAD
        if later < len(starts):
            length = offsets[later + 1] - offsets[later]
            prefetch_span(address_of(keys) + 8 * starts[later], 8 * length)
            prefetch_span(address_of(values) + 4 * starts[later], 4 * length)
        source, target = np.uint64(starts[row]), np.uint64(offsets[row])
        length = np.uint64(offsets[row + 1] - offsets[row])
        for i in range(length):
            key = keys[source + i]
            at = ((key * salt) >> np.uint64(64 - _CACHE_BITS) & mask) << one
            is_miss = np.uint64((entries[at] != key) | (entries[at + one] == 0))
            misses[count] = key
            count += is_miss
            place = max(entries[at + one], count * is_miss)
            entries[at], entries[at + one] = key, place
            out_slots[target + i] = place - one
        for i in range(length):
            out_values[target + i] = values[source + i]
    return int(count)


@kernel(writes(np.uint32), reads(np.uint32))
def _renumber(slots: Array, numbers: Array) -> None:
    for i in range(len(slots)):
        slots[i] = numbers[slots[i]]
