"""What the tests with real processes share."""

import grpc
import numpy as np

import psrpc
from psrpc.client.control import ask
from psrpc.v1 import checkpoint_pb2, scheduler_pb2
from psrpc.v1.scheduler_pb2_grpc import SchedulerStub

KEYS = np.arange(2000, dtype=np.uint64) * np.uint64(2**53 + 1)


def save(cluster, name, timeout_s=90):
    request = checkpoint_pb2.SaveCheckpointRequest(name=name)
    return ask(cluster.address, "SaveCheckpoint", request, timeout_s).path


def restore(cluster, path, timeout_s=90):
    request = checkpoint_pb2.RestoreCheckpointRequest(path=str(path))
    return ask(cluster.address, "RestoreCheckpoint", request, timeout_s).path


def ask_once(cluster, method, **fields):
    """With no retry after a restart of the scheduler."""
    request = getattr(checkpoint_pb2, f"{method}Request")(**fields)
    with grpc.insecure_channel(cluster.address, [("grpc.enable_http_proxy", 0)]) as channel:
        return getattr(SchedulerStub(channel), method)(request, timeout=90, wait_for_ready=True).path


def status(cluster):
    return ask(cluster.address, "GetStatus", scheduler_pb2.GetStatusRequest(skip_rows=True), 60)


def fill(cluster, value):
    with psrpc.connect(cluster.address) as ps:
        ps.table("counts", dtype="int64").assign(KEYS, np.full(len(KEYS), value))


def counts(cluster):
    """The distinct values that `fill` left."""
    with psrpc.connect(cluster.address) as ps:
        return set(ps.table("counts", dtype="int64").pull(KEYS).ravel().tolist())


def saved_counts(path):
    table = psrpc.read_checkpoint(str(path).removeprefix("gated://"))["counts"]
    np.testing.assert_array_equal(table.keys, np.sort(KEYS))
    return set(table.values.ravel().tolist())
