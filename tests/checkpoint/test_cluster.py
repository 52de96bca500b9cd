"""Saving and restoring on real processes that stay up."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest

import psrpc
from psrpc import init, optim
from tests.checkpoint.clusters import KEYS, counts, fill, restore, save, saved_counts, status
from tests.checkpoint.files import files_under, flip_last_byte
from tests.checkpoint.gated import wait_until

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint-1"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="module")
def own_cluster(directory, gates):
    flags = [f"--restore={FIXTURE}"]
    with psrpc.LocalCluster(2, 2, checkpoint_dir=f"gated://{directory}", scheduler_args=flags) as cluster:
        psrpc.connect(cluster.address).close()  # It waits for the restore.
        yield cluster


@pytest.fixture
def cluster(own_cluster):
    with psrpc.connect(own_cluster.address) as ps:
        for table in status(own_cluster).view.tables:
            ps.drop_table(table.spec.name)
    return own_cluster


def train(ps, steps):
    users = ps.table("users", 4, optimizer=optim.Adam(lr=0.1), init=init.Normal(std=1.0, seed=3))
    dense = ps.tensor("dense", (3, 3000), optimizer=optim.Adam(lr=0.1), consistency="sync")
    for step in steps:
        rng = np.random.default_rng(step)
        keys = rng.choice(KEYS, 500)
        users.push(keys, users.pull(keys) + rng.normal(size=(500, 4)))
        dense.push(dense.pull() + rng.normal(size=(3, 3000)))
        if step == 1:
            users.set_lr(0.03)
            dense.set_lr(0.02)
            users.delete(keys[:50])
    return users.pull(KEYS).tobytes(), dense.pull().tobytes(), users.size()


def test_a_run_restored_onto_other_servers_and_shards_equals_an_unbroken_one(cluster, directory, tmp_path):
    with psrpc.connect(cluster.address, rank=0, workers=1) as ps:
        train(ps, range(3))
        assert ps.checkpoint("half") == f"gated://{directory}/half"
        unbroken = train(ps, range(3, 6))

    flags = ["--shards=7", f"--restore={directory}/half", "--checkpoint-every=0.05", "--checkpoint-keep=2"]
    with psrpc.LocalCluster(1, checkpoint_dir=tmp_path, scheduler_args=flags) as other:
        with psrpc.connect(other.address, rank=0, workers=1) as ps:
            assert train(ps, range(3, 6)) == unbroken
            ps.checkpoint("mine")
        seen = set()
        wait_until(lambda: seen.update(os.listdir(tmp_path)) or len(seen) > 4)
        fill(other, 9)
    *automatic, mine = sorted(tmp_path.iterdir())
    assert (len(automatic), mine.name) == (2, "mine")
    assert saved_counts(automatic[-1]) == {9}


def test_format_1_still_restores(cluster):
    restore(cluster, FIXTURE)
    with psrpc.connect(cluster.address) as ps:
        users = ps.table("users")
        users.push([7], [[0.0, 0.0]])  # Moves by the saved rate times half the saved momentum.
        assert users.pull([7, 2**63]).tolist() == [[-0.625, -1.25], [-1.5, -2.0]]
        assert ps.tensor("bias", (2, 3)).pull().tolist() == [[0, 1, 2], [3, 4, 5]]


def test_under_load_sync_tables_are_cut_at_one_round_and_rows_keep_their_state(
    cluster, directory, background
):
    stop, rounds = threading.Event(), [0, 0]
    ones = np.ones(len(KEYS), np.float32)

    def work(rank):
        with psrpc.connect(cluster.address, rank=rank, workers=2) as ps:
            summed = ps.table("summed", consistency="sync")
            free = ps.table("free", optimizer=optim.Adam())
            while not stop.is_set():
                summed.push(KEYS, ones * (1 + 1000 * rank))
                free.push(KEYS, ones)
                summed.pull(KEYS[:64])
                rounds[rank] += 1

    workers = [background(work, rank) for rank in range(2)]
    try:
        for _ in range(10):
            before = min(rounds)
            wait_until(lambda before=before: min(rounds) > before or any(w.done() for w in workers))
            before = min(rounds)
            save(cluster, "busy")
            saved = psrpc.read_checkpoint(directory / "busy")
            (total,) = np.unique(saved["summed"].values)
            assert total % 1002 == 0 and total // 1002 >= before > 0
            free = saved["free"]
            assert len(free.keys) == len(saved["summed"].keys) == len(KEYS)
            assert free.state["step"].min() >= 2 * before
            # With a constant gradient, Adam moves a row by its rate at each step.
            np.testing.assert_array_equal(np.rint(free.values[:, 0] / -1e-3), free.state["step"])
    finally:
        stop.set()
        for worker in workers:
            worker.result(60)


def test_a_round_that_one_worker_has_yet_to_push_to_is_left_out(cluster, directory):
    with (
        psrpc.connect(cluster.address, rank=0, workers=2) as first,
        psrpc.connect(cluster.address, rank=1, workers=2) as second,
    ):
        tables = [ps.table("counts", dtype="int64", consistency="sync") for ps in (first, second)]
        for table in (*tables, tables[0]):
            table.push(KEYS, np.ones(len(KEYS), np.int64))
        assert saved_counts(first.checkpoint("uneven")) == {2}
        tables[1].push([], [])
        assert tables[1].pull(KEYS[:1]).item() == 3


def test_a_restore_replaces_every_table_and_ends_every_session(cluster, run_psrpc, directory):
    fill(cluster, 1)
    saving = run_psrpc("checkpoint", "one", "--scheduler", cluster.address)
    assert saving.stdout == f"gated://{directory}/one\n", saving.stderr
    with psrpc.connect(cluster.address) as ps:
        old, extra = ps.table("counts"), ps.table("extra")
        old.push([1, KEYS[0]], [5, 5])
        extra.push([1], [1.0])
        restoring = run_psrpc("restore", "latest", "--scheduler", cluster.address)
        assert restoring.stdout == saving.stdout, restoring.stderr
        with pytest.raises(psrpc.UnavailableError, match="connect again"):
            old.push(KEYS[:1], [5])
    assert [table.spec.name for table in status(cluster).view.tables] == ["counts"]
    assert counts(cluster) == {1}
    assert saved_counts(save(cluster, "again")) == {1}


def test_nobody_opens_a_table_that_is_half_restored(cluster, gates, background):
    fill(cluster, 1)
    save(cluster, "one")
    with gates.set("hold-load"):
        restoring = background(restore, cluster, "one")
        gates.wait_for(*cluster.servers.values())
        with pytest.raises(psrpc.DeadlineError):
            psrpc.connect(cluster.address, timeout_s=0.2)
        reading = background(counts, cluster)
    restoring.result(60)
    assert reading.result(60) == {1}


def test_a_refused_restore_leaves_the_cluster_untouched(cluster, directory, tmp_path):
    fill(cluster, 1)
    save(cluster, "bad")
    fill(cluster, 2)
    flip_last_byte(part := max(directory.glob("bad/*/*.safetensors")))
    with psrpc.connect(cluster.address) as ps:
        table = ps.table("counts")
        for path, kind, message in [
            ("bad", psrpc.DataLostError, f"{directory}/bad is damaged: .*{part.name}"),
            ("nothing", psrpc.InvalidArgumentError, f"no checkpoint at gated://{directory}/nothing"),
            ("", psrpc.InvalidArgumentError, "not a path"),
            ("../up", psrpc.PermissionDeniedError, "outside"),
            (tmp_path, psrpc.PermissionDeniedError, "outside"),
        ]:
            with pytest.raises(kind, match=message):
                restore(cluster, path)
        assert set(table.pull(KEYS).ravel()) == {2}
    with pytest.raises(psrpc.InvalidArgumentError, match="not a checkpoint name"):
        save(cluster, "../up")


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        ("full-part", psrpc.ResourceExhaustedError, "kept was not saved: server .*No space left"),
        ("full-manifest", psrpc.ResourceExhaustedError, "manifest.json.*No space left"),
        ("unshared-part", psrpc.Error, "cannot see what the servers wrote"),
    ],
)
def test_a_failed_save_leaves_the_last_one_whole_and_rounds_going(
    cluster, directory, gates, fault, kind, message
):
    with psrpc.connect(cluster.address, rank=0, workers=1) as ps:
        table = ps.table("counts", dtype="int64", consistency="sync")
        table.push(KEYS, ones := np.ones(len(KEYS), np.int64))
        path = ps.checkpoint("kept")
        before = files_under(directory)
        table.push(KEYS, ones)
        with gates.set(fault), pytest.raises(kind, match=message):
            ps.checkpoint("kept")
        assert files_under(directory) == before
        assert saved_counts(path) == {1}
        assert set(table.push_pull(KEYS, ones).ravel()) == {3}
        assert saved_counts(ps.checkpoint("kept")) == {3}
        assert len(files_under(directory)) == len(before)


def test_a_table_dropped_during_a_save_is_left_out(cluster, directory, gates, background):
    fill(cluster, 1)
    with psrpc.connect(cluster.address) as ps:
        ps.table("doomed", optimizer=optim.Adam()).push([1], [1.0])
        with gates.set("hold-part"):
            saving = background(save, cluster, "fewer")
            gates.wait_for(*cluster.servers.values())
            ps.drop_table("doomed")
    saving.result(60)
    assert list(psrpc.read_checkpoint(directory / "fewer")) == ["counts"]
