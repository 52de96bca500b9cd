"""Finding out, for the scheduler, which other servers this one can reach.

A knock connects to a server's port and hangs up. The kernel accepts it even for a frozen process, but only gRPC's
own threads greet it or hang up too. They do not need the event loop, nor the GIL except for TLS, so long work does
not look like a freeze.
"""

import asyncio
import contextlib
import socket

from psrpc.errors import InvalidArgumentError
from psrpc.runtime import loop
from psrpc.server.host import Host
from psrpc.transport import addresses
from psrpc.v1 import server_pb2 as pb

MAX_PATIENCE_S = 60.0
STEPS = 10
"""Patience is counted in steps, so that time for which this process stood still is not held against the other."""
STEPS_PER_TRY = 3
"""TCP waits a second before it repeats a lost first packet."""


async def knock(host: Host, request: pb.KnockRequest) -> pb.KnockResponse:
    if not 0 < request.patience_s <= MAX_PATIENCE_S:
        raise InvalidArgumentError(f"patience_s must be above 0 and at most {MAX_PATIENCE_S:g}")
    response, wanted = pb.KnockResponse(), set(request.members)

    async def note(member: int, address: str) -> None:
        # A name that does not resolve says nothing of a server.
        with contextlib.suppress(OSError, UnicodeError):
            is_reached = await answers(address, request.patience_s)
            (response.reached if is_reached else response.missed).append(member)

    await asyncio.gather(*(note(m.id, m.address) for m in host.node.view.servers if m.id in wanted))
    response.active_streams = host.active_streams()
    return response


async def answers(address: str, patience_s: float) -> bool:
    name, port = addresses.split(address)
    hosts, answered, tries = [name], asyncio.Event(), []
    if not addresses.is_numeric(name):
        found = asyncio.get_running_loop().getaddrinfo(name, port, type=socket.SOCK_STREAM)
        hosts = [str(entry[4][0]) for entry in await asyncio.wait_for(found, patience_s)]
    try:
        for step in range(STEPS):
            if not step % STEPS_PER_TRY:
                tries += [asyncio.create_task(_try(each, port, answered)) for each in hosts]
            with contextlib.suppress(TimeoutError):
                return await asyncio.wait_for(answered.wait(), patience_s / STEPS)
        return answered.is_set()
    finally:
        await loop.cancel(*tries)


async def _try(host: str, port: int, answered: asyncio.Event) -> None:
    reader, writer = await asyncio.open_connection(host, port)
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        writer.write_eof()
        await reader.read(1)
    answered.set()
