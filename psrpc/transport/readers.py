"""Who reads a client's direct lanes: the loop, or a thread that is waiting for an answer anyway.

Handing an answer from the loop's thread to the caller's costs about as much as the rest of a small call.
"""

import asyncio
import math
import select
import threading
import time
from collections.abc import Callable

from psrpc.runtime import signals
from psrpc.transport.spin import Spin

IS_SUPPORTED = hasattr(select, "epoll")
_PATIENCE_S = 0.02  # A reader does not see a call end by other means, such as its deadline.


class Readers:
    """The loop watches the sockets through a gate, which a caller shuts for its turn.

    Readers are added and removed on the loop. Its descriptors close when the last thread lets go of it.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._reads: dict[int, Callable[[], None]] = {}
        self._turn: dict[None, int] = {}  # Whose it is. Unlike a lock's, its owner can always be told.
        self._spin = Spin()
        self._sockets, self._gate = select.epoll(), select.epoll()
        self._gate.register(self._sockets, select.EPOLLIN)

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

    def take_turn(self, lanes: int) -> "Readers | None":
        """Keep the loop from reading until `end_turn`, unless somebody is reading or a lane is not direct."""
        me = threading.get_ident()
        if not 0 < lanes == len(self._reads) or self._turn.setdefault(None, me) != me:
            return None
        self._gate.modify(self._sockets, 0)
        return self

    def read_until(self, is_done: Callable[[], bool], end_s: float = math.inf) -> None:
        """It also returns when the lanes fall silent, or a signal's handler is waiting."""
        while not is_done() and not signals.arrived:
            if not self._read_soon() and not self._read(min(max(end_s - time.monotonic(), 0), _PATIENCE_S)):
                return

    def end_turn(self) -> None:
        """Safe without a turn."""
        if self._turn.get(None) == threading.get_ident():
            self._gate.modify(self._sockets, select.EPOLLIN)
            self._turn.clear()

    def _on_ready(self) -> None:
        me = threading.get_ident()
        if self._turn.setdefault(None, me) == me:
            try:
                self._read(0)
            finally:
                self._turn.clear()

    def _read_soon(self) -> bool:
        is_spinning = self._spin.begin()
        while is_spinning:
            if self._read(0):
                self._spin.paid()
                return True
            is_spinning = self._spin.go_on()
        return False

    def _read(self, timeout_s: float) -> bool:
        ready = self._sockets.poll(timeout_s, 16)
        for descriptor, _ in ready:
            if read := self._reads.get(descriptor):
                read()
        return bool(ready)
