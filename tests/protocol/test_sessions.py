import pytest

from psrpc.errors import InvalidArgumentError
from psrpc.protocol.cluster.sessions import FAILED
from psrpc.protocol.cluster.state import Cluster
from psrpc.protocol.wire.failures import SessionEndedError
from psrpc.v1 import common_pb2 as pb
from tests.protocol.rig import TIMEOUT_S, make_cluster, open_session


@pytest.fixture
def cluster():
    return make_cluster()


def test_a_lease_runs_only_while_there_is_no_stream(cluster):
    clients, session = cluster.clients, open_session(cluster, lease_s=10).session
    clients.attach(session, 0)
    clients.tick(1000)
    clients.detach(session, 1000)
    clients.tick(1009)
    assert clients.is_live(session)
    clients.tick(1010)
    with pytest.raises(SessionEndedError):
        clients.attach(session, 1010)


def test_a_restart_renews_leases_and_never_reuses_an_id(cluster):
    kept, closed = open_session(cluster, lease_s=10).session, open_session(cluster).session
    cluster.clients.close(closed)
    restarted = Cluster(pb.View.FromString(cluster.view.SerializeToString()), 1, TIMEOUT_S, 500)
    restarted.clients.tick(509)
    assert restarted.clients.is_live(kept)
    assert open_session(restarted).session > closed


def test_a_barrier_waits_for_ranks_yet_to_join_but_not_for_those_that_left(cluster):
    first = open_session(cluster, workers=2)
    assert cluster.clients.barrier(first.session, first.generation) is None
    second = open_session(cluster, workers=2)
    assert cluster.clients.barrier(first.session, first.generation) is None
    cluster.clients.close(second.session)
    released = cluster.clients.barrier(first.session, first.generation)
    assert released > first.generation
    assert cluster.clients.barrier(first.session, first.generation) == released


def test_a_rank_can_be_taken_over_once_its_stream_has_broken(cluster):
    old = open_session(cluster, workers=2, rank=1)
    cluster.clients.attach(old.session, 0)
    with pytest.raises(InvalidArgumentError, match="is taken"):
        open_session(cluster, workers=2, rank=1)
    cluster.clients.detach(old.session, 0)
    assert open_session(cluster, workers=2, rank=1).returning
    assert not cluster.clients.is_live(old.session)


def test_a_table_passes_to_the_next_group_only_when_its_own_has_ended(cluster):
    spec = pb.TableSpec(name="t", consistency="sync")
    first, second = (open_session(cluster, group=name, workers=1) for name in "xy")
    cluster.open_table(spec, first.session)
    assert cluster.open_table(spec, second.session).group == first.group
    cluster.clients.close(first.session)
    assert cluster.open_table(spec, second.session).group == second.group


def test_an_excused_rank_is_not_waited_for(cluster):
    cluster.clients.excuse("default", 1, 2)
    opened = open_session(cluster, workers=2)
    assert cluster.clients.barrier(opened.session, opened.generation) > opened.generation


@pytest.mark.parametrize(
    "options", [{"workers": 3}, {"workers": 2, "rank": 2}, {"rank": 0}, {"lease_s": float("nan")}]
)
def test_a_refused_session_changes_nothing(cluster, options):
    open_session(cluster, workers=2)
    before = cluster.view.SerializeToString()
    with pytest.raises(InvalidArgumentError):
        open_session(cluster, **options)
    assert cluster.view.SerializeToString() == before


def test_no_session_ends_while_the_scheduler_hears_no_server(cluster):
    cluster.open_table(pb.TableSpec(name="t"))
    session = open_session(cluster, lease_s=5).session
    for tenth in range(300):
        cluster.tick(tenth / 10)
    assert cluster.clients.is_live(session)
    for tenth in range(300, 420):
        cluster.servers.heartbeat("a", [], tenth / 10)
        cluster.tick(tenth / 10)
    assert not cluster.clients.is_live(session)


def test_a_retry_takes_the_rank_that_failed_and_not_one_that_finished(cluster):
    clients = cluster.clients
    finished, died, failed, _ = (open_session(cluster, workers=4) for _ in range(4))
    clients.attach(died.session, 0)
    clients.detach(died.session, 0)
    clients.close(finished.session)
    clients.close(failed.session, FAILED)
    assert (unfinished := clients.unfinished(failed.group)) == {failed.rank: FAILED}
    assert [open_session(cluster, workers=4).rank for _ in range(3)] == [
        failed.rank,
        died.rank,
        finished.rank,
    ]
    assert not unfinished
