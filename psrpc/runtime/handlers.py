"""Running users' command handlers, which any service may have."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from psrpc.errors import Error, InvalidArgumentError, ResourceExhaustedError
from psrpc.v1 import command_pb2 as pb

MAX_BODY_BYTES = 2**22
MAX_RUNNING = 64


class Place(NamedTuple):
    name: str
    role: str
    scheduler: str


Handler = Callable[[Place, bytes], object]
_handlers: dict[str, Handler] = {}
_slots = threading.BoundedSemaphore(MAX_RUNNING)

log = logging.getLogger(__name__)


def add(name: str, handler: Handler) -> None:
    _handlers[name] = handler


async def run(place: Place, request: pb.RunCommandRequest) -> pb.RunCommandResponse:
    if (handler := _handlers.get(request.name)) is None:
        raise InvalidArgumentError(f"it has no handler for {request.name!r:.200}; start it with --plugin")
    if not _slots.acquire(blocking=False):
        raise ResourceExhaustedError(f"it is running {MAX_RUNNING} commands already")
    reply: Future[bytes] = Future()
    reply.set_running_or_notify_cancel()
    # Not in a pool: a handler may wait for other commands, and must not keep the process from exiting.
    threading.Thread(target=_call, args=(handler, place, request, reply), daemon=True).start()
    return pb.RunCommandResponse(body=await asyncio.wrap_future(reply))


def _call(handler: Handler, place: Place, request: pb.RunCommandRequest, reply: Future[bytes]) -> None:
    try:
        body = handler(place, request.body)
        if body is not None and not (isinstance(body, bytes) and len(body) <= MAX_BODY_BYTES):
            raise TypeError(f"a handler must return None or at most {MAX_BODY_BYTES} bytes")
        reply.set_result(body or b"")
    except BaseException as error:
        log.warning("the handler for %r raised", request.name, exc_info=True)
        reply.set_exception(Error(f"its handler raised {type(error).__name__}: {error}"))
    finally:
        _slots.release()
