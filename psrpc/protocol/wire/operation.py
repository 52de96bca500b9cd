"""An operation in memory: its protobuf header, with the arrays beside it."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psrpc.kernels.keys import route, take_rows
from psrpc.protocol.wire.failures import ProtocolError
from psrpc.protocol.wire.shards import Shards, to_flags
from psrpc.v1 import server_pb2 as pb

Array = NDArray[Any]
Send = Callable[[bytes, list[Array]], None]
"""Sends a serialized header and its payload arrays. It must not call back."""

PUSH, PULL = pb.OPERATION_KIND_PUSH, pb.OPERATION_KIND_PULL
ASSIGN, DELETE, LOAD = pb.OPERATION_KIND_ASSIGN, pb.OPERATION_KIND_DELETE, pb.OPERATION_KIND_LOAD
SET_LR, COUNT, SCAN = pb.OPERATION_KIND_SET_LR, pb.OPERATION_KIND_COUNT, pb.OPERATION_KIND_SCAN
ENTER, REFUSE = pb.OPERATION_KIND_ENTER, pb.OPERATION_KIND_REFUSE
CLOSE, INSTALL = pb.OPERATION_KIND_CLOSE, pb.OPERATION_KIND_INSTALL
READS = frozenset({PULL, COUNT, SCAN, ENTER})
WRITES = frozenset({PUSH, ASSIGN, DELETE, LOAD, SET_LR})

MAX_BATCH_BYTES = 2**25 - 2**20  # Leaves room for the header in a 32 MiB message.
MAX_OPERATIONS = 4096
MAX_KEPT_KEYS = 2**18
NO_KEYS: Array = np.empty(0, np.uint64)
_ZEROS: Array = np.zeros(8, np.uint8)


class Operation:
    """`values` is None or C-contiguous [len(keys), ...]; off the wire, its dtype is uint8."""

    __slots__ = ("header", "keys", "values")

    def __init__(self, header: pb.Operation, keys: Array = NO_KEYS, values: Array | None = None) -> None:
        self.header = header
        self.keys = keys
        self.values = values

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + (0 if self.values is None else self.values.nbytes)

    def detach(self) -> "Operation":
        """Take copies of arrays that were only lent."""
        self.keys = self.keys.copy()
        self.values = None if self.values is None else self.values.copy()
        return self

    def split(self, groups: tuple[Shards, ...], shard_count: int) -> list[tuple["Operation", Array]]:
        """For each group of shards, the part that lies in it and that part's positions in this operation."""
        if not len(self.keys):
            return [(self, NO_KEYS)] * len(groups)
        order, bounds = route(self.keys, _owners(groups, shard_count), len(groups))
        edges = bounds.tolist()
        order = order[: edges[-1]]
        keys = take_rows(self.keys, order)
        values = None if self.values is None else take_rows(self.values, order)
        return [
            (Operation(self.header, keys[cut], None if values is None else values[cut]), order[cut])
            for cut in map(slice, edges, edges[1:])
        ]

    def within(self, shards: Shards, shard_count: int) -> "Operation":
        return self.split((shards,), shard_count)[0][0]


@lru_cache(maxsize=256)
def _owners(groups: tuple[Shards, ...], shard_count: int) -> Array:
    owners = np.full(shard_count, -1, np.int32)
    for owner, shards in enumerate(groups):
        owners[to_flags(shards, shard_count)] = owner
    return owners


def append_padded(payload: list[Array], array: Array) -> int:
    """Add an array to a payload, and return its size without the padding."""
    if size := array.nbytes:
        payload.append(array)
        if size % 8:
            payload.append(_ZEROS[size % 8 :])
    return size


def encode(operations: Sequence[Operation], batch: pb.Batch) -> list[Array]:
    """Add the headers to `batch`, and return the payload."""
    payload: list[Array] = []
    for operation in operations:
        header = operation.header
        header.count = append_padded(payload, operation.keys) // 8
        header.value_bytes = 0 if operation.values is None else append_padded(payload, operation.values)
        batch.operations.append(header)
    return payload[1:] if batch.keys_of else payload


def decode(batch: pb.Batch, payload: memoryview, kept: Array | None = None) -> list[Operation]:
    """The batch's operations, as views of `payload`. Claimed sizes are checked and nothing is allocated.

    `kept` are the first operation's keys, if the payload leaves them out.
    """
    if len(headers := batch.operations) > MAX_OPERATIONS:
        raise ProtocolError(f"a batch has {len(headers)} operations; the limit is {MAX_OPERATIONS}")
    operations, offset = [], 0
    for header in headers[:]:  # Iterating the field itself ends in an exception, which is slow.
        count, size = header.count, header.value_bytes
        if kept is not None and len(kept) != count:
            raise ProtocolError(f"an operation has {count} keys, and names {len(kept)} kept ones")
        start = offset + 8 * count if kept is None else offset
        if start + size > len(payload):
            raise ProtocolError(f"operations claim {start + size} bytes of a {len(payload)}-byte payload")
        if size and (not count or size % count):
            raise ProtocolError(f"{size} bytes of values do not divide among {count} keys")
        keys: Array = NO_KEYS
        if kept is not None:
            keys, kept = kept, None
        elif count:
            keys = np.ndarray(count, np.uint64, payload, offset)
        values: Array | None = np.ndarray((count, size // count), np.uint8, payload, start) if size else None
        operations.append(Operation(header, keys, values))
        offset = start + size + -size % 8
    if offset != len(payload):
        raise ProtocolError(f"operations, padded to 8 bytes, fill {offset} of a {len(payload)}-byte payload")
    return operations
