"""Operations as three arrays, so that a kernel can take them all at once. kernels/columns.py has the layout."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from psrpc.kernels import columns as kernels
from psrpc.kernels.columns import CLOCKED, DETAILED, FLAGS_OFFSET, HEADER, HEADER_BYTES, padded
from psrpc.protocol.wire.operation import NO_DETAIL, NO_KEYS, PULL, Array, Operation, Reserve
from psrpc.protocol.wire.shards import Shards, to_owners
from psrpc.v1 import server_pb2 as pb

Selection = bytes | memoryview
"""Some keys of each operation."""
ALL_KEYS: Selection = b""
PADDING = [bytes(-size % 8) for size in range(8)]
"""By a size's remainder."""
_NO_VALUES = memoryview(b"")
_NO_ROOM = bytearray()
_pack, _join = HEADER.pack, b"".join


class Columns:
    """The sizes that `headers` claim are those of `keys` and `values`, which may lack its last padding."""

    details: Mapping[int, pb.Operation] = {}
    """By position, for the operations flagged DETAILED."""
    rank = workers = 0
    """Of the worker whose clocks these carry. A head sets them."""
    was_listed = False
    """It came as a list of operations, so each pull gets a result."""
    lookup: bytearray | None = None
    """The store's note of where these keys are."""
    fetch: Any = None
    """The store's note of the rows that it is reading for them."""

    def __init__(
        self, headers: bytes, keys: bytes | memoryview, values: Array | memoryview, flags: int
    ) -> None:
        self.headers = headers
        self.keys = keys
        self.values = values
        self.flags = flags
        """Those that any operation has."""

    @classmethod
    def of(cls, operations: Sequence[Operation]) -> "Columns":
        """It copies the keys. It copies the values too, unless only one operation has any."""
        headers: list[bytes] = []
        keys: list[Any] = []
        values: list[Any] = []
        details, all_flags = None, 0
        for operation in operations:
            flags, generation, step = operation.flags, 0, 0
            if operation.clock:
                flags |= CLOCKED
                generation, step = operation.clock
            if operation.detail is not NO_DETAIL:
                flags |= DETAILED
                details = details or {}
                details[len(headers)] = operation.detail
            count, width = len(operation.keys), operation.width
            headers.append(_pack(operation.table, operation.kind, flags, count, width, generation, step))
            keys.append(operation.keys)
            all_flags |= flags
            if count and operation.values is not None:
                values += operation.values, PADDING[count * width % 8]
        joined = _NO_VALUES if not values else values[0] if len(values) == 2 else memoryview(_join(values))
        columns = cls(_join(headers), _join(keys), joined, all_flags)
        if details:
            columns.details = details
        return columns

    def __len__(self) -> int:
        return len(self.headers) // HEADER_BYTES

    @property
    def nbytes(self) -> int:
        return len(self.headers) + len(self.keys) + self.values.nbytes

    def each_header(self) -> Iterable[tuple[int, ...]]:
        return HEADER.iter_unpack(self.headers)

    def operations(self) -> list[Operation]:
        """Their arrays are views of these."""
        operations: list[Operation] = []
        key_offset = value_offset = 0
        for table, kind, flags, count, width, generation, step in HEADER.iter_unpack(self.headers):
            keys: Array = np.ndarray(count, np.uint64, self.keys, key_offset) if count else NO_KEYS
            key_offset += 8 * count
            if kind != PULL and (size := count * width):
                values: Array = np.ndarray((count, width), np.uint8, self.values, value_offset)
                operation = Operation(table, kind, keys, values)
                value_offset += padded(size)
            else:
                operation = Operation(table, kind, keys)
                operation.width, operation.nbytes = width, count * (8 + width)
            if flags:
                operation.flags = flags & ~(CLOCKED | DETAILED)
                operation.clock = (generation, step) if flags & CLOCKED else None
                operation.detail = self.details.get(len(operations), NO_DETAIL)
            operations.append(operation)
        return operations

    def replaced(self, operations: Sequence[Operation]) -> "Columns":
        """Other operations from the same worker."""
        columns = Columns.of(operations)
        columns.rank, columns.workers, columns.was_listed = self.rank, self.workers, self.was_listed
        return columns

    def with_details(self, details: Mapping[int, pb.Operation]) -> "Columns":
        headers = bytearray(self.headers)
        for position in details:
            headers[position * HEADER_BYTES + FLAGS_OFFSET] |= DETAILED
        columns = self._like(bytes(headers), self.keys, self.values)
        columns.flags |= DETAILED
        columns.details, columns.lookup = {**self.details, **details}, self.lookup
        return columns

    def detach(self) -> None:
        """Take copies of memory that was only lent."""
        self.keys = bytes(self.keys)
        if not (isinstance(self.values, memoryview) and isinstance(self.values.obj, bytes)):
            self.values = memoryview(self.values.tobytes())

    def route(self, owners: Array, count: int) -> list[Selection]:
        """The keys of each of `count` owners, given each shard's. The owner `count` stands for none."""
        operations, keys = len(self.headers) // HEADER_BYTES, len(self.keys) // 8
        words, ends = bytearray(4 * (operations * (count + 1) + keys)), bytearray(16 * (count + 1))
        kernels.route.run(self.headers, self.keys, owners, np.empty(keys, np.int32), words, ends)
        view, bounds = memoryview(words), [0, *memoryview(ends).cast("q")[:count]]
        return [view[4 * start : 4 * end] for start, end in pairwise(bounds)]

    def pack(
        self, selection: Selection, with_keys: bool = True, reserve: Reserve | None = None
    ) -> memoryview:
        """The selected part, as one payload, in the memory that `reserve` lends if it does."""
        take, keys = kernels.take.run, self.keys if with_keys else b""
        size = take(self.headers, keys, self.values, selection, _NO_ROOM)
        payload = (reserve and reserve(size)) or np.empty(size, np.uint8).data
        take(self.headers, keys, self.values, selection, payload)
        return payload

    def take(self, selection: Selection) -> "Columns":
        payload, start = self.pack(selection), len(self.headers)
        end = start + 8 * (len(selection) // 4 - len(self))
        return self._like(payload[:start].tobytes(), payload[start:end], payload[end:])

    def within(self, shards: Shards, shard_count: int) -> "Columns":
        return self.take(self.route(to_owners((shards,), shard_count), 1)[0])

    def _like(self, headers: bytes, keys: bytes | memoryview, values: Array | memoryview) -> "Columns":
        columns = Columns(headers, keys, values, self.flags)
        columns.details, columns.rank, columns.workers = self.details, self.rank, self.workers
        return columns
