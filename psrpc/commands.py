"""Named requests between a cluster's processes. Handlers are loaded only by --plugin."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from psrpc.client.control import ask, check_timeout
from psrpc.errors import Error, InvalidArgumentError
from psrpc.protocol.wire import failures
from psrpc.runtime import handlers
from psrpc.spec import check_name
from psrpc.v1 import command_pb2 as pb

__all__ = ["Node", "handler", "send"]

_Function = TypeVar("_Function", bound=Callable[["Node", bytes], bytes | None])


@dataclass(frozen=True)
class Node:
    """The process that a handler runs in."""

    name: str
    role: str
    """One of scheduler, server and worker."""
    scheduler: str
    """The scheduler's address, for `psrpc.connect` and `send`."""


def handler(name: str) -> Callable[[_Function], _Function]:
    """Let `function(node, body)` answer the command `name`, with bytes or None. It runs in a thread."""
    check_name(name, "command")

    def add(function: _Function) -> _Function:
        handlers.add(name, lambda node, body: function(Node(*node), body))
        return function

    return add


def send(
    name: str,
    body: bytes = b"",
    *,
    to: str,
    scheduler: str | None = None,
    timeout_s: float = 60,
    token: str | None = None,
) -> dict[str, bytes]:
    """Run a command, and return the replies by node name. If any node fails, raise once all have ended.

    Args:
        to: "scheduler", "servers", "workers", "all", or the name of a server or worker.
        scheduler: HOST:PORT; by default PSRPC_SCHEDULER.
    """
    check_name(name, "command")
    if not isinstance(body, bytes) or len(body) > handlers.MAX_BODY_BYTES:
        raise InvalidArgumentError(
            f"a command's body is at most {handlers.MAX_BODY_BYTES} bytes; encode text first"
        )
    check_timeout(timeout_s)
    request = pb.SendCommandRequest(to=str(to), name=name, body=body, timeout_s=timeout_s)
    # Never sent twice, since a handler need not be safe to repeat.
    replies = ask(scheduler, "SendCommand", request, timeout_s + 5, token=token, once=True).replies
    if failed := [reply for reply in replies if reply.code]:
        others = f" (and on {len(failed) - 1} more)" if failed[1:] else ""
        raise (failures.kind_of(failed[0].code) or Error)(failed[0].error + others)
    return {reply.node: reply.body for reply in replies}
