"""Encoding a table's pushes, and carrying what that loses into later ones."""

import numpy as np

from psrpc.codecs import RowCodec
from psrpc.errors import InvalidArgumentError
from psrpc.kernels.columns import ENCODED
from psrpc.protocol.wire.operation import PUSH, Array, Operation
from psrpc.spec import TableSpec
from psrpc.store.table import TableStore, prepare

MAX_RESIDUAL_BYTES = 2**28


class Encoder:
    """Making one may compile kernels."""

    def __init__(self, spec: TableSpec) -> None:
        assert spec.codec
        self._spec = spec
        self._rows = RowCodec(spec.codec, spec.dim, spec.dtype)
        self._residuals = None
        if self._rows.codec.error_feedback:
            prepare(plain := TableSpec(spec.name, spec.dim, spec.dtype))
            self._residuals = TableStore(plain, shards=1)

    def forget(self) -> None:
        """A restore has undone the earlier pushes, so what was left out of them must not follow."""
        if self._residuals:
            self._residuals = TableStore(self._residuals.spec, shards=1)

    def check(self, values: Array) -> None:
        largest = min(self._rows.codec.largest, float(np.finfo(self._spec.dtype).max))
        if values.size and not -largest <= float(values.min()) <= float(values.max()) <= largest:
            raise InvalidArgumentError(
                f"the {self._spec.codec} codec of table {self._spec.name!r} takes no NaN and nothing beyond "
                f"{largest:g}; clip the values"
            )

    def __call__(self, write: Operation) -> None:
        if write.kind == PUSH:
            self._encode(write)
        elif self._residuals:  # What was left out of earlier pushes is overwritten with them.
            self._residuals.delete(write.keys)

    @np.errstate(all="ignore")  # The user's setting could raise halfway through sending.
    def _encode(self, push: Operation) -> None:
        """Encode a chunk of distinct keys."""
        keys, rows, residuals = push.keys, push.values, self._residuals
        assert rows is not None
        if residuals:
            rows = rows + residuals.pull(keys)
            if residuals.nbytes > MAX_RESIDUAL_BYTES and residuals.growth_bytes(keys):
                residuals.delete(keys)  # There is no room to remember a loss, so this chunk goes whole.
                push.values = rows
                return
        push.values, push.width = self._rows.encode(rows), self._rows.width
        push.flags |= ENCODED
        if residuals:
            residuals.assign(keys, rows - self._rows.decode(push.values))
