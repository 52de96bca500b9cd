"""A client of the direct lanes that follows docs/protocol.md and shares no code with psrpc's transport."""

import mmap
import os
import socket
import struct
import sys
from contextlib import ExitStack

import grpc
import numpy as np
import pytest

import psrpc
from psrpc.v1 import common_pb2, scheduler_pb2, scheduler_pb2_grpc, server_pb2_grpc
from psrpc.v1 import server_pb2 as pb

RING_BYTES = 12 * 2**20
KEYS = np.uint64(2**63) + np.arange(5000, dtype="<u8")  # Enough rows to go by the ring.


class Lane:
    def __init__(self, stack, name, address):
        server = server_pb2_grpc.ServerStub(stack.enter_context(grpc.insecure_channel(address)))
        offer = server.OpenLane(pb.OpenLaneRequest(lane=name))
        self.socket = stack.enter_context(socket.socket(socket.AF_UNIX if name == "shm" else socket.AF_INET))
        self.socket.connect(f"\0{offer.socket}" if name == "shm" else (address.split(":")[0], offer.port))
        self.socket.sendall(offer.ticket)
        welcome, descriptors, _, _ = socket.recv_fds(self.socket, 8, 1)
        assert welcome == b"psrpc/1\n"
        self.reader = stack.enter_context(self.socket.makefile("rb"))
        self.memory = None
        if name == "shm":
            self.memory = stack.enter_context(mmap.mmap(descriptors[0], 2 * RING_BYTES))
            os.close(descriptors[0])

    def ask(self, request, payload):
        header, place = request.SerializeToString(), 4096 if self.memory else 0
        if place:
            self.memory[place : place + len(payload)] = payload
        prefix = struct.pack("<4I", 1, len(header), len(payload), place)
        self.socket.sendall(prefix + header + bytes(-len(header) % 8) + (b"" if place else payload))
        kind, header_bytes, size, place = struct.unpack("<4I", self.reader.read(16))
        header = self.reader.read(header_bytes + -header_bytes % 8)[:header_bytes]
        if not place:
            return kind, header, self.reader.read(size)
        payload = self.memory[RING_BYTES + place : RING_BYTES + place + size]
        finished = struct.unpack_from("Q", self.memory, RING_BYTES)[0]
        struct.pack_into("Q", self.memory, RING_BYTES, finished + 1)
        return kind, header, payload


@pytest.fixture(scope="module")
def scheduler():
    with psrpc.LocalCluster(servers=1) as cluster, grpc.insecure_channel(cluster.address) as channel:
        yield scheduler_pb2_grpc.SchedulerStub(channel)


@pytest.mark.parametrize("name", ["tcp", "shm"] if sys.platform == "linux" else ["tcp"])
def test_a_push_a_pull_and_a_failure_are_framed_as_documented(scheduler, name):
    session = scheduler.OpenSession(scheduler_pb2.OpenSessionRequest()).session
    opened = scheduler.OpenTable(scheduler_pb2.OpenTableRequest(spec=common_pb2.TableSpec(name=name)))
    values = np.arange(len(KEYS), dtype="<f4").tobytes()
    request = pb.ExchangeRequest(epoch=opened.view.epoch)
    request.batch.MergeFrom(pb.Batch(index=1, session=session, sequence=1, version=opened.view.version))
    for kind, value_bytes in [(pb.OPERATION_KIND_PUSH, len(values)), (pb.OPERATION_KIND_PULL, 0)]:
        request.batch.operations.add(
            kind=kind, table=opened.table.id, count=len(KEYS), value_bytes=value_bytes
        )

    with ExitStack() as stack:
        lane = Lane(stack, name, opened.view.servers[0].address)
        for _ in range(2):  # The second is a repeat, so it adds nothing.
            kind, header, rows = lane.ask(request, KEYS.tobytes() + values + KEYS.tobytes())
            assert (kind, pb.ExchangeResponse.FromString(header).ack.index, rows) == (1, 1, values)

        kind, header, _ = lane.ask(request, KEYS.tobytes())
        assert (kind, pb.Failure.FromString(header).code) == (2, grpc.StatusCode.INVALID_ARGUMENT.value[0])
        assert lane.reader.read() == b""
        if lane.memory:
            assert struct.unpack_from("Q", lane.memory)[0] >= 2
            assert struct.unpack_from("Q", lane.memory, RING_BYTES)[0] == 2


def test_an_encoded_push_is_decoded_only_for_a_table_with_a_codec(scheduler):
    session = scheduler.OpenSession(scheduler_pb2.OpenSessionRequest()).session
    request, key = pb.ExchangeRequest(), struct.pack("<Q", 7)
    for spec in [{"name": "halves", "codec": "fp16"}, {"name": "plain"}]:
        opened = scheduler.OpenTable(scheduler_pb2.OpenTableRequest(spec=common_pb2.TableSpec(dim=2, **spec)))
        where = {"table": opened.table.id, "count": 1}
        request.batch.operations.add(kind=pb.OPERATION_KIND_PUSH, value_bytes=4, encoded=True, **where)
        request.batch.operations.add(kind=pb.OPERATION_KIND_PULL, **where)
    request.epoch = opened.view.epoch
    request.batch.MergeFrom(pb.Batch(index=1, session=session, sequence=1, version=opened.view.version))

    with ExitStack() as stack:
        lane = Lane(stack, "tcp", opened.view.servers[0].address)
        _, header, rows = lane.ask(request, 2 * (key + struct.pack("<2e4x", 1.5, -2) + key))
    assert struct.unpack("<4f", rows) == (1.5, -2, 0, 0)
    codes = {
        result.operation: result.failure.code for result in pb.ExchangeResponse.FromString(header).ack.results
    }
    assert codes == {1: 0, 2: grpc.StatusCode.INVALID_ARGUMENT.value[0], 3: 0}
