"""A session at work: its lanes, its timer and its callers' futures, behind one lock.

Callers send from their own threads. Answers are read by a caller that is waiting, or else by the shared loop.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from psrpc.client.coalesce import FULL_BYTES, FULL_COUNT, SmallPush, take_calls
from psrpc.client.lone import AwaitedLoneCall
from psrpc.client.meter import Meter, waiting
from psrpc.client.outcome import Outcome
from psrpc.errors import Error, UnavailableError
from psrpc.protocol.client.call import Call, OpenTable
from psrpc.protocol.client.chunks import Pull, Write
from psrpc.protocol.client.session import Limits, Session
from psrpc.protocol.wire.operation import Array, Send
from psrpc.runtime import loop, signals
from psrpc.spec import TableSpec
from psrpc.transport.dialer import Dialer
from psrpc.transport.security import Security
from psrpc.transport.settings import Settings
from psrpc.v1 import common_pb2, server_pb2

MAX_QUEUED_BYTES = 2**25
MAX_CALLS = 4096
_MAX_UNSEEN = 1024

Meanwhile = Callable[[], object] | None
"""Work for the caller to do while the servers do theirs."""


class Driver:
    def __init__(
        self, session_id: int, transport: str, timeout_s: float, security: Security, settings: Settings
    ) -> None:
        limits = Limits(timeout_s=timeout_s, window_requests=settings.window_requests)
        self.session = Session(session_id, limits, settings.resend)
        self.dialer = Dialer(self, transport, security, settings.drop_percent, callers_read=True)
        self.timeout_s = timeout_s
        self.may_gather = False
        """Only while every server is live and takes any row, since gathered pushes fail together."""
        self._meter = Meter(self.session.outbox)
        self._lock = threading.Lock()
        self._room = threading.Condition(self._lock)
        self._crowded = 0
        self._alarm = loop.Alarm(self._on_alarm)
        self._gathered: deque[SmallPush] = deque()  # Added to without the lock, in one step.
        self._gathered_bytes = 0
        self._is_send_due = False
        self._failed: deque[Outcome] = deque()

    def __enter__(self) -> Session:
        """Take the lock, and make any lone call an ordinary one. Leaving settles the calls that have ended."""
        if loop.is_forked:
            loop.check_not_forked()
        self._lock.acquire()
        if isinstance(lone := self.session.lone, AwaitedLoneCall):
            try:
                lone.become_ordinary(self.session)
            except BaseException as error:
                self.__exit__(None, error, None)
                raise
        return self.session

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        session = self.session
        try:
            if error is not None:  # Such as no memory between numbering a request and sending it.
                session.end(UnavailableError(f"this client was stopped halfway by {error!r}; connect again"))
            self._alarm.set(session.tick(time.monotonic()))
            if self._crowded:
                self._room.notify_all()
            if not session.finished and not session.overdue:
                return
            settled = self._take_settled()
        finally:
            self._lock.release()
        for waiter, value, failure in settled:  # Without the lock, since callbacks may call again.
            if failure is None:
                waiter.set_result(value)
            else:
                waiter.set_exception(failure)

    def adopt(self, table: common_pb2.Table) -> OpenTable:
        spec = TableSpec.from_proto(table.spec)
        with self as session:
            return session.tables.setdefault(table.id, OpenTable(table.id, spec))

    def set_view(self, view: common_pb2.View) -> None:
        """For the loop's thread only."""
        with self as session:
            session.set_view(view, time.monotonic())
            members = session.view.servers
            peers = (
                [] if session.ended else [member for member in members if member.id in session.outbox.links]
            )
            self.may_gather = all(
                m.state == common_pb2.MEMBER_STATE_LIVE and not m.max_memory_bytes for m in members
            )
        self.dialer.set_peers(peers)

    def start(self, call: Call) -> Outcome:
        outcome = Outcome()
        self._uninterrupted(self._submit, call, outcome)
        return outcome

    def run_step(self, table: OpenTable, step: Write | Pull, meanwhile: Meanwhile = None) -> None:
        """`run` for a call of one step, which goes as a lone call if it can."""
        if self.session.may_go_alone(table, step) and not (loop.is_forked or loop.is_current()):
            lone = AwaitedLoneCall(table, step)
            try:
                self._uninterrupted(self._send_and_await, lone, meanwhile)
                if lone.ordinary:
                    lone.ordinary[1].result()
            except BaseException:
                if lone.ordinary and not lone.ordinary[1].done():
                    self.abandon(*lone.ordinary)
                raise
            if lone.was_sent:
                return
        self.run(Call([table], [step]), meanwhile)

    def run(self, call: Call, meanwhile: Meanwhile = None) -> Any:
        """Start a call and wait for it, in any thread but the loop's."""
        if loop.is_forked or loop.is_current():
            loop.check_not_forked()
            raise loop.blocked_error()
        outcome = Outcome()
        try:
            self._uninterrupted(self._submit_and_read, call, outcome, meanwhile)
            return outcome.result()
        except BaseException:
            if not outcome.done():
                self.abandon(call, outcome)
            raise

    async def perform(self, call: Call) -> Any:
        return await self.wait(call, self.start(call))

    async def wait(self, call: Call | None, outcome: Outcome) -> Any:
        """Wait on any event loop."""
        try:
            return await asyncio.wrap_future(outcome)
        except asyncio.CancelledError:
            self.abandon(call, outcome)
            raise

    def abandon(self, call: Call | None, outcome: Outcome) -> None:
        """The caller has stopped waiting and takes its arrays back. A failure is left for `flush`."""
        self._uninterrupted(self._abandon, call, outcome)

    @property
    def is_pushing(self) -> bool:
        return bool(self._gathered or self.session.pushes.requests)

    def gather(self, table: OpenTable, keys: Array, values: Array) -> Outcome:
        """Send a small push with any others that come before the loop's next turn."""
        loop.check_not_forked()
        outcome = Outcome()
        self._gathered.append((table, keys.tobytes(), values.tobytes(), outcome))
        self._gathered_bytes += keys.nbytes + values.nbytes
        if self._gathered_bytes >= FULL_BYTES or len(self._gathered) >= FULL_COUNT:
            self._uninterrupted(self._send_gathered)
        elif not self._is_send_due:
            try:
                self._is_send_due = True
                loop.call_soon(self._send_gathered)
            except BaseException:
                self._is_send_due = False
                raise
        return outcome

    def is_crowded(self, is_urgent: bool) -> bool:
        """Urgent calls have room of their own, or bulk would hold them at the door."""
        times = 4 if is_urgent else 1
        return (
            self.session.queued_bytes > times * MAX_QUEUED_BYTES
            or len(self.session.calls) > times * MAX_CALLS
        )

    def wait_for_room(self, is_urgent: bool) -> None:
        loop.check_not_forked()
        retired, deadline_s = -1, 0.0
        with waiting("queue"):
            while self.is_crowded(is_urgent):
                if self.session.retired != retired:
                    retired, deadline_s = self.session.retired, time.monotonic() + self.timeout_s
                self._uninterrupted(self._wait_a_little, is_urgent, deadline_s)

    async def wait_for_writes(self) -> None:
        with self as session:
            self._submit_gathered()
            writes = [call for call in session.calls if call.writes]
        for call in writes:
            watcher = Outcome()
            watcher.is_seen = True
            with self as session:
                if call not in session.calls:
                    continue
                if not call.waiters:
                    session.start_waiting(call, time.monotonic())
                call.waiters.append(watcher)
            try:
                with waiting("flush"):
                    await asyncio.wrap_future(watcher)
            except Error as error:
                if error.pending:
                    raise

    async def flush(self) -> None:
        """Wait for the writes made so far, and raise a failure that nobody has seen."""
        await self.wait_for_writes()
        with self._lock:
            failed, self._failed = self._failed, deque()
        for outcome in failed:
            if not outcome.is_seen:
                await asyncio.wrap_future(outcome)

    def end(self, error: Error) -> None:
        """For the loop's thread only."""
        with self as session:
            self._submit_gathered()
            session.end(error)
        self.dialer.set_peers([])

    def on_lane(self, peer: int, send: Send | None) -> None:
        with self as session:
            session.outbox.connect(peer, send, time.monotonic())

    def on_response(self, peer: int, response: server_pb2.ExchangeResponse, payload: memoryview) -> None:
        with self._lock:
            lone, now_s = self.session.lone, time.monotonic()
            if isinstance(lone, AwaitedLoneCall) and self.session.receive_lone(
                peer, response, payload, now_s
            ):
                if not lone.unanswered:
                    lone.wake()
                    self._meter.record_lone(lone, now_s)
                return
        with self as session:
            session.outbox.receive(peer, response, payload, time.monotonic())

    def on_refusal(self, error: Error) -> None:
        self.end(error)

    def _uninterrupted(self, work: Callable[..., None], *arguments: object) -> None:
        """For whatever takes the lock in a caller's thread."""
        is_holding = signals.hold()
        try:
            work(*arguments)
        finally:
            if is_holding:
                signals.release()

    def _submit(self, call: Call, outcome: Outcome) -> None:
        call.waiters.append(outcome)
        with self as session:
            if self._gathered:
                self._submit_gathered()
            session.submit(call, time.monotonic())

    def _submit_and_read(self, call: Call, outcome: Outcome, meanwhile: Meanwhile) -> None:
        readers = self.dialer.readers
        try:
            turn = readers and readers.take_turn(len(self.dialer.lanes))
            self._submit(call, outcome)
            if meanwhile:
                meanwhile()
            if turn:
                turn.read_until(outcome.done)
        finally:
            if readers:
                readers.end_turn()

    def _send_and_await(self, lone: AwaitedLoneCall, meanwhile: Meanwhile) -> None:
        """Afterwards it is unsent, answered, or an ordinary call."""
        readers = self.dialer.readers
        try:
            turn = readers and readers.take_turn(len(self.dialer.lanes))
            self._send_lone(lone)
            if lone.was_sent:
                if meanwhile:
                    meanwhile()
                lone.wait(turn)
        finally:
            if readers:
                readers.end_turn()
            if lone.unanswered:
                with self:
                    pass

    def _send_lone(self, lone: AwaitedLoneCall) -> None:
        self._lock.acquire()
        try:
            lone.was_sent = not self._gathered and self.session.send_lone(lone, time.monotonic())
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        self._lock.release()

    def _abandon(self, call: Call | None, outcome: Outcome) -> None:
        with self as session:
            if call in session.calls and outcome in call.waiters:
                call.waiters.remove(outcome)
                call.pending.append(Outcome())
                session.take_back_arrays(call)
                self._detach_lanes()

    def _wait_a_little(self, is_urgent: bool, deadline_s: float) -> None:
        with self._room:
            if self.is_crowded(is_urgent) and time.monotonic() > deadline_s:
                cause = self.session.explain_wait(next(iter(self.session.calls)))
                raise type(cause)(f"nothing was sent, since earlier calls are stuck: {cause}")
            self._crowded += 1
            try:
                self._room.wait_for(lambda: not self.is_crowded(is_urgent), signals.LONGEST_DELAY_S)
            finally:
                self._crowded -= 1

    def _on_alarm(self) -> None:
        if not self.session.lone:  # Its caller watches the time.
            with self:
                pass

    def _send_gathered(self) -> None:
        with self:
            self._submit_gathered()

    def _submit_gathered(self) -> None:
        self._is_send_due, self._gathered_bytes = False, 0  # First, so that no push is left behind.
        for call in take_calls(self._gathered):
            self.session.submit(call, time.monotonic())

    def _detach_lanes(self) -> None:
        for lane in tuple(self.dialer.lanes.values()):
            lane.detach()

    def _take_settled(self) -> list[tuple[Outcome, Any, Error | None]]:
        session = self.session
        settled: list[tuple[Outcome, Any, Error | None]] = []
        self._detach_lanes()
        for call, late in session.overdue:
            waiters, call.waiters = call.waiters, []
            if not call.pending:
                call.pending.append(Outcome())
            late.pending = call.pending[0]
            settled += [(waiter, None, late) for waiter in waiters]
        for call in session.finished:
            self._meter.record(call)
            error = call.outcome()
            value = None if error else call.result()
            settled += [(waiter, value, error) for waiter in call.waiters + call.pending]
            if error and call.writes:
                self._remember_failure(call.waiters + call.pending)
        session.overdue.clear()
        session.finished.clear()
        return settled

    def _remember_failure(self, outcomes: list[Outcome]) -> None:
        while self._failed and self._failed[-1].is_seen:  # Its traceback holds the caller's arrays.
            self._failed.pop()
        if len(self._failed) >= _MAX_UNSEEN:
            self._failed = deque(
                [outcome for outcome in self._failed if not outcome.is_seen][: _MAX_UNSEEN // 2]
            )
        self._failed.extend(outcomes)
