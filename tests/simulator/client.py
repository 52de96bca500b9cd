"""A client's shell around a `Session`. It runs a script: a generator that yields what it waits for."""

import math
from functools import partial

from psrpc.errors import Error
from psrpc.protocol.client.chunks import Pull, Write
from psrpc.protocol.client.lone_call import LoneCall
from psrpc.protocol.client.session import Session
from psrpc.protocol.wire.failures import SessionEndedError, session_ended
from psrpc.v1 import common_pb2, scheduler_pb2
from tests.simulator.exchange import REDIAL_S, Dialer
from tests.simulator.world import Process

LEASE_S = 5.0


class Client(Process):
    def __init__(self, world, host, script):
        super().__init__(world, host)
        self.session = self._dialer = self._lone_call = None
        self.is_finished = False
        self.was_never_expelled = False
        self._script = script(self)
        self._is_ready = lambda: True
        self._question = self._answer = None
        self._questions = 0
        self._on_finish = {}
        self.after(0, self._connect)

    def open_session(self, **options):
        nonce = str(self.world.rng.random())
        request = scheduler_pb2.OpenSessionRequest(lease_s=LEASE_S, nonce=nonce, **options)
        while isinstance(opened := (yield from self.ask("open_session", request)), Error):
            yield from self.sleep(0.5)  # The scheduler has yet to notice that the rank's last process died.
        self.session = Session(opened.session, self.world.plan.limits, self.world.plan.resend)
        self._dialer = Dialer(self, self.session.outbox, self._tick, self)
        self._control.send("watch", opened.session)
        self.world.note(f"{self.host} has session {opened.session}")
        return opened

    def close_session(self):
        self.is_finished = True
        self.was_never_expelled = yield from self.ask("close_session", self.session.id)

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

    def doze(self, limit_s):
        woken = []
        self.after(limit_s, woken.append, True)
        self.world.dozing.append(partial(self.after, self.world.latency_s(), woken.append, True))
        yield lambda: woken

    def submit(self, call, on_finish):
        self._on_finish[call] = on_finish
        self._adopt_lone()
        step, *others = call.steps
        if not others and isinstance(step, Write | Pull):
            self._lone_call = call
            if self.session.send_lone(LoneCall(call.tables[0], step), self.world.now_s):
                return
        self.session.submit(call, self.world.now_s)

    def receive(self, *response):
        session = self.session
        if not session.receive_lone(*response):
            self._adopt_lone()
            session.outbox.receive(*response)
        elif not session.lone:
            self.world.counts["lone calls answered"] += 1
            session.finished.append(self._lone_call)

    def connect(self, *stream):
        self._adopt_lone()
        self.session.outbox.connect(*stream)

    def flush(self):
        yield lambda: not self._on_finish

    def follow_up(self):
        self._collect()
        while self.is_alive and self._is_ready():
            self._is_ready = next(self._script, None)
            if self._is_ready is None:
                self.exit()
            self._collect()
        if self.is_alive and self.session:
            self._dialer.follow_up(self.session.view)

    def _adopt_lone(self):
        if self.session and (lone := self.session.lone):
            self.world.counts[
                "lone calls adopted half answered" if lone.answered else "lone calls adopted"
            ] += 1
            self.session.adopt_lone(self._lone_call)

    def _tick(self, now_s):
        if (lone := self.session.lone) and now_s < (due_s := lone.started_s + lone.patience_s):
            return due_s
        self._adopt_lone()
        return self.session.tick(now_s)

    def _collect(self):
        if (session := self.session) is None:
            return
        for call, _ in session.overdue:
            assert call.deadline_s == math.inf
        session.overdue.clear()
        while session.finished:
            call = session.finished.pop(0)
            self._on_finish.pop(call)(call.outcome())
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
        self._adopt_lone()
        if kind == "ended":
            self.session.end(session_ended(self.session.id))
            return
        if self.session:
            self.session.set_view(common_pb2.View.FromString(args[-1]), self.world.now_s)
        if kind == "answer" and self._question and args[0] == self._questions:
            self._question, self._answer = None, args[1]
            if isinstance(self._answer, SessionEndedError):
                self.session.end(self._answer)
