"""Cutting a call of any size into operations of bounded size, and putting pulled rows where they belong."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from psrpc.kernels.keys import add_rows, copy_into, partition, put_rows, take_rows, unique
from psrpc.protocol.wire.operation import NO_KEYS, PULL, PUSH, Array, Operation
from psrpc.spec import TableSpec
from psrpc.v1 import server_pb2 as pb

SLAB_BYTES = 2**24
"""The most keys and rows in which repeats are sought at once."""

Receive = Callable[[pb.Result, memoryview, Array | None], None]
"""Takes one server's result, its data, and the positions of that server's keys in the chunk (None: all)."""
Chunk = tuple[Operation, Receive | None]


class Distinct(NamedTuple):
    """`keys[inverse]` gives the keys of a call. With no repeats there is no `inverse`."""

    keys: Array
    inverse: Array | None


class Step:
    """What a call does to one table. This one is a single operation with no keys."""

    is_in_next_round = False
    """For an edit that goes with the push after it, so that a sync table shows both at once."""

    def __init__(self, table: int, kind: pb.OperationKind, **fields: float) -> None:
        self.table = table
        self.kind = kind
        self.nbytes = 0
        self.results: list[tuple[pb.Result, bytes]] = []
        self._fields = fields

    def chunks(self, chunk_bytes: int) -> Iterator[Chunk]:
        yield self._operation(), lambda result, data, _: self.results.append((result, bytes(data)))

    def detach(self) -> None:
        """Stop using the caller's arrays."""

    def _operation(self, keys: Array = NO_KEYS, values: Array | None = None) -> Operation:
        header = pb.Operation(**self._fields)  # type: ignore[arg-type]
        header.kind, header.table = self.kind, self.table
        return Operation(header, keys, values)


class Write(Step):
    """Keys and their rows, sent as they are. `values` may have any layout, and is cast chunk by chunk."""

    def __init__(
        self,
        table: int,
        kind: pb.OperationKind,
        keys: Array,
        values: Array | None,
        dtype: np.dtype,
    ) -> None:
        super().__init__(table, kind)
        self.keys, self.values, self.dtype = keys, values, dtype
        self.entry_bytes = 8 + (0 if values is None else values.shape[1] * dtype.itemsize)
        self.nbytes = len(keys) * self.entry_bytes

    def chunks(self, chunk_bytes: int) -> Iterator[Chunk]:
        for cut in cuts(len(self.keys), self.entry_bytes, chunk_bytes):
            yield self._operation(self.keys[cut], None if self.values is None else self._rows(cut)), None

    def whole(self) -> tuple[Array, Array | None]:
        """The keys and the rows of its chunk, if one is enough."""
        return self.keys, None if self.values is None else self._rows(slice(0, len(self.keys)))

    def detach(self) -> None:
        self.keys = self.keys.copy()
        self.values = None if self.values is None else _copy(self.values, self.dtype)

    def _rows(self, selection: slice | Array) -> Array:
        assert self.values is not None
        return plain(self.values[selection], self.dtype)


