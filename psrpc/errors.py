"""Every error that psrpc raises at a user."""

from concurrent.futures import Future
from typing import Any, Literal

Applied = Literal["none", "some", "unknown"]


class Error(Exception):
    """Base of all psrpc errors.

    Attributes:
        applied: How much of a failed push took effect.
        pending: If only the wait ended, a future that settles when the call does. Do not push again.
    """

    applied: Applied = "none"
    pending: Future[Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A process pool pickles its workers' errors, and `pending` cannot leave its process."""
        return type(self), self.args, {name: value for name, value in vars(self).items() if name != "pending"}


class InvalidArgumentError(Error, ValueError):
    """The request is wrong as written. Nothing has changed."""


class UnavailableError(Error):
    """A scheduler, server or worker cannot be reached, or the session has ended."""


class DeadlineError(Error, TimeoutError):
    """A wait ran out. The message names the server or the ranks waited for."""


class DataLostError(Error):
    """Every copy of some rows is gone, or stored data is damaged."""


class ResourceExhaustedError(Error):
    """A stated limit was reached."""


class PermissionDeniedError(Error):
    """The token or certificate was refused, or a path leaves its root."""
