"""What a client with only the protos sees."""

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from psrpc.optim import SGD
from psrpc.v1 import common_pb2, scheduler_pb2, scheduler_pb2_grpc, server_pb2_grpc
from psrpc.v1 import server_pb2 as pb


@pytest.fixture(scope="module")
def scheduler(cluster):
    with grpc.insecure_channel(cluster.address) as channel:
        yield scheduler_pb2_grpc.SchedulerStub(channel)


@pytest.fixture(scope="module")
def channels(scheduler):
    opened = [
        grpc.insecure_channel(s.address)
        for s in scheduler.GetStatus(scheduler_pb2.GetStatusRequest()).servers
    ]
    yield opened
    for channel in opened:
        channel.close()


def push(channel, table, keys, values, **fields):
    request = pb.PushRequest(table=table, keys=keys, values=pb.Values(float32=values), **fields)
    server_pb2_grpc.ServerStub(channel).Push(request, timeout=30)


def test_health_and_reflection(cluster, channels):
    with grpc.insecure_channel(cluster.address) as first:
        for channel, service in ((first, "psrpc.v1.Scheduler"), (channels[0], "psrpc.v1.Server")):
            assert service in ProtoReflectionDescriptorDatabase(channel).get_services()
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
            assert health.status == health.SERVING


def test_a_retry_at_any_server_applies_once(scheduler, channels, ps, name):
    table, keys = ps.table(name), [2**64 - 1, *range(50)]
    session = scheduler.OpenSession(scheduler_pb2.OpenSessionRequest()).session
    for sequence in (1, 2):
        for channel in channels:
            push(channel, name, keys, [1] * 51, session=session, sequence=sequence)
    pulled = server_pb2_grpc.ServerStub(channels[0]).Pull(pb.PullRequest(table=name, keys=keys))
    assert list(pulled.values.float32) == table.pull(keys).ravel().tolist() == [2] * 51
    scheduler.CloseSession(scheduler_pb2.CloseSessionRequest(session=session))
    ps.table(name + "b")  # Its view follows the close.
    with pytest.raises(grpc.RpcError) as ended:
        push(channels[0], name + "b", keys, [1] * 51, session=session, sequence=3)
    assert ended.value.code() is grpc.StatusCode.ABORTED


@pytest.mark.parametrize(("values", "cause"), [([1], "need 2 numbers"), ([1, float("nan")], "NaN")])
def test_a_bad_unary_push_changes_nothing(channels, ps, name, values, cause):
    table = ps.table(name, optimizer=SGD(lr=1))
    with pytest.raises(grpc.RpcError, match=cause) as refused:
        push(channels[0], name, [1, 2], values)
    assert (refused.value.code(), table.size()) == (grpc.StatusCode.INVALID_ARGUMENT, 0)


def test_malformed_frames_end_only_their_stream(scheduler, channels, ps, name):
    table = ps.table(name)
    session = scheduler.OpenSession(scheduler_pb2.OpenSessionRequest()).session
    opened = scheduler.OpenTable(scheduler_pb2.OpenTableRequest(spec=common_pb2.TableSpec(name=name)))

    def frame(payload, **fields):
        operation = pb.Operation(**{"kind": pb.OPERATION_KIND_PUSH, "table": opened.table.id} | fields)
        batch = pb.Batch(index=1, session=session, sequence=1, operations=[operation])
        return pb.ExchangeRequest(epoch=opened.view.epoch, batch=batch, payload=payload).SerializeToString()

    everywhere = np.arange(100, dtype=np.uint64).tobytes() + bytes(400)
    for message in (
        b"\xff\xff\xff",
        b"\x72\x00\x7a\xff\xff\xff\xff\x00",
        pb.ExchangeRequest(epoch=opened.view.epoch).SerializeToString(),
        frame(bytes(16), count=2**31, value_bytes=2**31),
        frame(bytes(16), count=1, value_bytes=4, kind=pb.OPERATION_KIND_INSTALL),
        frame(everywhere, count=100, value_bytes=400),
    ):
        with pytest.raises(grpc.RpcError) as refused:
            list(channels[0].stream_stream("/psrpc.v1.Server/Exchange")(iter([message]), timeout=30))
        assert refused.value.code() is grpc.StatusCode.INVALID_ARGUMENT, refused.value
    assert table.size() == 0
    assert table.push_pull(range(100), np.ones(100)).sum() == 100
