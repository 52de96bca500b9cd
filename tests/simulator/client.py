"""A client's shell around a `Session`. It runs a script: a generator that yields what it waits for."""

import math
from collections import deque
from functools import partial

from psrpc.errors import Error
from psrpc.protocol.client.call import OpenTable
from psrpc.protocol.client.coalesce import take_calls
from psrpc.protocol.client.session import Session
from psrpc.protocol.wire.failures import SessionEndedError, session_ended
from psrpc.spec import TableSpec
from psrpc.v1 import common_pb2, scheduler_pb2
from tests.simulator.exchange import REDIAL_S, Dialer
from tests.simulator.world import Process

LEASE_S = 5.0


class Client(Process):
    def __init__(self, world, host, script):
        super().__init__(world, host)
        self.session = self._dialer = None
        self.is_finished = False
        self.on_exit = lambda: None
        self.was_never_expelled = False
        self._script = script(self)
        self._is_ready = lambda: True
        self._question = self._answer = None
        self._questions = 0
        self._on_finish = {}
        self._small = deque()
        self.after(0, self._connect)

    def open_session(self, **options):
        nonce = str(self.world.rng.random())
        request = scheduler_pb2.OpenSessionRequest(lease_s=LEASE_S, nonce=nonce, **options)
        while isinstance(opened := (yield from self.ask("open_session", request)), Error):
            yield from self.sleep(0.5)  # The scheduler has yet to notice that the rank's last process died.
        self.session = Session(opened.session, self.world.plan.limits, self.world.plan.resend)
        self._dialer = Dialer(self, self.session.outbox, self.session.tick)
        self._control.send("watch", opened.session)
        self.world.note(f"{self.host} has session {opened.session}")
        return opened

    def close_session(self):
        self.is_finished = True
        self.was_never_expelled = yield from self.ask("close_session", self.session.id)

    def adopt(self, definition):
        table = OpenTable(definition.id, TableSpec.from_proto(definition.spec))
        return self.session.tables.setdefault(table.id, table)

    def ask(self, method, *args):
        self._questions += 1
        self._question = "ask", self._questions, method, *args
        self._control.send(*self._question)
        yield lambda: self._question is None
        return self._answer

    def sleep(self, delay_s):
        end_s = self.world.now_s + delay_s
        self.world.at(end_s, self, lambda: None)
        yield lambda: self.world.now_s >= end_s

    def doze(self, limit_s, sleepers=None):
        woken = []
        self.after(limit_s, woken.append, True)
        (self.world.dozing if sleepers is None else sleepers).append(
            partial(self.after, self.world.latency_s(), woken.append, True)
        )
        yield lambda: woken

    def submit(self, call, on_finish):
        self._submit_small()
        self._on_finish[on_finish] = None
        call.waiters = [on_finish]
        self.session.submit(call, self.world.now_s)

    def coalesce(self, table, push, on_finish):
        self._on_finish[on_finish] = None
        self._small.append((table, push, on_finish))

    def flush(self):
        yield lambda: not self._on_finish

    def exit(self):
        super().exit()
        self.on_exit()

    def follow_up(self):
        self._collect()
        while self.is_alive and self._is_ready():
            self._is_ready = next(self._script, None)
            if self._is_ready is None:
                self.exit()
            self._collect()
        if self.is_alive and self.session:
            self._dialer.follow_up(self.session.view)

    def _submit_small(self):
        for call in take_calls(self._small):
            self.world.counts["pushes coalesced"] += len(call.steps) > 1
            self.session.submit(call, self.world.now_s)

    def _collect(self):
        if (session := self.session) is None:
            return
        self._submit_small()
        for call, _ in session.overdue:
            assert call.deadline_s == math.inf
        session.overdue.clear()
        while session.finished:
            call = session.finished.pop(0)
            for on_finish in call.waiters:
                del self._on_finish[on_finish]
                on_finish(call.outcome(on_finish))
            if isinstance(call.error, SessionEndedError):
                session.end(call.error)
        if session.ended and self.is_alive and not self.is_finished:
            assert not self.world.scheduler.cluster.clients.is_live(session.id), "a live session was refused"
            self.world.note(f"{self.host} is expelled")
            self.exit()

    def _connect(self):
        retry = partial(self.after, REDIAL_S, self._connect)
        self._control = self.dial(self.world.scheduler, self._hear, retry)
        if self.session:
            self._control.send("watch", self.session.id)
        if self._question:
            self._control.send(*self._question)

    def _hear(self, kind, *args):
        if kind == "ended":
            self.session.end(session_ended(self.session.id))
            return
        if self.session:
            self.session.set_view(common_pb2.View.FromString(args[-1]), self.world.now_s)
        if kind == "answer" and self._question and args[0] == self._questions:
            self._question, self._answer = None, args[1]
            if isinstance(self._answer, SessionEndedError):
                self.session.end(self._answer)
