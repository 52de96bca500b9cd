"""Who reads a client's direct lanes: the loop, or a thread that is waiting for an answer anyway.

Handing an answer from the loop's thread to the caller's costs about as much as the rest of a small call.
"""

import asyncio
import select
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from psrpc.runtime import signals
from psrpc.transport.spin import Spin

IS_SUPPORTED = hasattr(select, "epoll")
_PATIENCE_S = 0.02
"""The longest poll. A call may also end with no answer, at its deadline, and no poll sees that."""


class Readers:
    """The loop watches the sockets through a gate, which a caller shuts for its turn.

    The gate stays shut until `leave_to_loop`, since the next reader is usually the same caller again.
    Readers are added and removed on the loop. Its descriptors close when the last thread lets go of it.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._reads: dict[int, Callable[[], None]] = {}
        # The reading thread. Unlike a lock, it tells whose it is after Ctrl-C.
        self._turn: dict[None, int] = {}
        self._spin, self._task_spin = Spin(), Spin()
        self._sockets, self._gate = select.epoll(), select.epoll()
        self._gate.register(self._sockets, select.EPOLLIN)
        self._is_open = True
        self._is_awaited = False
        self._gate_lock = threading.Lock()

    def add_reader(self, descriptor: int, read: Callable[[], None]) -> None:
        if not self._reads:
            self._loop.add_reader(self._gate.fileno(), self._on_ready)
        self._reads[descriptor] = read
        self._sockets.register(descriptor, select.EPOLLIN)

    def remove_reader(self, descriptor: int) -> None:
        if self._reads.pop(descriptor, None):
            self._sockets.unregister(descriptor)
            if not self._reads:
                self._loop.remove_reader(self._gate.fileno())

    def read_until(self, answer: Future[Any], end_s: float, lanes: int) -> bool:
        """Read until the answer comes, the lanes fall silent, or a signal's handler is waiting.

        It polls once if `end_s` has passed, and returns whether anything came.
        It does nothing if somebody else is reading, or if not all of the `lanes` are read here.
        """
        me, ready = threading.get_ident(), None
        try:
            if not 0 < lanes == len(self._reads) or self._turn.setdefault(None, me) != me:
                return False
            if self._is_open:
                self._set_gate()
            spin, poll, reads = self._spin, self._sockets.poll, self._reads
            while not answer.done() and not signals.arrived:
                if (now_s := time.monotonic()) < end_s and spin.begin(now_s):
                    while not (ready := poll(0, 16)) and spin.go_on():
                        pass
                    if ready:
                        spin.paid()
                else:
                    ready = None
                for descriptor, _ in (ready := ready or poll(min(max(end_s - now_s, 0), _PATIENCE_S), 16)):
                    if read := reads.get(descriptor):
                        read()
                if not ready or now_s >= end_s:
                    break
            return bool(ready)
        finally:
            if self._turn.get(None) == me:
                self._turn.clear()

    async def poll_until(self, answer: Future[Any], lanes: int) -> None:
        """`read_until` for a task on a user's event loop. It only polls, between the other tasks' steps."""
        spin = self._task_spin
        if self._is_awaited or lanes != len(self._reads) or not spin.begin(time.monotonic()):
            return
        self._is_awaited = True
        try:
            while not answer.done():
                if signals.uninterrupted(self.read_until, answer, 0, lanes):
                    spin.paid()
                    spin.begin(time.monotonic())
                elif not spin.go_on():
                    break
                await asyncio.sleep(0)
        finally:
            self._is_awaited = False
            signals.uninterrupted(self.leave_to_loop)

    def leave_to_loop(self) -> None:
        """Answers may come that no caller waits for. Whoever has the turn must call this again."""
        if not self._is_open and not self._turn:
            self._set_gate()

    def _set_gate(self) -> None:
        with self._gate_lock:
            self._is_open = not self._turn
            self._gate.modify(self._sockets, select.EPOLLIN if self._is_open else 0)

    def _on_ready(self) -> None:
        me = threading.get_ident()
        if self._turn.setdefault(None, me) != me:
            self._set_gate()
        else:
            try:
                for descriptor, _ in self._sockets.poll(0, 16):
                    if read := self._reads.get(descriptor):
                        read()
            finally:
                self._turn.clear()
        self.leave_to_loop()  # The turn may have ended meanwhile.
