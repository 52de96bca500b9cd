import asyncio
import os
import random
import socket
import sys
from collections import deque

import numpy as np
import pytest

import psrpc
from psrpc.protocol.wire.failures import ProtocolError
from psrpc.transport.grpc import lane as grpc_lane
from psrpc.transport.shm import ring
from psrpc.transport.socket.lane import MESSAGE, PREFIX, SocketLane
from psrpc.v1 import server_pb2 as pb

needs_shm = pytest.mark.skipif(sys.platform != "linux", reason="the shm lane needs Linux")


def rings():
    descriptor = ring.create()
    try:
        return ring.attach(descriptor), ring.attach(descriptor)
    finally:
        os.close(descriptor)


def lane_pair(with_rings):
    ends, shared = socket.socketpair(), rings() if with_rings else (None, None)
    for end in ends:
        end.setblocking(False)
    return [SocketLane(ends[side], pb.ExchangeRequest, shared[side], is_server=bool(side)) for side in (0, 1)]


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        data[rng.randrange(len(data))] = rng.choice([0, 1, 8, 0x7F, 0x80, 0xFF, rng.randrange(256)])
    return bytes(data[: rng.choice([None, rng.randrange(len(data))])])


@pytest.mark.parametrize("size", [0, 8, 128, 2**14, 2**21 + 8])
def test_packed_messages_are_plain_protobuf(size):
    payload, header = np.arange(size, dtype=np.uint8), pb.ExchangeRequest(epoch=5).SerializeToString()
    packed = grpc_lane.pack(header, [payload] if size else [], size)
    plain = pb.ExchangeRequest.FromString(packed)
    assert (plain.epoch, plain.payload) == (5, payload.tobytes())
    for data in (packed, plain.SerializeToString()):
        message, view = grpc_lane.unpack(pb.ExchangeRequest, data)
        assert (message.epoch, bytes(view)) == (5, payload.tobytes())


def test_fuzzed_grpc_messages_are_read_as_protobuf_would_or_refused():
    rng, accepted = random.Random(0), 0
    packed = grpc_lane.pack(
        pb.ExchangeRequest(epoch=5, probe={"number": 1}).SerializeToString(), [np.arange(2)], 16
    )
    for data in (mutated(packed, rng) for _ in range(5000)):
        try:
            message, view = grpc_lane.unpack(pb.ExchangeRequest, data)
        except ProtocolError:
            continue
        accepted += 1
        plain = pb.ExchangeRequest.FromString(data)
        assert (message.epoch, message.probe, bytes(view)) == (plain.epoch, plain.probe, plain.payload)
    assert 100 < accepted < 4900


@needs_shm
def test_a_ring_never_overwrites_what_is_unread():
    (writer, _), (reader, _) = rings()
    rng, unread, refused = random.Random(0), deque(), 0
    for number in range(600):
        size = rng.choice([8, 5000, 2**20, 3 * 2**20])
        if place := writer.write([np.full(size // 8, number, np.uint64)], size):
            unread.append((number, place, size))
        refused += not place
        while unread and rng.random() < 0.42:
            expected, place, size = unread.popleft()
            assert (np.frombuffer(reader.read(place, size), np.uint64) == expected).all()
            reader.release()
    assert 0 < refused < 300


@pytest.mark.parametrize("with_rings", [False, pytest.param(True, marks=needs_shm)])
async def test_frames_arrive_whole_and_in_order_after_their_arrays_are_taken_back(with_rings, monkeypatch):
    monkeypatch.setattr("psrpc.runtime.loop.call", lambda callback: callback())
    sender, receiver = lane_pair(with_rings)
    sizes, seen = [random.Random(n).choice([0, 1, 700, 2**13, 2**18]) for n in range(80)], []
    for number, size in enumerate(sizes):
        array = np.full(size, number, np.uint64)
        sender.send(
            pb.ExchangeRequest(epoch=number).SerializeToString(), [array] if size else [], array.nbytes
        )
        sender.detach()
        array[:] = 999

    def receive(message, payload):
        numbers = np.frombuffer(payload, np.uint64)
        seen.append((message.epoch, len(numbers), numbers.flags.aligned and (numbers == message.epoch).all()))
        if len(seen) == len(sizes):
            sender.close()

    await asyncio.wait_for(receiver.run(receive), 30)
    assert seen == [(number, size, True) for number, size in enumerate(sizes)]


@pytest.mark.parametrize("with_rings", [False, pytest.param(True, marks=needs_shm)])
async def test_fuzzed_frames_are_delivered_or_refused(with_rings):
    rng, refused = random.Random(0), 0
    header = (
        pb.ExchangeRequest(epoch=5, probe={"number": 1, "unanswered": [1]})
        .SerializeToString()
        .ljust(16, b"\0")
    )
    frames = b"".join(
        PREFIX.pack(MESSAGE, 9, 8, place) + header + bytes(8 * (not place)) for place in (0, 4096)
    )
    for _ in range(500):
        sender, receiver = lane_pair(with_rings)
        sender._socket.sendall(mutated(frames, rng))
        sender.close()
        try:
            await receiver.run(lambda _, payload: bytes(payload))
        except psrpc.Error:
            refused += 1
        assert len(receiver._buffer) < 2**26
    assert 50 < refused < 500


@needs_shm
def test_auto_takes_shared_memory_and_does_without_it(cluster, name, monkeypatch):
    def lanes():
        with psrpc.connect(cluster.address) as ps:
            assert ps.table(name).size() == 0
            return {lane.name for lane in ps._driver.dialer.lanes.values()}

    def refuse(_):
        raise OSError("cannot allocate memory")

    assert lanes() == {"shm"}
    monkeypatch.setattr(ring, "attach", refuse)
    assert lanes() == {"grpc"}
    with pytest.raises(psrpc.UnavailableError, match="cannot use the shm lane"):
        psrpc.connect(cluster.address, transport="shm")
