"""Saving and restoring while processes die, freeze and stop."""

import os
import signal

import numpy as np
import pytest

import psrpc
from tests.checkpoint.clusters import KEYS, ask_once, counts, fill, restore, save, saved_counts, status
from tests.checkpoint.files import files_under
from tests.checkpoint.gated import wait_until


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "checkpoints"


@pytest.fixture
def start(tmp_path, directory, gates):
    def start(servers, replicas=1, *flags, **options):
        places = {"checkpoint_dir": f"gated://{directory}", "state_dir": tmp_path / "state"}
        return psrpc.LocalCluster(servers, replicas, scheduler_args=flags, **places, **options)

    return start


def kill(*processes):
    for process in processes:
        process.kill()
        process.wait()


def test_saves_and_restores_outlive_a_server_and_a_full_stop_saves(start, directory, gates, background):
    with start(4, 2) as cluster:
        live = list(cluster.servers.values())
        fill(cluster, 1)
        with gates.set("hold-part"):
            saving = background(save, cluster, "one")
            kill(victim := gates.wait_for(*live))
        assert saved_counts(saving.result(60)) == {1}

        live.remove(victim)
        fill(cluster, 2)
        with gates.set("hold-load"):
            restoring = background(restore, cluster, "one")
            kill(victim := gates.wait_for(*live))
        restoring.result(60)
        assert counts(cluster) == {1}

        live.remove(victim)
        fill(cluster, 3)
        for process in (*live, cluster.scheduler):
            process.terminate()
        assert [process.wait(60) for process in (*live, cluster.scheduler)] == [0, 0, 0]
    (last,) = directory.glob("auto-*")
    assert saved_counts(last) == {3}


def test_a_scheduler_crash_lifts_ceilings_and_finishes_a_restore(start, directory, gates, background):
    with start(1, 1, "--restore=latest") as cluster:
        with psrpc.connect(cluster.address, rank=0, workers=1) as ps:
            table = ps.table("counts", dtype="int64", consistency="sync")
            table.push(KEYS, ones := np.ones(len(KEYS), np.int64))
            ps.checkpoint("one")
            table.push(KEYS, ones)
            with gates.set("hold-part"):
                background(ask_once, cluster, "SaveCheckpoint", name="one")
                gates.wait_for(*cluster.servers.values())
                kill(cluster.scheduler)
            assert saved_counts(directory / "one") == {1}
            cluster.restart_scheduler()
            assert set(table.push_pull(KEYS, ones).ravel()) == {3}  # And --restore left the live rows alone.
            ps.checkpoint("three")
            table.push(KEYS, ones)
            ps.checkpoint("four")

        with gates.set("hold-load"):
            background(ask_once, cluster, "RestoreCheckpoint", path="three")
            gates.wait_for(*cluster.servers.values())
            kill(cluster.scheduler)
        cluster.restart_scheduler()
        assert counts(cluster) == {3}


@pytest.mark.slow
def test_lost_shards_fail_a_save_and_come_back_with_a_restore(start, directory):
    with start(2, 1, "--restore=latest") as cluster:
        fill(cluster, 1)
        save(cluster, "one")
        before = files_under(directory)
        fill(cluster, 2)
        kill(cluster.servers["server-0"])
        with pytest.raises(psrpc.DataLostError, match=r"one was not saved: .* server server-0"):
            save(cluster, "one")
        assert files_under(directory) == before

        cluster.restart_scheduler()  # The other server's shards are live, so --restore does nothing.
        with pytest.raises(psrpc.DataLostError):
            counts(cluster)
        restore(cluster, "latest")
        assert counts(cluster) == {1}


@pytest.mark.slow
@pytest.mark.parametrize("order", ["together", "servers first", "scheduler first", "killed"])
def test_a_whole_cluster_comes_back_from_its_last_checkpoint(start, directory, order):
    with start(2, 1, "--restore=latest") as cluster:
        fill(cluster, 1)
        servers, scheduler = list(cluster.servers.values()), [cluster.scheduler]
        if order == "killed":
            save(cluster, "one")
            kill(*scheduler, *servers)
        else:
            waves = {"servers first": [servers, scheduler], "scheduler first": [scheduler, servers]}
            for wave in waves.get(order, [servers + scheduler]):
                for process in wave:
                    process.terminate()
                assert {process.wait(30) for process in wave} == {0}
    assert len(os.listdir(directory)) == 1
    with start(3, 1, "--restore=latest") as cluster:
        assert counts(cluster) == {1}


