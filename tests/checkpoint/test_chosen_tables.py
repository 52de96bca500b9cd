"""Saving and restoring some tables while the others, and every session, go on."""

import asyncio

import pytest

from psrpc import optim
from psrpc.checkpoint import parts
from psrpc.client.encoder import Encoder
from psrpc.errors import DataLostError, Error, InvalidArgumentError, ResourceExhaustedError, UnavailableError
from psrpc.protocol.client.call import Call
from psrpc.protocol.client.steps import Step
from psrpc.protocol.server import loading
from psrpc.protocol.wire.operation import SET_LR
from psrpc.spec import TableSpec, segment_name
from tests.checkpoint.files import flip_last_byte
from tests.checkpoint.in_process import InProcess
from tests.checkpoint.wiring import until
from tests.protocol.rig import pull, push

MINE, OTHER = TableSpec("mine"), TableSpec("other")
KEYS = list(range(300))


@pytest.fixture
async def cluster(tmp_path, monkeypatch):
    """Both tables are 1 in checkpoint "a", and now 2, with more keys."""
    monkeypatch.setattr(loading, "PIECE_BYTES", 2**11)
    cluster = InProcess(tmp_path, "ab", 2)
    for spec in (MINE, OTHER):
        cluster.push(spec, KEYS)
    await cluster.save("a", files={"dense/0": b"weights", "empty": b""})
    for spec in (MINE, OTHER):
        cluster.push(spec, [*KEYS, 1000])
    return cluster


def restored(cluster, name="mine"):
    return cluster.values()[name] == {key: [1.0] for key in KEYS}


async def test_pulls_wait_pushes_are_undone_and_other_tables_go_on(cluster):
    (session, mine), (_, other), rig, pulls = cluster.open(MINE), cluster.open(OTHER), cluster.rig, []

    def work():
        if cluster.cluster.table("mine").restoring:
            assert rig.call(session, push(mine, KEYS), push(other, [0])) in session.finished
            pulls.append((rig.call(session, step := pull(mine, KEYS)), step))
            assert pulls[-1][0] not in session.finished
            assert rig.rows(session, other, [0]) == [2 + len(pulls)]

    cluster.between_steps = work
    result = await cluster.restore("a", ["mine"], with_files=True)
    assert result == (str(cluster.path / "a"), {"dense/0": b"weights", "empty": b""}, False)
    assert len(pulls) > 10 and restored(cluster)
    assert all(call in session.finished and (step.finish() == 1).all() for call, step in pulls)
    rig.call(session, push(mine, [0]))
    assert rig.rows(session, mine, [0]) == [2]


async def test_held_rounds_are_discarded_and_clocks_and_the_rate_go_on(tmp_path):
    cluster, spec = (
        InProcess(tmp_path, "ab", 2),
        TableSpec("t", consistency="sync", optimizer=optim.SGD(lr=1)),
    )
    rig = cluster.rig
    workers = [rig.connect(spec, workers=2) for _ in range(2)]
    for session, table in workers:
        rig.call(session, push(table, KEYS))
    await cluster.save("a")
    (first, table), (second, its_table) = workers
    first.submit(Call([table], [Step(table.id, SET_LR, lr=5)]), 0)
    rig.call(first, push(table, KEYS, 100))
    await cluster.restore("a", ["t"])
    rig.call(second, push(its_table, KEYS, 10))
    assert set(rig.rows(first, table, KEYS)) == {-12}


async def test_a_rate_that_is_set_meanwhile_is_refused(tmp_path):
    cluster, spec = InProcess(tmp_path, "ab", 2), TableSpec("t", optimizer=optim.SGD(lr=1))
    (session, table), rig, errors = cluster.open(spec), cluster.rig, []
    await cluster.save("a")

    def set_lr():
        if cluster.cluster.table("t").restoring:
            errors.append(rig.call(session, Step(table.id, SET_LR, lr=5)).outcome())

    cluster.between_steps = set_lr
    await cluster.restore("a", ["t"])
    assert {(type(error), error.applied) for error in errors} == {(UnavailableError, "unknown")}
    assert rig.call(session, Step(table.id, SET_LR, lr=2)).outcome() is None
    rig.call(session, push(table, KEYS))
    assert set(rig.rows(session, table, KEYS)) == {-2}


async def test_a_failover_in_the_middle_is_ridden_out(cluster):
    steps = iter(range(1000))
    cluster.between_steps = lambda: (
        cluster.cluster.table("mine").restoring and next(steps) == 6 and cluster.kill("a")
    )
    await cluster.restore("a", ["mine"])
    assert list(cluster.rig.nodes) == ["b"] and restored(cluster)


