"""What a head checks before it lets a client's operation touch a table."""

import math

import numpy as np

from psrpc.errors import InvalidArgumentError
from psrpc.kernels.keys import all_finite, all_within
from psrpc.protocol.server.table_replica import TableReplica
from psrpc.protocol.wire.failures import ProtocolError
from psrpc.protocol.wire.operation import (
    ASSIGN,
    INSTALL,
    LOAD,
    PUSH,
    READS,
    SCAN,
    SET_LR,
    WRITES,
    Array,
    Operation,
)
from psrpc.protocol.wire.shards import Shards


def check_framing(operations: list[Operation], shards: Shards, allowed: Array | None) -> None:
    """Refuse what no correct client sends. `allowed` flags the batch's shards, unless it has them all."""
    for operation in operations:
        kind = operation.header.kind
        if kind not in READS and kind not in WRITES:
            raise ProtocolError(f"a client cannot send an operation of kind {kind}")
        if allowed is not None and not all_within(operation.keys, allowed):
            raise ProtocolError("a key lies outside its batch's shards; route by mix64(key) % shards")
        if kind == SCAN and shards.bit_count() != 1:
            raise ProtocolError("a scan covers exactly one shard")


def decoded(operation: Operation, table: TableReplica) -> Operation:
    """An encoded push as a plain one, so that replicas never decode."""
    header, values = operation.header, operation.values
    if header.kind != PUSH or table.codec is None:
        raise InvalidArgumentError(
            f"only a push to a table with a codec may be encoded; send plain values to {table.spec.name!r}"
        )
    header.encoded = False
    rows = None if values is None or not len(values) else table.codec.decode(values).view(np.uint8)
    return Operation(header, operation.keys, rows)


def check_write(operation: Operation, table: TableReplica) -> None:
    spec, kind, values = table.spec, operation.header.kind, operation.values
    _check_width(operation, table, InvalidArgumentError)
    if kind == SET_LR:
        check_lr(operation.header.lr, spec.name, spec.optimizer is not None)
    elif spec.optimizer and values is not None and kind != LOAD:
        check_finite(values.view(table.dtype), spec.name)


def check_entry(operations: list[Operation], tables: dict[int, TableReplica], shard_count: int) -> None:
    """A replica trusts its head's decisions, but kernels must never meet an array of the wrong size."""
    for operation in operations:
        if table := tables.get(operation.header.table):
            _check_width(operation, table, ProtocolError)
        states = operation.header.state.tables if operation.header.kind == INSTALL else ()
        if any(len(state.rates) != shard_count for state in states):
            raise ProtocolError("a copy must give one rate per shard")
        if any(len(state.times) not in (0, 3 * shard_count) for state in states):
            raise ProtocolError("a copy must give three times per shard, or none")


def _check_width(operation: Operation, table: TableReplica, error: type[InvalidArgumentError]) -> None:
    spec, header, kind = table.spec, operation.header, operation.header.kind
    needed = spec.row_bytes if kind in (PUSH, ASSIGN) else table.record_bytes(header) if kind == LOAD else 0
    if (
        len(operation.keys)
        and (given := 0 if operation.values is None else operation.values.shape[1]) != needed
    ):
        raise error(
            f"table {spec.name!r} ({spec.dim} x {spec.dtype}) takes {needed} bytes per key, not {given}"
        )


def check_finite(values: Array, name: str) -> None:
    if not all_finite(values):
        raise InvalidArgumentError(
            f"values for table {name!r} hold NaN or infinity, which would spoil its optimizer for good; "
            "clip or skip this batch"
        )


def check_lr(lr: float, name: str, has_optimizer: bool) -> None:
    if not has_optimizer:
        raise InvalidArgumentError(f"table {name!r} has no optimizer, so it has no rate to set")
    if not 0 <= lr < math.inf:
        raise InvalidArgumentError(f"lr must be finite and at least 0, not {lr}")


def outsider_error(name: str, consistency: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"table {name!r} is {consistency}, so only workers of the group that opened it may change it; "
        "connect with that group's rank and workers, and open it from there"
    )
