"""Joining small pushes into one request, which costs about as much as one of them."""

import numpy as np

from psrpc.client.outcome import Outcome
from psrpc.protocol.call import Call, OpenTable
from psrpc.protocol.chunks import Write
from psrpc.protocol.operation import PUSH, Array

SMALL_BYTES = 2**12
FULL_BYTES = 2**18


class Gathered:
    """A server steps once for each entry, in order, so the result is that of separate pushes."""

    def __init__(self, table: OpenTable) -> None:
        self._table = table
        self._keys = bytearray()
        self._values = bytearray()
        self._waiters: list[Outcome] = []

    def add(self, keys: Array, values: Array, waiter: Outcome) -> bool:
        """Copy a push of distinct keys, and return whether there is room for more."""
        self._keys += keys.tobytes()
        self._values += values.tobytes()
        self._waiters.append(waiter)
        return len(self._keys) + len(self._values) < FULL_BYTES and len(self._waiters) < 1024

    def to_call(self) -> Call:
        table, dtype = self._table, np.dtype(self._table.spec.dtype)
        keys = np.frombuffer(self._keys, np.uint64)
        values = np.frombuffer(self._values, dtype).reshape(len(keys), -1)
        call = Call([table], [Write(table.id, PUSH, keys, values, dtype)])
        call.waiters, call.is_lent, call.is_shared = self._waiters, False, len(self._waiters) > 1
        return call
