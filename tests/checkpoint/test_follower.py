"""A follower beside a cluster that trains, both in this process."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from psrpc import optim
from psrpc.checkpoint.folder import Folder
from psrpc.protocol.cluster import following, state
from psrpc.protocol.server import loading
from psrpc.spec import TableSpec, segment_name, units
from tests.checkpoint.files import flip_last_byte
from tests.checkpoint.in_process import Following, InProcess

T = TableSpec("t", 2, optimizer=optim.Adam(lr=1))
LIMITED = TableSpec("limited", admit_after=2)
KEYS = range(120)


@pytest.fixture
def trainer(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "SERVING_PIECE_BYTES", 2**11)
    trainer = InProcess(tmp_path)
    trainer.push(T, KEYS)
    return trainer


@pytest.fixture(params=[16, 5], ids=["the same shards", "other shards"])
def follower(trainer, request):
    return Following(trainer.path, "xyz", 2, shards=request.param)


async def follow(trainer, follower, name, **options):
    """Save, and check at every step of the load that each row is its old or its new self."""
    old, new, steps = follower.values(), trainer.values(), []

    def check():
        for table, rows in follower.values().items():
            if not follower.cluster.table(table).restoring and table in old.keys() & new.keys():
                steps.append(table)
                for key in {*old[table], *new[table], *rows}:
                    assert rows.get(key) in (old[table].get(key), new[table].get(key))

    await trainer.save(name, **options)
    follower.between_steps = check
    assert await follower.poll() == (name, "")
    follower.between_steps = lambda: None
    assert follower.values() == new
    return len(steps)


async def test_it_follows_increments_new_bases_and_rollbacks_in_place(trainer, follower):
    assert await follower.poll() == ("", f"there is no checkpoint in {trainer.path}")
    trainer.push(LIMITED, [1, 2])
    trainer.push(LIMITED, [1])
    await follow(trainer, follower, "a")
    assert "is one checkpoint" in (await Following(trainer.path / "a").poll())[1]
    ids = [table.id for table in follower.view.tables]
    assert follower.state()["limited"] == {1: {"values": [1.0]}} and set(follower.state()["t"][0]) == {
        "values"
    }
    for name, options in (("b", {}), ("c", {"incremental": False}), ("c", {})):
        trainer.delete(T, list(trainer.values()["t"])[:20])
        trainer.push(T, np.random.default_rng(len(options)).choice(400, 100, replace=False).tolist())
        assert await follow(trainer, follower, name, **options) > 3
    await trainer.restore("a", ["t"])
    assert await follow(trainer, follower, "d") > 3
    assert [table.id for table in follower.view.tables] == ids


async def test_it_reads_only_the_links_that_it_lacks_even_if_the_others_are_pruned(trainer, follower):
    await follow(trainer, follower, "a")
    for name in "bc":
        trainer.push(T, [ord(name)])
        await trainer.save(name)
    shutil.rmtree(trainer.path / "a")
    assert await follower.poll() == ("c", "")
    assert follower.values() == trainer.values()


async def test_an_increment_with_shards_written_whole_removes_what_they_have_lost(tmp_path):
    trainer, follower = InProcess(tmp_path, "ab", 2), Following(tmp_path, shards=5)
    trainer.push(T, KEYS)
    await follow(trainer, follower, "a")
    trainer.delete(T, range(50))
    trainer.kill("a")
    await follow(trainer, follower, "b")


async def test_tables_come_change_and_go_and_a_partial_checkpoint_drops_none(trainer, follower):
    await follow(trainer, follower, "a")
    trainer.push(TableSpec("u"), [1])
    await follow(trainer, follower, "b", tables=("u",))
    late = Following(trainer.path, "w")
    assert await late.poll() == ("b", "") and late.values() == trainer.values()
    trainer.cluster.drop_table("t", 0)
    trainer.cluster.drop_table("u", 0)
    trainer.push(TableSpec("u", 3), [2])
    await trainer.save("c")
    await follower.poll()
    assert follower.values() == {"u": {2: [1, 1, 1]}}


@pytest.mark.parametrize("incremental", [True, False])
async def test_a_ragged_value_is_never_torn(trainer, follower, incremental):
    parts = [
        TableSpec("r", dtype="int32", max_length=16),
        *(TableSpec(segment_name("r", at), 8) for at in (0, 8)),
    ]
    for spec in parts:
        trainer.assign(spec, KEYS, 1)
    await follow(trainer, follower, "a")
    for spec in parts:
        trainer.delete(spec, KEYS)
    for spec in parts[:2]:
        trainer.assign(spec, KEYS[50:], 2)
    await trainer.save("b", incremental)
    seen = set()

    def look():
        tables = follower.values()
        seen.update(tuple(tables[spec.name].get(key, [0])[0] for spec in parts) for key in KEYS)

    follower.between_steps = look
    await follower.poll()
    assert seen == {(1, 1, 1), (2, 2, 0), (0, 0, 0)}


async def test_it_keeps_its_last_good_state_and_says_why(trainer, follower):
    await follow(trainer, follower, "a")
    trainer.push(T, KEYS)
    await follow(trainer, follower, "b")
    good = follower.values()
    trainer.push(T, KEYS)
    await trainer.save("c")
    flip_last_byte(part := max(trainer.path.glob("c/*/*.safetensors")))
    name, problem = await follower.poll()
    assert name == "b" and f"{trainer.path}/c is damaged" in problem
    late = Following(trainer.path, "w")
    assert await late.poll() == (name, problem) and late.values() == good

    away = trainer.path.rename(trainer.path.with_name("away"))
    assert await follower.poll() == ("b", f"there is no checkpoint in {trainer.path}")
    shutil.copytree(away / "a", trainer.path / "a")
    assert (await follower.poll())[0] == "b" and follower.values() == good
    follower.unix_time = lambda: trainer.unix_time() + 100
    assert 100 < follower.follower.status().age_s < 200

    shutil.rmtree(trainer.path)
    away.rename(trainer.path)
    flip_last_byte(part)
    assert await follower.poll() == ("c", "") and follower.values() == trainer.values()


async def test_a_load_that_was_cut_short_does_not_spoil_the_next(trainer):
    follower = Following(trainer.path, "x")
    await follow(trainer, follower, "a")
    trainer.push(T, range(400))
    await trainer.save("b")
    old = follower.values()
    follower.between_steps = lambda: follower.values() != old and shutil.rmtree(trainer.path / "b", True)
    assert "is missing" in (await follower.poll())[1] and old != follower.values() != trainer.values()
    await trainer.restore("a")
    await follow(trainer, follower, "c")


@pytest.mark.parametrize("is_read", [False, True])
async def test_a_load_pauses_only_while_there_are_pulls(trainer, is_read):
    follower = Following(trainer.path, "x")
    await follow(trainer, follower, "a")
    trainer.push(T, KEYS)
    await trainer.save("b")
    reader, before_s = follower.open("t"), follower.rig.now_s
    follower.between_steps = lambda: is_read and follower.rig.rows(*reader, [1])
    assert await follower.poll() == ("b", "")
    assert (follower.rig.now_s > before_s) == is_read


async def test_it_loads_lost_shards_again(trainer):
    follower = Following(trainer.path, "xy")
    await follow(trainer, follower, "a")
    follower.kill("x")
    assert "gone with server x (x:1); every table is loaded again" in (await follower.poll())[1]
    follower.rig.now_s += following.RETURN_S + 1
    assert await follower.poll() == ("a", "") and follower.values() == trainer.values()


async def test_a_base_that_takes_most_of_the_memory_is_replaced_by_one_with_other_keys(tmp_path):
    trainer, follower, wide = (
        InProcess(tmp_path),
        Following(tmp_path, "x", max_memory_bytes=2**20),
        TableSpec("t", 100),
    )
    follower.view.servers[0].max_memory_bytes = 2**20
    for name, keys, outcome in (
        ("a", range(1800), "a"),
        ("b", range(2000, 3800), "b"),
        ("c", range(3000), "b"),
    ):
        trainer.delete(wide, range(4000))
        trainer.push(wide, keys)
        await trainer.save(name, incremental=False)
        served, problem = await follower.poll()
        assert served == outcome
    assert "needs 2 MiB" in problem and set(follower.values()["t"]) == set(range(2000, 3800))


async def test_an_increment_is_judged_by_the_rows_that_it_leaves(tmp_path):
    trainer, follower = InProcess(tmp_path), Following(tmp_path, "x", max_memory_bytes=2**20)
    follower.view.servers[0].max_memory_bytes, wide = 2**20, TableSpec("t", 100)
    for name, gone, keys in (
        ("a", [], range(1800)),
        ("b", range(900), range(1000, 2700)),
        ("c", [900], range(2600, 3900)),
    ):
        good = follower.values()
        trainer.push(wide, keys)
        trainer.delete(wide, gone)
        assert (await trainer.save(name))["t"].HasField("parent") == (name != "a")
        served, problem = await follower.poll()
    assert served == "b" and "needs 2 MiB" in problem and follower.values() == good


async def test_a_checkpoint_that_is_replaced_during_its_load_is_not_called_damaged(trainer, tmp_path_factory):
    follower, spare = Following(trainer.path, "x"), tmp_path_factory.mktemp("spare") / "b"
    for name in "ab":
        await trainer.save(name, incremental=False)
    (trainer.path / "b").rename(spare)

    def replace():
        if spare.exists():
            shutil.rmtree(trainer.path / "a")
            spare.rename(trainer.path / "a")

    ask = follower.ask
    follower.ask = lambda *arguments: replace() or ask(*arguments)
    assert "was pruned or replaced while it was loaded" in (await follower.poll())[1]
    assert await follower.poll() == ("a", "")


async def test_a_restarted_scheduler_does_not_go_back_and_a_wrong_clock_is_a_problem(trainer):
    follower = Following(trainer.path, "x")
    for name in "ab":
        trainer.push(T, [1])
        await follow(trainer, follower, name)
    follower.unix_time = lambda: trainer.unix_time() - 3600
    assert "correct the clocks" in (await follower.poll())[1]
    (trainer.path / "b" / "manifest.json").write_text("{")
    os.utime(trainer.path / "b" / "manifest.json", (2**32, 2**32))
    follower.follower = following.Follower(follower, Folder.at(trainer.path))
    assert "is damaged" in (await follower.poll())[1] and follower.values() == trainer.values()


@pytest.mark.parametrize("fixture", ["checkpoint-1", "checkpoint-1-ragged"])
async def test_format_1_is_served_and_gives_chosen_tables(tmp_path, fixture):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / fixture, tmp_path / "old")
    follower, whole, chosen = Following(tmp_path), InProcess(tmp_path), InProcess(tmp_path)
    await whole.restore("old")
    await chosen.restore("old", list(whole.values()))
    assert await follower.poll() == ("old", "")
    assert follower.values() == whole.values() and sum(map(bool, whole.values().values())) >= 3
    assert chosen.state() == whole.state()


async def test_tables_are_not_grouped_again_for_each_one_that_is_dropped(trainer, monkeypatch):
    follower, names, groupings = Following(trainer.path), [f"r{number}" for number in range(12)], []
    for name in names:
        trainer.push(TableSpec(name, dtype="int32", max_length=8), [1])
        trainer.push(TableSpec(segment_name(name, 0), 8), [1])
    await follow(trainer, follower, "a")
    trainer.cluster.drop_tables(names, 0)
    for module in (following, state):
        monkeypatch.setattr(module, "units", lambda *given: groupings.append(given) or units(*given))
    await follow(trainer, follower, "b")
    assert list(follower.values()) == ["t"] and len(groupings) == 3
