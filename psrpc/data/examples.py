"""Blocks of sparse examples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psrpc.data.jit import Array, kernel, reads, writes


@dataclass(frozen=True, eq=False)
class Examples:
    """Rows in compressed sparse row form: row `i` owns `keys[offsets[i]:offsets[i + 1]]`.

    A row may be empty, and its keys come in any order and may repeat. There is no bias key.

    Attributes:
        labels: [n]. Binary: 0 or 1. Multi-class: an index into `Schema.classes`. Regression: the value,
            unscaled. NaN where an optional label is absent.
        offsets: [n + 1], starting at 0.
        keys: [nnz]. Any 64-bit number can occur.
        values: [nnz], scaled and finite.
        weights: [n], finite and not negative. None means that every row counts once.
    """

    labels: NDArray[np.float32]
    offsets: NDArray[np.int64]
    keys: NDArray[np.uint64]
    values: NDArray[np.float32]
    weights: NDArray[np.float32] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: NDArray[np.integer[Any]] | Sequence[int]) -> "Examples":
        """Copy the rows with these numbers, in this order."""
        rows = np.asarray(rows)
        if rows.dtype == np.bool_:
            raise TypeError("take() wants row numbers, not a mask")
        rows = np.ascontiguousarray(rows, dtype=np.int64)
        starts, stops = self.offsets[:-1][rows], self.offsets[1:][rows]
        offsets = np.zeros(len(rows) + 1, np.int64)
        np.cumsum(stops - starts, out=offsets[1:])
        keys, values = np.empty(offsets[-1], np.uint64), np.empty(offsets[-1], np.float32)
        _gather.run(starts, offsets, self.keys, self.values, keys, values)
        weights = None if self.weights is None else self.weights[rows]
        return Examples(self.labels[rows], offsets, keys, values, weights)

    def slice(self, start: int, stop: int) -> "Examples":
        """View rows `start` to `stop`, clipped as a list's slice is."""
        start, stop, _ = slice(start, stop).indices(len(self))
        stop = max(start, stop)
        first, last = self.offsets[start], self.offsets[stop]
        offsets = self.offsets[start : stop + 1] - first
        weights = None if self.weights is None else self.weights[start:stop]
        return Examples(
            self.labels[start:stop], offsets, self.keys[first:last], self.values[first:last], weights
        )


@kernel(
    reads(np.int64),
    reads(np.int64),
    reads(np.uint64),
    reads(np.float32),
    writes(np.uint64),
    writes(np.float32),
)
def _gather(
    starts: Array, offsets: Array, keys: Array, values: Array, out_keys: Array, out_values: Array
) -> None:
    for row in range(len(starts)):
        # Unsigned indices spare the checks for negative ones, so the copy vectorises.
        source, target = np.uint64(starts[row]), np.uint64(offsets[row])
        for i in range(np.uint64(offsets[row + 1] - offsets[row])):
            out_keys[target + i] = keys[source + i]
            out_values[target + i] = values[source + i]
