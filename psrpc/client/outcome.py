"""The future of a call."""

import math
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import partial
from typing import Any

from psrpc.runtime import loop, signals

_Lock = type(threading.RLock())


class Outcome(Future[Any]):
    """It knows whether anyone has looked, so that `flush` can raise a failure that nobody saw.

    A waiter takes the future's own lock only while signal handlers are held. A handler that ran under that lock
    would stop the thread that settles the future, and so the whole client.
    """

    is_seen = False
    _gates: Collection[threading.Lock] = ()
    _state, _result, _exception = "PENDING", None, None

    def __init__(self, read: "Callable[[Outcome, float], None] | None" = None) -> None:
        """`read` reads answers in a thread that is about to wait, until a time on the monotonic clock."""
        # Nothing here waits on the condition, so a lock does, and takes a tenth as long to make.
        self._condition = _Lock()  # type: ignore[assignment]
        self._waiters: list[Any] = []
        self._done_callbacks: list[Any] = []
        self._read = read

    def settle(self, value: Any, error: BaseException | None) -> None:
        with self._condition:
            self._result, self._exception, self._state = value, error, "FINISHED"
            for waiter in self._waiters:  # Those of `concurrent.futures.wait`.
                (waiter.add_result if error is None else waiter.add_exception)(self)
        if self._gates:
            for gate in tuple(self._gates):
                gate.release()
        if self._done_callbacks:
            self._invoke_callbacks()  # type: ignore[attr-defined]

    def set_result(self, result: Any) -> None:
        self.settle(result, None)

    def set_exception(self, exception: BaseException | None) -> None:
        self.settle(None, exception)

    def cancel(self) -> bool:
        """A numbered request cannot be taken back."""
        return False

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        """Callbacks run on the loop, whichever thread has read the answer."""
        super().add_done_callback(fn if self.done() else partial(loop.call, fn))

    def done(self) -> bool:
        return self._state == "FINISHED"

    def result(self, timeout: float | None = None) -> Any:
        if self._state != "FINISHED":
            self._wait(timeout)
        if self._exception is None:
            return self._result
        self.is_seen = True
        raise self._exception

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.done():
            self._wait(timeout)
        self.is_seen = True
        return self._exception

    def peek(self) -> BaseException | None:
        """The error of a finished call, without counting as seen."""
        return self._exception

    def _wait(self, timeout_s: float | None) -> None:
        loop.check_not_forked()  # There, and in a callback, nothing could end the wait.
        if loop.is_current() and timeout_s != 0:
            raise loop.blocked_error()
        end_s = math.inf if timeout_s is None else time.monotonic() + timeout_s
        if self._read and timeout_s != 0:
            signals.uninterrupted(self._read, self, end_s)
            if self._state == "FINISHED":
                return
        gates, gate = vars(self).setdefault("_gates", set()), threading.Lock()
        gate.acquire()
        gates.add(gate)
        try:
            left_s = -1 if timeout_s is None else max(end_s - time.monotonic(), 0)
            if not self.done() and not gate.acquire(timeout=left_s):
                raise TimeoutError
        finally:
            gates.discard(gate)
