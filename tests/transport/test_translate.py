import grpc
import pytest

from psrpc.errors import DeadlineError
from psrpc.transport.rpc import translate


@pytest.mark.parametrize("details", ["Deadline Exceeded", "Stream removed (Deadline Exceeded)"])
def test_a_deadline_names_the_peer_however_grpc_words_it(details):
    empty = grpc.aio.Metadata()
    error = translate(grpc.aio.AioRpcError(grpc.StatusCode.DEADLINE_EXCEEDED, empty, empty, details), "it")
    assert (type(error), str(error)) == (DeadlineError, "it did not answer in time")
