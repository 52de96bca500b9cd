import pytest

from psrpc.errors import InvalidArgumentError, UnavailableError
from psrpc.protocol.cluster.membership import LIVE
from psrpc.protocol.cluster.state import Cluster
from psrpc.protocol.wire.shard_map import head_routes
from psrpc.v1 import common_pb2 as pb
from tests.protocol.rig import TIMEOUT_S, make_cluster, member


def with_table(names, replicas):
    cluster = make_cluster(names, replicas)
    cluster.open_table(pb.TableSpec(name="t"))
    return cluster


def run(cluster, start_s, end_s, beating):
    for tenth in range(round(10 * start_s), round(10 * end_s) + 1):
        for name in beating:
            cluster.servers.heartbeat(name, [], tenth / 10)
        cluster.tick(tenth / 10)


def chains(cluster):
    names = {server.id: server.name for server in cluster.view.servers}
    return {"".join(names[server] for server in chain.servers) for chain in cluster.view.chains}


def test_there_is_no_map_until_the_first_servers_have_joined():
    cluster = Cluster(pb.View(shards=16, replicas=1), 2, TIMEOUT_S, 0)
    cluster.servers.attach(member("a"), 0)
    assert cluster.servers.problems() == ["1 of the first 2 servers have joined"]
    cluster.servers.attach(member("b"), 0)
    assert chains(cluster) == {"a", "b"} and not cluster.servers.problems()


def test_a_silent_server_leaves_its_chains_at_the_timeout():
    cluster = with_table("ab", 2)
    run(cluster, 0, TIMEOUT_S - 0.1, "a")
    assert chains(cluster) == {"ab", "ba"}
    run(cluster, TIMEOUT_S, TIMEOUT_S, "a")
    assert chains(cluster) == {"a"}
    assert cluster.servers.problems() == ["16 shards have fewer than 2 replicas"]


def test_servers_that_fall_silent_together_all_keep_their_place():
    cluster = with_table("ab", 2)
    run(cluster, 0, 0.4, "a")
    run(cluster, 0.5, 10, "")
    assert chains(cluster) == {"ab", "ba"}


def test_a_silent_last_copy_is_waited_for():
    cluster = with_table("ab", 1)
    run(cluster, 0, 10, "a")
    assert cluster.servers.problems() == ["8 shards wait for server b (b:1)"]
    assert len(head_routes(cluster.view)) == 2


def test_a_restarted_server_does_not_inherit_its_shards():
    cluster = with_table("ab", 1)
    cluster.servers.attach(member("b", "again"), 0)
    assert "8 shards are lost with server b (b:1)" in cluster.servers.problems()
    assert sum(head_routes(cluster.view).values()).bit_count() == 8


def test_dropping_every_table_clears_a_loss():
    cluster = with_table("ab", 1)
    cluster.servers.detach("b", 0)
    cluster.servers.found_gone("b", 0)
    cluster.drop_table("t", 0)
    assert chains(cluster) == {"a"} and not cluster.servers.problems()


def test_the_schedulers_own_pause_is_not_the_servers_silence():
    cluster = with_table("ab", 2)
    cluster.tick(60)
    assert all(server.state == LIVE for server in cluster.view.servers)


def test_a_live_servers_name_is_refused_at_another_address():
    with pytest.raises(UnavailableError, match="has that name"):
        make_cluster("a").servers.attach(pb.Member(name="a", address="elsewhere:1", incarnation="x"), 0)


def test_the_last_server_cannot_be_drained():
    with pytest.raises(InvalidArgumentError, match="start one first"):
        with_table("a", 1).servers.drain("a", False, 0)


def test_only_the_head_can_finish_a_move():
    cluster = with_table("a", 1)
    cluster.servers.attach(member("b"), 0)
    moving = [
        pb.Chain(shards=chain.shards, since=chain.since) for chain in cluster.view.chains if chain.since
    ]
    cluster.servers.heartbeat("b", moving, 0)
    assert chains(cluster) == {"a"}
    cluster.servers.heartbeat("a", moving, 0)
    assert chains(cluster) == {"a", "b"}


def test_a_late_heartbeat_does_not_keep_a_restarted_servers_loss_hidden():
    cluster = with_table("a", 1)
    cluster.servers.attach(member("a", "again"), 0)
    cluster.servers.heartbeat("a", [], 0)
    cluster.servers.detach("a", 0)
    run(cluster, 0, 1, ["again"])
    assert cluster.servers.problems() == ["16 shards are lost with server a (a:1)"]


def test_a_server_can_be_drained_after_the_source_of_its_copy_has_gone():
    cluster = with_table("ab", 1)
    cluster.servers.attach(member("c"), 0)
    for name in "ab":
        cluster.servers.detach(name, 0)
        cluster.servers.found_gone(name, 0)
    assert not cluster.servers.holds_shards(cluster.servers.drain("c", True, 0).id)


def test_a_server_that_restarts_during_a_move_never_makes_replicated_shards_seem_lost():
    cluster = with_table("abc", replicas=2)
    cluster.servers.attach(member("d"), 0)
    assert any(chain.since for chain in cluster.view.chains)
    cluster.servers.detach("a", 0)
    cluster.servers.attach(member("a", "a again"), 0)
    assert sum(head_routes(cluster.view).values()) == 2**16 - 1
