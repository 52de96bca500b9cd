"""Published views, in the forms in which clients and servers get them."""

from collections import deque
from itertools import takewhile

from psrpc.protocol.cluster.state import for_clients
from psrpc.v1 import common_pb2 as pb
from psrpc.v1.scheduler_pb2 import ViewChange

KEPT_BYTES = 2**20
"""A server that is further behind than this gets a whole view."""
SENDING_PAUSE = 8
"""See `Pace`. gRPC's own share of a write comes later, and is about as large as the share that is timed."""


class Feed:
    def __init__(self, view: pb.View) -> None:
        self._view = view
        self.routes = for_clients(view)
        self.head_version = view.version
        """When anything but tables, sessions and groups last changed."""
        self._head = pb.View()
        self._changes: deque[ViewChange] = deque()
        self._nbytes = 0
        self._oldest = view.version  # The version that the first kept change applies to.

    def add(self, change: ViewChange) -> None:
        """It takes the head out of `change`, since only the latest is worth sending."""
        if change.HasField("head"):
            self.routes, self.head_version, self._head = for_clients(self._view), change.version, pb.View()
            self._head.CopyFrom(change.head)
            change.ClearField("head")
            change = ViewChange.FromString(change.SerializeToString())  # A cleared field keeps its memory.
        self.routes.version = change.version
        self._changes.append(change)
        self._nbytes += _size(change)
        while self._nbytes > KEPT_BYTES:
            oldest = self._changes.popleft()
            self._nbytes, self._oldest = self._nbytes - _size(oldest), oldest.version

    def for_client(self, known_version: int = 0) -> pb.View:
        has_routes = 0 < self.head_version <= known_version
        return pb.View(version=self.routes.version) if has_routes else self.routes

    def since(self, version: int) -> list[ViewChange] | None:
        """What makes the latest view of an earlier one, or None if that is no longer kept."""
        if version < self._oldest:
            return None
        changes = list(takewhile(lambda change: change.version > version, reversed(self._changes)))[::-1]
        if self.head_version > version:
            changes.append(ViewChange(version=self.routes.version, head=self._head))
        return changes


def _size(change: ViewChange) -> int:
    return change.ByteSize() + 256  # An empty one takes memory too.