@pytest.mark.slow
def test_a_save_follows_shards_to_new_servers_and_away_from_a_frozen_one(start, gates, background):
    with start(2, 2) as cluster:
        with psrpc.connect(cluster.address) as ps:
            wide = ps.table("wide", 8192, optimizer=psrpc.optim.SGD(lr=1.0))  # Several parts for each server.
            wide.push(KEYS, np.ones((len(KEYS), 8192), np.float32))
        fill(cluster, 1)
        with gates.set("hold-part"):
            saving = background(save, cluster, "one")
            frozen = gates.wait_for(*cluster.servers.values())
            cluster.add_server()
            wait_until(lambda: status(cluster).healthy)
            frozen.send_signal(signal.SIGSTOP)
        path = saving.result(60)
        frozen.send_signal(signal.SIGCONT)
        assert saved_counts(path) == {1}
        saved = psrpc.read_checkpoint(path.removeprefix("gated://"))["wide"]
        assert saved.keys.tolist() == sorted(KEYS.tolist())
        assert (saved.values == -1).all()


@pytest.mark.slow
def test_a_save_gives_up_on_a_frozen_last_copy_and_a_stop_does_not_hang(start, directory):
    with start(2) as cluster:
        fill(cluster, 1)
        cluster.servers["server-1"].send_signal(signal.SIGSTOP)
        with pytest.raises(psrpc.DeadlineError, match=r"server-1 .* could not be reached"):
            save(cluster, "one")
        cluster.scheduler.terminate()
        assert cluster.scheduler.wait(30) != 0
    assert not files_under(directory)


@pytest.mark.slow
def test_a_checkpoint_too_large_for_the_servers_is_refused_first(start, directory):
    with psrpc.LocalCluster(1, checkpoint_dir=directory) as cluster, psrpc.connect(cluster.address) as ps:
        ps.table("wide", 8192).push(KEYS, np.ones((len(KEYS), 8192), np.float32))
        ps.checkpoint("large")
    with start(1, server_args=["--max-memory=32MiB"]) as cluster:
        fill(cluster, 1)
        with pytest.raises(psrpc.ResourceExhaustedError, match="--max-memory"):
            restore(cluster, "large")
        assert counts(cluster) == {1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--restore=nothing", "there is no checkpoint at"),
        ("--restore=latest", "needs --checkpoint-dir"),
        ("--checkpoint-every=5", "needs --checkpoint-dir"),
        ("--checkpoint-dir=nosuch://a", "cannot open nosuch://a"),
        ("--checkpoint-dir=file/a", "checkpoints cannot be saved in"),
    ],
)
def test_a_scheduler_refuses_bad_settings_in_one_line(run_psrpc, tmp_path, flag, message):
    (tmp_path / "file").touch()
    result = run_psrpc("scheduler", "--listen=127.0.0.1:0", flag, cwd=tmp_path)
    assert result.returncode and message in result.stderr and "Traceback" not in result.stderr


PLUGIN = """
import psrpc

@psrpc.optim.custom(state={"seen": 2})
def tally(row, grad, seen, lr=1.0):
    seen[1] += 1
    row[0] -= lr * grad[0] * seen[1]
"""


@pytest.mark.slow
def test_a_plugins_state_is_restored_and_a_missing_plugin_is_refused_first(start, directory, tmp_path):
    (plugin := tmp_path / "tally.py").write_text(PLUGIN)
    with psrpc.LocalCluster(1, checkpoint_dir=directory, server_args=[f"--plugin={plugin}"]) as cluster:
        with psrpc.connect(cluster.address) as ps:
            optimizer = psrpc.optim.Custom.of("tally", (("seen", 2),), {"lr": 1.0})
            ps.table("t", optimizer=optimizer).push([1], [1.0])
            assert psrpc.read_checkpoint(ps.checkpoint("one"))["t"].state["seen"].tolist() == [[0, 1]]
        restore(cluster, "one")
        with psrpc.connect(cluster.address) as ps:
            assert ps.table("t").push_pull([1], [1.0]).item() == -3
    with start(1) as cluster:
        fill(cluster, 1)
        with pytest.raises(psrpc.InvalidArgumentError, match="--plugin"):
            restore(cluster, "one")
        assert counts(cluster) == {1}
