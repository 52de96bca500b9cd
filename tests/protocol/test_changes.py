"""A view's changes, applied in order, give the view."""

import contextlib
import copy
import random

import pytest

from psrpc.errors import Error, ResourceExhaustedError
from psrpc.protocol.cluster.changes import apply
from psrpc.protocol.cluster.membership import MAX_SERVERS
from psrpc.protocol.cluster.sessions import MAX_SESSIONS
from psrpc.protocol.cluster.state import MAX_TABLES, Cluster
from psrpc.scheduler.state_file import StateFile
from psrpc.server.meter import Meter
from psrpc.transport.grpc.options import MAX_MESSAGE_BYTES
from psrpc.v1 import common_pb2 as pb
from tests.protocol.rig import TIMEOUT_S, make_cluster, member, open_session


def act(cluster, rng, now_s):
    view, clients = cluster.view, cluster.clients
    session = rng.choice([pb.Session(), *view.sessions])
    group, name = clients.group(session.group) or pb.Group(), rng.choice("tuv")
    actions = [
        *[lambda: open_session(cluster, now_s, group=name, workers=rng.choice([0, 2, 2, 3]), lease_s=30)] * 4,
        *[lambda: clients.barrier(session.id, group.generation)] * 4,
        *[lambda: cluster.open_table(pb.TableSpec(name=name, consistency="sync"), session.id)] * 2,
        lambda: clients.close(session.id),
        lambda: clients.attach(session.id, now_s) or clients.detach(session.id, now_s),
        lambda: clients.excuse(name, 1, 2),
        lambda: cluster.drop_table(name, now_s),
        lambda: cluster.set_ceilings({table.id: (1, 2) for table in view.tables if rng.random() < 0.5}),
        lambda: cluster.servers.attach(member(name, str(now_s)), now_s),
        lambda: clients.tick(now_s),
        lambda: cluster.clear("path", now_s) if rng.random() < 0.1 else cluster.end_restore(),
    ]
    with contextlib.suppress(Error):
        rng.choice(actions)()


@pytest.mark.parametrize("seed", range(10))
def test_whatever_happens_and_however_it_is_batched(seed):
    rng, cluster = random.Random(seed), make_cluster("ab", replicas=2)
    cluster.journal.take()
    mirror, meter = copy.copy(cluster.view), Meter()
    meter.set_view(mirror)
    for step in range(500):
        act(cluster, rng, step)
        if rng.random() < 0.4:
            apply(mirror, change := cluster.journal.take())
            assert mirror == cluster.view
            meter.set_view(mirror, [change])
            assert list(meter.sessions) == [session.id for session in mirror.sessions]
            assert {table.name for table in meter.tables()} == {table.spec.name for table in mirror.tables}
            if rng.random() < 0.05:
                cluster = Cluster(copy.copy(mirror), 2, TIMEOUT_S, step)


@pytest.mark.slow
def test_the_most_servers_tables_and_sessions_fit_a_message_and_change_in_a_few_bytes(tmp_path):
    cluster = make_cluster([f"{number:0200}" for number in range(MAX_SERVERS)], replicas=3, shards=4096)
    opened = [open_session(cluster, workers=MAX_SESSIONS, nonce=str(rank)) for rank in range(MAX_SESSIONS)]
    for number in range(MAX_TABLES):
        cluster.open_table(pb.TableSpec(name=f"{number:0200}", consistency="sync"), opened[0].session)
    with pytest.raises(ResourceExhaustedError):
        open_session(cluster)
    assert open_session(cluster, restorer=True).session
    assert cluster.view.ByteSize() < MAX_MESSAGE_BYTES / 4
    with contextlib.closing(StateFile(tmp_path)) as file:
        file.save(cluster.view, cluster.journal.take())
        for each in opened[:-1]:
            assert cluster.clients.barrier(each.session, each.generation) is None
            assert cluster.journal.take().ByteSize() < 32
        assert cluster.clients.barrier(opened[-1].session, opened[-1].generation)
        file.save(cluster.view, cluster.journal.take())
        assert file.load() == cluster.view
    for each in opened:
        cluster.clients.close(each.session)
    assert not cluster.view.groups and not any(table.group for table in cluster.view.tables)
