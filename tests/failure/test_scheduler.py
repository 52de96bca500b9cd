import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import psrpc
from psrpc.chaos.load import Load
from psrpc.v1 import server_pb2, server_pb2_grpc
from psrpc.v1.common_pb2 import RANK_STATE_IN_BARRIER
from tests.failure.tools import (
    KEYS,
    ONES,
    PATIENCE_S,
    counts,
    eventually,
    freeze,
    healed,
    kill,
    status,
    values_of,
    wake,
)


@pytest.fixture(scope="module")
def state_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def durable(state_dir):
    with psrpc.LocalCluster(servers=2, replicas=2, state_dir=state_dir) as cluster:
        yield cluster


def test_traffic_flows_while_it_is_down_and_it_resumes(durable):
    with Load(durable.address) as load:
        load.wait_for_steps()
        before = status(durable).view
        kill(durable.scheduler)
        for _ in range(5):
            load.wait_for_steps()
        durable.restart_scheduler()
        assert healed(durable).view == before
        load.finish()
    assert not status(durable).view.sessions, "a goodbye was lost, so its group waited out the lease"


def test_a_servers_first_unary_calls_work_while_it_is_down(durable, name):
    with psrpc.connect(durable.address) as ps:
        counts(ps, name).push(KEYS, ONES)
    address = status(durable).servers[0].address
    kill(durable.scheduler)
    try:
        with grpc.insecure_channel(address) as channel:
            server, keys = server_pb2_grpc.ServerStub(channel), KEYS.tolist()
            ones = server_pb2.Values(int64=ONES.tolist())
            server.Push(server_pb2.PushRequest(table=name, keys=keys, values=ones), timeout=PATIENCE_S)
            pulled = server.Pull(server_pb2.PullRequest(table=name, keys=keys), timeout=PATIENCE_S)
        assert set(pulled.values.int64) == {2}
    finally:
        durable.restart_scheduler()


def test_a_waiting_barrier_and_a_new_table_ride_out_a_restart(durable, name):
    options = {"workers": 2, "group": name}
    with (
        ThreadPoolExecutor() as pool,
        psrpc.connect(durable.address, rank=0, **options) as first,
        psrpc.connect(durable.address, rank=1, **options) as second,
    ):
        waiting = pool.submit(first.barrier)
        eventually(lambda: any(RANK_STATE_IN_BARRIER in group.ranks for group in status(durable).view.groups))
        kill(durable.scheduler)
        opening = pool.submit(counts, second, name)
        durable.restart_scheduler()
        opening.result(PATIENCE_S).push(KEYS, ONES)
        assert not waiting.done()
        second.barrier()
        waiting.result(PATIENCE_S)
        assert values_of(counts(first, name)) == {1}


@pytest.mark.slow
def test_an_old_copy_of_the_state_is_refused(durable, state_dir, tmp_path, name, capfd):
    shutil.copytree(state_dir, tmp_path / "old")
    with psrpc.connect(durable.address) as ps:
        table = counts(ps, name)
        table.push(KEYS, ONES)
        kill(durable.scheduler)
        shutil.move(state_dir, tmp_path / "true")
        shutil.move(tmp_path / "old", state_dir)
        durable.restart_scheduler()
        assert durable.scheduler.wait(PATIENCE_S) == 1
        assert "older than" in capfd.readouterr().err
    shutil.rmtree(state_dir)
    shutil.move(tmp_path / "true", state_dir)
    durable.restart_scheduler()
    with psrpc.connect(durable.address) as ps:
        assert values_of(counts(ps, name)) == {1}


@pytest.mark.slow
def test_without_its_state_it_ends_sessions_and_discards_no_rows(durable, state_dir, tmp_path, name):
    with psrpc.connect(durable.address) as ps:
        table = counts(ps, name)
        table.push(KEYS, ONES)
        kill(durable.scheduler)
        shutil.move(state_dir, tmp_path / "true")
        durable.restart_scheduler()
        error = eventually(lambda: table.pull_async(KEYS).exception())
        assert isinstance(error, psrpc.UnavailableError) and "connect again" in str(error)
    assert status(durable).problems == ["0 of the first 2 servers have joined"]
    kill(durable.scheduler)
    shutil.rmtree(state_dir)
    shutil.move(tmp_path / "true", state_dir)
    durable.restart_scheduler()
    with psrpc.connect(durable.address) as ps:
        assert values_of(counts(ps, name)) == {1}


@pytest.mark.slow
def test_a_frozen_scheduler_blames_no_one_when_it_wakes(durable, name):
    with psrpc.connect(durable.address, rank=0, workers=1, group=name) as ps:
        table = counts(ps, name, consistency="sync")
        before = healed(durable).view
        freeze(durable.scheduler)
        time.sleep(15)  # Past every timeout, those of the connections too.
        table.push(KEYS, ONES)
        wake(durable.scheduler)
        time.sleep(5)
        after = status(durable).view
        assert (after.epoch, after.servers) == (before.epoch, before.servers)
        ps.barrier()
        assert values_of(table) == {1}


def test_a_server_that_died_meanwhile_fails_over_once_it_is_back(durable, name):
    with psrpc.connect(durable.address) as ps:
        table = counts(ps, name)
        kill(durable.scheduler, durable.servers["server-0"])
        pushed = table.push_async(KEYS, ONES)
        durable.restart_scheduler()
        pushed.result(PATIENCE_S)
        assert values_of(table) == {1}


@pytest.mark.slow
def test_servers_with_no_rows_join_a_scheduler_that_starts_afresh():
    with psrpc.LocalCluster(servers=2) as cluster:
        cluster.restart_scheduler()
        healed(cluster)
        with psrpc.connect(cluster.address) as ps:
            counts(ps).push(KEYS, ONES)
            assert values_of(counts(ps)) == {1}


def test_a_new_cluster_refuses_a_save_meant_for_the_old_and_says_why_it_has_no_servers(tmp_path):
    with ThreadPoolExecutor() as pool, psrpc.LocalCluster(servers=1, checkpoint_dir=tmp_path) as cluster:
        with psrpc.connect(cluster.address) as ps:
            counts(ps).push(KEYS, ONES)
            path = ps.checkpoint("best")
            kill(cluster.scheduler)
            saving = pool.submit(ps.checkpoint, "best")
            cluster.restart_scheduler()
            with pytest.raises(psrpc.UnavailableError, match="connect again"):
                saving.result(PATIENCE_S)
        assert len(psrpc.read_checkpoint(path)["counts"].keys) == len(KEYS)
        with psrpc.connect(cluster.address, timeout_s=2) as ps, pytest.raises(psrpc.DeadlineError) as late:
            counts(ps)
        assert "0 of the first 1 servers" in str(late.value)
