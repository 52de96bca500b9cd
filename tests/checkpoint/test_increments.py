"""Incremental checkpoints: what they hold, what they build on, and what is kept for them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from psrpc import init, optim, read_checkpoint
from psrpc.checkpoint import catalog, cleanup, manifest
from psrpc.checkpoint.folder import Folder
from psrpc.cli import checkpoints as listing
from psrpc.errors import DataLostError, Error, InvalidArgumentError
from psrpc.protocol.cluster import tips
from psrpc.spec import TableSpec
from tests.checkpoint.files import files_under, flip_last_byte
from tests.checkpoint.in_process import InProcess, rows_in

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint-2"
T = TableSpec("t", 3, optimizer=optim.Adagrad(lr=0.5))
LIMITED = TableSpec("limited", admit_after=2, max_rows=300)
EXPIRING = TableSpec("expiring", expire_after_s=40)
SCALAR = TableSpec("scalar")
ALL = range(1000)


def as_state(path):
    return {
        name: {
            key: {"values": table.values[at].tolist()} | {c: v[at].tolist() for c, v in table.state.items()}
            for at, key in enumerate(table.keys.tolist())
        }
        for name, table in read_checkpoint(path).items()
    }


@pytest.fixture
async def cluster(tmp_path):
    """With a full checkpoint "a", and increments "b" and "c"."""
    cluster = InProcess(tmp_path, "ab", 2)
    for name, keys in (("a", ALL), ("b", range(10)), ("c", range(5, 20))):
        cluster.push(T, keys)
        await cluster.save(name)
    return cluster


async def test_an_increment_holds_only_the_changed_rows_and_the_keys_that_have_gone(cluster):
    cluster.push(T, [1, 2, 5000])
    cluster.delete(T, [2, 3, 4])
    cluster.push(T, [4])
    saved = (await cluster.save("d"))["t"]
    assert (rows_in(saved), rows_in(saved, removed=True), saved.parent.name) == (3, 2, "c")
    assert not (await cluster.save("e"))["t"].parts
    assert as_state(cluster.path / "e") == cluster.state()


@pytest.mark.parametrize("seed", range(3))
async def test_a_restored_chain_is_the_state_that_was_saved_on_any_number_of_shards(tmp_path, seed):
    rng, cluster = np.random.default_rng(seed), InProcess(tmp_path, "ab", 2)
    for name in "abcde":
        for spec in [T, SCALAR, LIMITED, LIMITED, EXPIRING] * 2:
            cluster.push(spec, rng.choice(600, 150, replace=False).tolist(), rng.normal())
            cluster.delete(spec, rng.choice(600, 20).tolist())
            cluster.rig.wait(rng.uniform(0, 8))
        saved = await cluster.save(name)
    assert all(table.parent.name == "d" for table in saved.values()) and rows_in(
        saved["limited"], candidates=True
    )
    stores = [table.limited for table in cluster.rig.nodes["a"].replica.tables.values() if table.limited]
    assert stores[0].evicted and stores[1].expired
    await cluster.save("full", incremental=False)
    assert as_state(tmp_path / "e") == as_state(tmp_path / "full")
    other = InProcess(tmp_path, "xyz", 2, shards=7)
    await other.restore("e")
    assert other.state() == cluster.state()

    other.push(T, [7])
    other.delete(SCALAR, range(100))
    saved = await other.save("f")
    assert rows_in(saved["t"]) == 1 and all(table.parent.name == "e" for table in saved.values())
    await cluster.restore("f")
    assert cluster.values() == other.values()


async def test_a_save_after_a_restore_of_a_full_checkpoint_builds_on_it(cluster):
    await cluster.restore("a")
    cluster.push(T, [9])
    saved = (await cluster.save("d"))["t"]
    assert (saved.parent.name, rows_in(saved)) == ("a", 1)


async def test_nothing_is_tracked_before_the_first_save(tmp_path):
    cluster = InProcess(tmp_path, "a")
    cluster.push(T, ALL)
    cluster.delete(T, range(10))
    (table,) = cluster.rig.nodes["a"].replica.tables.values()
    assert not len(table.store.take_marks(np.ones(16, bool))) and not table.changes._removals


async def test_after_a_failover_only_the_shards_with_a_new_head_are_written_whole(cluster):
    cluster.delete(T, range(100))
    cluster.kill("a")
    saved = (await cluster.save("d"))["t"]
    assert int.from_bytes(saved.parent.shards, "little").bit_count() == 8 and 300 < rows_in(saved) < 600
    assert as_state(cluster.path / "d") == cluster.state()


async def test_a_head_that_gets_its_shards_back_writes_them_whole(cluster):
    for _ in range(2):
        for chain in cluster.view.chains:
            chain.servers.reverse()
        cluster.cluster.servers._new_epoch()
        cluster.publish()
    assert not (await cluster.save("d"))["t"].HasField("parent")


async def test_too_many_removals_give_a_full_save_and_then_increments_again(tmp_path):
    cluster = InProcess(tmp_path, "a")
    cluster.push(SCALAR, range(20_000))
    await cluster.save("a")
    (table,) = cluster.rig.nodes["a"].replica.tables.values()
    for start in range(0, 5000, 100):
        cluster.delete(SCALAR, range(start, start + 100))
        assert 8 * table.changes._removals <= 2 * table.store.size()
    assert not (await cluster.save("b"))["scalar"].HasField("parent")
    cluster.delete(SCALAR, [6000])
    assert rows_in((await cluster.save("c"))["scalar"], removed=True) == 1


async def test_a_chain_is_bounded_by_a_full_save(cluster, monkeypatch):
    monkeypatch.setattr(tips, "MAX_LINKS", 4)
    assert [(await cluster.save(name))["t"].parent.name for name in "def"] == ["c", "", "e"]
    monkeypatch.setattr(tips, "LEAST_BASE_BYTES", 2 * tips.LEAST_LINK_BYTES)
    await cluster.save("g", incremental=False)
    assert [(await cluster.save(name))["t"].parent.name for name in "hij"] == ["g", "h", ""]


async def test_each_table_has_its_own_parent(cluster):
    cluster.push(SCALAR, ALL)
    await cluster.save("own", tables=("scalar",))
    assert {name: t.parent.name for name, t in (await cluster.save("d")).items()} == {
        "t": "c",
        "scalar": "own",
    }


async def test_replacing_a_parent_breaks_nothing_and_it_goes_once_nothing_builds_on_it(cluster):
    before = cluster.state()
    cluster.push(T, ALL)
    for name in "aab":
        await cluster.save(name, incremental=False)
    assert as_state(cluster.path / "c") == before
    assert sum(file.endswith("retired.json") for file in files_under(cluster.path)) == 2
    await cluster.save("c", incremental=False)
    assert [len(list((cluster.path / name).iterdir())) for name in "abc"] == [2, 2, 2]


async def test_a_replaced_parent_whose_removal_is_cut_short_goes_after_a_restart(cluster, monkeypatch):
    remove = Folder.remove

    def keep_parts(folder, *names):
        if names[-1:] != ("retired.json",):
            raise Error("the storage is away")
        remove(folder, *names)

    for name in "ab":
        await cluster.save(name, incremental=False)
    with monkeypatch.context() as patch:
        patch.setattr(Folder, "remove", keep_parts)
        await cluster.save("c", incremental=False)
    cleanup.prune(catalog.Catalog(Folder.at(cluster.path)).scan(), keep=1)
    assert [len(list((cluster.path / name).iterdir())) for name in "ab"] == [2, 2]


async def test_an_increment_may_replace_its_own_parent(cluster):
    for key in range(3):
        cluster.push(T, [key])
        assert rows_in((await cluster.save("c"))["t"]) == 1
    assert as_state(cluster.path / "c") == cluster.state()


async def test_pruning_keeps_what_others_build_on_and_only_that(tmp_path, monkeypatch):
    monkeypatch.setattr(tips, "MAX_LINKS", 4)
    cluster, counts = InProcess(tmp_path, keep=2), []
    for step in range(9):
        cluster.unix_time = lambda step=step: 2e9 + step
        cluster.push(T, [step])
        await cluster.queue._save_automatic(is_last=False)
        counts.append(len([read_checkpoint(folder) for folder in tmp_path.iterdir()]))
    assert counts == [1, 2, 3, 4, 5, 2, 3, 4, 5]


@pytest.mark.parametrize("name", [None, "same"], ids=["automatic", "named"])
async def test_chains_that_began_at_different_saves_do_not_keep_everything(tmp_path, monkeypatch, name):
    monkeypatch.setattr(tips, "LEAST_BASE_BYTES", 4 * tips.LEAST_LINK_BYTES)
    cluster, kept = InProcess(tmp_path, "a", keep=1), []
    for step in range(24):
        cluster.unix_time = lambda step=step: 2e9 + step
        cluster.push(T if step < 2 else SCALAR, [step])
        await (cluster.save(name) if name else cluster.queue._save_automatic(is_last=False))
        kept.append(len(catalog.Catalog(Folder.at(tmp_path)).scan().entries))
    assert 4 < max(kept) < 8 and kept[12:].count(1) > 1


async def test_a_save_is_dated_after_the_last_even_if_the_clock_is_set_back(cluster):
    cluster.unix_time = lambda: 1000
    await cluster.save("d")
    assert catalog.latest(Folder.at(cluster.path)).name == "d"


async def test_a_link_to_an_increment_finds_its_parents(cluster, tmp_path_factory):
    (link := tmp_path_factory.mktemp("models") / "current").symlink_to(cluster.path / "c")
    assert as_state(link) == cluster.state()


async def test_a_parent_is_found_under_a_new_name_and_a_chain_may_be_copied_whole(cluster, tmp_path_factory):
    (cluster.path / "a").rename(cluster.path / "first")
    copy = shutil.copytree(cluster.path, tmp_path_factory.mktemp("elsewhere") / "copy")
    assert as_state(copy / "c") == cluster.state()


def _namesake(path):
    shutil.rmtree(path / "b")
    shutil.copytree(path / "a", path / "b")


SPOILS = {
    "removed": lambda path: shutil.rmtree(path / "b"),
    "namesake": _namesake,
    "manifest": lambda path: (path / "b" / "manifest.json").write_text("{"),
    "part removed": lambda path: next((path / "b").glob("*/*.safetensors")).unlink(),
    "part damaged": lambda path: flip_last_byte(next((path / "b").glob("*/*.safetensors"))),
}


@pytest.mark.parametrize("spoil", SPOILS)
async def test_a_bad_link_is_refused_by_name_and_changes_nothing(cluster, spoil):
    SPOILS[spoil](cluster.path)
    before = cluster.state()
    named = rf"builds on checkpoint b |{cluster.path}/b is damaged"
    with pytest.raises(DataLostError, match=named):
        read_checkpoint(cluster.path / "c")
    for tables in (None, ["t"]):
        with pytest.raises(DataLostError, match=named):
            await cluster.restore("c", tables)
    assert cluster.state() == before and not cluster.view.cleared


@pytest.mark.parametrize("gone", ["a", "c", "c/manifest.json", "c/parts-*/*"])
async def test_a_save_does_not_build_on_what_has_been_removed(cluster, gone):
    path = next(cluster.path.glob(gone))
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert not (await cluster.save("d"))["t"].HasField("parent")


async def test_an_older_automatic_link_that_is_spoiled_by_hand_is_noticed_in_time(tmp_path):
    cluster, has_parent = InProcess(tmp_path, "a"), []
    for step in range(8):
        cluster.unix_time = lambda step=step: 2e9 + step
        cluster.push(T, [step])
        saved = manifest.read(Folder.at(await cluster.queue._save_automatic(is_last=False)))
        has_parent.append(saved.tables[0].HasField("parent"))
        if step == 3:
            (min(tmp_path.iterdir()) / "manifest.json").unlink()
    assert all(has_parent[1:4]) and not all(has_parent[4:])


async def test_an_old_server_is_named(cluster):
    del cluster.view.servers[0].features[:]
    for call in (cluster.save("d"), cluster.restore("c"), cluster.restore("a", ["t"])):
        with pytest.raises(InvalidArgumentError, match=r"server a .* too old"):
            await call


async def test_the_listing(cluster):
    await cluster.save("some", tables=("t",))
    (cluster.path / "a" / "manifest.json").write_text("")
    listed = {
        each["name"]: each
        for each in json.loads(CliRunner().invoke(listing.command, [str(cluster.path), "--json"]).output)
    }
    assert [(listed[name]["rows"], listed[name]["parent"]) for name in ("b", "c", "some")] == [
        (10, "a"),
        (15, "b"),
        (0, "c"),
    ]
    assert listed["c"]["size_bytes"] == sum(file.stat().st_size for file in cluster.path.glob("c/parts-*/*"))
    assert "not a whole manifest" in listed["a"]["problem"] and "builds on" in listed["c"]["problem"]
    assert "chosen tables" in CliRunner().invoke(listing.command, [str(cluster.path)]).output
    assert catalog.latest(Folder.at(cluster.path)).name != "some"


async def test_a_saved_table_answers_as_the_live_one_did(tmp_path):
    cluster, spec = InProcess(tmp_path), TableSpec("t", 1, init=init.Normal(std=1, seed=4))
    for name in "ab":
        cluster.push(spec, [2**64 - 1, 3, 4])
        cluster.delete(spec, [4])
        await cluster.save(name)
    keys, saved = [9, 3, 4, 2**64 - 1, 3], read_checkpoint(tmp_path / "b")["t"]
    assert saved.pull(keys)[:, 0].tolist() == cluster.rig.rows(*cluster.open(spec), keys)
    assert saved.pull([-1]).tolist() == saved.pull([2**64 - 1]).tolist() and saved.pull([]).shape == (0, 1)
    with pytest.raises(InvalidArgumentError, match="must be integers"):
        saved.pull(["a"])


async def test_format_2_still_opens(tmp_path):
    """Its base was replaced, so the increment builds on a retired manifest."""
    saved = read_checkpoint(FIXTURE / "later")
    assert (saved["users"].keys.tolist(), saved["users"].values.tolist()) == ([1, 3], [[-1.25], [-0.5]])
    assert saved["users"].state["momentum"].tolist() == [[1.5], [1.0]]
    assert [each.tolist() for each in saved["tags"].pull([7, 8])] == [[5, 6], [2, 0]]
    cluster = InProcess(shutil.copytree(FIXTURE, tmp_path / "copy"))
    assert (await cluster.restore("later", with_files=True)).files == {"step": b"2"}
    assert cluster.values()["users"] == {1: [-1.25], 3: [-0.5]}
    cluster.push("seen", [5])
    assert cluster.values()["seen"] == {4: [1.0], 5: [1.0]}
