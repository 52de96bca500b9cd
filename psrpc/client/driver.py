"""Running a session: its lanes, its timer and its callers' futures, behind one lock.

Callers send from their own threads. Answers are read by a caller that is waiting, or else by the shared loop.
"""

import asyncio
import math
import threading
import time
from collections import deque
from typing import Any

from psrpc.client.meter import Meter, waiting
from psrpc.client.out import Uploader
from psrpc.client.outcome import Outcome
from psrpc.errors import Error, UnavailableError
from psrpc.observe import metrics, trace
from psrpc.protocol.client.call import Call, OpenTable
from psrpc.protocol.client.coalesce import FULL_BYTES, FULL_COUNT, SmallPush, is_small_push, take_calls
from psrpc.protocol.client.reader import ReaderSession
from psrpc.protocol.client.session import Limits, Session
from psrpc.protocol.wire.operation import Reserve, Send
from psrpc.runtime import loop, signals
from psrpc.spec import TableSpec
from psrpc.transport.dialer import Dialer
from psrpc.transport.readers import Readers
from psrpc.transport.security import Security
from psrpc.transport.settings import Settings
from psrpc.v1 import common_pb2, server_pb2

MAX_QUEUED_BYTES = 2**25
MAX_CALLS = 4096
_MAX_UNSEEN = 1024
_ROOM_POLL_S = 0.001  # A full queue takes much longer to run dry.


