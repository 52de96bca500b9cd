"""One bit for each stored key, which says that its record has changed. It lies in spare room of the key's bucket."""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from psrpc.kernels.hashing import shard_of
from psrpc.kernels.jit import INT, Array, kernel, reads, writes
from psrpc.kernels.memory import CACHE_LINE
from psrpc.store.index import buckets, directory, pool
from psrpc.store.index.buckets import PAGE_BYTES
from psrpc.store.index.directory import DIRECTORY, Directory


@kernel(DIRECTORY, reads(np.uint64))
def mark(d: Directory, keys: Array) -> None:
    for i, key in enumerate(keys):
        directory.prefetch_home(d, keys, i + 12)
        payload = buckets.search(directory.route(d, key)[2], key)
        if payload:
            buckets.mark(payload)


@kernel(DIRECTORY, reads(np.bool_), INT, writes(np.uint64))
def take(d: Directory, chosen: Array, is_marked: int, out: Array) -> int:
    """List the chosen shards' marked keys, or their other keys, and clear the marks. Returns how many."""
    total, previous = 0, -1
    for shard in range(len(chosen)):
        for entry in range(d.starts[shard], d.starts[shard + 1] if chosen[shard] else 0):
            if d.entries[entry] == previous:  # A page serves one run of entries, so it is read once.
                continue
            previous = np.int64(d.entries[entry])  # type: ignore[assignment]
            page = pool.address(d.pages, previous)
            for bucket in range(page, page + PAGE_BYTES, CACHE_LINE):
                marks = buckets.marks(bucket)
                slots = marks if is_marked else (1 << buckets.count(bucket)) - 1
                while slots:
                    slot = trailing_zeros(slots)
                    slots &= slots - 1
                    key = buckets.key_at(bucket, slot)
                    if chosen[shard_of(key, len(chosen))]:
                        buckets.set_mark(bucket, slot, 0)
                        if marks >> slot & 1 == is_marked:
                            out[total] = key
                            total += 1
    return total


KERNELS = mark, take
