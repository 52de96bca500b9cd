import pytest

import psrpc
from psrpc.chaos.faults import inflict
from psrpc.chaos.load import Load
from psrpc.chaos.plan import Fault
from tests.failure.tools import (
    KEYS,
    ONES,
    PATIENCE_S,
    counts,
    eventually,
    freeze,
    healed,
    kill,
    running,
    status,
    values_of,
    wake,
)


@pytest.mark.parametrize("replicas", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_shards_fail_over_and_replication_is_rebuilt(replicas):
    """The last server standing has all rows only if it was given the dead one's."""
    with psrpc.LocalCluster(replicas + 1, replicas) as cluster, Load(cluster.address) as load:
        first, *others, _ = cluster.servers.values()
        load.wait_for_steps()
        kill(first)
        load.wait_for_steps()
        assert {len(chain.servers) for chain in healed(cluster).view.chains} == {replicas}
        kill(*others)
        load.wait_for_steps()
        load.finish()
        assert status(cluster).problems == [f"256 shards have fewer than {replicas} replicas"]


@pytest.fixture(scope="module")
def pair():
    """Two servers that each hold everything. Tests leave it so."""
    with psrpc.LocalCluster(servers=2, replicas=2) as cluster:
        yield cluster


def test_a_frozen_server_that_wakes_is_fenced(pair, name):
    frozen, other = pair.servers["server-0"], pair.servers["server-1"]
    with psrpc.connect(pair.address) as ps:
        table = counts(ps, name)
        table.push(KEYS, ONES)
        freeze(frozen)
        try:
            table.push(KEYS, ONES)  # It waits in the frozen server's lane, and is sent again to the other.
            table.push(KEYS, ONES)
            table.delete(KEYS[1000:])
        finally:
            wake(frozen)
        table.push(KEYS[:1000], ONES[:1000])
        healed(pair)
        kill(other)  # So all that follows comes from the one that woke.
        assert (values_of(table, KEYS[:1000]), table.size()) == ({4}, 1000)
    pair.add_server("server-1")
    healed(pair)


@pytest.mark.slow
def test_a_server_restarted_under_its_name_is_refilled(pair):
    with Load(pair.address) as load:
        load.wait_for_steps()
        for name in sorted(running(pair)):
            inflict(Fault("restart", name, 0), pair, load)
        load.finish()


@pytest.mark.slow
def test_a_server_frozen_until_its_connections_drop_joins_again(pair, name):
    frozen = pair.servers["server-0"]
    with psrpc.connect(pair.address) as ps:
        table = counts(ps, name)
        table.push(KEYS, ONES)
        freeze(frozen)
        try:
            table.push(KEYS, ONES)
            eventually(lambda: len(status(pair).view.servers) == 1)
            table.delete(KEYS[1000:])
        finally:
            wake(frozen)
        healed(pair)
        kill(pair.servers["server-1"])
        assert (values_of(table, KEYS[:1000]), table.size()) == ({2}, 1000)
    pair.add_server("server-1")
    healed(pair)


@pytest.mark.slow
def test_losing_both_replicas_to_silence_loses_nothing(pair, name):
    with psrpc.connect(pair.address) as ps:
        table = counts(ps, name)
        table.push(KEYS, ONES)
        for process in pair.servers.values():
            freeze(process)
        try:
            pushed = table.push_async(KEYS, ONES)
            eventually(lambda: not status(pair).servers)
        finally:
            for process in pair.servers.values():
                wake(process)
        pushed.result(PATIENCE_S)
        healed(pair)
        assert values_of(table) == {2}