async def test_a_restore_that_a_crash_cut_short_is_done_again(cluster):
    steps, running = iter(range(1000)), asyncio.create_task(cluster.queue.run())
    cluster.between_steps = lambda: (
        cluster.cluster.table("mine").restoring and next(steps) == 6 and running.cancel()
    )
    asking = asyncio.create_task(cluster.queue.restore("a", ["mine"]))
    await asyncio.wait([running])
    asking.cancel()
    assert not restored(cluster)
    await cluster.do(until(lambda: not cluster.cluster.table("mine").restoring))
    assert restored(cluster) and not restored(cluster, "other")


async def test_a_partial_checkpoint_touches_only_its_tables_and_takes_a_ragged_one_whole(cluster):
    ragged = [TableSpec("r", dtype="int32", max_length=8), TableSpec(segment_name("r", 0), 8)]
    for spec in ragged:
        cluster.push(spec, [1])
    assert list(await cluster.save("part", tables=("r",))) == ["r", "r/from-0"]
    before = cluster.values()
    cluster.cluster.drop_table("r", 0)
    assert not (await cluster.restore("part")).cleared
    assert cluster.values() == before
    assert (await cluster.restore("latest")).path.endswith("/a")


async def test_what_cannot_be_restored_is_refused_before_anything_changes(cluster):
    cluster.cluster.drop_table("other", 0)
    cluster.push(TableSpec("other", 2), [1])
    before = cluster.state()
    with pytest.raises(InvalidArgumentError, match=r"'other' has dim=2, but in checkpoint .* dim=1"):
        await cluster.restore("a", ["mine", "other"])
    with pytest.raises(InvalidArgumentError, match="no table 'mien'; it has mine, other"):
        await cluster.restore("a", ["mien"])
    with pytest.raises(InvalidArgumentError, match="the cluster has no table 'mien'"):
        await cluster.save("b", tables=("mien",))
    with pytest.raises(InvalidArgumentError, match="`tables` is empty, and that name holds some"):
        await cluster.save("a", tables=())
    flip_last_byte(next(cluster.path.glob("a/*/file-0")))
    with pytest.raises(DataLostError, match="file-0 does not match"):
        await cluster.restore("a", ["mine"], with_files=True)
    assert (await cluster.restore("b", ["mine"], missing_ok=True)).path == ""
    assert cluster.state() == before


async def test_other_tables_count_against_the_memory_limit(tmp_path):
    cluster, wide = InProcess(tmp_path, "a", max_memory_bytes=2**20), TableSpec("wide", 100)
    cluster.view.servers[0].max_memory_bytes = 2**20
    cluster.push(wide, range(1500))
    await cluster.save("a")
    await cluster.restore("a", ["wide"])  # It takes more than half, so it is replaced in place.
    cluster.delete(wide, range(1500))
    cluster.push(TableSpec("other", 100), range(1500))
    with pytest.raises(ResourceExhaustedError, match="needs 2 MiB on server a"):
        await cluster.restore("a", ["wide"])


async def test_a_load_that_fails_for_good_drops_only_its_tables(cluster):
    def spoil():
        if cluster.cluster.table("mine") and cluster.cluster.table("mine").restoring:
            for part in cluster.path.glob("a/*/*.safetensors"):
                part.unlink()

    cluster.between_steps = spoil
    with pytest.raises(Error, match=r"its tables are dropped \(mine\)"):
        await cluster.restore("a", ["mine"])
    assert list(cluster.values()) == ["other"]


async def test_one_error_from_the_storage_drops_nothing(cluster, monkeypatch):
    read, errors = parts.read, [Error("Input/output error")]

    def fail_once(*arguments):
        if errors and cluster.cluster.table("mine").restoring:
            raise errors.pop()
        return read(*arguments)

    monkeypatch.setattr(parts, "read", fail_once)
    await cluster.restore("a", ["mine"])
    assert restored(cluster) and not errors


async def test_every_client_forgets_what_its_codec_left_out_of_the_pushes_that_are_undone(tmp_path):
    cluster, specs = (
        InProcess(tmp_path),
        [TableSpec(name, 4, codec="topk:0.25") for name in ("mine", "other")],
    )
    session, *tables = cluster.rig.connect(*specs)
    await cluster.save("a")
    for table in tables:
        table.encoder = Encoder(table.spec)
        cluster.rig.call(session, push(table, [1], 5))
    await cluster.restore("a", ["mine"])
    cluster.rig.call(session, *(push(table, [1], 0) for table in tables))
    assert [sum(cluster.values()[spec.name][1]) for spec in specs] == [0, 10]
