"""Keeping a deposed scheduler from giving orders. Each of its calls names its term."""

from collections.abc import Callable
from typing import Any

import grpc

from psrpc.errors import UnavailableError
from psrpc.transport.grpc.errors import Context, abort
from psrpc.transport.tokens import Metadata

_KEY = "psrpc-term"


def term_metadata(term: int) -> Metadata:
    return ((_KEY, str(term)),) if term else ()


class TermGate(grpc.aio.ServerInterceptor):
    def __init__(self, latest_term: Callable[[], int]) -> None:
        self._latest_term = latest_term

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        given = dict(handler_call_details.invocation_metadata).get(_KEY, "")
        if given.isdecimal() and len(given) <= 20 and int(given) < self._latest_term():
            return grpc.stream_stream_rpc_method_handler(_refuse)
        return await continuation(handler_call_details)


async def _refuse(_: object, context: Context) -> None:
    await abort(context, UnavailableError("another scheduler has taken over"))
