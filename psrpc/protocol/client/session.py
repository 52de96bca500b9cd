"""A client's decisions: which call's chunks go next, under which numbers and clocks, and when a call is over."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from psrpc.errors import Error
from psrpc.protocol.client.call import Call, OpenTable
from psrpc.protocol.client.chunks import Chunk, Pull, Step, Write
from psrpc.protocol.client.delays import explain_wait
from psrpc.protocol.client.flight import SessionRequest, Window
from psrpc.protocol.client.lone_call import Heads, LoneCall
from psrpc.protocol.server.dedup import MAX_UNSETTLED
from psrpc.protocol.wire import clocks
from psrpc.protocol.wire.operation import MAX_OPERATIONS, PULL, PUSH, WRITES, Operation
from psrpc.protocol.wire.outbox import Outbox
from psrpc.protocol.wire.resend import ResendPolicy
from psrpc.protocol.wire.shard_map import head_routes
from psrpc.protocol.wire.shards import every_shard
from psrpc.v1 import common_pb2, server_pb2

_MAX_CHUNK_SERVERS = 4


@dataclass(frozen=True)
class Limits:
    timeout_s: float = 60.0
    """How long a call may go without progress."""
    chunk_bytes: int = 2**21
    """Per server."""
    window_chunks: int = 2
    """Enough to keep both ends busy. More would only spill from the cache."""
    window_requests: int = 1024


class Session:
    def __init__(self, session_id: int, limits: Limits, policy: ResendPolicy) -> None:
        self.id = session_id
        self.view = common_pb2.View()
        self.outbox = Outbox(policy)
        self.tables: dict[int, OpenTable] = {}
        self.calls: dict[Call, None] = {}
        self.queued_bytes = 0
        self.retired = 0
        self.ended: Error | None = None
        self.finished: list[Call] = []
        """Calls that are over. The owner empties this list."""
        self.overdue: list[tuple[Call, Error]] = []
        """Calls that go on, but whose waiters have waited long enough. The owner empties this list."""
        self.lone: LoneCall | None = None
        """While there is one, the owner calls `adopt_lone` before anything but `receive_lone`."""
        self.pushes = Window()
        self._pulls = Window()
        self._limits = limits
        self._chunk_bytes = limits.chunk_bytes
        self._heads: Heads | None = None
        self._sequence = 0
        self._write_number = 0
        self._busy_tables: dict[OpenTable, None] = {}
        self._is_issuing = False
        self._in_barrier = False
        self._next_deadline_s = math.inf

    @property
    def unanswered_bytes(self) -> int:
        return self.queued_bytes + self.pushes.nbytes + self._pulls.nbytes

    def set_view(self, view: common_pb2.View, now_s: float) -> None:
        if view.version <= self.view.version or self.ended:
            return
        self.view, self.outbox.version = view, view.version
        if view.epoch != self.outbox.epoch:
            routes = head_routes(view)
            self._chunk_bytes = self._limits.chunk_bytes * min(len(routes) or 1, _MAX_CHUNK_SERVERS)
            self.outbox.reroute(view.epoch, routes, view.shards, now_s)
        self._heads = None

    def submit(self, call: Call, now_s: float) -> None:
        if self.ended:
            call.fail(_like(self.ended, "none"))
            self.finished.append(call)
            return
        self.calls[call] = None
        call.started_s = now_s
        self.queued_bytes += call.nbytes
        self.start_waiting(call, now_s)
        for table in call.tables:
            table.queue.append(call)
            if call.priority:
                table.priorities[call.priority] += 1
            self._busy_tables[table] = None
        self._issue(now_s)

    def may_go_alone(self, table: OpenTable, step: Write | Pull) -> bool:
        if self.calls or self.lone or self.ended or table.clock or table.encoder:
            return False
        return 0 < len(step.keys) * (8 + table.spec.row_bytes) <= self._chunk_bytes

    def send_lone(self, lone: LoneCall, now_s: float) -> bool:
        """Take the shortcut, if this call can."""
        if not self.may_go_alone(lone.table, lone.step):
            return False
        if self._heads is None:
            if not self.outbox.routes or sum(self.outbox.routes.values()) != every_shard(self.view.shards):
                return False
            self._heads = Heads(self.outbox, self.id, self.view.shards)
        lone.patience_s = self._limits.timeout_s
        if lone.send(self._heads, self._sequence + 1, now_s):
            self.lone = lone
        return self.lone is lone

    def receive_lone(
        self, peer: int, response: server_pb2.ExchangeResponse, payload: memoryview, now_s: float
    ) -> bool:
        """Whether the lone call has taken this response. With the last that it needs, it is over."""
        if (lone := self.lone) is None or not lone.receive(peer, response, payload, now_s):
            return False
        if not lone.unanswered:
            for link in lone.answered:
                link.last_index += 1
            self._sequence += 1
            self.lone = None
        return True

    def adopt_lone(self, call: Call) -> None:
        """Go on with the lone call's step as `call`. No counter has moved, so it keeps its numbers."""
        lone, self.lone = self.lone, None
        assert lone is not None
        with self.outbox.muted():
            self.submit(call, lone.started_s)
        for link, count, _ in lone.unanswered.values():
            assert len(link.parts[link.last_index].operations[0].keys) == count, "keys changed during a call"
        for link in lone.answered:
            call.some_applied = call.writes
            self.outbox.acknowledge(link, link.last_index, lone.started_s)

    def enter_barrier(self) -> None:
        """Rounds now close without this worker, so it must not push to them."""
        self._in_barrier = True

    def leave_barrier(self, generation: int, now_s: float) -> None:
        self._in_barrier = False
        for table in self.tables.values():
            if table.clock is not None:
                table.clock = max(table.clock, (generation, 0))
        self._issue(now_s)

    def tick(self, now_s: float) -> float:
        """Resend and time out what is due, and return when to call again."""
        if self._next_deadline_s <= now_s:
            for call in self.calls:
                if call.deadline_s <= now_s:
                    self.overdue.append((call, self.explain_wait(call)))
                    call.deadline_s = math.inf
                    self.take_back_arrays(call)
            self._next_deadline_s = min((call.deadline_s for call in self.calls), default=math.inf)
        return min(self.outbox.tick(now_s), self._next_deadline_s if self.calls else math.inf)

    def start_waiting(self, call: Call, now_s: float) -> None:
        call.deadline_s = now_s + self._limits.timeout_s
        self._next_deadline_s = min(self._next_deadline_s, call.deadline_s)

    def take_back_arrays(self, call: Call) -> None:
        """The caller has left. The call goes on, with copies of its arrays."""
        call.abandon_out()
        if call.is_lent:
            call.detach()
            for _, part in self.outbox.parts():
                if isinstance(part.request, SessionRequest) and part.request.call is call:
                    for operation in part.request.operations:
                        operation.detach()

    def end(self, error: Error) -> None:
        if self.ended:
            return
        self.ended = error
        self.outbox.clear()
        for call in self.calls:
            call.fail(_like(error, "unknown" if call.was_sent and call.writes else "none"))
            self.finished.append(call)
        self.calls.clear()
        self._busy_tables.clear()
        self.queued_bytes = 0

    def retire(self, request: SessionRequest, now_s: float) -> None:
        call, window = request.call, request.window
        del window.requests[request]
        window.nbytes -= request.nbytes
        for table in request.read_tables:
            table.reads_in_flight -= 1
        call.requests_in_flight -= 1
        self.retired += 1
        if call.deadline_s != math.inf:
            call.deadline_s = now_s + self._limits.timeout_s
        self._finish(call)
        self._issue(now_s)

    def explain_wait(self, call: Call) -> Error:
        return explain_wait(call, self.outbox, self.view, self._limits.timeout_s)

    def _issue(self, now_s: float) -> None:
        """Send what the windows allow. Calls keep their order within each table."""
        if self._is_issuing:  # A request with nowhere to go has retired at once.
            return
        self._is_issuing = True
        try:
            has_sent = True
            while has_sent and self._busy_tables:
                tables = list(self._busy_tables)
                if len(tables) > 1:
                    tables.sort(key=OpenTable.urgency, reverse=True)
                has_sent = False
                for table in tables:
                    if has_sent := self._issue_first(table, now_s):
                        if self._busy_tables.pop(table, True) is None:  # Equals take turns.
                            self._busy_tables[table] = None
                        break
        finally:
            self._is_issuing = False

    def _issue_first(self, table: OpenTable, now_s: float) -> bool:
        if not table.queue:
            return False
        call = table.queue[0]
        if len(call.tables) > 1 and any(other.queue[0] is not call for other in call.tables):
            return False
        if call.chunks is None:
            if call.writes and self._must_wait(call):
                return False
            call.chunks = self._chunks_of(call)
            call.next_chunk = next(call.chunks, None)
        if call.next_chunk:
            window = self.pushes if call.next_chunk[0].header.kind in WRITES else self._pulls
            # Another session's pull may wait for a push that is queued behind it.
            if not call.identity and not self._has_room(window, table):
                return False
            self._send_request(call, window, now_s)
        if not call.next_chunk:
            call.is_issued = True
            self.queued_bytes -= call.nbytes
            for other in call.tables:
                other.queue.popleft()
                if call.priority:
                    other.priorities -= Counter({call.priority: 1})
                if not other.queue:
                    del self._busy_tables[other]
            self._finish(call)
        return True

    def _must_wait(self, call: Call) -> bool:
        for table in call.tables:
            # A pull that is resent after the push would see the next round.
            if table.clock and (
                self._in_barrier or (table.reads_in_flight and table.spec.consistency == "sync")
            ):
                return True
        return False

    def _has_room(self, window: Window, table: OpenTable) -> bool:
        if not window.requests:
            return True
        if window is self.pushes:
            if self._write_number - next(iter(window.requests)).write_number >= MAX_UNSETTLED - 1:
                return False
        elif not table.reads_in_flight:  # Pulls that wait in one table must not shut out the others.
            return True
        limits = self._limits
        if (
            window.nbytes < limits.window_chunks * self._chunk_bytes
            and len(window.requests) < limits.window_requests
        ):
            return True
        # Nor may a write that waits for its round in one table.
        return window is self.pushes and not any(table in sent.call.tables for sent in window.requests)

    def _chunks_of(self, call: Call) -> Iterator[Chunk]:
        chunk_bytes = 2**40 if call.identity else self._chunk_bytes
        for step in call.steps:
            table = self.tables[step.table]
            clock = call.clock or table.clock
            if clock is None:
                yield from step.chunks(chunk_bytes)
                continue
            if step.kind == PUSH and not call.clock:
                clock = table.clock = clock[0], clock[1] + 1
            elif step.is_in_next_round:
                clock = clock[0], clock[1] + 1
            for chunk in step.chunks(chunk_bytes):
                chunk[0].header.clock.CopyFrom(clocks.to_proto(clock))
                chunk[0].header.partial = True
                yield chunk
            if step.kind == PUSH:
                yield (
                    Operation(server_pb2.Operation(kind=PUSH, table=table.id, clock=clocks.to_proto(clock))),
                    None,
                )

    def _send_request(self, call: Call, window: Window, now_s: float) -> None:
        assert call.chunks is not None
        request = SessionRequest(self, call, call.shards or every_shard(self.view.shards), window)
        while chunk := call.next_chunk:
            operation, receive = chunk
            header, nbytes = operation.header, operation.nbytes
            table = self.tables[header.table]
            if header.kind == PULL:
                nbytes += len(operation.keys) * table.spec.row_bytes
            is_full = (
                request.nbytes + nbytes > 3 * self._chunk_bytes // 2
                or len(request.receivers) == MAX_OPERATIONS
            )
            if is_full and request.operations and not call.identity:
                break
            if table.encoder and header.kind in WRITES and len(operation.keys):
                table.encoder(operation)
            if header.kind not in WRITES:
                table.reads_in_flight += 1
                request.read_tables.append(table)
            request.everywhere |= not len(operation.keys)
            request.operations.append(operation)
            request.receivers.append(receive)
            request.nbytes += nbytes
            call.next_chunk = next(call.chunks, None)
        self._number(request, call)
        window.requests[request] = None
        window.nbytes += request.nbytes
        call.requests_in_flight += 1
        call.was_sent = True
        self.outbox.submit(request, now_s)

    def _number(self, request: SessionRequest, call: Call) -> None:
        self._sequence += 1
        if request.window is self.pushes:
            self._write_number += 1
            request.write_number = self._write_number
        if call.identity:
            request.session, request.sequence = call.identity
            request.settled = request.sequence - 1
        else:
            request.session, request.sequence = self.id, self._sequence
            request.settled = self._sequence - 1
            for earlier in self.pushes.requests:
                if not earlier.call.identity:
                    request.settled = earlier.sequence - 1
                    break

    def _finish(self, call: Call) -> None:
        if call.is_issued and not call.requests_in_flight:
            del self.calls[call]
            self.finished.append(call)


def tick_call(table: OpenTable) -> Call:
    """An empty push."""
    return Call([table], [_Nothing(table.id, PUSH)])


class _Nothing(Step):
    def chunks(self, chunk_bytes: int) -> Iterator[Chunk]:
        return iter(())


def _like(error: Error, applied: str) -> Error:
    """A copy, since each call reports its own `applied`."""
    copy = type(error)(*error.args)
    copy.applied = "unknown" if applied == "unknown" else "none"
    return copy
