"""A session's requests in flight, and what their answers mean for their calls."""

from typing import Protocol

from psrpc.errors import DataLostError
from psrpc.kernels.keys import all_within
from psrpc.protocol.client.call import Call, OpenTable
from psrpc.protocol.client.chunks import Receive
from psrpc.protocol.wire import failures
from psrpc.protocol.wire.failures import ProtocolError
from psrpc.protocol.wire.operation import PULL, PUSH, READS, SCAN, WRITES
from psrpc.protocol.wire.outbox import Part, Request
from psrpc.protocol.wire.shard_map import last_holders
from psrpc.protocol.wire.shards import Shards, every_shard, to_flags
from psrpc.v1 import common_pb2, server_pb2


class Owner(Protocol):
    view: common_pb2.View

    def retire(self, request: "SessionRequest", now_s: float) -> None: ...


class Window:
    """What is in flight in one direction."""

    def __init__(self) -> None:
        self.nbytes = 0
        self.requests: dict[SessionRequest, None] = {}


class SessionRequest(Request):
    def __init__(self, owner: Owner, call: Call, shards: Shards, window: Window) -> None:
        super().__init__(shards, [])
        self.owner = owner
        self.call = call
        self.window = window
        self.everywhere = False
        self.receivers: list[Receive | None] = []
        self.read_tables: list[OpenTable] = []
        self.nbytes = 0
        self.write_number = 0

    def on_ack(self, part: Part, ack: server_pb2.Ack, payload: memoryview) -> None:
        if ack.results or self.read_tables:
            self._check_ack(part, ack, len(payload))
        call, offset, refused = self.call, 0, []
        for result in ack.results:
            position, size = result.operation, result.value_bytes
            if result.HasField("failure"):
                refused.append(position)
                call.fail(failures.to_error(result.failure))
            elif receive := self.receivers[position]:
                positions = None if part.positions is None else part.positions[position]
                receive(result, payload[offset : offset + size], positions)
            offset += size + -size % 8
        if self.write_number and not call.some_applied:
            for position, operation in enumerate(part.operations):
                if len(operation.keys) and position not in refused and operation.header.kind in WRITES:
                    call.some_applied = True

    def on_unrouted(self, shards: Shards) -> None:
        view = self.owner.view
        kept = to_flags(every_shard(view.shards) & ~shards, view.shards)
        for operation in self.operations:
            is_tick = operation.header.kind == PUSH and not len(operation.keys)
            if not is_tick and not (len(operation.keys) and all_within(operation.keys, kept)):
                error = DataLostError(
                    f"{last_holders(view, shards)} has gone, and with it the last copy of {shards.bit_count()} "
                    "shards; restore a checkpoint or drop every table, "
                    f"and raise --replicas (now {view.replicas}) to survive this"
                )
                error.applied = "unknown" if self.was_sent and self.write_number else "none"
                self.call.fail(error)
                return

    def on_done(self, now_s: float) -> None:
        self.owner.retire(self, now_s)

    def _check_ack(self, part: Part, ack: server_pb2.Ack, payload_bytes: int) -> None:
        """A read that was left unanswered would return memory that nothing has written."""
        unanswered = dict(enumerate(part.operations))
        tables = {table.id: table for table in self.read_tables}
        for result in ack.results:
            operation, size = unanswered.pop(result.operation, None), result.value_bytes
            if operation is None:
                raise ProtocolError(f"an ack has a stray result, for operation {result.operation}")
            if not result.HasField("failure"):
                header = operation.header
                row_bytes = tables[header.table].spec.row_bytes if header.kind == PULL else 0
                if size % 8 if header.kind == SCAN else size != len(operation.keys) * row_bytes:
                    raise ProtocolError(f"an ack has {size} bytes for operation {result.operation}")
            payload_bytes -= size + -size % 8
        if payload_bytes or any(operation.header.kind in READS for operation in unanswered.values()):
            raise ProtocolError("an ack does not answer every read, or does not fit its payload")
