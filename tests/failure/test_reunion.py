"""A scheduler that was cut off hears its servers again one at a time."""

import pytest

from psrpc.protocol.cluster.membership import RESTART_GRACE_S
from psrpc.protocol.cluster.placement import layout_of
from tests.protocol.test_membership import chains, run, with_table


@pytest.fixture
def cut_off():
    cluster = with_table("abc", 2)
    before = layout_of(cluster.view)
    run(cluster, 0, 10, "")
    return cluster, before


def test_servers_heard_again_one_by_one_keep_their_shards(cut_off):
    cluster, before = cut_off
    for start_s, heard in ((10, "a"), (12, "ab"), (14, "abc")):
        run(cluster, start_s, start_s + 2, heard)
        assert chains(cluster) == {"ab", "bc", "ca"}
        assert not any(chain.since for chain in cluster.view.chains)
    assert layout_of(cluster.view) == before


def test_one_that_stays_silent_fails_over_after_the_grace(cut_off):
    cluster, _ = cut_off
    run(cluster, 10, 10 + RESTART_GRACE_S, "ab")
    assert "c" not in "".join(chains(cluster))
    assert any(chain.joining for chain in cluster.view.chains)


def test_one_that_has_gone_fails_over_at_once(cut_off):
    cluster, _ = cut_off
    run(cluster, 10, 11, "a")
    cluster.servers.detach("c", 11)
    cluster.servers.found_gone("c", 11)
    assert chains(cluster) == {"ab", "b", "a"}