class Driver:
    def __init__(
        self,
        session_id: int,
        transport: str,
        timeout_s: float,
        security: Security,
        settings: Settings,
        refusal: Error | None = None,
    ) -> None:
        """With a `refusal` it is read-only, and raises that for a write."""
        limits = Limits(timeout_s=timeout_s, window_requests=settings.window_requests)
        self.session = (ReaderSession if refusal else Session)(session_id, limits, settings.resend)
        self._refusal = refusal
        self.dialer = Dialer(self, transport, security, settings.drop_percent, callers_read=True)
        self.timeout_s = timeout_s
        self._readers = self.dialer.readers
        self._meter = Meter(self.session.outbox)
        self._uploader = Uploader()
        self._lock = threading.Lock()
        self._alarm = loop.Alarm(self._on_alarm)
        self._small: deque[SmallPush] = deque()  # Added to without the lock, in one step.
        self._small_bytes = 0
        self._is_send_due = False
        self._failed: deque[Outcome] = deque()

    def __enter__(self) -> Session:
        """Take the lock, and send the small pushes that are waiting. Leaving settles the calls that have ended."""
        if loop.is_forked:
            loop.check_not_forked()
        self._lock.acquire()
        if self._small:
            try:
                self._submit_small()
            except BaseException as error:
                self.__exit__(None, error, None)
                raise
        return self.session

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            if error is not None:  # Such as no memory between numbering a request and sending it.
                self.session.end(
                    UnavailableError(f"this client was stopped halfway by {error!r}; connect again")
                )
        finally:
            self._leave(self._readers)

    def adopt(self, table: common_pb2.Table) -> OpenTable:
        spec = TableSpec.from_proto(table.spec)
        with self as session:
            return session.adopt(table.id, spec)

    def check_writable(self) -> None:
        if self._refusal:
            raise type(self._refusal)(*self._refusal.args)

    def set_view(self, view: common_pb2.View) -> None:
        """For the loop's thread only."""
        with self as session:
            session.set_view(view, time.monotonic())
            links = () if session.ended or not session.id else session.outbox.links
            peers = [member for member in session.view.servers if member.id in links]
        self.dialer.set_peers(peers)

    async def close(self) -> None:
        await self.dialer.close()
        self._uploader.close()
        self._readers = None  # Or their descriptors would stay open until a full garbage collection.

    def start(self, call: Call) -> Outcome:
        return signals.uninterrupted(self._submit, call, False)

    def run(self, call: Call) -> Any:
        """Start a call and wait for it, in any thread but the loop's."""
        if loop.is_forked or loop.is_current():
            loop.check_not_forked()
            raise loop.blocked_error()
        try:
            return signals.uninterrupted(self._submit, call, True).result()
        except BaseException:
            self.abandon(call)
            raise

    async def perform(self, call: Call) -> Any:
        """Start a call and wait for it, on any event loop."""
        try:
            outcome = signals.uninterrupted(self._submit, call, False)
            if (readers := self._readers) and not loop.is_current():
                await readers.poll_until(outcome, len(self.dialer.lanes))
                if outcome.done():
                    return outcome.result()
            return await asyncio.wrap_future(outcome)
        except BaseException as error:  # A cancellation, or whatever a signal's handler raises.
            # The garbage collector may close a coroutine in a thread that holds the lock.
            if not isinstance(error, GeneratorExit):
                self.abandon(call)
            raise

    def abandon(self, call: Call) -> None:
        """The caller has stopped waiting and takes its arrays back. A failure is left for `flush`."""
        call.upload = None
        if call in self.session.calls and not call.pending:
            signals.uninterrupted(self._abandon, call)

    def coalesce(self, call: Call) -> Outcome | None:
        """Hold a small push for the session's next event, to go with others, if some are on their way already."""
        if not ((self._small or self.session.pushes.requests) and is_small_push(call)):
            return None
        loop.check_not_forked()
        outcome, push = Outcome(self._read), call.steps[0]
        push.detach()
        self._small.append((call.tables[0], push, outcome))
        self._small_bytes += push.nbytes
        if self._small_bytes >= FULL_BYTES or len(self._small) >= FULL_COUNT:
            signals.uninterrupted(self._send_small)
        elif not self._is_send_due:
            try:
                self._is_send_due = True
                loop.call_soon(self._on_send_due)
            except BaseException:
                self._is_send_due = False
                raise
        return outcome

    def is_crowded(self, is_urgent: bool) -> bool:
        """Calls with a priority have more room, so that ordinary calls cannot keep them out of the queue."""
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
                elif time.monotonic() > deadline_s:
                    signals.uninterrupted(self._raise_stuck)
                time.sleep(_ROOM_POLL_S)

    async def wait_for_writes(self) -> None:
        with self as session:
            writes = [call for call in session.calls if call.writes]
        for call in writes:
            watcher = Outcome()
            watcher.is_seen = True
            with self as session:
                if call not in session.calls:
                    continue
                if not call.waiters:
                    session.start_waiting(call, time.monotonic())
                call.waiters = [*call.waiters, watcher]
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
            session.end(error)
        self.dialer.set_peers([])

    def on_lane(self, peer: int, send: Send | None, reserve: Reserve | None = None) -> None:
        with self as session:
            session.outbox.connect(peer, send, time.monotonic(), reserve)

    def on_response(self, peer: int, response: server_pb2.ExchangeResponse, payload: memoryview) -> None:
        self._lock.acquire()
        try:
            self.session.outbox.receive(peer, response, payload, time.monotonic())
            if self._small:
                self._submit_small()
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        self._leave(None)

    on_refusal = end

    def _submit(self, call: Call, will_read: bool) -> Outcome:
        """The request leaves first, and the rest is done while the servers work."""
        if self._refusal and call.writes:
            self.check_writable()
        read = None if call.upload else self._read  # A reader would not see the uploader end the call.
        will_read = will_read and read is not None
        self.__enter__()
        try:
            self.session.submit(call, time.monotonic())
            call.waiters = (outcome := Outcome(read),)
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        self._leave(None if will_read else self._readers)
        if will_read:
            self._read(outcome, math.inf)
        return outcome

    def _read(self, outcome: Outcome, end_s: float) -> None:
        """Read answers for as long as they come, unless another thread does."""
        if self._small:
            self._send_small()
        if readers := self._readers:
            try:
                readers.read_until(outcome, end_s, len(self.dialer.lanes))
            finally:
                if self.session.calls:
                    readers.leave_to_loop()

    def _abandon(self, call: Call) -> None:
        with self as session:
            if call in session.calls:
                session.take_back_arrays(call)
                self._detach_lanes()

    def _raise_stuck(self) -> None:
        with self._lock:
            for call in self.session.calls:
                cause = self.session.explain_wait(call)
                raise type(cause)(f"nothing was sent, since earlier calls are stuck: {cause}")

    def _send_small(self) -> None:
        with self:  # Taking the lock sends them.
            pass

    def _on_send_due(self) -> None:
        self._is_send_due = False  # First, so that no push is left behind.
        self._send_small()

    def _submit_small(self) -> None:
        self._small_bytes = 0
        for call in take_calls(self._small):
            self.session.submit(call, time.monotonic())

    def _on_alarm(self) -> None:
        with self as session:
            session.tick(time.monotonic())

    def _leave(self, readers: Readers | None) -> None:
        """Release the lock. With `readers`, later answers are left to the loop."""
        session, alarm_s = self.session, self._alarm.due_s
        try:
            if session.outbox.due_s < alarm_s or session.deadline_s < alarm_s:
                self._alarm.set(min(session.outbox.due_s, session.deadline_s))
            settled = self._take_settled() if session.finished or session.overdue else ()
        finally:
            self._lock.release()
        for waiter, value, failure in settled:  # Without the lock, since callbacks may call again.
            waiter.settle(value, failure)
        if readers:
            readers.leave_to_loop()

    def _detach_lanes(self) -> None:
        for lane in tuple(self.dialer.lanes.values()):
            lane.detach()

    def _take_settled(self) -> list[tuple[Outcome, Any, Error | None]]:
        session = self.session
        settled: list[tuple[Outcome, Any, Error | None]] = []
        if session.overdue or session.outbox.has_repeated:  # A lane may still hold a settled part.
            session.outbox.has_repeated = False
            self._detach_lanes()
        for call, late in session.overdue:
            waiters, call.waiters = call.waiters, []
            call.pending = late.pending = call.pending or Outcome()
            settled += [(waiter, None, late) for waiter in waiters]
        for call in session.finished:
            if (metrics.is_on or trace.is_on) and call.steps:
                self._meter.record(call)
            if call.pending:
                call.waiters = [*call.waiters, call.pending]
            if call.error is None and call.upload:
                if error := self._uploader.finish(call):
                    settled += [(waiter, None, error) for waiter in call.waiters]
            elif call.error is None:
                value = call.result()
                for waiter in call.waiters:
                    settled.append((waiter, value, None))
            else:
                settled += (failures := [(waiter, None, call.outcome(waiter)) for waiter in call.waiters])
                if call.writes:
                    self._remember_failure([waiter for waiter, _, error in failures if error])
        session.overdue.clear()
        session.finished.clear()
        return settled

    def _remember_failure(self, outcomes: list[Outcome]) -> None:
        while self._failed and self._failed[-1].is_seen:  # Its traceback holds the caller's arrays.
            self._failed.pop()
        if len(self._failed) >= _MAX_UNSEEN:
            self._failed = deque([each for each in self._failed if not each.is_seen][: _MAX_UNSEEN // 2])
        self._failed.extend(outcomes)
