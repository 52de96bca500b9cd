"""The future of a call."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from psrpc.transport import loop


class Outcome(Future[Any]):
    """It knows whether anyone has looked, so that `flush` can raise a failure that nobody saw."""

    is_seen = False

    def cancel(self) -> bool:
        """A numbered request cannot be taken back."""
        return False

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        """Callbacks run on the loop, whichever thread has read the answer."""
        super().add_done_callback(fn if self.done() else partial(loop.call, fn))

    def done(self) -> bool:
        """It takes no lock, which a signal's handler could find held."""
        return self._state == "FINISHED"

    def result(self, timeout: float | None = None) -> Any:
        if self._state != "FINISHED":
            _check_may_wait(timeout)
        elif self._exception is None:
            return self._result
        try:
            return super().result(timeout)
        except BaseException as error:
            self.is_seen |= error is self._exception
            raise

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.done():
            _check_may_wait(timeout)
        error = super().exception(timeout)
        self.is_seen = True
        return error

    def peek(self) -> BaseException | None:
        """The error of a finished call, without counting as seen."""
        return super().exception(0)


def _check_may_wait(timeout_s: float | None) -> None:
    """In a forked child or a callback, nothing could end the wait."""
    loop.check_not_forked()
    if loop.is_current() and timeout_s != 0:
        raise loop.blocked_error()


def finished(value: Any = None) -> Outcome:
    outcome = Outcome()
    outcome.set_result(value)
    return outcome
