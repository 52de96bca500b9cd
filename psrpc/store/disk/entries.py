"""What lies in a slot of a table's file, and the list that names some slots for a read or a write.

An entry is a key (8 bytes), a checksum (4) and a record. The files end with their process, so this may change.
"""

from typing import Any

import numpy as np

from psrpc.kernels.hashing import GOLDEN, mix
from psrpc.kernels.jit import Array, helper, kernel
from psrpc.kernels.memory import pointer
from psrpc.kernels.span import IN, OUT, Span
from psrpc.store import descriptor as field

HEAD_BYTES = 12
# A list is int64[n, COLUMNS].
COLUMNS = 4
(
    WHERE,  # The file's descriptor times 2^32, plus the slot.
    TABLE,  # The address of its descriptor.
    KEY,
    COPY,  # The address of the entry in memory. After a read, 0 if it was damaged.
) = range(COLUMNS)


def new_list(count: int) -> Array:
    return np.empty((count, COLUMNS), np.int64)


@helper
def length(listed: Span) -> int:
    return listed.size // (8 * COLUMNS)


@helper
def item(listed: Span, position: int) -> Any:
    return pointer(listed.address + 8 * COLUMNS * position, np.int64)


@helper
def slot_of(entry: Any) -> Any:
    return entry[WHERE] & 2**32 - 1


@helper
def size_of(entry: Any) -> Any:
    return HEAD_BYTES + pointer(entry[TABLE], np.int64)[field.RECORD_BYTES]


@helper
def _checksum(entry: Any) -> Any:
    """It covers the slot too, so an entry that was written to the wrong place fails.

    Nothing counts a row's writes. So if the disk loses a write, the same key's older record in that slot passes.
    """
    record, size = entry[COPY] + HEAD_BYTES, size_of(entry) - HEAD_BYTES
    total = mix(mix(np.uint64(entry[WHERE]) + np.uint64(GOLDEN)) ^ np.uint64(entry[KEY]))
    total += mix(np.uint64(pointer(record + size - 4, np.uint32)[0]))
    words, salt = pointer(record, np.uint32), np.uint64(0)
    for i in range(size // 8):
        salt += np.uint64(GOLDEN)
        total += mix((np.uint64(words[2 * i]) | np.uint64(words[2 * i + 1]) << np.uint64(32)) + salt)
    return np.uint32(total >> np.uint64(32))


@kernel(IN)
def largest(listed: Span) -> int:
    size = 0
    for position in range(length(listed)):
        size = max(size, size_of(item(listed, position)))
    return size


@kernel(OUT)
def seal(listed: Span) -> None:
    """Put each key and checksum before its record."""
    for position in range(length(listed)):
        entry = item(listed, position)
        head = pointer(entry[COPY], np.uint32)
        head[0], head[1], head[2] = entry[KEY], entry[KEY] >> 32, _checksum(entry)


@kernel(OUT)
def verify(listed: Span) -> None:
    for position in range(length(listed)):
        entry = item(listed, position)
        head = pointer(entry[COPY], np.uint32)
        if np.int64(head[0]) | np.int64(head[1]) << 32 != entry[KEY] or head[2] != _checksum(entry):
            entry[COPY] = 0
