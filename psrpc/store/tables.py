"""All of a server's tables, so that one kernel call serves a batch however many of them it names."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from psrpc.store import batches, descriptor
from psrpc.store.table import TableStore


class Batch(Protocol):
    """Columns whose sizes agree, as kernels/columns.py describes them."""

    headers: bytes
    keys: Any
    values: Any
    lookup: bytearray | None


class Tables:
    def __init__(self, stores: Mapping[int, TableStore]) -> None:
        self._stores = dict(stores)  # They own the memory that is named below.
        ids = sorted(stores)
        self._tables = np.array([ids, [stores[table].address for table in ids]], np.int64).tobytes()

    def read(self, batch: Batch, out: Any) -> None:
        """Write the rows of the pulls whose tables exist, each pull's padded to 8 bytes."""
        batches.read.run(batch.headers, batch.keys, self._tables, _lookup(batch), out, descriptor.ROW_BYTES)

    def write(self, batch: Batch, first: int) -> int:
        """Apply writes in order. It stops at one that needs its own table's store, and gives its position, or -1."""
        stop: int = batches.write.run(
            batch.headers, batch.keys, batch.values, self._tables, _lookup(batch), first, 0
        )[0]
        return stop

    def find(self, batch: Batch) -> tuple[int, bool]:
        """The most that the writes' new keys count against --max-memory, and whether a store must `reserve`."""
        found: tuple[int, bool] = batches.find.run(batch.headers, batch.keys, self._tables, _lookup(batch))
        return found


def _lookup(batch: Batch) -> bytearray:
    lookup = batch.lookup = batch.lookup or batches.new_lookup(batch.headers, len(batch.keys))
    return lookup
