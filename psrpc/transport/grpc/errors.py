"""psrpc's errors as gRPC statuses, and back."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import grpc

from psrpc.errors import Error, PermissionDeniedError, UnavailableError
from psrpc.protocol.wire import failures

Context = grpc.aio.ServicerContext[Any, Any]
_STATUSES = {status.value[0]: status for status in grpc.StatusCode}
_ANSWERED = "psrpc-answered"
"""Tells a service's own UNAVAILABLE from the one that gRPC makes when nobody answers."""


class TooOldError(Error):
    """The peer lacks the method that was called."""


@contextlib.contextmanager
def unavailable_if_cancelled(reason: str) -> Iterator[None]:
    """Make a call that was cancelled, as by closing its channel, fail with UNAVAILABLE.

    gRPC raises CancelledError for it, which would end the awaiting task as if that had been cancelled.
    """
    try:
        yield
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        nothing = grpc.aio.Metadata()
        raise grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, nothing, nothing, reason) from None


def translate(error: grpc.RpcError, peer: str) -> Error:
    """The psrpc error for a failed call to `peer`, which is described as in "the scheduler at HOST:PORT"."""
    code, details = error.code().value[0], error.details() or "no details"
    kind = failures.kind_of(code)
    trailers: Any = error.trailing_metadata() or ()
    if kind is UnavailableError and any(key == _ANSWERED for key, _ in trailers):
        return UnavailableError(f"{peer} answered: {details}")
    if kind is UnavailableError and ("verification" in details.lower() or "CERTIFICATE" in details):
        return PermissionDeniedError(f"TLS with {peer} failed; check the CA and the certificates ({details})")
    # No service answers with these. gRPC makes them when a connection breaks in the middle of a call.
    is_broken = error.code() in (grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL) or (
        error.code() is grpc.StatusCode.UNKNOWN and details.startswith("Stream removed")
    )
    if kind is UnavailableError or is_broken:
        cause = details.removeprefix("failed to connect to all addresses; last error: ")
        return UnavailableError(f"{peer} cannot be reached ({cause})")
    if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED and "Deadline Exceeded" in details:
        details = f"{peer} did not answer in time"
    if error.code() is grpc.StatusCode.UNIMPLEMENTED:
        return TooOldError(f"{peer} failed: {details}")
    return kind(details) if kind else Error(f"{peer} failed: {details}")


async def abort(context: Context, error: Error) -> NoReturn:
    await context.abort(_STATUSES[failures.code_of(error)], str(error)[:2000], ((_ANSWERED, "1"),))
    raise AssertionError("abort raises")
