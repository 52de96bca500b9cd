"""A batch on the wire, in its two forms. Each becomes `Columns` as it arrives.

The list form has a protobuf message for each operation. It is simple to write in any language, and every server
takes it. A sender changes to the columns form once the server has said that it takes that.
"""

import numpy as np

from psrpc.kernels.columns import CLOCKED, DETAILED, ENCODED, HEADER_BYTES, PARTIAL, measure, padded
from psrpc.protocol.wire import clocks
from psrpc.protocol.wire.columns import PADDING, Columns
from psrpc.protocol.wire.failures import ProtocolError
from psrpc.protocol.wire.operation import MAX_OPERATIONS, PULL, Array, Buffer, Operation
from psrpc.v1 import server_pb2 as pb

_IN_HEADER = frozenset(
    ("kind", "table", "count", "value_bytes", "clock", "partial", "encoded", "rank", "workers")
)


def decode_columns(batch: pb.Batch, count: int, payload: memoryview, kept: bytes | None) -> Columns:
    """Views of `payload`, with the claimed sizes checked. `kept` are the keys, if the payload leaves them out."""
    if count > MAX_OPERATIONS:
        raise _too_many(count)
    start = count * HEADER_BYTES
    headers = payload[:start].tobytes()  # Or a sender that shares this memory could change them once checked.
    key_bytes, value_bytes, flags = measure.run(headers)
    keys: bytes | memoryview
    if kept is None:
        keys = payload[start : (end := start + key_bytes)]
    elif len(kept) == key_bytes:
        keys, end = kept, start
    else:
        raise ProtocolError(f"a batch has {key_bytes // 8} keys, and names {len(kept) // 8} kept ones")
    if end + value_bytes != len(payload):
        raise ProtocolError(f"columns claim {end + value_bytes} bytes of a {len(payload)}-byte payload")
    columns = Columns(headers, keys, payload[end:], flags)
    if flags & CLOCKED:
        columns.rank, columns.workers = batch.rank, batch.workers
    if flags & DETAILED:
        positions = [at for at, header in enumerate(columns.each_header()) if header[2] & DETAILED]
        if len(positions) != len(details := batch.operations[:]):
            raise ProtocolError(
                f"{len(positions)} operations are flagged for details, and {len(details)} have any"
            )
        columns.details = dict(zip(positions, details, strict=True))
    return columns


def decode_list(batch: pb.Batch, payload: memoryview, kept: bytes | None) -> Columns:
    """`kept` are the first operation's keys, if the payload leaves them out."""
    if len(headers := batch.operations[:]) > MAX_OPERATIONS:  # Iterating the field itself is slow.
        raise _too_many(len(headers))
    operations, offset, worker = [], 0, (0, 0)
    for header in headers:
        count, size = header.count, header.value_bytes
        if kept is not None and len(kept) != 8 * count:
            raise ProtocolError(f"an operation has {count} keys, and names {len(kept) // 8} kept ones")
        start = offset + 8 * count if kept is None else offset
        if start + size > len(payload):
            raise ProtocolError(f"operations claim {start + size} bytes of a {len(payload)}-byte payload")
        if size and (not count or size % count):
            raise ProtocolError(f"{size} bytes of values do not divide among {count} keys")
        keys = np.frombuffer(payload[offset:start] if kept is None else kept, np.uint64)
        values: Array | None = None
        if size and header.kind != PULL:
            values = np.ndarray((count, size // count), np.uint8, payload, start)
        operation = Operation(header.table, header.kind % 2**32, keys, values)
        operation.flags = PARTIAL * header.partial | ENCODED * header.encoded
        if header.HasField("clock"):
            operation.clock = clocks.from_proto(header.clock)
            worker = max(worker, (header.rank, header.workers))
        if any(field.name not in _IN_HEADER for field, _ in header.ListFields()):
            operation.detail = header
        operations.append(operation)
        offset, kept = start + padded(size), None
    if offset != len(payload):
        raise ProtocolError(f"operations, padded to 8 bytes, fill {offset} of a {len(payload)}-byte payload")
    columns = Columns.of(operations)
    (columns.rank, columns.workers), columns.was_listed = worker, True
    return columns


def encode_list(columns: Columns, batch: pb.Batch) -> tuple[list[Buffer], int]:
    """Add the operations to `batch`, and return the payload with its size."""
    payload: list[Buffer] = []
    for operation in columns.operations():
        header, keys, values = batch.operations.add(), operation.keys, operation.values
        header.CopyFrom(operation.detail)
        header.kind, header.table, header.count = operation.kind, operation.table, len(keys)  # type: ignore[assignment]
        header.partial, header.encoded = bool(operation.flags & PARTIAL), bool(operation.flags & ENCODED)
        header.value_bytes = 0 if values is None else values.nbytes
        if operation.clock:
            header.clock.CopyFrom(clocks.to_proto(operation.clock))
            header.rank, header.workers = columns.rank, columns.workers
        else:
            header.ClearField("clock")
        payload += [keys] if values is None else [keys, values, PADDING[values.nbytes % 8]]
    return payload, len(columns.keys) + padded(columns.values.nbytes)


def _too_many(count: int) -> ProtocolError:
    return ProtocolError(f"a batch has {count} operations; the limit is {MAX_OPERATIONS}")
