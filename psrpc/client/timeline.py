"""Tracing a cluster that was running before the trace began."""

import contextlib
import json
import logging
import os
import secrets
import threading
from collections.abc import Iterator

from psrpc.client.control import REACH_S, ask
from psrpc.errors import Error
from psrpc.observe import trace
from psrpc.runtime.tracing import COMMAND
from psrpc.v1.command_pb2 import SendCommandRequest

_POLL_S = 1.0
_PATIENCE_S = 3.0
_NODE_BYTES, _ALL_BYTES = 2**21, 2**23

log = logging.getLogger(__name__)


class _Collector:
    def __init__(self, scheduler: str) -> None:
        self._scheduler = scheduler
        self._id = secrets.token_hex(8)
        self._nodes = 1
        self._warned: set[str] = set()

    def poll(self, *, stop: bool = False) -> bool:
        """Start the nodes that have not begun, and fetch spans. Returns whether any came."""
        limit = min(_NODE_BYTES, _ALL_BYTES // self._nodes)
        body = json.dumps({"id": self._id, "limit": limit, "stop": stop}).encode()
        request = SendCommandRequest(to="all", name=COMMAND, body=body, timeout_s=_PATIENCE_S)
        try:
            replies = ask(self._scheduler, "SendCommand", request, _PATIENCE_S + REACH_S).replies
        except Error as error:  # The job matters more than its trace.
            self._warn("", str(error))
            return False
        self._nodes = max(len(replies), 1)
        for reply in replies:
            if reply.code:
                self._warn(reply.node, reply.error)
            trace.include(reply.body)
        return any(reply.body for reply in replies)

    def poll_until(self, stopping: threading.Event) -> None:
        while not stopping.wait(_POLL_S):
            self.poll()
        while self.poll(stop=True):
            pass

    def _warn(self, node: str, cause: str) -> None:
        if node not in self._warned:
            self._warned.add(node)
            log.warning("the trace will have a gap: %s", cause)


@contextlib.contextmanager
def collect(path: str | os.PathLike[str] | None, scheduler: str | None = None) -> Iterator[None]:
    """Like `trace.collect`, with the servers and workers of the running cluster at `scheduler` too."""
    with trace.collect(path):
        if path is None or not scheduler:
            yield
            return
        collector, stopping = _Collector(scheduler), threading.Event()
        collector.poll()
        thread = threading.Thread(
            target=collector.poll_until, args=[stopping], name="psrpc-trace", daemon=True
        )
        thread.start()
        try:
            yield
        finally:
            stopping.set()
            thread.join()
