"""Setting up the shm lane: a Unix socket between processes of one user, over which the memory is handed."""

import asyncio
import contextlib
import os
import secrets
import socket
import struct

from psrpc.errors import InvalidArgumentError
from psrpc.transport.lane import LaneRefusedError
from psrpc.transport.readers import Readers
from psrpc.transport.security import Security
from psrpc.transport.shm import ring
from psrpc.transport.socket.connections import BACKLOG, WELCOME, readable
from psrpc.transport.socket.lane import SocketLane
from psrpc.v1 import server_pb2 as pb

_NAME_PREFIX = "psrpc-"


def listen(host: str, port: int) -> socket.socket:
    name = f"\0{_NAME_PREFIX}{secrets.token_hex(16)}"  # An abstract name leaves no file behind.
    try:
        return socket.create_server(name, family=socket.AF_UNIX, backlog=BACKLOG)
    except OSError as error:
        raise InvalidArgumentError(f"cannot open a socket for the shm lane: {error}") from None


def locate(listening: socket.socket) -> pb.OpenLaneResponse:
    return pb.OpenLaneResponse(socket=listening.getsockname()[1:].decode())


async def vet(connection: socket.socket, security: Security) -> socket.socket:
    _check_user(connection)
    return connection


async def accept(connection: socket.socket) -> SocketLane:
    descriptors = []
    try:
        descriptors.append(ring.create())
        rings = ring.attach(descriptors[0])
        socket.send_fds(connection, [WELCOME], descriptors)
    except OSError:
        connection.sendall(WELCOME)  # With no descriptor, it tells the client to do without.
        raise
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
    return SocketLane(connection, pb.ExchangeRequest, rings, is_server=True, name="shm")


async def dial(
    host: str, offer: pb.OpenLaneResponse, security: Security, readers: Readers | None
) -> SocketLane:
    name = f"\0{_NAME_PREFIX}{offer.socket.removeprefix(_NAME_PREFIX)}"
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        connection.setblocking(False)
        try:
            await asyncio.get_running_loop().sock_connect(connection, name)
        except ConnectionRefusedError:
            raise LaneRefusedError("it is not on this host") from None
        _check_user(connection)
        connection.sendall(offer.ticket)
        await readable(connection)
        rings = _take_rings(connection)
        on_failure.pop_all()
    return SocketLane(connection, pb.ExchangeResponse, rings, is_server=False, readers=readers, name="shm")


def _take_rings(connection: socket.socket) -> tuple[ring.Ring, ring.Ring]:
    welcome, descriptors, _, _ = socket.recv_fds(connection, len(WELCOME), 1)
    if not welcome:
        raise ConnectionResetError("it closed the connection")
    try:
        if welcome != WELCOME or not descriptors:
            raise LaneRefusedError("it has no shared memory to give")
        return ring.attach(descriptors[0])
    except (OSError, ValueError) as error:
        raise LaneRefusedError(f"its memory cannot be mapped ({error})") from None
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _check_user(connection: socket.socket) -> None:
    _, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if user != os.geteuid():
        raise LaneRefusedError("it runs as another user")
