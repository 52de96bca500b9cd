"""Tables whose values differ in length by key.

One table holds the lengths. Others hold the numbers at positions 0 to 8, 8 to 16, 16 to 32 and so on, and a key
has rows only in those that it reaches. So these need no storage, replication or checkpoint code of their own.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from psrpc.client import arrays
from psrpc.client.driver import Driver
from psrpc.client.handles import TableHandle, pushing
from psrpc.errors import InvalidArgumentError
from psrpc.protocol.client.call import Call, OpenTable
from psrpc.protocol.client.steps import Pull, Step
from psrpc.protocol.wire.operation import Array
from psrpc.spec import MAX_DIM, check_count, options_to_proto, segment_name

_FIRST_WIDTH = 8


def definitions(options: dict[str, Any]) -> list[dict[str, Any]]:
    """The tables to open: first that of the lengths."""
    shared = dict(options)
    name, longest = shared.pop("name"), shared.pop("max_length")
    check_count("max_length", longest, 1, MAX_DIM)
    clocking = {option: shared[option] for option in ("consistency", "max_staleness")}
    found = [{"name": name, "dtype": "int32", "max_length": longest, **clocking}]
    start = 0
    while start < longest:
        width = min(max(start, _FIRST_WIDTH), longest - start)
        found.append({"name": segment_name(name, start), "dim": width, **shared})
        start += width
    for definition in found:  # Before any is made.
        options_to_proto(definition)
    return found


class RaggedHandle:
    def __init__(self, driver: Driver, tables: list[OpenTable]) -> None:
        self._driver = driver
        self._tables = tables
        self._handles = [TableHandle[Any, Any](driver, table) for table in tables]
        self._lengths, *self._segments = self._handles

    @property
    def name(self) -> str:
        return self._lengths.name

    @property
    def max_length(self) -> int:
        return sum(table.dim for table in self._segments)

    def _push(self, keys: Any, values: Any, lengths: Any) -> Call:
        def steps() -> list[Step]:
            made = self._writes(keys, values, lengths, lambda table, *rows: table._push_step(rows))
            made[-1].is_in_next_round = True
            return [*made, self._lengths._push_step(([], []))]  # Every table's clock must tick.

        return pushing(self._driver, self._tables, steps)

    def _assign(self, keys: Any, values: Any, lengths: Any) -> Call:
        return Call(
            self._tables, self._writes(keys, values, lengths, lambda t, *rows: t._assign(*rows).steps[0])
        )

    def _pull(self, keys: Any, lengths: Any) -> Call:
        keys = arrays.as_keys(keys)
        lengths = self._as_lengths(lengths, len(keys))
        pieces = list(self._pieces(lengths))
        call = _PullSegments(
            self._tables[1:], [table._pull_step(keys[some], None) for table, some, _, _ in pieces]
        )
        call.lengths, call.places = lengths, [(used, places) for _, _, used, places in pieces]
        return call

    def _delete(self, keys: Any) -> Call:
        return Call(self._tables, [table._delete(keys).steps[0] for table in self._handles])

    def _set_lr(self, lr: float) -> Call:
        return Call(self._tables[1:], [table._set_lr(lr).steps[0] for table in self._segments])

    def _writes(self, keys: Any, values: Any, lengths: Any, write: Callable[..., Step]) -> list[Step]:
        keys = arrays.as_keys(keys)
        lengths = self._as_lengths(lengths, len(keys))
        values = arrays.as_array(values, "values")
        if values.shape != (total := int(lengths.sum()),):
            raise InvalidArgumentError(
                f"the lengths add up to {total}, so values must have shape ({total},), not {values.shape}"
            )
        steps = []
        for table, some, used, places in self._pieces(lengths):
            rows = np.zeros(used.shape, values.dtype)
            rows[used] = values[places]
            steps.append(write(table, keys[some], rows))
        # Last, so that no reader finds a length before its numbers.
        return [*steps, self._lengths._assign(keys, lengths).steps[0]]

    def _as_lengths(self, lengths: Any, count: int) -> Array:
        array = arrays.as_array(lengths, "lengths")
        is_whole = array.shape == (count,) and (array.dtype.kind in "iu" or not count)
        if not is_whole or (count and not 0 <= array.min() <= array.max() <= self.max_length):
            raise InvalidArgumentError(f"lengths must be {count} whole numbers from 0 to {self.max_length}")
        return array.astype(np.int64)

    def _pieces(self, lengths: Array) -> Iterator[tuple[TableHandle[Any, Any], Array, Array, Array]]:
        """For each segment: the keys that reach it, their rows' cells in use, and those cells' flat places."""
        firsts, start = np.cumsum(lengths) - lengths, 0
        for table in self._segments:
            some, positions = np.flatnonzero(lengths > start), np.arange(start, start + table.dim)
            used = positions < lengths[some, None]
            yield table, some, used, (firsts[some, None] + positions)[used]
            start += table.dim


class _PullSegments(Call):
    lengths: Array
    places: list[tuple[Array, Array]]

    def result(self) -> tuple[Array, Array]:
        values = np.empty(self.lengths.sum(), self.tables[0].spec.dtype)
        for step, (used, places) in zip(self.steps, self.places, strict=True):
            assert isinstance(step, Pull)
            values[places] = step.finish()[used]
        return values, self.lengths
