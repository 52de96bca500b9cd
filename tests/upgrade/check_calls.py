"""Clients of each version make every kind of call to servers of the other, on every lane."""

import pytest

from tests.upgrade import calls, groups
from tests.upgrade.cluster import Cluster
from tests.upgrade.versions import PRESENT, RELEASED

# The scheduler's version, the servers', the replicas, and the clients that are foreign to them.
LAYOUTS = {
    "one present server": (PRESENT, [PRESENT], 1, [RELEASED]),
    "one released server": (RELEASED, [RELEASED], 1, [PRESENT]),
    "two present servers": (PRESENT, [PRESENT, PRESENT], 1, [RELEASED]),
    "two released servers": (RELEASED, [RELEASED, RELEASED], 1, [PRESENT]),
    "a chain of both": (PRESENT, [RELEASED, PRESENT], 2, [RELEASED, PRESENT]),
}


@pytest.fixture(scope="module", params=LAYOUTS)
def layout(request):
    return LAYOUTS[request.param]


@pytest.fixture(scope="module")
def cluster(layout, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), *layout[:3]) as started:
        yield started


@pytest.mark.parametrize("kind", calls.CALLS)
def test_a_call_gives_its_exact_result(layout, cluster, clients, lane, kind, name):
    for version in layout[3]:
        clients[version].run(calls.run, kind, cluster.address, lane, f"{name}/{version}")


@pytest.mark.parametrize("ranks", [(RELEASED, PRESENT), (PRESENT, RELEASED)], ids="-".join)
def test_ranks_of_both_versions_work_as_one_group(cluster, clients, lane, ranks, name):
    for rank, version in enumerate(ranks):
        clients[version].send(groups.work, cluster.address, lane, name, rank)
    for version in ranks:
        clients[version].result()


@pytest.mark.parametrize(("client", "server"), [(RELEASED, PRESENT), (PRESENT, RELEASED)])
def test_a_full_server_refuses_only_new_rows(clients, client, server, tmp_path):
    with Cluster(tmp_path, server, [server], server_flags=["--max-memory=8MiB"]) as full:
        for lane in ("grpc", "tcp", "shm"):
            clients[client].run(calls.pass_the_memory_limit, full.address, lane)
