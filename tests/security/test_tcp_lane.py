"""TLS on the tcp lane, with both ends in this process."""

import asyncio
import contextlib
import os
import queue
import random
import socket
import ssl
import struct

import numpy as np
import pytest

from psrpc.runtime import loop
from psrpc.transport.lane import LaneRefusedError
from psrpc.transport.listener import DirectListener
from psrpc.transport.socket import setup
from psrpc.transport.socket.connections import WELCOME
from psrpc.transport.socket.lane import MESSAGE, PREFIX
from psrpc.v1 import server_pb2 as pb
from tests.security.guarded import run, security

MUTUAL = {"PSRPC_TLS_MUTUAL": "1"}
PATIENCE_S = 30


class Echo:
    def __init__(self, variables):
        self.listener = DirectListener("127.0.0.1", {}, security(variables), self._serve)
        self.served, self.ended = 0, asyncio.Event()

    async def _serve(self, lane, _):
        def answer(request, payload):
            header = pb.ExchangeResponse(epoch=request.epoch).SerializeToString()
            lane.send(header, [np.frombuffer(payload, np.uint8)] if payload else [], len(payload))
            lane.detach()

        self.served += 1
        await lane.run(answer)
        self.ended.set()

    async def dial(self, variables, host="127.0.0.1"):
        return await setup.dial(host, self.listener.offer("tcp"), security(variables), None)

    async def aclose(self):
        await self.listener.close()


async def admits(server, client, host="127.0.0.1"):
    async with contextlib.aclosing(Echo(server)) as echo:
        try:
            (await echo.dial(client, host)).close()
        except (LaneRefusedError, ConnectionError):
            assert not echo.served
            return False
        return True


def test_mutual_tls_admits_whom_grpc_admits(authority, stranger):
    server = authority.trusted | authority.issue() | MUTUAL
    assert run(admits(server, authority.trusted | authority.issue("any.test")))
    for client in (
        {},
        authority.trusted,
        authority.trusted | stranger.issue(),
        authority.trusted | authority.issue(expired=True),
        stranger.trusted | authority.issue(),
    ):
        assert not run(admits(server, client))


def test_a_client_needs_no_certificate_unless_tls_is_mutual(authority):
    assert run(admits(authority.trusted | authority.issue(), authority.trusted))


def test_neither_end_does_without_tls(authority):
    assert not run(admits(authority.issue(), {}))
    assert not run(admits({}, authority.trusted))


@pytest.mark.parametrize(
    ("issued", "host", "override", "is_admitted"),
    [
        ("localhost", "localhost", "", True),
        ("localhost", "127.0.0.1", "", False),
        ("127.0.0.2", "127.0.0.1", "", False),
        ("cluster.test", "127.0.0.1", "cluster.test", True),
        ("cluster.test", "127.0.0.1", "cluster.test:7400", True),
        ("*.cluster.test", "127.0.0.1", "a.cluster.test", True),
        ("127.0.0.1", "127.0.0.1", "cluster.test", False),
        ("127.0.0.1", "127.0.0.1", "..", False),
    ],
)
def test_the_servers_name_is_checked(authority, issued, host, override, is_admitted):
    client = authority.trusted | {"PSRPC_TLS_SERVER_NAME": override}
    assert run(admits(authority.issue(issued), client, host)) == is_admitted


def test_an_expired_server_is_refused(authority):
    assert not run(admits(authority.issue(expired=True), authority.trusted))


def test_a_common_name_does_not_count_beside_other_names(authority):
    client = authority.trusted | {"PSRPC_TLS_SERVER_NAME": "cluster.test"}
    assert not run(admits(authority.issue("127.0.0.1", common_name="cluster.test"), client))


def test_the_files_are_read_at_the_start(authority):
    identity = authority.issue()

    async def outlive_the_files():
        echo = Echo(identity)
        for path in identity.values():
            os.remove(path)
        async with contextlib.aclosing(echo):
            (await echo.dial(authority.trusted)).close()

    run(outlive_the_files())


def test_a_silent_caller_holds_nobody_up_and_is_dropped(authority, monkeypatch):
    async def wait_beside_another():
        async with contextlib.aclosing(Echo(authority.issue())) as echo:
            offer = echo.listener.offer("tcp")
            monkeypatch.setattr("psrpc.transport.listener.TICKET_S", 1)
            reader, writer = await asyncio.open_connection("127.0.0.1", offer.port)
            writer.write(b"\x16\x03\x01")  # The start of a handshake.
            (await setup.dial("127.0.0.1", offer, security(authority.trusted), None)).close()
            assert not reader.at_eof()
            assert await reader.read() == b""
            writer.close()

    run(wait_beside_another())


@pytest.mark.parametrize("buffer_bytes", [2**16, 2**21])
def test_frames_of_any_size_arrive_while_another_thread_sends(authority, buffer_bytes):
    """Each burst ends in silence, so a record that stayed behind in OpenSSL would never be delivered."""
    rng, answers = random.Random(0), queue.Queue()

    async def connect():
        echo = Echo(authority.issue())
        lane = await echo.dial(authority.trusted)
        lane._socket._plain.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, buffer_bytes)
        return echo, lane

    echo, lane = run(connect())
    running = loop.start(lane.run(lambda answer, payload: answers.put((answer.epoch, bytes(payload)))))
    try:
        for _ in range(15):
            sent = []
            for number in range(rng.choice([1, 3, 12])):
                sizes = [
                    rng.choice([8, 1000, 2**14 - 24, 2**14, 70_000, 300_000]) for _ in range(rng.randrange(4))
                ]
                arrays = [np.frombuffer(rng.randbytes(size), np.uint64).copy() for size in sizes]
                sent.append((number, b"".join(arrays)))
                lane.send(pb.ExchangeRequest(epoch=number).SerializeToString(), arrays, sum(sizes))
                lane.detach()
                for array in arrays:
                    array[:] = 0
            assert [answers.get(timeout=PATIENCE_S) for _ in sent] == sent
    finally:
        run(echo.aclose())
    running.result(PATIENCE_S)


@pytest.mark.parametrize("ending", ["damage", "reset"])
def test_a_damaged_or_broken_record_ends_the_lane(authority, ending):
    async def spoil():
        async with contextlib.aclosing(Echo(authority.issue())) as echo:
            connection = (await echo.dial(authority.trusted))._socket
            connection._tls.write(PREFIX.pack(MESSAGE, 0, 0, 0))
            record = connection._outgoing.read()
            with connection._plain as plain:
                if ending == "damage":
                    plain.sendall(record[:-1] + bytes([record[-1] ^ 1]))
                else:
                    plain.sendall(record[:-1])
                    plain.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    plain.close()
                await echo.ended.wait()

    run(spoil())


def test_a_client_with_any_tls_library_is_served(authority):
    async def offer():
        echo = Echo(authority.issue())
        return echo, echo.listener.offer("tcp")

    echo, offered = run(offer())
    context = ssl.create_default_context(cafile=authority.trusted["PSRPC_TLS_CA"])
    frame = PREFIX.pack(MESSAGE, 0, 8, 0) + b"12345678"
    try:
        with (
            socket.create_connection(("127.0.0.1", offered.port), PATIENCE_S) as plain,
            context.wrap_socket(plain, server_hostname="127.0.0.1") as connection,
        ):
            connection.sendall(offered.ticket)
            assert connection.recv(8) == WELCOME
            connection.sendall(frame)
            assert connection.recv(100) == frame
    finally:
        run(echo.aclose())
