"""How errors are named on the wire: by gRPC status code, in calls and in acks alike."""

from psrpc import errors
from psrpc.v1 import server_pb2 as pb


class SessionEndedError(errors.UnavailableError):
    """The scheduler has ended the session, so no retry can help."""


class ProtocolError(errors.InvalidArgumentError):
    """A peer broke the rules of the stream, which must end."""


_CODES: dict[type[errors.Error], int] = {
    errors.InvalidArgumentError: 3,
    errors.DeadlineError: 4,
    errors.PermissionDeniedError: 7,
    errors.ResourceExhaustedError: 8,
    SessionEndedError: 10,
    errors.UnavailableError: 14,
    errors.DataLostError: 15,
    errors.Error: 9,
}
_KINDS = {code: kind for kind, code in _CODES.items()} | {16: errors.PermissionDeniedError}


def code_of(error: errors.Error) -> int:
    return next(code for kind, code in _CODES.items() if isinstance(error, kind))


def kind_of(code: int) -> type[errors.Error] | None:
    return _KINDS.get(code)


def refusal(position: int, error: errors.Error) -> pb.Result:
    failure = pb.Failure(code=code_of(error), message=str(error), maybe_applied=error.applied != "none")
    return pb.Result(operation=position, failure=failure)


def to_error(failure: pb.Failure) -> errors.Error:
    error = (kind_of(failure.code) or errors.Error)(failure.message)
    error.applied = "unknown" if failure.maybe_applied else "none"
    return error


def session_ended(session: int) -> SessionEndedError:
    error = SessionEndedError(
        f"session {session} has ended: it was closed, its client was out of reach for too long, "
        "or the cluster was restored; connect again"
    )
    error.applied = "unknown"
    return error
