"""Batches: some rows of a block, with each distinct key listed once."""

import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from psrpc.data import Examples
from psrpc.kernels.hashing import mix
from psrpc.kernels.jit import KEY, Array, kernel, reads, writes
from psrpc.kernels.memory import address_of, prefetch_span

# The bias is a row like any other, which saves a table. A feature with this key would only share its weight.
BIAS_KEY = np.uint64(0xB1A5_7C3D_9E21_64F5)
# So that no choice of keys makes batching slow. It does not affect the result.
_SALT = np.uint64(secrets.randbits(64))
_ROWS_AHEAD = 4


@dataclass(frozen=True, eq=False)
class Batch:
    """Examples whose keys have been replaced by `slots` into `keys`. The last key is the bias."""

    labels: Array
    offsets: Array
    slots: Array
    values: Array
    keys: Array

    def __len__(self) -> int:
        return len(self.labels)


def in_order(block: Examples, size: int) -> Iterator[Batch]:
    """Batches of at most `size` rows."""
    rows = np.arange(len(block))
    return _batches(block, (rows[start : start + size] for start in range(0, len(block), size)))


def shuffled(block: Examples, size: int, random: np.random.Generator) -> Iterator[Batch]:
    """Even batches of at most `size` rows."""
    return _batches(block, np.array_split(random.permutation(len(block)), -(-len(block) // size)))


def _batches(block: Examples, choices: Iterable[Array]) -> Iterator[Batch]:
    # Most keys repeat, so a hash table sized for the distinct ones stays in the processor's cache.
    room = 2**13
    for rows in choices:
        starts = block.offsets[rows]
        offsets = np.zeros(len(rows) + 1, np.int64)
        np.cumsum(block.offsets[rows + 1] - starts, out=offsets[1:])
        slots, values = np.empty(offsets[-1], np.uint32), np.empty(offsets[-1], np.float32)
        while True:
            table, keys = np.zeros(4 * room, np.uint32), np.empty(room + 1, np.uint64)
            count = _gather.run(starts, offsets, block.keys, block.values, _SALT, table, keys, slots, values)
            if count >= 0:
                break
            room *= 2
        keys[count] = BIAS_KEY
        yield Batch(block.labels[rows], offsets, slots, values, keys[: count + 1])


@kernel(
    *(reads(np.int64), reads(np.int64), reads(np.uint64), reads(np.float32), KEY),
    *(writes(np.uint32), writes(np.uint64), writes(np.uint32), writes(np.float32)),
)
def _gather(
    starts: Array,
    offsets: Array,
    keys: Array,
    values: Array,
    salt: Any,
    table: Array,
    distinct: Array,
    out_slots: Array,
    out_values: Array,
) -> int:
    """Returns how many keys are distinct, or -1 if they do not fit. `table` holds 0, or 1 + a key's slot."""
    count, one, mask = 0, np.uint64(1), np.uint64(len(table) - 1)
    for row in range(len(starts)):
        later = row + _ROWS_AHEAD
        if later < len(starts):
            length = offsets[later + 1] - offsets[later]
            prefetch_span(address_of(keys) + 8 * starts[later], 8 * length)
            prefetch_span(address_of(values) + 4 * starts[later], 4 * length)
        source, target = np.uint64(starts[row]), np.uint64(offsets[row])
        for i in range(np.uint64(offsets[row + 1] - offsets[row])):
            key = keys[source + i]
            place = mix(key ^ salt) & mask
            while table[place] and distinct[table[place] - one] != key:
                place = (place + one) & mask
            if not table[place]:
                if count == len(distinct) - 1:
                    return -1
                distinct[np.uint64(count)] = key
                count += 1
                table[place] = count
            out_slots[target + i] = table[place] - one
            out_values[target + i] = values[source + i]
    return count
