"""Setting up the tcp and shm lanes. A ticket from an authenticated gRPC call admits one connection."""

import asyncio
import contextlib
import logging
import os
import secrets
import socket
import struct
import sys
import time
from collections.abc import Awaitable, Callable

from psrpc.errors import Error, InvalidArgumentError, ResourceExhaustedError
from psrpc.runtime import loop
from psrpc.transport.lane import LaneRefusedError
from psrpc.transport.readers import Readers
from psrpc.transport.security import Security
from psrpc.transport.shm import ring
from psrpc.transport.socket.lane import SocketLane
from psrpc.v1 import server_pb2 as pb

TICKET_BYTES = 32
TICKET_S = 10.0
MAX_TICKETS = 4096
_WELCOME = b"psrpc/1\n"
_NAME_PREFIX = "psrpc-"
_TCP_OPTIONS = {
    "TCP_NODELAY": 1,
    "TCP_KEEPIDLE": 5,
    "TCP_KEEPINTVL": 2,
    "TCP_KEEPCNT": 5,
    "TCP_USER_TIMEOUT": 15_000,
}

log = logging.getLogger(__name__)


def check_allowed(lane: str, security: Security) -> None:
    if lane not in ("tcp", "shm"):
        raise InvalidArgumentError(f"the direct lanes are tcp and shm, not {lane!r:.40}")
    if security.uses_tls:
        raise InvalidArgumentError(f'the {lane} lane cannot use TLS; use transport="grpc" or "auto"')
    if lane == "shm" and sys.platform != "linux":
        raise InvalidArgumentError('the shm lane needs Linux; use transport="auto"')


async def dial(host: str, offer: pb.OpenLaneResponse, readers: Readers | None = None) -> SocketLane:
    events = asyncio.get_running_loop()
    if offer.socket:
        family, target = socket.AF_UNIX, f"\0{_NAME_PREFIX}{offer.socket.removeprefix(_NAME_PREFIX)}"
    else:
        found = await events.getaddrinfo(host, offer.port, type=socket.SOCK_STREAM)
        family, _, _, _, target = min(found, key=lambda entry: entry[0] != socket.AF_INET)  # type: ignore[assignment]
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(socket.socket(family))
        connection.setblocking(False)
        async with asyncio.timeout(TICKET_S):
            try:
                await events.sock_connect(connection, target)
            except ConnectionRefusedError:
                where = "is not on this host" if offer.socket else f"refuses connections to port {offer.port}"
                raise LaneRefusedError(f"it {where}") from None
            _set_up(connection)
            connection.sendall(offer.ticket)
            await _readable(connection)
        welcome, descriptors, _, _ = socket.recv_fds(connection, len(_WELCOME), 1)
        try:
            if not welcome:
                raise ConnectionResetError("it closed the connection")
            if welcome != _WELCOME or len(descriptors) != bool(offer.socket):
                raise LaneRefusedError("it has no shared memory to give")
            rings = _attach(descriptors[0]) if descriptors else None
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        on_failure.pop_all()
    return SocketLane(connection, pb.ExchangeResponse, rings, is_server=False, readers=readers)


