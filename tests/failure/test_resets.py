"""A process that is killed with bytes unread resets its sockets, and uvloop reports that only once."""

import asyncio
import socket

import pytest

from psrpc.runtime import loop
from psrpc.transport.socket.lane import MESSAGE, PREFIX, SocketLane
from psrpc.v1.server_pb2 import ExchangeResponse
from tests.failure.tools import PATIENCE_S

FRAME = PREFIX.pack(MESSAGE, 0, 0, 0)


def outlive_a_peer(last_bytes, afterwards):
    async def outlive():
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        lane, received = SocketLane(ours, ExchangeResponse, None, is_server=False), asyncio.Event()
        lane.send(b"", [], 0)
        theirs.sendall(last_bytes)
        theirs.close()
        running = asyncio.create_task(lane.run(lambda *_: received.set()))
        await received.wait()
        afterwards(lane)
        await running

    loop.start(outlive()).result(PATIENCE_S)


@pytest.mark.parametrize("sends", [1, 3])
def test_sending_to_a_killed_peer_ends_the_lane_and_does_not_raise(sends):
    """A server that raised here would stop, just when it holds the last copy."""
    outlive_a_peer(FRAME, lambda lane: [lane.send(b"", [], 0) for _ in range(sends)])


def test_a_peer_killed_in_the_middle_of_a_frame_ends_the_lane():
    outlive_a_peer(FRAME + FRAME[:5], lambda lane: None)
