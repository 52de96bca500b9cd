import grpc
import pytest

from psrpc.errors import DeadlineError, Error, UnavailableError
from psrpc.runtime import loop
from psrpc.transport.grpc.errors import abort, translate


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


def test_a_peer_that_answers_is_not_called_unreachable():
    loop.run(ask_a_peer_that_refuses_and_then_stops())


async def ask_a_peer_that_refuses_and_then_stops():
    async def refuse(_, context):
        await abort(context, UnavailableError("it is stopping"))

    async def call():
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
            with pytest.raises(grpc.RpcError) as failure:
                await channel.unary_unary("/a/b")(b"")
        return str(translate(failure.value, "it"))

    handler = grpc.method_handlers_generic_handler("a", {"b": grpc.unary_unary_rpc_method_handler(refuse)})
    server = grpc.aio.server(handlers=[handler])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        assert await call() == "it answered: it is stopping"
    finally:
        await server.stop(None)
    assert (await call()).startswith("it cannot be reached")
