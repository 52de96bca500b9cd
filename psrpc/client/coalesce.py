"""Joining small pushes into one request, which costs about as much as one of them."""

from collections import deque

import numpy as np

from psrpc.client.outcome import Outcome
from psrpc.protocol.client.call import Call, OpenTable
from psrpc.protocol.client.chunks import Write
from psrpc.protocol.wire.operation import PUSH

SMALL_BYTES = 2**12
FULL_BYTES = 2**18
FULL_COUNT = 1024

SmallPush = tuple[OpenTable, bytes, bytes, Outcome]
"""Its distinct keys, their rows, and its future."""


def take_calls(pushes: deque[SmallPush]) -> list[Call]:
    """One call for each table. Other threads may go on appending."""
    by_table: dict[OpenTable, list[SmallPush]] = {}
    for _ in range(len(pushes)):
        push = pushes.popleft()
        by_table.setdefault(push[0], []).append(push)
    return [_join(table, some) for table, some in by_table.items()]


def _join(table: OpenTable, pushes: list[SmallPush]) -> Call:
    """A server steps once for each entry, in order, so the result is that of separate pushes."""
    _, key_parts, row_parts, waiters = zip(*pushes, strict=True)
    dtype = np.dtype(table.spec.dtype)
    keys = np.frombuffer(bytearray().join(key_parts), np.uint64)
    values = np.frombuffer(bytearray().join(row_parts), dtype).reshape(len(keys), -1)
    call = Call([table], [Write(table.id, PUSH, keys, values, dtype)])
    call.waiters, call.is_lent, call.is_shared = list(waiters), False, len(waiters) > 1
    return call
