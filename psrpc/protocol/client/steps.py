"""What a call does to one table, and how a large one is cut into pieces of limited size."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from psrpc.kernels.keys import add_rows, partition, take_rows, unique
from psrpc.protocol.wire.operation import PULL, PUSH, Array, Operation
from psrpc.spec import TableSpec
from psrpc.v1 import server_pb2 as pb

SLAB_BYTES = 2**24
"""The most keys and rows that are cast, or searched for repeats, at once."""
_Rows = Iterator[tuple[Array, Array | None]]


class Step(Operation):
    """This one has no keys, and goes to every server."""

    is_ready = True
    """Whether, if it is small, it is its own piece."""
    is_in_next_round = False
    """For a write that goes with the push after it, so that a sync table shows both at once."""

    def __init__(self, table: int, kind: int, **detail: Any) -> None:
        super().__init__(table, kind)
        self.results: list[tuple[pb.Result, bytes]] = []
        if detail:
            self.detail = pb.Operation(**detail)

    def pieces(self, chunk_bytes: int) -> Iterator[Operation]:
        """Operations that do the same, with arrays as a kernel or a lane takes them. An empty push has none."""
        if self.kind != PUSH:
            yield self


class Write(Step):
    """Keys and their rows. `values` may have any layout; a large array is cast chunk by chunk."""

    _slabs: Sequence[Any] = (None,)  # The positions of the keys among which repeats are sought. None: all.

    def __init__(self, table: int, kind: int, keys: Array, values: Array | None, dtype: np.dtype) -> None:
        self.table, self.kind, self.keys, self.values, self.dtype = table, kind, keys, values, dtype
        self.width = width = 0 if values is None else values.shape[1] * dtype.itemsize
        self.nbytes = nbytes = len(keys) * (8 + width)
        if values is not None and nbytes <= SLAB_BYTES:
            self.values = plain(values, dtype)
        elif values is not None and kind == PUSH:  # Now, since chunks are made under the session's lock.
            order, bounds = partition(keys, nbytes // SLAB_BYTES + 1)
            self._slabs = np.split(order, bounds[1:-1])
            if all(unique(take_rows(keys, slab))[1] is None for slab in self._slabs):
                self._slabs = ()  # The rows can go in order, and need not be gathered.

    def pieces(self, chunk_bytes: int) -> Iterator[Operation]:
        is_summed = self.kind == PUSH and self._slabs
        for keys, values in self._summed(chunk_bytes) if is_summed else self._in_order(chunk_bytes):
            piece = Operation(self.table, self.kind, keys, values)
            piece.clock, piece.detail = self.clock, self.detail
            yield piece

    def detach(self) -> None:
        self.keys = self.keys.copy()
        self.values = None if self.values is None else _copy(self.values, self.dtype)

    def _in_order(self, chunk_bytes: int) -> _Rows:
        for cut in cuts(len(self.keys), 8 + self.width, chunk_bytes):
            yield self.keys[cut], None if self.values is None else self._rows(cut)

    def _summed(self, chunk_bytes: int) -> _Rows:
        """Repeated keys are summed first, so that each steps once however the push is cut."""
        for slab in self._slabs:
            keys, inverse = unique(self.keys if slab is None else take_rows(self.keys, slab))
            if inverse is None and slab is None:
                yield from self._in_order(chunk_bytes)
                return
            if inverse is not None:
                total = np.zeros((len(keys), self.width // self.dtype.itemsize), self.dtype)
                for cut in cuts(len(inverse), 8 + self.width, SLAB_BYTES):
                    add_rows(total, inverse[cut], self._rows(cut if slab is None else slab[cut]))
            for cut in cuts(len(keys), 8 + self.width, chunk_bytes):
                yield keys[cut], self._rows(slab[cut]) if inverse is None else total[cut]

    def _rows(self, selection: slice | Array) -> Array:
        assert self.values is not None
        return plain(self.values[selection], self.dtype)


class TensorWrite(Write):
    """A whole tensor, as rows 0, 1, ... with the last one padded."""

    is_ready = False

    def __init__(self, table: int, kind: int, spec: TableSpec, values: Array) -> None:
        super().__init__(table, kind, tensor_keys(values.size, spec.dim), None, spec.number)
        self.values, self.width, self._dim = values, spec.row_bytes, spec.dim
        self.nbytes = len(self.keys) * (8 + self.width)

    def _rows(self, selection: slice | Array) -> Array:
        assert self.values is not None and isinstance(selection, slice)
        numbers = flat(self.values)[selection.start * self._dim : selection.stop * self._dim]
        numbers = plain(numbers, self.dtype)
        if short := -len(numbers) % self._dim:
            numbers = np.concatenate([numbers, np.zeros(short, self.dtype)])
        return numbers.reshape(-1, self._dim)


class Pull(Step):
    """Rows for `keys`, in `out` or else in a new array. A tensor's `out` has no room for its last row's padding."""

    kind, values = PULL, None
    _whole: "Pull | None" = None  # What this is a piece of, and where in that one's `out` it begins.
    _start = 0

    def __init__(self, table: int, spec: TableSpec, keys: Array, out: Array | None = None) -> None:
        self.table, self.spec, self.keys, self.out, self.width = table, spec, keys, out, spec.row_bytes
        self.nbytes = nbytes = len(keys) * (8 + spec.row_bytes)
        if out is not None and np.may_share_memory(keys, out):
            self.detach()  # Rows would overwrite keys that are yet to be sent, or sent again.
        if nbytes > SLAB_BYTES:
            self.finish()  # A lack of memory is raised now, and not halfway through sending.

    def pieces(self, chunk_bytes: int) -> Iterator[Operation]:
        for cut in cuts(len(self.keys), 8 + self.width, chunk_bytes):
            piece = Pull(self.table, self.spec, self.keys[cut])
            piece.clock, piece._whole, piece._start = self.clock, self, cut.start * self.spec.dim
            yield piece

    def finish(self) -> Array:
        if self.out is None:
            self.out = np.empty((len(self.keys), self.spec.dim), self.spec.number)
        return self.out

    def target(self) -> Array | None:
        """The memory of these rows in `out`, if an answer can be written straight into it."""
        out, stop = (self._whole or self).finish(), self._start + len(self.keys) * self.spec.dim
        if stop > out.size or not out.flags.c_contiguous:
            return None
        return np.asarray(out).reshape(-1)[self._start : stop] if self._whole else out

    def put(self, answer: Array, offset: int) -> None:
        """Take these rows from an answer, which may be kept."""
        if self.out is None and not self._whole:
            self.out = np.ndarray((len(self.keys), self.spec.dim), self.spec.number, answer, offset)
            return
        out = np.asarray((self._whole or self).finish())
        size = min(len(self.keys) * self.spec.dim, out.size - self._start)
        flat(out)[self._start : self._start + size] = np.ndarray(size, out.dtype, answer, offset)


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
    step = -(-count // (-(-count * entry_bytes // chunk_bytes) or 1)) or 1
    return (slice(start, min(start + step, count)) for start in range(0, count, step))