class DirectListener:
    """A server's side. A lane's socket opens when that lane is first asked for."""

    def __init__(self, security: Security, serve: Callable[[SocketLane, str], Awaitable[None]]) -> None:
        self._security = security
        self._serve = serve
        self._sockets: dict[str, socket.socket] = {}
        self._tickets: dict[bytes, float] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._greeting = 0

    def offer(self, lane: str, host: str, tcp_port: int) -> pb.OpenLaneResponse:
        check_allowed(lane, self._security)
        now_s = time.monotonic()
        self._tickets = {ticket: end_s for ticket, end_s in self._tickets.items() if end_s > now_s}
        if len(self._tickets) >= MAX_TICKETS:
            raise ResourceExhaustedError(f"{MAX_TICKETS} lanes are being opened; try again")
        if lane not in self._sockets:
            self._sockets[lane] = _listen(lane, host, tcp_port)
            self._spawn(self._accept(self._sockets[lane]))
        offer = pb.OpenLaneResponse(ticket=secrets.token_bytes(TICKET_BYTES))
        self._tickets[offer.ticket] = now_s + TICKET_S
        if lane == "shm":
            offer.socket = self._sockets[lane].getsockname()[1:].decode()
        else:
            offer.port = self._sockets[lane].getsockname()[1]
        return offer

    async def close(self) -> None:
        await loop.cancel(*self._tasks)
        for listening in self._sockets.values():
            listening.close()

    def _spawn(self, work: Awaitable[None]) -> None:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _accept(self, listening: socket.socket) -> None:
        while True:
            await _readable(listening)
            try:
                connection, peer = listening.accept()
            except OSError as error:
                log.warning("cannot accept a direct lane: %s", error)
                await asyncio.sleep(0.1)
                continue
            if self._greeting >= 256:  # Strangers must not use up the descriptors.
                connection.close()
            else:
                self._spawn(self._admit(connection, peer[0] if isinstance(peer, tuple) else "this host"))

    async def _admit(self, connection: socket.socket, peer: str) -> None:
        with connection:
            self._greeting += 1
            try:
                lane = await self._greet(connection)
            except (OSError, Error) as error:
                log.info("refused a direct lane from %s: %s", peer, error or "no ticket came")
                return
            finally:
                self._greeting -= 1
            with contextlib.suppress(Error):
                await self._serve(lane, peer)

    async def _greet(self, connection: socket.socket) -> SocketLane:
        connection.setblocking(False)
        _set_up(connection)
        ticket = b""
        async with asyncio.timeout(TICKET_S):
            while len(ticket) < TICKET_BYTES:
                await _readable(connection)
                if not (more := connection.recv(TICKET_BYTES - len(ticket))):
                    break
                ticket += more
        if self._tickets.pop(ticket, 0) < time.monotonic():
            raise LaneRefusedError("its ticket is not valid")
        if connection.family != socket.AF_UNIX:
            connection.sendall(_WELCOME)
            return SocketLane(connection, pb.ExchangeRequest, None, is_server=True)
        descriptors = []
        try:
            descriptors.append(ring.create())
            rings = ring.attach(descriptors[0])
            socket.send_fds(connection, [_WELCOME], descriptors)
        except OSError:
            connection.sendall(_WELCOME)  # With no descriptor, it tells the client to do without.
            raise
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        return SocketLane(connection, pb.ExchangeRequest, rings, is_server=True)


def _attach(descriptor: int) -> tuple[ring.Ring, ring.Ring]:
    try:
        return ring.attach(descriptor)
    except (OSError, ValueError) as error:
        raise LaneRefusedError(f"its memory cannot be mapped ({error})") from None


def _listen(lane: str, host: str, port: int) -> socket.socket:
    try:
        if lane == "shm":  # An abstract name leaves no file behind.
            name = f"\0{_NAME_PREFIX}{secrets.token_hex(16)}"
            listening = socket.create_server(name, family=socket.AF_UNIX, backlog=1024)
        else:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listening = socket.create_server(
                (host, port), family=family, backlog=1024, dualstack_ipv6=host == "::"
            )
    except OSError as error:
        raise InvalidArgumentError(f"cannot open a socket for the {lane} lane: {error}") from None
    listening.setblocking(False)
    return listening


def _set_up(connection: socket.socket) -> None:
    if connection.family == socket.AF_UNIX:
        _, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if user != os.geteuid():
            raise LaneRefusedError("it runs as another user")
        return
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _TCP_OPTIONS.items():
        if hasattr(socket, option):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


async def _readable(connection: socket.socket) -> None:
    events, ready = asyncio.get_running_loop(), asyncio.Event()
    events.add_reader(connection.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        events.remove_reader(connection.fileno())
