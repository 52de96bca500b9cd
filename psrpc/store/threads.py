"""Spreading a large batch's rows over several cores, with the same bits as on one.

The caller's thread inserts new keys, cuts the rest of the work into tasks and wakes the helpers. Every thread, its own
too, then takes tasks until none is left. So a helper that gets no core delays nothing. No two tasks of one run write
the same row: when a row comes again, the tasks before it are run first.
"""

import os
import threading
import weakref
from typing import Any

import numpy as np

from psrpc.kernels import jit
from psrpc.kernels.columns import PULL, PUSH
from psrpc.kernels.jit import INT, callback, called, helper, kernel
from psrpc.kernels.memory import atomic_add, atomic_exchange, call, libc_addresses, on_stack, pointer
from psrpc.kernels.span import OUT, Span
from psrpc.store import batches
from psrpc.store import descriptor as field

LEAST_BYTES = 2**19
"""Helpers work on values or an answer of at least this size. With less, waking one costs more than it saves."""
_TASK_BYTES, _BYTES_PER_HELPER = 2**17, 2**18
_MOST_TASKS = 1024
_SEEN_BITS = 16
_TAG = 2**48  # Above any address.

# The state, as int64. The first four are functions: one that batches.py calls, and three of the C library.
_DEFER, _READ, _WRITE, _YIELD, _PIPE, _HELPERS, _COUNT, _WORK_BYTES, _ROWS, _TAG_NOW = range(10)
_LEFT, _UNFINISHED = 16, 24  # Each has a cache line to itself.
_TASKS = 32
# A task.
_KIND, _TABLE, _KEYS, _PLACES, _SHARDS, _VALUES, _LENGTH, _SUMMARY, _UNMARKED, _FIRST, _MISSING, _LISTED = (
    range(12)
)
_TASK_WORDS = 16
# A hash table of the places that the tasks write. Each has its run's tag added, so a new tag empties the table.
_SEEN = _TASKS + _TASK_WORDS * _MOST_TASKS


class Team:
    """For one calling thread, which counts as one of `threads`. The helpers end with this object."""

    def __init__(self, threads: int) -> None:
        jit.prepare(_defer, _finish, _help)
        self._state = state = np.zeros(_SEEN + 2**_SEEN_BITS, np.int64)
        self.address = state.ctypes.data
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        state[[_READ, _WRITE, _YIELD]] = libc_addresses("read", "write", "sched_yield")
        state[[_DEFER, _PIPE, _HELPERS, _TAG_NOW]] = _defer.address, writer, threads - 1, _TAG
        weakref.finalize(self, os.close, writer).atexit = False
        for _ in range(threads - 1):
            threading.Thread(
                target=_serve, args=(state, os.dup(reader)), name="psrpc-helper", daemon=True
            ).start()
        os.close(reader)

    def finish(self) -> None:
        """Do what a kernel that was given `address` has left."""
        _finish.run(self._state)


def _serve(state: Any, pipe: int) -> None:
    _help.run(state, pipe)
    os.close(pipe)


@helper
def _task(team: int, number: int) -> Any:
    return pointer(team + 8 * (_TASKS + _TASK_WORDS * number), np.int64)


@called
def _work(team: int) -> None:
    while True:
        left = atomic_add(team + 8 * _LEFT, -1)
        if left <= 0:
            return
        task = _task(team, pointer(team, np.int64)[_COUNT] - left)
        table, keys, places, shards = task[_TABLE], task[_KEYS], task[_PLACES], task[_SHARDS]
        values, count, fields = task[_VALUES], task[_LENGTH], pointer(table, np.int64)
        if task[_KIND] == PULL:
            unmarked = task[_UNMARKED] + 8 * task[_FIRST]
            task[_MISSING], task[_LISTED] = batches.read_rows(
                table, keys, count, places, shards, unmarked, values, field.ROW_BYTES
            )
        elif task[_KIND] == PUSH:
            batches.prefetch_first(places, count, fields[field.RECORD_BYTES])
            call(fields[field.UPDATE], (table, keys, places, shards, values, count, 0, 0))
        else:
            batches.assign_rows(table, places, values, count, fields[field.ROW_BYTES], True)
        atomic_add(team + 8 * _UNFINISHED, -1)


@called
def _run(team: int) -> None:
    state = pointer(team, np.int64)
    state[_UNFINISHED] = state[_COUNT]
    atomic_exchange(team + 8 * _LEFT, state[_COUNT])
    helpers = min(state[_HELPERS], state[_COUNT] - 1, state[_WORK_BYTES] // _BYTES_PER_HELPER - 1)
    if helpers > 0:
        call(state[_WRITE], (state[_PIPE], team, helpers))  # A byte wakes one.
    _work(team)
    while atomic_add(team + 8 * _UNFINISHED, 0):
        call(state[_YIELD], (team,))
    for number in range(state[_COUNT]):
        task = _task(team, number)
        if task[_KIND] == PULL:
            batches.note_found(task[_SUMMARY], task[_UNMARKED], task[_FIRST], task[_MISSING], task[_LISTED])
    state[_COUNT] = state[_WORK_BYTES] = state[_ROWS] = 0
    state[_TAG_NOW] += _TAG
    if state[_TAG_NOW] == 2**62:
        state[_TAG_NOW] = _TAG
        for slot in range(2**_SEEN_BITS):
            state[_SEEN + slot] = 0


@helper
def _count_new(state: Any, places: int, count: int) -> int:
    """How many of the places come before the first that a task has already."""
    tag = state[_TAG_NOW]
    for i in range(count):
        place = pointer(places, np.int64)[i]
        slot = (place * 0x2545F4914F6CDD1D >> 64 - _SEEN_BITS) & 2**_SEEN_BITS - 1
        while state[_SEEN + slot] >= tag:
            if state[_SEEN + slot] == tag + place:
                return i
            slot = (slot + 1) & 2**_SEEN_BITS - 1
        state[_SEEN + slot] = tag + place
    return count


@callback(variant="")
def _defer(
    team: int,
    kind: int,
    table: int,
    keys: int,
    places: int,
    shards: int,
    values: int,
    count: int,
    summary: int,
    unmarked: int,
) -> None:
    """Cut one operation into tasks."""
    state, fields, first = pointer(team, np.int64), pointer(table, np.int64), 0
    row_bytes = fields[field.ROW_BYTES]
    cost = 64 + (fields[field.RECORD_BYTES] if kind == PUSH else row_bytes)
    while first < count:
        wanted = min(max(_TASK_BYTES // cost, 1), count - first)
        length = wanted if kind == PULL else _count_new(state, places + 8 * first, wanted)
        task = _task(team, state[_COUNT])
        task[_KIND], task[_TABLE], task[_LENGTH], task[_FIRST] = kind, table, length, first
        task[_KEYS], task[_PLACES], task[_SHARDS] = keys + 8 * first, places + 8 * first, shards + 2 * first
        task[_VALUES], task[_SUMMARY], task[_UNMARKED] = values + row_bytes * first, summary, unmarked
        state[_COUNT] += 1
        state[_WORK_BYTES] += length * cost
        state[_ROWS] += length * (kind != PULL)
        first += length
        if length < wanted or state[_COUNT] == _MOST_TASKS or state[_ROWS] > 2**_SEEN_BITS // 2:
            _run(team)


@kernel(OUT)
def _finish(state: Span) -> None:
    _run(state.address)


@kernel(OUT, INT)
def _help(state: Span, pipe: int) -> None:
    while call(pointer(state.address, np.int64)[_READ], (pipe, on_stack(8), 1)):
        _work(state.address)
