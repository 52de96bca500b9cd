"""What every way of carrying an Exchange stream offers."""

import logging
import random
import socket
from collections.abc import Callable
from typing import Any, Protocol

from google.protobuf.message import DecodeError

from psrpc.errors import Error
from psrpc.protocol.wire.failures import ProtocolError
from psrpc.protocol.wire.operation import Buffer
from psrpc.transport.readers import Readers
from psrpc.transport.security import Security
from psrpc.transport.socket.connections import Connection
from psrpc.v1 import server_pb2 as pb

Receive = Callable[[Any, memoryview], None]
"""Takes a message and its payload, which is aligned to 8 bytes and only lent."""

TICKET_BYTES = 32
TICKET_S = 10.0
"""How long a ticket is good for, and so how long either end waits for a direct lane to be set up."""
MAX_UNSENT_BYTES = 2**26
"""A server reads no more from a client that leaves this much of its answers unread."""

log = logging.getLogger(__name__)


class Lane(Protocol):
    name: str
    """Its name in the registry. `psrpc status` counts streams by it."""
    read_only: bool
    """At a server: it was opened with the read token."""

    def send(self, header: bytes, payload: list[Buffer], size: int) -> None:
        """Never blocks or fails. Any thread may call it, one at a time. It may keep the arrays."""

    def reserve(self, size: int) -> memoryview | None:
        """Memory from which the very next `send` takes its payload without a copy, or None if the lane has none."""

    def detach(self) -> None:
        """Stop reading the arrays that `send` was given."""

    async def run(self, receive: Receive) -> None:
        """Deliver messages until the stream ends. It raises the Error given to `close`, here or by the peer."""

    def close(self, error: Error | None = None) -> None:
        """End the stream. For the loop's thread only."""

    def is_black_holed(self) -> bool:
        """Whether the network seems to drop all that is sent, although the stream has not ended yet."""


class Port(Protocol):
    """The module of a direct lane that has a socket of its own to listen on."""

    def listen(self, host: str, port: int) -> socket.socket:
        """Port 0 is any free one."""

    def locate(self, listening: socket.socket) -> pb.OpenLaneResponse:
        """Where a client is to connect."""

    async def vet(self, connection: socket.socket, security: Security, /) -> Connection:
        """The connection to read the ticket from, or an Error if the peer is refused. The caller bounds the wait."""


class Setup(Protocol):
    """The module of a direct lane. Such a lane begins as a connection to a socket, on which a ticket is shown."""

    def missing(self) -> str | None:
        """Only for a lane that needs a device: what this machine lacks, and how to get it."""

    async def accept(self, connection: Connection, /) -> Lane:
        """Greet a client whose ticket was good. The caller bounds the wait, and closes `connection`."""

    async def dial(
        self, host: str, offer: pb.OpenLaneResponse, security: Security, readers: Readers | None
    ) -> Lane:
        """Connect, send `offer.ticket`, and wait for the greeting. The caller bounds the wait.

        With `readers`, a polled lane is read through that, not by the loop.
        """


class LaneRefusedError(Error):
    """This lane cannot be had, however often it is tried."""


def parse(message_type: Any, header: bytes | memoryview) -> Any:
    try:
        return message_type.FromString(header)
    except DecodeError:
        raise ProtocolError(f"a message is not a valid {message_type.__name__}") from None


def tapped(receive: Receive, peer: str, drop_percent: float) -> Receive:
    """Add what PS_DROP_MSG and PS_VERBOSE=2 ask for. Without them, this costs nothing."""
    is_logged = log.isEnabledFor(logging.DEBUG)
    if not drop_percent and not is_logged:
        return receive
    draw = random.Random().random  # Not the user's generator, which may be seeded.

    def tap(message: Any, payload: memoryview) -> None:
        is_dropped = draw() * 100 < drop_percent
        if is_logged:
            kind = message.WhichOneof("kind")
            index = getattr(getattr(message, kind or "epoch"), "index", "")
            verb = "dropped" if is_dropped else "received"
            log.debug(
                "%s %s %s from %s: epoch %d, %d bytes", verb, kind, index, peer, message.epoch, len(payload)
            )
        if not is_dropped:
            receive(message, payload)

    return tap
