"""What a caller who has the token still cannot do: leave a root, or have memory taken on its word."""

import grpc
import numpy as np
import psutil
import pytest

from psrpc.kernels.keys import mix64
from psrpc.protocol.wire.shards import from_bitmap
from psrpc.transport.grpc.options import MAX_MESSAGE_BYTES
from psrpc.v1 import server_pb2 as pb

INVALID, DENIED = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.PERMISSION_DENIED
PREFIX = "parts-0123456789abcdef/1"


@pytest.fixture
def table(with_token, name):
    """Each of its rows takes 1 MiB."""
    with with_token.connect() as ps:
        ps.table(name, 2**18).push(range(8), np.ones((8, 2**18), np.float32))
        yield next(table for table in with_token.status().view.tables if table.spec.name == name)
        ps.drop_table(name)


@pytest.mark.parametrize("bad", ["../a", "a/../../b", "/a", "..", "a\\b", "a\0", "a\n", "", "x" * 201])
def test_names_are_checked_by_the_scheduler_and_not_only_by_the_client(with_token, bad):
    assert with_token.call("Scheduler", "OpenTable", spec={"name": bad})[0] is INVALID
    assert with_token.call("Scheduler", "SaveCheckpoint", name=bad)[0] is INVALID
    assert with_token.call("Server", "Pull", table=bad)[0] is INVALID


def test_checkpoint_paths_stay_in_their_root(with_token, table, tmp_path):
    (root := with_token.folder / "checkpoints").mkdir(exist_ok=True)
    (root / "link").symlink_to(tmp_path)
    saving = {"table": table.id, "shards": b"\xff" * 32, "prefix": PREFIX}
    for path in map(str, (tmp_path, root / "link", root / ".." / "a", f"file://{tmp_path}", "memory://a")):
        assert with_token.call("Scheduler", "RestoreCheckpoint", path=path)[0] is DENIED
        assert with_token.call("Server", "SaveParts", path=path, **saving)[0] is DENIED
        assert with_token.call("Server", "LoadParts", path=path, table=table)[0] is DENIED
        assert with_token.call("Server", "LoadShards", links=[{"path": path}], tables=[table])[0] is DENIED
    assert with_token.call("Scheduler", "SaveCheckpoint", name="link")[0] is not grpc.StatusCode.OK
    for file in ("link/1", f"../{PREFIX}", f"{tmp_path}/1"):
        assert (
            with_token.call("Server", "SaveParts", path=str(root), **saving | {"prefix": file})[0] is INVALID
        )
        parts = [{"file": f"{file}-0.safetensors"}]
        assert with_token.call("Server", "LoadParts", path=str(root), table=table, parts=parts)[0] is INVALID
    assert not list(tmp_path.iterdir())
    (root / "link").unlink()
    assert with_token.call("Server", "SaveParts", path=str(root / "fine"), **saving)[0] is grpc.StatusCode.OK


def test_claimed_sizes_are_refused_before_memory_is_taken(with_token, table):
    def resident_bytes():
        return sum(psutil.Process(process.pid).memory_info().rss for process in with_token.processes)

    before, name, most = resident_bytes(), table.spec.name, 2**32 - 1
    for service, method, fields in [
        ("Server", "Pull", {"table": name, "keys": range(1000)}),
        ("Server", "Push", {"table": name, "keys": range(1000)}),
        ("Server", "PrepareTable", {"spec": {"name": "a", "dim": most}}),
        (
            "Server",
            "LoadParts",
            {"path": f"{with_token.folder}/checkpoints", "table": {"spec": {"name": "a", "dim": most}}},
        ),
        ("Scheduler", "OpenTable", {"spec": {"name": "a", "dim": most}}),
        ("Scheduler", "OpenTable", {"spec": {"name": "a", "max_length": most}}),
        ("Scheduler", "OpenSession", {"workers": most}),
    ]:
        assert with_token.call(service, method, **fields)[0] is INVALID, method
    with with_token.connect() as ps:
        batch = {"index": 1, "sequence": 1, "session": ps._driver.session.id}
        pull = {"kind": pb.OPERATION_KIND_PULL, "table": table.id}
        for cause, operation, payload in [
            ("claim", pull | {"count": most}, b""),
            ("claim", pull | {"count": 1, "value_bytes": most}, bytes(8)),
            ("asks for over", pull | {"count": 1000}, headed_key(with_token) * 1000),
        ]:
            fields = {"epoch": with_token.status().view.epoch, "payload": payload}
            status, details = with_token.call(
                "Server", "Exchange", batch=batch | {"operations": [operation]}, **fields
            )
            assert (status, cause in details) == (INVALID, True), details
    assert resident_bytes() - before < 2**26


def headed_key(cluster):
    """The bytes of a key that the first server heads."""
    view, keys = cluster.status().view, np.arange(64, dtype=np.uint64)
    first = next(server.id for server in view.servers if server.address == cluster.addresses["Server"])
    shards = sum(from_bitmap(chain.shards) for chain in view.chains if chain.servers[0] == first)
    return next(
        key for key, mixed in zip(keys, mix64(keys), strict=True) if shards >> int(mixed % view.shards) & 1
    ).tobytes()


@pytest.mark.parametrize("service", ["Scheduler", "Server", "Worker"])
def test_a_message_over_the_limit_is_refused(with_token, service):
    method = "SendCommand" if service == "Scheduler" else "RunCommand"
    with (
        grpc.insecure_channel(with_token.addresses[service]) as channel,
        pytest.raises(grpc.RpcError) as refusal,
    ):
        send = channel.unary_unary(f"/psrpc.v1.{service}/{method}")
        send(bytes(MAX_MESSAGE_BYTES + 1), metadata=with_token.security.metadata, timeout=30)
    assert refusal.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
