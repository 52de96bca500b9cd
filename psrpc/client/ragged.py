"""Tables whose values differ in length by key.

One table holds the lengths. Others hold the numbers at positions 0 to 8, 8 to 16, 16 to 32 and so on, and a key
has rows only in those that it reaches. So these need no storage, replication or checkpoint code of their own.

A key has the same shard in every table, and a server applies a request in one go. So calls are cut between keys,
never between tables, and no pull or checkpoint finds a part of a write.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from psrpc.client import arrays
from psrpc.client.driver import Driver
from psrpc.errors import InvalidArgumentError
from psrpc.inputs import as_array, as_keys, as_lengths, segment_cells
from psrpc.kernels.columns import PARTIAL
from psrpc.kernels.keys import unique
from psrpc.protocol.client.call import Call, OpenTable
from psrpc.protocol.client.session import MAX_REREADS, too_many_restores
from psrpc.protocol.client.steps import Pull, Step, Write, cuts, plain
from psrpc.protocol.wire.operation import ASSIGN, DELETE, PUSH, Array
from psrpc.spec import MAX_DIM, check_count, options_to_proto, segment_name

CHUNK_BYTES = 2**21
_FIRST_WIDTH = 8


def segments(name: str, max_length: int) -> dict[str, int]:
    """The names and widths of the tables that hold the numbers."""
    found, start = {}, 0
    while start < max_length:
        found[segment_name(name, start)] = width = min(max(start, _FIRST_WIDTH), max_length - start)
        start += width
    return found


def definitions(options: dict[str, Any]) -> list[dict[str, Any]]:
    """The tables to open: first that of the lengths."""
    shared = dict(options)
    name, longest = shared.pop("name"), shared.pop("max_length")
    check_count("max_length", longest, 1, MAX_DIM)
    clocking = {option: shared[option] for option in ("consistency", "max_staleness")}
    found = [{"name": name, "dtype": "int32", "max_length": longest, **clocking}]
    found += [{"name": segment, "dim": width, **shared} for segment, width in segments(name, longest).items()]
    for definition in found:  # Before any is made.
        options_to_proto(definition)
    return found


class RaggedHandle:
    """An entry is a position among a call's keys."""

    def __init__(self, driver: Driver, tables: list[OpenTable]) -> None:
        self._driver = driver
        self._tables = tables
        self._lengths, *self._segments = tables
        self._starts = np.cumsum([0] + [table.spec.dim for table in self._segments[:-1]])
        self._entry_bytes = np.cumsum([8 + table.spec.row_bytes for table in tables])  # By segments reached.

    @property
    def name(self) -> str:
        return self._lengths.spec.name

    @property
    def max_length(self) -> int:
        return sum(table.spec.dim for table in self._segments)

    def _delete(self, keys: ArrayLike) -> Call:
        keys = as_keys(keys)
        runs = [keys[cut] for cut in cuts(len(keys), 8 * len(self._tables), CHUNK_BYTES)] or [keys]
        return self._call(
            [[Write(t.id, DELETE, run, None, t.spec.number) for t in self._tables] for run in runs]
        )

    def _pull(self, keys: ArrayLike, given: ArrayLike | None) -> Iterator[Call | tuple[Array, Array]]:
        """Calls to make one by one, and then the values with their lengths.

        A value must come in the same request as its length. So a key that is longer than the segments asked for is
        asked for again, each time with more of them. If a restore came between two calls, all are asked for again,
        up to MAX_REREADS times.
        """
        keys = as_keys(keys)
        lengths = np.zeros(len(keys), np.int64)
        if given is not None:
            lengths = as_lengths(given, len(keys), self.max_length)
        entries, fetched, states, rereads = np.arange(len(keys)), [], [], 0
        while len(entries):
            asked, chunks = self._reach(lengths[entries]), []
            for run in np.split(entries, self._bounds(lengths[entries])):
                chunks.append(chunk := [Pull(self._lengths.id, self._lengths.spec, keys[run])])
                for table, start, some in self._reached(run, lengths):
                    chunk.append(pull := Pull(table.id, table.spec, keys[some]))
                    fetched.append((start, some, pull))
            yield (call := self._call(chunks))
            states.append((self._driver.session.id, chunks[0][0].table, call.reloaded))
            if given is None:
                lengths[entries] = np.concatenate([chunk[0].finish()[:, 0] for chunk in chunks])
            if len(entries) < len(keys) and states[-1] != states[-2]:
                if (rereads := rereads + 1) > MAX_REREADS:
                    raise too_many_restores()
                entries, fetched = np.arange(len(keys)), []
            else:
                entries = entries[self._reach(lengths[entries]) > asked]
        values, ends = np.empty(lengths.sum(), self._segments[0].spec.number), np.cumsum(lengths)
        for start, some, pull in fetched:  # A key's last answer overwrites its earlier ones.
            used, places = segment_cells(start, pull.spec.dim, lengths[some], ends[some])
            values[places] = pull.finish()[used]
        yield values, lengths

    def _write(self, kind: int, keys: ArrayLike, values: ArrayLike, lengths: ArrayLike) -> Call:
        keys, spec = as_keys(keys), self._segments[0].spec
        lengths, values = as_lengths(lengths, len(keys), self.max_length), as_array(values, "values")
        if values.shape != (total := int(lengths.sum()),):
            raise InvalidArgumentError(
                f"the lengths add up to {total}, so values must have shape ({total},), not {values.shape}"
            )
        values, ends = plain(arrays.checked_numbers(values, spec), spec.number), np.cumsum(lengths)
        if kind == ASSIGN:
            arrays.assignable(values, spec)
        # A repeated key must step once, so a push keeps its entries together.
        has_repeats = kind == PUSH and unique(keys)[1] is not None
        entries = np.argsort(keys, kind="stable") if has_repeats else np.arange(len(keys))
        bounds, chunks = self._bounds(lengths[entries]), list[list[Step]]()
        if has_repeats and len(bounds):
            bounds = np.setdiff1d(np.searchsorted(keys[entries], keys[entries[bounds]]), 0)
        for run in np.split(entries, bounds):
            chunks.append(chunk := [])
            for table, start, some in self._reached(run, lengths):
                used, places = segment_cells(start, table.spec.dim, lengths[some], ends[some])
                rows = np.zeros(used.shape, spec.number)
                rows[used] = values[places]
                chunk.append(Write(table.id, kind, keys[some], rows, spec.number))
            last = np.delete(run, np.flatnonzero(keys[run[:-1]] == keys[run[1:]]))
            chunk.append(Write(self._lengths.id, ASSIGN, keys[last], lengths[last, None], np.dtype(np.int32)))
        if kind == PUSH and spec.clocked:  # Every table's clock ticks at once, when all of the push is there.
            for step in chain(*chunks):
                step.is_in_next_round, step.flags = True, PARTIAL
            chunks[-1] += [Step(table.id, PUSH) for table in self._tables]
        return self._call(chunks)

    def _call(self, chunks: Sequence[Sequence[Step]]) -> Call:
        call = Call(self._tables, list(chain(*chunks)))
        call.own_chunks = chunks
        return call

    def _reach(self, lengths: Array) -> Array:
        """How many segments each needs."""
        return np.searchsorted(self._starts, lengths)

    def _bounds(self, lengths: Array) -> Array:
        """Where to cut entries with these lengths into chunks."""
        numbers = np.cumsum(self._entry_bytes[self._reach(lengths)]) // CHUNK_BYTES
        return np.flatnonzero(numbers[1:] != numbers[:-1]) + 1

    def _reached(self, entries: Array, lengths: Array) -> Iterator[tuple[OpenTable, int, Array]]:
        """Each segment in use, with its first position and the entries that reach it."""
        for table, start in zip(self._segments, self._starts, strict=True):
            if len(entries := entries[lengths[entries] > start]):
                yield table, start, entries
