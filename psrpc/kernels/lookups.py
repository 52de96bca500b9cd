"""For embedding lookups: from distinct rows to a row for each id, and back. `distinct` gives the positions."""

from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from psrpc.kernels import columns
from psrpc.kernels.jit import Array, Kernel, helper, kernel, reads, writes
from psrpc.kernels.keys import find_repeats
from psrpc.kernels.memory import address_of, copy, pointer, prefetch_span
from psrpc.kernels.span import IN, OUT, Span

_AHEAD = 16


def distinct(ids: list[bytes]) -> tuple[list[Array], list[Array | None]]:
    """For each array of uint64, both results of `keys.unique`. One search serves all."""
    counts, joined = [len(each) >> 3 for each in ids], bytearray().join(ids)
    starts, pack = list(accumulate(counts, initial=0)), columns.HEADER.pack
    headers = b"".join([pack(0, columns.PULL, 0, count, 0, 0, 0) for count in counts])
    if (repeats := find_repeats(headers, joined, starts[-1])) is None:
        keys = np.frombuffer(joined, np.uint64)
        return [keys[start:stop] for start, stop in pairwise(starts)], [None] * len(ids)
    inverse, firsts = repeats[0][len(ids) :], repeats[1]
    taken = np.empty(len(headers) // 8 + len(firsts) - len(ids), np.uint64)
    columns.take.run(headers, joined, b"", firsts, taken)
    kept = firsts[: len(ids)].tolist()
    return (
        [taken[start:stop] for start, stop in pairwise(accumulate(kept, initial=len(headers) // 8))],
        [inverse[a:b] if b - a > own else None for (a, b), own in zip(pairwise(starts), kept, strict=True)],
    )


def spread(rows: Array, positions: Array) -> Array:
    """`rows[positions]`."""
    _spread.run(rows, positions, out := np.empty((len(positions), rows.shape[1]), rows.dtype))
    return out


def collect(values: Array, positions: Array, count: int) -> Array:
    """The `count` sums of the rows that have the same position. `values` may have any strides."""
    if values.strides[1] != values.itemsize:
        values = values.copy()
    _collect(values.dtype).run(values, positions, total := np.empty((count, values.shape[1]), values.dtype))
    return total


@kernel(IN, IN, OUT)
def _spread(rows: Span, positions: Span, out: Span) -> None:
    count = positions.size // 4
    columns.move_rows(out.address, rows.address, positions.address, count, out.size // count, False)


@helper
def _add(values: int, stride: int, positions: Array, total: int, dim: int, number: Any, size: int) -> None:
    seen = 0
    for i in range(len(positions)):
        if i + _AHEAD < len(positions):  # The processor does not foresee long strides.
            prefetch_span(values + (i + _AHEAD) * stride, dim * size)
        start, row = values + i * stride, total + int(positions[i]) * dim * size
        if positions[i] == seen:  # Positions are numbered in the order first seen.
            copy(row, start, dim * size)
            seen += 1
        else:
            for column in range(dim):
                pointer(row, number)[column] += pointer(start, number)[column]


@cache
def _collect(dtype: np.dtype[Any]) -> Kernel:
    number, size = dtype.type, dtype.itemsize

    @kernel(reads(dtype, 2).copy(layout="A"), reads(np.uint32), writes(dtype, 2), variant=dtype.name)
    def collect(values: Array, positions: Array, total: Array) -> None:
        start, stride, dim = address_of(values), values.strides[0], values.shape[1]
        if dim == 16:  # A width that is known needs no tests for each row.
            _add(start, stride, positions, address_of(total), 16, number, size)
        else:
            _add(start, stride, positions, address_of(total), dim, number, size)

    return collect
