"""A replica of one version holds exactly what its head of the other version does."""

import pytest

import psrpc
from tests.failure.tools import eventually, status
from tests.security.certificates import Authority
from tests.upgrade import calls, groups
from tests.upgrade.cluster import Cluster
from tests.upgrade.remote import Remote
from tests.upgrade.rows import same
from tests.upgrade.versions import PRESENT, RELEASED


def save(cluster, name):
    """A checkpoint holds the heads' rows, with their optimizer state."""
    with psrpc.connect(cluster.address) as ps:
        return psrpc.read_checkpoint(ps.checkpoint(name))


@pytest.mark.parametrize("tls", [False, True], ids=["shm", "tls"])
@pytest.mark.parametrize(("head", "replica"), [(RELEASED, PRESENT), (PRESENT, RELEASED)])
def test_a_replica_takes_over_with_the_same_bits(head, replica, tls, tmp_path, monkeypatch):
    if tls:  # The only way to make a released server on this host replicate as it does between machines.
        authority = Authority(tmp_path / "tls")
        for variable, path in (authority.trusted | authority.issue()).items():
            monkeypatch.setenv(variable, path)
    with (
        Remote(RELEASED) as released,
        Remote(PRESENT) as present,
        Cluster(tmp_path, replica, [head, replica], replicas=2) as cluster,
    ):
        for rank, client in enumerate((released, present)):
            for kind in calls.CALLS:
                client.run(calls.run, kind, cluster.address, "auto", f"{rank}/{kind}")
        for rank, client in enumerate((released, present)):
            client.send(groups.work, cluster.address, "auto", "group", rank)
        released.result(), present.result()

        before = save(cluster, "before")
        cluster.kill("server-0")
        eventually(lambda: [server.name for server in status(cluster).servers] == ["server-1"])
        after = save(cluster, "after")

    assert after.keys() == before.keys()
    for name, table in before.items():
        print(name)
        same(after[name].keys, table.keys)
        same(after[name].values, table.values)
        assert after[name].lr == table.lr
        for column in table.state.keys() - {"idle-ns"}:  # Ages go on growing.
            same(after[name].state[column], table.state[column])
