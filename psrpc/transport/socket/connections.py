"""What the lanes need of a connected socket: reading its greeting, and finding that its packets are dropped."""

import asyncio
import socket
import sys
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from _typeshed import HasFileno

WELCOME = b"psrpc/1\n"
"""A server's answer to a good ticket."""
BACKLOG = 1024
_LOST_IN_A_ROW = 3  # About 1.4 s on a local network, and longer where the round trip is.


class Connection(Protocol):
    """A socket that does not block, or TLS over one."""

    def fileno(self) -> int: ...

    def getsockopt(self, level: int, option: int, /) -> int: ...

    def recv(self, size: int, /) -> bytes: ...

    def recv_into(self, buffer: memoryview, /) -> int: ...

    def sendmsg(self, pieces: list[Any], ancillary: tuple[()], flags: int, /) -> int: ...

    def sendall(self, data: bytes, /) -> None: ...

    def shutdown(self, how: int, /) -> None: ...

    def close(self) -> None: ...


async def readable(connection: "HasFileno") -> None:
    events, ready = asyncio.get_running_loop(), asyncio.Event()
    events.add_reader(connection.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        events.remove_reader(connection.fileno())


async def receive(connection: Connection, size: int) -> bytes:
    """Exactly `size` bytes. The caller bounds the wait."""
    data = b""
    while len(data) < size:
        try:
            more = connection.recv(size - len(data))
        except BlockingIOError:
            await readable(connection)
            continue
        if not more:
            raise ConnectionResetError("it closed the connection")
        data += more
    return data


def is_black_holed(connection: Connection) -> bool:
    """Whether the peer's kernel has stopped answering. If the peer is only slow or frozen, its kernel answers."""
    if sys.platform != "linux":
        return False
    try:
        start = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO)
    except OSError:  # It is closed, or not TCP.
        return False
    _, _, retransmits, probes = start.to_bytes(4, sys.byteorder, signed=True)
    return max(retransmits, probes) >= _LOST_IN_A_ROW
