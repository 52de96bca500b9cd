"""A client's decisions: which call's chunks go next, under which numbers and clocks, and when a call is over."""

import copy
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from psrpc.errors import Error, UnavailableError
from psrpc.protocol.client.call import Call, Chunk, OpenTable
from psrpc.protocol.client.chunks import cut
from psrpc.protocol.client.delays import explain_wait
from psrpc.protocol.client.request import HAS_READ, SessionRequest
from psrpc.protocol.client.steps import Step
from psrpc.protocol.client.window import Window
from psrpc.protocol.wire import features
from psrpc.protocol.wire.operation import MAX_OPERATIONS, MAX_UNSETTLED, PULL, PUSH, READS, WRITES
from psrpc.protocol.wire.outbox import Outbox
from psrpc.protocol.wire.refusals import NO_TABLE
from psrpc.protocol.wire.resend import ResendPolicy
from psrpc.protocol.wire.shard_map import head_routes
from psrpc.protocol.wire.shards import every_shard
from psrpc.spec import TableSpec
from psrpc.v1 import common_pb2

MAX_REREADS = 8
_MAX_CHUNK_SERVERS = 4
_NO_MORE: Iterator[Chunk] = iter(())


@dataclass(frozen=True)
class Limits:
    timeout_s: float = 60.0
    """How long a call may go without progress."""
    chunk_bytes: int = 2**21
    """Per server."""
    window_chunks: int = 2
    """In flight, besides what is on the wire."""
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
        self.pushes = Window()
        self._pulls = Window()
        self._limits = limits
        self._chunk_bytes = limits.chunk_bytes
        self._every_shard = 0
        self._sequence = 0
        self._write_number = 0
        self._busy_tables: dict[OpenTable, None] = {}
        self._torn: list[Call] = []  # Their reads must be repeated.
        self._is_issuing = self._in_barrier = self._has_rebound = False
        self.deadline_s = math.inf
        """No call is overdue before this."""

    @property
    def unanswered_bytes(self) -> int:
        return self.queued_bytes + self.pushes.nbytes + self._pulls.nbytes

    def adopt(self, table_id: int, spec: TableSpec) -> OpenTable:
        return self.tables.setdefault(table_id, OpenTable(table_id, spec))

    def reopen(
        self, session_id: int, view: common_pb2.View, found: Mapping[str, common_pb2.Table], now_s: float
    ) -> None:
        """Go on as a new session, once the old one has ended. `found` has the tables that still exist."""
        self.id, self.ended, self.view, self._in_barrier = session_id, None, common_pb2.View(), False
        self.outbox.reroute(0, {}, 0, now_s)
        tables, self.tables = dict.fromkeys(self.tables.values()), {}
        # Of several tables with one name, only the newest goes on.
        for table in sorted(tables, key=lambda table: (table.id >= NO_TABLE, -table.id)):
            now = found.get(table.spec.name)
            is_there = now and now.id not in self.tables and self._fits(table, now)
            self._rebind(table, now.id if now and is_there else NO_TABLE + len(self.tables))
            table.clock = None
        self.set_view(view, now_s)

    def set_view(self, view: common_pb2.View, now_s: float) -> None:
        if view.version <= self.view.version or self.ended:
            return
        for table_id, version in view.reloads.items():
            table = self.tables.get(table_id)
            if table and table.encoder and version != self.view.reloads.get(table_id):
                table.encoder.forget()
        self.view, self._every_shard = view, every_shard(view.shards)
        self.outbox.set_version(view.version)
        if view.epoch != self.outbox.epoch:
            routes = head_routes(view)
            self._chunk_bytes = self._limits.chunk_bytes * min(len(routes) or 1, _MAX_CHUNK_SERVERS)
            self.outbox.reroute(view.epoch, routes, view.shards, now_s)

    def submit(self, call: Call, now_s: float) -> None:
        if self.ended:
            self._fail(call, self.ended)
            return
        self.calls[call] = None
        call.started_s = now_s
        while not (self._busy_tables and call.tables) and self._advance(call, now_s) and call.next_chunk:
            pass
        self.start_waiting(call, now_s)
        if not call.is_issued:
            self._enqueue(call, is_first=False)
            self._issue(now_s)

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
        if self.deadline_s <= now_s:
            for call in self.calls:
                if call.deadline_s <= now_s:
                    self.overdue.append((call, self.explain_wait(call)))
                    call.deadline_s = math.inf
                    self.take_back_arrays(call)
            self.deadline_s = min((call.deadline_s for call in self.calls), default=math.inf)
        return min(self.outbox.tick(now_s), self.deadline_s)

    def start_waiting(self, call: Call, now_s: float) -> None:
        call.deadline_s = deadline_s = now_s + self._limits.timeout_s
        if deadline_s < self.deadline_s:
            self.deadline_s = deadline_s

    def take_back_arrays(self, call: Call) -> None:
        """The caller has left. The call goes on, with copies of its arrays."""
        call.abandon_out()
        call.detach()
        if not call.requests_in_flight:  # Thousands of queued calls may time out at once.
            return
        for request in (*self.pushes.requests, *self._pulls.requests):
            if request.call is call:
                request.take_back_arrays()

    def end(self, error: Error) -> None:
        if self.ended:
            return
        self.ended = error
        self._forget_requests()
        for call in self.calls:
            self._fail(call, error)
        self.calls.clear()

    def retire(self, request: SessionRequest, now_s: float) -> None:
        call, window = request.call, request.window
        if self._busy_tables:
            window.measure(request, self.outbox.round_trip_s(), now_s)
        del window.requests[request]
        window.nbytes -= request.nbytes
        if request.traits & HAS_READ:
            for table in call.tables:
                table.reads_in_flight -= 1
        call.requests_in_flight -= 1
        self.retired += 1
        if call.is_issued and not call.requests_in_flight:
            self._finish(call, now_s)
        elif call.deadline_s != math.inf:
            call.deadline_s = now_s + self._limits.timeout_s
        if self._busy_tables:
            self._issue(now_s)

    def explain_wait(self, call: Call) -> Error:
        return explain_wait(call, self.outbox, self.view, self._limits.timeout_s)

    def _fits(self, table: OpenTable, definition: common_pb2.Table) -> bool:
        """Whether a handle may go on with a table that has taken its name."""
        return table.spec == TableSpec.from_proto(definition.spec)

    def _rebind(self, table: OpenTable, table_id: int) -> None:
        """Its old id stays known, for the calls that have begun."""
        table.bind(table_id)
        self.tables[table_id], self._has_rebound = table, True

    def _forget_requests(self) -> None:
        self.outbox.clear()
        for table in self.tables.values():
            table.queue.clear()
            table.priorities.clear()
            table.reads_in_flight = 0
        self._busy_tables.clear()
        self._torn.clear()
        self.queued_bytes, self.pushes, self._pulls = 0, Window(), Window()

    def _enqueue(self, call: Call, is_first: bool) -> None:
        call.queued_bytes = call.nbytes
        self.queued_bytes += call.queued_bytes
        for table in call.tables:
            (table.queue.appendleft if is_first else table.queue.append)(call)
            if call.priority:
                table.priorities[call.priority] += 1
            self._busy_tables[table] = None

    def _read_again(self, call: Call) -> None:
        """Queue a call's reads as they were, ahead of later calls, whose pushes may close the next round."""
        self._readdress(call)
        reads = [step for step in call.steps if step.kind in READS]
        for query in (step for step in reads if step.kind != PULL):
            query.results.clear()
        call.error, call.reloaded, call.requests_in_flight = None, -1, 0
        call.is_issued = call.is_torn = False
        self._cut(call, reads)
        self._enqueue(call, is_first=True)

    def _readdress(self, call: Call) -> None:
        for step in call.steps:
            step.table = step.table.table.id  # type: ignore[attr-defined]

    def _issue(self, now_s: float) -> None:
        """Send what the windows allow. Calls keep their order within each table."""
        if self._is_issuing:  # A request with nowhere to go has retired at once.
            return
        self._is_issuing = True
        try:
            has_sent = True
            while has_sent and (self._busy_tables or self._torn):
                while self._torn:
                    self._read_again(self._torn.pop())
                tables = list(self._busy_tables)
                if len(tables) > 1:
                    tables.sort(key=OpenTable.urgency, reverse=True)
                has_sent = False
                tried: set[Call] = set()  # A call may be the first in thousands of queues.
                for table in tables:
                    if (call := table.queue[0]) in tried:
                        continue
                    tried.add(call)
                    if has_sent := self._issue_queued(call, now_s):
                        if self._busy_tables.pop(table, True) is None:  # Equals take turns.
                            self._busy_tables[table] = None
                        break
        finally:
            self._is_issuing = False

    def _issue_queued(self, call: Call, now_s: float) -> bool:
        if len(call.tables) > 1 and any(other.queue[0] is not call for other in call.tables):
            return False
        if not self._advance(call, now_s):
            return False
        if call.is_issued:
            self.queued_bytes -= call.queued_bytes
            for other in call.tables:
                other.queue.popleft()
                if call.priority:
                    other.priorities -= Counter({call.priority: 1})
                if not other.queue:
                    del self._busy_tables[other]
        return True

    def _advance(self, call: Call, now_s: float) -> bool:
        """Send a call's next request, if it has one. False if it must wait."""
        if call.chunks is None:
            if (self.outbox.requests or self._in_barrier) and call.writes and self._must_wait(call):
                return False
            self._begin(call)
        if chunk := call.next_chunk:
            window = self.pushes if chunk[0].kind in WRITES else self._pulls
            # Another session's pull may wait for a push that is queued behind it.
            if window.requests and not call.identity and not self._has_room(window, call.tables):
                return False
            self._send(call, chunk, window, now_s)
            call.next_chunk = next(call.chunks, None)  # type: ignore[arg-type]
        if not call.next_chunk:
            call.is_issued = True
            if not call.requests_in_flight:
                self._finish(call, now_s)
        return True

    def _must_wait(self, call: Call) -> bool:
        for table in call.tables:
            # A pull that is resent after the push would see the next round.
            if table.clock and (
                self._in_barrier or (table.reads_in_flight and table.spec.consistency == "sync")
            ):
                return True
        return False

    def _has_room(self, window: Window, tables: list[OpenTable]) -> bool:
        if window is self.pushes:
            if self._write_number - next(iter(window.requests)).write_number >= MAX_UNSETTLED - 1:
                return False
        else:
            for table in tables:
                if not table.reads_in_flight:  # Pulls that wait in one table must not shut out the others.
                    return True
        limits = self._limits
        if (
            window.nbytes < limits.window_chunks * self._chunk_bytes + window.wire_bytes
            and len(window.requests) < limits.window_requests
        ):
            return True
        idle = set(tables)  # Nor may a write that waits for its round in one table.
        for sent in window.requests:
            idle.difference_update(sent.call.tables)
            if not idle:
                return False
        return window is self.pushes

    def _begin(self, call: Call) -> None:
        """Give a call's steps their clocks, and find its chunks."""
        if self._has_rebound:
            self._readdress(call)
        nbytes, are_ready = 0, len(call.steps) <= MAX_OPERATIONS
        for step in call.steps:
            table = self.tables[step.table]
            if clock := table.clock or call.clock:
                if call.clock:
                    clock = call.clock
                elif step.is_in_next_round:
                    clock = clock[0], clock[1] + 1
                elif step.kind == PUSH:
                    clock = table.clock = clock[0], clock[1] + 1
                step.clock = clock
            if table.encoder or not (step.is_ready and step.nbytes):
                step.is_ready = are_ready = False
            nbytes += step.nbytes
        if are_ready and (nbytes <= self._chunk_bytes or call.is_one_request):
            call.next_chunk, call.chunks = call.steps, _NO_MORE
        else:
            self._cut(call, call.steps)

    def _cut(self, call: Call, steps: Sequence[Step]) -> None:
        chunk_bytes = 2**40 if call.is_one_request else self._chunk_bytes
        call.chunks = iter(call.own_chunks or cut(steps, self.tables, chunk_bytes))
        call.next_chunk = next(call.chunks, None)

    def _send(self, call: Call, chunk: Chunk, window: Window, now_s: float) -> None:
        request = SessionRequest(self, call, chunk, call.shards or self._every_shard, window)
        self._sequence = sequence = self._sequence + 1
        if call.identity:
            request.session, request.sequence = call.identity
            request.settled = request.sequence - 1
        else:
            request.session, request.sequence, request.settled = self.id, sequence, sequence - 1
            for earlier in self.pushes.requests:
                if not earlier.call.identity:
                    request.settled = earlier.sequence - 1
                    break
        call.was_sent = True
        self.outbox.submit(request, now_s)
        # The rest is done while the servers work.
        request.prepare()
        call.requests_in_flight += 1
        window.nbytes += request.nbytes
        window.requests[request] = now_s, window.nbytes
        if window is self.pushes:
            self._write_number = request.write_number = self._write_number + 1
        if request.traits & HAS_READ:
            for table in call.tables:
                table.reads_in_flight += 1
        if not request.remaining:
            self.outbox.finish(request, now_s)

    def _finish(self, call: Call, now_s: float) -> None:
        # An older server never tells of a restore.
        if call.is_torn and not call.error and not features.lacking(self.view, features.READERS):
            if call.rereads < MAX_REREADS:
                call.rereads += 1
                # Every server then waits for the view in which that restore ended.
                self.outbox.set_version(max(self.view.version, call.reloaded))
                self._torn.append(call)
                self._issue(now_s)
                return
            call.fail(too_many_restores())
        del self.calls[call]
        self.finished.append(call)

    def _fail(self, call: Call, error: Error) -> None:
        error = copy.copy(error)  # Each call reports its own `applied`.
        error.applied = "unknown" if call.was_sent and call.writes else "none"
        call.fail(error)
        self.finished.append(call)


def too_many_restores() -> UnavailableError:
    return UnavailableError(f"{MAX_REREADS} restores in a row came during one read; ask for fewer keys")


def tick_call(table: OpenTable) -> Call:
    """An empty push, which only advances the worker's clock."""
    return Call([table], [Step(table.id, PUSH)])
