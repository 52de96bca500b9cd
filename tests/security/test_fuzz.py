"""Seeded damage to bytes, followed from a lane's decoder through to the tables, and back to a client.

The slow runs take their first seed from FUZZ_SEED.
"""

import os
import random
import socket
import sys
import tracemalloc
from collections import Counter

import numpy as np
import pytest

import psrpc
from psrpc.protocol.wire.failures import ProtocolError
from psrpc.transport.grpc import lane as grpc_lane
from psrpc.transport.grpc.options import MAX_MESSAGE_BYTES
from psrpc.transport.socket.lane import MESSAGE, PREFIX, SocketLane
from psrpc.v1 import server_pb2 as pb
from tests.protocol.rig import FORMS, pull
from tests.protocol.test_malformed import KEYS, damage, damage_field, rows, start, valid_message
from tests.transport.test_lanes import mutated, rings

FIRST_SEED = int(os.environ.get("FUZZ_SEED", "1"))
runs = pytest.mark.parametrize(
    "seeds",
    [
        range(4),
        pytest.param(
            range(FIRST_SEED * 1000, FIRST_SEED * 1000 + 100),
            marks=[pytest.mark.slow, pytest.mark.timeout(900)],
        ),
    ],
)


async def through_grpc(rng, header, payload, receive):
    data = grpc_lane.pack(header, [memoryview(payload)] if payload else [], len(payload))
    receive(
        *grpc_lane.unpack(pb.ExchangeRequest, mutated(data, rng) if data and rng.random() < 0.5 else data)
    )


async def through_socket(rng, header, payload, receive, shared=(None, None)):
    place = shared[0][0].write([np.frombuffer(payload, np.uint8)], len(payload)) if shared[0] else 0
    frame = PREFIX.pack(MESSAGE, len(header), len(payload), place) + header + bytes(-len(header) % 8)
    frame += b"" if place else payload
    ours, theirs = socket.socketpair()
    with ours:
        ours.sendall(mutated(frame, rng) if rng.random() < 0.5 else frame)
    theirs.setblocking(False)
    await SocketLane(theirs, pb.ExchangeRequest, shared[1], is_server=True).run(receive)


async def through_ring(rng, header, payload, receive):
    await through_socket(rng, header, payload, receive, rings())


@runs
@pytest.mark.parametrize(
    "through", [through_grpc, through_socket, *[through_ring] * (sys.platform == "linux")]
)
async def test_a_server_takes_or_refuses_any_bytes(through, seeds):
    outcomes = Counter()
    start()  # Kernels are loaded before memory is watched.
    tracemalloc.start()
    try:
        for seed in seeds:
            rng, (rig, node, session) = random.Random(seed), start()
            for sequence in range(2, 52):
                request, payload = valid_message(rng, node, session, sequence, rng.choice(FORMS))
                if rng.random() < 0.5:
                    request, payload = damage(rng, request, payload)
                outcomes[await deliver(rng, through, rig, node, request, bytes(payload))] += 1
        assert tracemalloc.get_traced_memory()[1] < 3 * MAX_MESSAGE_BYTES
    finally:
        tracemalloc.stop()
    assert min(outcomes["taken"], outcomes["refused"]) > outcomes.total() // 10


async def deliver(rng, through, rig, node, request, payload):
    """Anything but a psrpc error would stop a real server."""
    before, inbox = rows(node), node.open_inbox(lambda *_: None)

    def receive(message, payload):
        inbox.receive(message, payload, 0)
        if inbox.broken:
            raise inbox.broken

    try:
        await through(rng, request.SerializeToString(), payload, receive)
    except psrpc.Error:
        assert not inbox.broken or rows(node) == before
        return "refused"
    finally:
        rig.deliver()
        node.close_inbox(inbox)
    return "taken"


@runs
def test_a_client_takes_or_refuses_any_answer(seeds):
    outcomes = Counter()
    for seed in range(seeds.start * 25, seeds.stop * 25):
        rng, (rig, _, session) = random.Random(seed), start()
        rig.submit(session, *[pull(table, KEYS[: rng.randint(1, 9)]) for table in session.tables.values()])
        while not isinstance(rig.wire[0][1], pb.ExchangeResponse):
            rig.deliver_one()
        receive, response, payload = rig.wire.popleft()
        if rng.random() < 0.8:
            damage_field(rng, rng.choice([response, response.ack, *response.ack.results]))
        else:
            payload = payload[: rng.randint(0, len(payload))]
        try:
            receive(response, memoryview(payload), 0)
            outcomes["taken"] += 1
        except ProtocolError:
            outcomes["refused"] += 1
    assert min(outcomes["taken"], outcomes["refused"]) > outcomes.total() // 10
