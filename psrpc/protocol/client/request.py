"""A session's request in flight, and what its answers mean for its call."""

from collections.abc import Container, Sequence
from typing import Any, Protocol

import numpy as np

from psrpc.errors import DataLostError, Error
from psrpc.kernels.columns import (
    HAS_PULL,
    HAS_QUERY,
    HAS_WRITE,
    IS_ALIKE,
    IS_FOR_ALL,
    describe,
    padded,
    put_answer,
    take_answer,
)
from psrpc.kernels.hashing import shards_of
from psrpc.protocol.client.call import Call, OpenTable
from psrpc.protocol.client.key_plan import KeyPlan, without_repeats
from psrpc.protocol.client.window import Window
from psrpc.protocol.wire import failures
from psrpc.protocol.wire.columns import Columns, Selection
from psrpc.protocol.wire.failures import ProtocolError
from psrpc.protocol.wire.link import Part, Request
from psrpc.protocol.wire.operation import PULL, PUSH, READS, WRITES, Array
from psrpc.protocol.wire.refusals import is_dropped_error
from psrpc.protocol.wire.shard_map import last_holders
from psrpc.protocol.wire.shards import Shards, to_flags
from psrpc.v1 import common_pb2, server_pb2

HAS_READ = HAS_PULL | HAS_QUERY
_NO_ROWS = np.empty(0, np.uint8)


class Owner(Protocol):
    view: common_pb2.View
    tables: dict[int, OpenTable]

    def retire(self, request: "SessionRequest", now_s: float) -> None: ...


class SessionRequest(Request):
    write_number = 0
    _rows: Array = _NO_ROWS  # Where the servers' rows are put together.
    _is_direct = False  # `_rows` is the caller's own array.
    _inverse: Array | None = None
    _errors: dict[int, list[Error]] | None = None
    _answers: list[tuple[Selection, Container[int]]]  # Each with the operations that it refused.

    def __init__(
        self, owner: Owner, call: Call, operations: Sequence[Any], shards: Shards, window: Window
    ) -> None:
        """Its columns have each key once. Call `prepare` before any answer can come."""
        self.owner, self.call, self.operations, self.window = owner, call, operations, window
        self.shards = self.remaining = shards
        self.columns = columns = Columns.of(operations)
        last = plan = (table := owner.tables[operations[0].table]).key_plan
        self.nbytes, self._answer_bytes, traits = describe.run(columns.headers, last.headers)
        self.traits, self.everywhere, self.is_pull = traits, traits & IS_FOR_ALL, not traits & HAS_WRITE
        if not traits & IS_ALIKE or last.keys != columns.keys:
            plan = table.key_plan = KeyPlan(columns.headers, columns.keys)
            # A pull is right with its repeats too. So if the last had none, the search waits until it has left.
            if traits & HAS_WRITE or last.repeats:
                plan.search()
        if plan.repeats:
            self.columns, self._inverse = without_repeats(columns, plan.repeats, operations), plan.repeats[0]
        self.routing, self._plan = plan.routing, plan

    def prepare(self) -> None:
        """What can be done while the servers work."""
        self._answers = []
        if self._answer_bytes:
            is_alone = len(self.operations) == 1 and self._inverse is None
            rows = self.operations[0].target() if is_alone else None
            self._is_direct = rows is not None
            self._rows = np.empty(self._answer_bytes, np.uint8) if rows is None else rows
        if not self._plan.is_searched:
            self._plan.search()

    def take_back_arrays(self) -> None:
        self.columns.detach()
        if self._is_direct:
            self._rows, self._is_direct = self._rows.copy(), False

    def on_ack(self, part: Part, ack: server_pb2.Ack, payload: memoryview) -> None:
        refused: Container[int] = ()
        if self.traits & HAS_QUERY or ack.results:
            refused, payload = self._take_results(ack, payload)
        self._answers.append((part.selection, refused))
        if self.traits & HAS_READ and (reloaded := ack.reloaded) != (call := self.call).reloaded:
            call.is_torn, call.reloaded = call.reloaded >= 0, max(call.reloaded, reloaded)
        if self._answer_bytes and not refused:
            # A read that was left unanswered would return memory that nothing has written.
            size = put_answer.run(self.columns.headers, part.selection, payload, self._rows)
            if size != len(payload):
                raise ProtocolError(f"an ack has {len(payload)} bytes of rows, where {size} were asked for")

    def on_unrouted(self, shards: Shards) -> None:
        view = self.owner.view
        is_lost = to_flags(shards, view.shards)
        for position, operation in enumerate(self.columns.operations()):
            keys = operation.keys
            if is_lost[shards_of(keys, view.shards)].any() if len(keys) else operation.kind != PUSH:
                error = DataLostError(
                    f"the last copy of {shards.bit_count()} shards has gone with {last_holders(view, shards)}; "
                    "restore a checkpoint or drop every table, "
                    f"and raise --replicas (now {view.replicas}) to survive this"
                )
                error.applied = "unknown" if self.was_sent and not self.is_pull else "none"
                self._fail(position, error)

    def on_done(self, now_s: float) -> None:
        if self._errors:
            self._report(self._errors)
        else:
            if not self.is_pull and self.columns.keys:
                self.call.some_applied = True
            if self._answer_bytes and not self._is_direct:
                self._hand_over_rows()
        self.owner.retire(self, now_s)

    def _hand_over_rows(self) -> None:
        rows, offset = self._rows, 0
        pulls = [operation for operation in self.operations if operation.kind == PULL]
        if self._inverse is not None:
            target = pulls[0].target() if len(pulls) == 1 else None
            rows = np.empty(self._answer_bytes, np.uint8) if target is None else target
            take_answer.run(self.columns.headers, self._inverse, self._rows, rows)
            if target is not None:
                return
        for pull in pulls:
            pull.put(rows, offset)
            offset += padded(len(pull.keys) * pull.width)

    def _take_results(self, ack: server_pb2.Ack, payload: memoryview) -> tuple[set[int], memoryview]:
        """Returns the operations that were refused, and the payload's rows. Other data follows those."""
        operations, refused, end = self.operations, set(), len(payload)
        unanswered = {at for at, each in enumerate(operations) if each.kind in READS and each.kind != PULL}
        for result in reversed(ack.results[:]):
            position, size = result.operation, result.value_bytes
            if position >= len(operations):
                raise ProtocolError(f"an ack has a stray result, for operation {position}")
            if result.HasField("failure"):
                refused.add(position)
                self._fail(position, error := failures.to_error(result.failure))
                if self.was_redirected and operations[position].kind in WRITES and is_dropped_error(error):
                    error.applied = "unknown"  # Its earlier head may have applied it, before the drop.
            elif position in unanswered:
                if size % 8 or size > end:
                    raise ProtocolError(f"an ack has {size} bytes for operation {position}")
                operations[position].results.append((result, bytes(payload[end - size : end])))
                end -= size
            unanswered.discard(position)
        if unanswered:
            raise ProtocolError("an ack does not answer every read")
        return refused, payload[:end]

    def _fail(self, position: int, error: Error) -> None:
        self._errors = self._errors or {}
        self._errors.setdefault(position, []).append(error)

    def _report(self, errors: dict[int, list[Error]]) -> None:
        for position, operation in enumerate(self.operations):
            is_applied = operation.kind in WRITES and any(
                position not in refused
                and (memoryview(selection).cast("I")[position] if selection else len(operation.keys))
                for selection, refused in self._answers
            )
            self.call.record(operation, errors.get(position, ()), is_applied)
