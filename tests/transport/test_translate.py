import grpc
import pytest

from psrpc.errors import DeadlineError, Error, UnavailableError
from psrpc.transport.grpc.rpc import translate


@pytest.mark.parametrize("details", ["Deadline Exceeded", "Stream removed (Deadline Exceeded)"])
def test_a_deadline_names_the_peer_however_grpc_words_it(details):
    empty = grpc.aio.Metadata()
    error = translate(grpc.aio.AioRpcError(grpc.StatusCode.DEADLINE_EXCEEDED, empty, empty, details), "it")
    assert (type(error), str(error)) == (DeadlineError, "it did not answer in time")


@pytest.mark.parametrize(
    ("code", "details", "kind"),
    [
        (grpc.StatusCode.INTERNAL, "Internal error from Core", UnavailableError),
        (grpc.StatusCode.INTERNAL, "Received RST_STREAM with error code 2", UnavailableError),
        (grpc.StatusCode.UNKNOWN, "Stream removed", UnavailableError),
        (grpc.StatusCode.UNKNOWN, "Unexpected <class 'KeyError'>", Error),
    ],
)
def test_a_connection_that_breaks_under_a_call_is_worth_another_try(code, details, kind):
    empty = grpc.aio.Metadata()
    assert type(translate(grpc.aio.AioRpcError(code, empty, empty, details), "it")) is kind
