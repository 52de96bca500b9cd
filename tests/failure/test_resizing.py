import pytest

import psrpc
from psrpc.chaos.load import Load
from psrpc.protocol.wire.shard_map import Duties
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


def holdings(cluster):
    view = healed(cluster).view
    return {server.name: Duties.of(view, server.incarnation).held for server in view.servers}


def test_servers_join_and_leave_under_load(run_psrpc):
    """With one replica, a shard that was not handed over would be lost."""
    with psrpc.LocalCluster(servers=2) as cluster, Load(cluster.address) as load:
        load.wait_for_steps()
        before = holdings(cluster)
        joined = cluster.add_server()
        after = holdings(cluster)
        assert after[joined].bit_count() in (256 // 3, 256 // 3 + 1)
        assert not any(after[name] & ~held for name, held in before.items()), "only the new share moves"

        assert run_psrpc("drain", "server-0", "--scheduler", cluster.address).returncode == 0
        assert cluster.servers["server-0"].wait(PATIENCE_S) == 0
        cluster.servers["server-1"].terminate()
        assert cluster.servers["server-1"].wait(PATIENCE_S) == 0
        assert holdings(cluster) == {joined: 2**256 - 1}

        refused = run_psrpc("drain", joined, "--scheduler", cluster.address)
        assert refused.returncode == 1 and "no other server" in refused.stderr
        load.wait_for_steps()
        load.finish()


ORDERS = [
    "at once",
    *(
        pytest.param(order, marks=pytest.mark.slow)
        for order in ("scheduler first", "scheduler between", "scheduler last")
    ),
]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("replicas", [2, pytest.param(1, marks=pytest.mark.slow)])
def test_the_whole_cluster_stops_with_a_last_checkpoint(order, replicas, tmp_path):
    with psrpc.LocalCluster(2, replicas, checkpoint_dir=tmp_path) as cluster:
        with psrpc.connect(cluster.address) as ps:
            counts(ps).push(KEYS, ONES)
        processes = list(cluster.servers.values())
        processes.insert({"scheduler first": 0, "scheduler between": 1}.get(order, 2), cluster.scheduler)
        for process in processes:
            process.terminate()
            if order != "at once":
                process.wait(PATIENCE_S)
        assert [process.wait(PATIENCE_S) for process in processes] == [0, 0, 0]
    saved = psrpc.read_checkpoint(max(tmp_path.iterdir()))["counts"]
    assert (saved.keys.tolist(), saved.values.ravel().tolist()) == (KEYS.tolist(), ONES.tolist())


@pytest.mark.slow
@pytest.mark.parametrize("frozen", ["scheduler", "server"])
def test_a_stop_does_not_hang_on_a_frozen_process(frozen, tmp_path):
    with psrpc.LocalCluster(2, checkpoint_dir=tmp_path) as cluster:
        with psrpc.connect(cluster.address) as ps:
            counts(ps).push(KEYS, ONES)
        processes = [cluster.scheduler, *cluster.servers.values()]
        freeze(stuck := processes.pop(0 if frozen == "scheduler" else 1))
        for process in processes:
            process.terminate()
        for process in processes:
            process.wait(PATIENCE_S)
        kill(stuck)


@pytest.mark.slow
def test_a_server_stopped_as_it_wakes_still_hands_over():
    with psrpc.LocalCluster(servers=2) as cluster, psrpc.connect(cluster.address) as ps:
        counts(ps).push(KEYS, ONES)
        freeze(process := cluster.servers["server-0"])
        eventually(lambda: len(status(cluster).servers) == 1)
        process.terminate()
        wake(process)
        assert process.wait(PATIENCE_S) == 0
        assert values_of(counts(ps)) == {1}


@pytest.mark.slow
@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_replaced_server_that_wakes_exits_and_spares_its_namesake(is_stopped):
    with psrpc.LocalCluster(servers=2, replicas=2) as cluster, psrpc.connect(cluster.address) as ps:
        counts(ps).push(KEYS, ONES)
        freeze(old := cluster.servers.pop("server-0"))
        cluster.add_server("server-0")
        before = healed(cluster).view
        if is_stopped:
            old.terminate()
        wake(old)
        assert old.wait(PATIENCE_S) == 1 or is_stopped
        assert status(cluster).view.servers == before.servers
        assert values_of(counts(ps)) == {1}