class SummedPush(Write):
    """A push whose repeated keys are summed, so that each key steps once however the push is cut."""

    def __init__(
        self, table: int, keys: Array, values: Array, dtype: np.dtype, distinct: Distinct | None
    ) -> None:
        super().__init__(table, PUSH, keys, values, dtype)
        self._distinct = distinct
        self._slabs = None if distinct else partition(keys, self.nbytes // SLAB_BYTES + 1)

    def chunks(self, chunk_bytes: int) -> Iterator[Chunk]:
        for distinct, positions in self._slabs_in_turn():
            total = None if distinct.inverse is None else self._sum(distinct, positions)
            for cut in cuts(len(distinct.keys), self.entry_bytes, chunk_bytes):
                rows = self._rows(positions[cut]) if total is None else total[cut]
                yield self._operation(distinct.keys[cut], rows), None

    def whole(self) -> tuple[Array, Array | None]:
        ((operation, _),) = self.chunks(self.nbytes)
        return operation.keys, operation.values

    def _slabs_in_turn(self) -> Iterator[tuple[Distinct, Array]]:
        if self._distinct:
            yield self._distinct, np.arange(len(self.keys), dtype=np.uint32)
        elif self._slabs:
            order, bounds = self._slabs
            for positions in np.split(order, bounds[1:-1]):
                yield Distinct(*unique(take_rows(self.keys, positions))), positions

    def _sum(self, distinct: Distinct, positions: Array) -> Array:
        assert self.values is not None and distinct.inverse is not None
        total = np.zeros((len(distinct.keys), self.values.shape[1]), self.dtype)
        whole = len(positions) == len(self.keys)
        for cut in cuts(len(positions), self.entry_bytes, SLAB_BYTES):
            add_rows(total, distinct.inverse[cut], self._rows(cut if whole else positions[cut]))
        return total


class Pull(Step):
    """Rows for `keys`, in `out`."""

    def __init__(self, table: int, spec: TableSpec, distinct: Distinct, out: Array) -> None:
        super().__init__(table, PULL)
        self.keys, self._inverse = distinct
        self.nbytes = self.keys.nbytes
        self.out = out
        self._spec = spec
        self._distinct_rows = (
            None if self._inverse is None else np.empty((len(self.keys), spec.dim), out.dtype)
        )

    def chunks(self, chunk_bytes: int) -> Iterator[Chunk]:
        for cut in cuts(len(self.keys), 8 + self._spec.row_bytes, chunk_bytes):
            yield self._operation(self.keys[cut]), partial(self.receive, cut)

    def whole(self) -> tuple[Array, None]:
        return self.keys, None

    def receive(self, cut: slice, _: pb.Result, data: memoryview, positions: Array | None) -> None:
        count = cut.stop - cut.start if positions is None else len(positions)
        self._put(cut, positions, np.ndarray((count, self._spec.dim), self.out.dtype, data))

    def detach(self) -> None:
        self.keys = self.keys.copy()

    def abandon_out(self) -> None:
        """The call has raised, so later rows go to an array of our own."""
        self.out = self.out.copy()

    def finish(self) -> Array:
        if self._distinct_rows is not None and self._inverse is not None:
            np.take(self._distinct_rows, self._inverse, axis=0, out=self.out, mode="clip")
            self._inverse = None  # It may be asked again.
        return self.out

    def _put(self, cut: slice, positions: Array | None, rows: Array) -> None:
        target = (self.out if self._distinct_rows is None else self._distinct_rows)[cut]
        if positions is None:
            copy_into(target, rows)
        elif target.flags.c_contiguous and type(target) is np.ndarray:
            put_rows(target, positions, rows)
        else:
            target[positions] = rows


class TensorWrite(Write):
    """A whole tensor, as rows 0, 1, ... with the last one padded."""

    def __init__(self, table: int, kind: pb.OperationKind, spec: TableSpec, values: Array) -> None:
        super().__init__(table, kind, tensor_keys(values.size, spec.dim), None, np.dtype(spec.dtype))
        self.values, self._dim = values, spec.dim
        self.entry_bytes += spec.row_bytes
        self.nbytes = len(self.keys) * self.entry_bytes

    def _rows(self, selection: slice | Array) -> Array:
        assert self.values is not None and isinstance(selection, slice)
        numbers = flat(self.values)[selection.start * self._dim : selection.stop * self._dim]
        numbers = plain(numbers, self.dtype)
        if short := -len(numbers) % self._dim:
            numbers = np.concatenate([numbers, np.zeros(short, self.dtype)])
        return numbers.reshape(-1, self._dim)


class TensorPull(Pull):
    def __init__(self, table: int, spec: TableSpec, out: Array) -> None:
        super().__init__(table, spec, Distinct(tensor_keys(out.size, spec.dim), None), out)

    def _put(self, cut: slice, positions: Array | None, rows: Array) -> None:
        numbers, dim, size = flat(np.asarray(self.out)), self._spec.dim, self.out.size
        if positions is None:
            start, stop = cut.start * dim, min(cut.stop * dim, size)
            rows = rows.reshape(-1)[: stop - start]
            if isinstance(numbers, np.ndarray):
                copy_into(numbers[start:stop], rows)
            else:  # A slice of an iterator is a copy.
                numbers[start:stop] = rows
            return
        for position, row in zip(positions.tolist(), rows, strict=True):  # Rows are wide, so they are few.
            start = (cut.start + position) * dim
            numbers[start : start + dim] = row[: size - start]


def tensor_keys(size: int, dim: int) -> Array:
    return np.arange(-(-size // dim), dtype=np.uint64)


def plain(array: Array, dtype: np.dtype) -> Array:
    """As a kernel or a lane takes it: contiguous and aligned."""
    flags = array.flags
    return array if array.dtype == dtype and flags.c_contiguous and flags.aligned else _copy(array, dtype)


def _copy(array: Array, dtype: np.dtype) -> Array:
    if array.dtype == dtype:
        return array.copy()
    with np.errstate(all="ignore"):  # The user's setting could raise halfway through sending.
        return array.astype(dtype, order="C")


def flat(array: Array) -> "Array | np.flatiter[Array]":
    """Something to slice in C order, without copying the whole array."""
    return array.reshape(-1) if array.flags.c_contiguous else array.flat


def cuts(count: int, entry_bytes: int, chunk_bytes: int) -> Iterable[slice]:
    """Cut `count` entries into equal runs of about `chunk_bytes` at most."""
    if (pieces := -(-count * entry_bytes // chunk_bytes) or 1) == 1 and count:
        return (slice(0, count),)
    step = -(-count // pieces) or 1
    return (slice(start, min(start + step, count)) for start in range(0, count, step))
