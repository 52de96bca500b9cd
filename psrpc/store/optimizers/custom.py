"""Runs an optimizer that a user wrote, with every index checked. A step that raises changes nothing."""

import logging
import re
from functools import cache
from typing import Any

import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock
from numba.np.unsafe.ndarray import to_fixed_tuple

from psrpc import optim
from psrpc.errors import InvalidArgumentError
from psrpc.kernels.jit import INT, Array, reads, writes
from psrpc.kernels.memory import address_of, copy, prefetch_span, read_only_view, view, views
from psrpc.spec import HALVES, TableSpec
from psrpc.store.batches import AHEAD
from psrpc.store.half.convert import converters
from psrpc.store.half.rows import rounder
from psrpc.store.optimizers.loops import Function, as_loops

_SHORT_ROW = 64  # A loop over so few numbers is fast only if the compiler knows its length.
_log = logging.getLogger(__name__)


class Update:
    """One table's stand-in for the kernel that `update.py` gives."""

    def __init__(self, spec: TableSpec, optimizer: optim.Custom, table: int) -> None:
        definition = optimizer.definition()
        given = definition.defaults | optimizer.parameters()
        self._name = f"optimizer {optimizer.name} of table {spec.name!r}"
        self._kernel, scratch_rows = _compile(
            definition, spec.storage or spec.dtype, spec.dim if spec.dim <= _SHORT_ROW else 0
        )
        self._table = table
        self._scratch = np.empty((scratch_rows + bool(spec.storage)) * spec.dim, spec.dtype)
        self._before = np.empty(spec.record_bytes // spec.number.itemsize, spec.dtype)
        self._position = np.zeros(1, np.int64)
        self._failures = 0
        self._parameters = np.array([given[name] for name in definition.defaults], spec.dtype)

    def __call__(self, keys: Array, places: Array, shards: Array, grads: Array, rates: Array) -> str | None:
        """Returns what went wrong, if a step raised. Other rows still step, so results ignore batching."""
        start, failures, first = 0, 0, ""
        while True:
            try:
                self._kernel(
                    self._table,
                    keys,
                    places,
                    shards,
                    grads,
                    rates,
                    self._parameters,
                    self._before,
                    self._scratch,
                    self._position,
                    start,
                )
                break
            except Exception as error:
                start, failures = int(self._position[0]) + 1, failures + 1
                first = first or f"{type(error).__name__}: {error!s:.200}"
        if not failures:
            return None
        fault = f"{self._name} raised {first}; rows left as they were: {failures} of {len(grads)}"
        self._failures += 1
        if self._failures.bit_count() == 1:  # Ever more rarely, so that the log stays small.
            _log.error("%s (failed pushes so far: %d)", fault, self._failures)
        return fault


@cache
def _compile(definition: optim.Definition, storage: str, fixed_dim: int) -> tuple[Any, int]:
    """The kernel, and the scratch rows that it needs.

    Never cached on disk, where a change in the modules that the function uses would go unnoticed.
    """
    dtype = "float32" if storage in HALVES else storage
    widen, round_into = (converters(storage).widen, rounder(storage)) if storage in HALVES else (None, None)
    number = np.dtype(dtype).type
    function, scratch_rows, may_raise = as_loops(definition)
    step = _compile_step(definition, function, scratch_rows, dtype)
    scratch_at = views((0,) * scratch_rows)
    state_at = views(tuple(0 if size == "dim" else size for _, size in definition.state))
    count = len(definition.defaults)

    def update(
        table: int,
        keys: Array,
        places: Array,
        shards: Array,
        grads: Array,
        rates: Array,
        parameters: Array,
        before: Array,
        scratch: Array,
        position: Array,
        start: int,
    ) -> None:
        dim, size = fixed_dim if fixed_dim else grads.shape[1], len(before) * before.itemsize
        others = to_fixed_tuple(parameters, count)[1:] + scratch_at(address_of(scratch), dim, number)
        if start:  # The step before this one raised.
            copy(places[start - 1], address_of(before), size)
        for i in range(np.uint64(start), np.uint64(len(grads))):
            if i + np.uint64(AHEAD) < len(grads):
                prefetch_span(places[i + np.uint64(AHEAD)], size)
            place, position[0] = places[i], i
            if may_raise:
                copy(address_of(before), place, size)
            if widen is None:
                row, state = place, place + dim * before.itemsize
            else:
                row, state = address_of(scratch) + 4 * dim * scratch_rows, place + (2 * dim + 3 & -4)
                widen(row, place, dim, 0, 0)
            arrays = view(row, dim, number), read_only_view(address_of(grads[i]), dim, number)
            step(*(arrays + state_at(state, dim, number) + (number(rates[shards[i]]),) + others))
            if round_into is not None:
                round_into(table, np.int64(keys[i]), place, row, dim)

    types = (
        INT,
        reads(np.uint64),
        reads(np.int64),
        reads(np.uint16),
        reads(dtype, 2),
        reads(np.float64),
        reads(dtype),
        writes(dtype),
        writes(dtype),
        writes(np.int64),
        INT,
    )
    return numba.njit(types, nogil=True)(update), scratch_rows


def _compile_step(definition: optim.Definition, function: Function, scratch_rows: int, dtype: str) -> Any:
    arrays = writes(dtype), reads(dtype), *[writes(dtype)] * len(definition.state)
    numbers = [reads(dtype).dtype] * len(definition.defaults)
    arguments = *arrays, *numbers, *[writes(dtype)] * scratch_rows
    with global_compiler_lock:
        # Unlike the option of the same name, this also reaches the functions that the step calls.
        usual, numba.config.BOUNDSCHECK = numba.config.BOUNDSCHECK, 1
        try:
            step = numba.njit(arguments, forceinline=True, error_model="numpy")(function)
        except Exception as error:  # Numba raises many kinds.
            cause = re.sub(r"\x1b\[[\d;]*m|Failed in nopython mode.*\n|During: Pass .*", "", str(error))
            raise InvalidArgumentError(
                f"optimizer {definition.name} does not compile for a {dtype} table; it may use only what "
                f"numba.njit supports, and may not write to the gradient:\n{cause.strip():.2000}"
            ) from error
        finally:
            numba.config.BOUNDSCHECK = usual
    if step.nopython_signatures[0].return_type != numba.types.none:
        raise InvalidArgumentError(f"optimizer {definition.name} returns a value; change the row in place")
    return step
