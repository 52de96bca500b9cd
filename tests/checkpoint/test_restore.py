"""What a restore refuses before it drops a table, against real nodes in one process."""

import numpy as np
import pytest

from psrpc.errors import Error, ResourceExhaustedError
from psrpc.kernels.keys import mix64
from psrpc.protocol.wire.shard_map import head_routes
from psrpc.spec import TableSpec, empty_bytes, rows_bytes
from tests.checkpoint.files import random_columns, write_checkpoint
from tests.checkpoint.wiring import Wiring
from tests.protocol.rig import Rig, push

SPEC = TableSpec("t", dim=4)
ROOM = 1000
"""The rows that one server can hold."""


def make_rig(names="ab", replicas=1):
    rig = Rig(names, replicas, max_memory_bytes=empty_bytes(SPEC, 16) + rows_bytes(SPEC, ROOM))
    for member in rig.cluster.view.servers:
        member.max_memory_bytes = rig.members[member.name].max_memory_bytes
    session, table = rig.connect(TableSpec("old"))
    rig.call(session, push(table, [1]))
    return rig


def keys_by_head(rig, *counts):
    keys = np.arange(10_000, dtype=np.uint64)
    shards = (mix64(keys) % 16).tolist()
    heads = zip(head_routes(rig.cluster.view).values(), counts, strict=True)
    return np.concatenate([keys[[bool(mask >> s & 1) for s in shards]][:count] for mask, count in heads])


async def restore(rig, path, tables):
    write_checkpoint(path, tables)
    await Wiring(rig, path).restore()


def names(rig):
    return [table.spec.name for table in rig.cluster.view.tables]


def rows(rig):
    return [sum(table.store.size() for table in node.replica.tables.values()) for node in rig.nodes.values()]


@pytest.mark.parametrize(("replicas", "each"), [(1, ROOM), (2, ROOM // 2)])
async def test_a_checkpoint_that_fills_every_server_to_the_last_row_is_restored(tmp_path, replicas, each):
    rig = make_rig(replicas=replicas)
    await restore(rig, tmp_path, {SPEC: [random_columns(SPEC, keys_by_head(rig, each, each))]})
    assert (names(rig), rows(rig)) == (["t"], [ROOM, ROOM])


@pytest.mark.parametrize(("replicas", "counts"), [(1, (ROOM + 1, 0)), (2, (ROOM // 2, ROOM // 2 + 1))])
async def test_one_row_too_many_for_one_server_is_refused_first(tmp_path, replicas, counts):
    rig = make_rig(replicas=replicas)
    with pytest.raises(ResourceExhaustedError, match=r"needs 1 MiB on server [ab] .* --max-memory"):
        await restore(rig, tmp_path, {SPEC: [random_columns(SPEC, keys_by_head(rig, *counts))]})
    assert names(rig) == ["old"]


async def test_the_shards_of_a_lost_server_count_against_those_that_will_take_them(tmp_path):
    rig = make_rig()
    keys = keys_by_head(rig, 600, 600)
    rig.cluster.servers.detach("b", 0)
    rig.cluster.servers.found_gone("b", 0)
    rig.publish()
    with pytest.raises(ResourceExhaustedError, match="on server a"):
        await restore(rig, tmp_path, {SPEC: [random_columns(SPEC, keys)]})
    assert names(rig) == ["old"]


async def test_tables_that_pass_the_limit_while_empty_are_refused_first(tmp_path):
    rig = make_rig()
    with pytest.raises(ResourceExhaustedError, match="--max-memory"):
        await restore(rig, tmp_path, {TableSpec(f"t{n}"): [] for n in range(5)})
    assert names(rig) == ["old"]


async def test_a_server_that_cannot_read_the_storage_is_found_first(tmp_path):
    rig = make_rig()
    write_checkpoint(tmp_path, {SPEC: [random_columns(SPEC, [1])]})  # One part, which server a would check.
    wiring = Wiring(rig, tmp_path)
    wiring.hosts["b"].checkpoint_roots = []
    with pytest.raises(Error, match="outside"):
        await wiring.restore()
    assert names(rig) == ["old"]
