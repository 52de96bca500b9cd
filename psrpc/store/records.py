"""Kernels that read, write and update the records at places that the index has found."""

import inspect
from functools import cache
from typing import Any

import numba
import numpy as np

from psrpc.kernels.jit import INT, Array, Kernel, helper, kernel, reads, writes
from psrpc.kernels.memory import CACHE_LINE, address_of, copy, prefetch_span, view
from psrpc.store.optimizers.steps import Step

AHEAD = 32  # Records between asking for one and using it.
_PLACES = reads(np.int64)


@helper
def _gather(places: Array, blank: int, out: Array, size: int) -> None:
    for i in range(len(out)):
        if i + AHEAD < len(out) and places[np.uint64(i + AHEAD)]:
            prefetch_span(places[np.uint64(i + AHEAD)], size)
        place = places[np.uint64(i)]
        copy(address_of(out) + i * size, place if place else blank, size)


@cache
def gather(dtype: str) -> Kernel:
    @kernel(_PLACES, reads(dtype), writes(dtype, 2), variant=dtype)
    def gather(places: Array, blank: Array, out: Array) -> None:
        """Fill each row of `out` from the start of its record, or of `blank` if it has no place."""
        size = out.shape[1] * out.itemsize
        if size == CACHE_LINE:  # A common size, and a known one needs no tests for each row.
            _gather(places, address_of(blank), out, CACHE_LINE)
        else:
            _gather(places, address_of(blank), out, size)

    return gather


@cache
def unpack(dtype: str) -> Kernel:
    number = np.dtype(dtype).type

    @kernel(_PLACES, reads(np.uint32), reads(dtype), writes(dtype, 2), variant=dtype)
    def unpack(places: Array, payloads: Array, blank: Array, out: Array) -> None:
        """`gather` for records that the search has just read as payloads, which spares a second visit."""
        found, rows = view(address_of(payloads), len(out), number), view(address_of(out), len(out), number)
        initial = blank[0]
        for i in range(len(out)):
            value = found[i]
            rows[i] = value if places[i] else initial

    return unpack


@cache
def scatter(dtype: str) -> Kernel:
    @kernel(_PLACES, reads(dtype, 2), variant=dtype)
    def scatter(places: Array, rows: Array) -> None:
        """Copy each row to the start of its record."""
        size = rows.shape[1] * rows.itemsize
        for i in range(len(rows)):
            if i + AHEAD < len(rows):
                prefetch_span(places[i + AHEAD], size)
            copy(places[i], address_of(rows) + i * size, size)

    return scatter


def parameter_names(step: Step) -> list[str]:
    """What a step takes after the row, the state, the gradient and the rate."""
    return list(inspect.signature(step).parameters)[4:]


@cache
def update(step: Step, dtype: str, scalar: bool) -> Kernel:
    """The kernel that runs `step` on each record in turn. A `scalar` one, for dim 1, has no inner loop."""
    number = np.dtype(dtype).type
    parameters = numba.typeof((0.0,) * len(parameter_names(step)))
    arguments = _PLACES, reads(np.uint16), reads(dtype, 2), reads(np.float64), INT, parameters

    @kernel(*arguments, variant=f"{step.__name__}_{dtype}_{'scalar' if scalar else 'row'}")
    def update(places: Array, shards: Array, grads: Array, rates: Array, width: int, parameters: Any) -> None:
        dim = 1 if scalar else grads.shape[1]
        for i in range(len(grads)):
            if i + AHEAD < len(grads):
                prefetch_span(places[i + AHEAD], width * grads.itemsize)
            row = view(places[i], dim, number)
            state = view(places[i] + dim * grads.itemsize, width - dim, number)
            step(row, state, grads[i], rates[shards[i]], *parameters)

    return update
