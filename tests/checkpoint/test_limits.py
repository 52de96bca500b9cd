"""Tables with limits, on real processes."""

import numpy as np

import psrpc
from tests.checkpoint.clusters import restore
from tests.checkpoint.gated import wait_until

OLD, NEW, NEWEST, WAITING = np.arange(4000).reshape(4, -1)


def push(table, keys, times=1):
    for _ in range(times):
        table.push(keys, np.ones(len(keys)))


def stored(table, keys):
    return np.count_nonzero(table.pull(keys))


def test_limits_hold_through_a_failover_and_a_restore(tmp_path):
    with psrpc.LocalCluster(2, 2, checkpoint_dir=tmp_path) as cluster:
        with psrpc.connect(cluster.address) as ps:
            table = ps.table("t", admit_after=3, max_rows=2700)
            fleeting = ps.table("fleeting", expire_after_s=0.2)
            for keys, times in ((OLD, 3), (NEW, 3), (WAITING, 2)):
                push(table, keys, times)
            push(fleeting, OLD)
            wait_until(lambda: fleeting.size() == 0)
            path = ps.checkpoint("saved")

            push(fleeting, OLD)
            cluster.servers["server-0"].kill()
            check_the_counts_and_the_order(table)
            wait_until(lambda: fleeting.size() == 0)

        saved = psrpc.read_checkpoint(path)["t"]
        assert saved.keys.tolist() == [*OLD, *NEW]
        idle_s = saved.state["idle-ns"] / 1e9
        assert 0 < idle_s[1000:].min() < idle_s[:1000].max() < 600

        restore(cluster, path)
        with psrpc.connect(cluster.address) as ps:
            check_the_counts_and_the_order(ps.table("t"))


def check_the_counts_and_the_order(table):
    push(table, NEWEST, 2)
    assert table.size() == 2000
    push(table, WAITING)
    assert [stored(table, keys) for keys in (OLD, NEW, NEWEST, WAITING)] == [700, 1000, 0, 1000]
