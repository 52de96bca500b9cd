"""The future of a call."""

import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import partial
from typing import Any

from psrpc.runtime import loop


class Outcome(Future[Any]):
    """It knows whether anyone has looked, so that `flush` can raise a failure that nobody saw.

    Waiting for it never takes the future's own lock. A signal's handler that ran with that held would stop the
    thread that settles it, and so the whole client.
    """

    is_seen = False
    _gates: Collection[threading.Lock] = ()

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
        gates, gate = vars(self).setdefault("_gates", set()), threading.Lock()
        gate.acquire()
        gates.add(gate)
        try:
            if not self.done() and not gate.acquire(timeout=-1 if timeout_s is None else max(timeout_s, 0)):
                raise TimeoutError
        finally:
            gates.discard(gate)

    def _invoke_callbacks(self) -> None:
        for gate in tuple(self._gates):
            gate.release()
        super()._invoke_callbacks()  # type: ignore[misc]


def finished(value: Any = None) -> Outcome:
    outcome = Outcome()
    outcome.set_result(value)
    return outcome
