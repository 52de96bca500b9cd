"""The kernel that runs a built-in optimizer on the records at places that the index has found."""

import inspect
from functools import cache

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from psrpc.kernels.jit import Kernel, callback
from psrpc.kernels.memory import pointer, prefetch_span, read_only_view, view
from psrpc.store import descriptor as field
from psrpc.store.batches import AHEAD, mark
from psrpc.store.optimizers.steps import Step


def parameter_names(step: Step) -> list[str]:
    """What a step takes after the row, the state, the gradient and the rate."""
    return list(inspect.signature(step).parameters)[4:]


@cache
def update(step: Step, dtype: str, scalar: bool) -> Kernel:
    """The kernel that runs `step` on each record in turn. A `scalar` one, for dim 1, has no inner loop."""
    number, itemsize, known = np.dtype(dtype).type, np.dtype(dtype).itemsize, len(parameter_names(step))

    @callback(variant=f"{step.__name__}_{dtype}_{'scalar' if scalar else 'row'}")
    def update(
        table: int, places: int, shards: int, grads: int, count: int, unmarked: int, listed: int
    ) -> None:
        fields, place, shard = pointer(table, np.int64), pointer(places, np.int64), pointer(shards, np.uint16)
        dim, width = 1 if scalar else fields[field.DIM], fields[field.WIDTH]
        rates = pointer(fields[field.RATES], np.float64)
        parameters = to_fixed_tuple(view(fields[field.PARAMETERS], known, np.float64), known)
        for i in range(count):
            if i + AHEAD < count:
                prefetch_span(place[i + AHEAD], width * itemsize)
            if i < listed:  # Here its cache miss overlaps the row's, or is the same one.
                mark(unmarked, i, listed)
            row, state = view(place[i], dim, number), view(place[i] + dim * itemsize, width - dim, number)
            grad = read_only_view(grads + i * dim * itemsize, dim, number)
            step(row, state, grad, rates[shard[i]], *parameters)

    return update
