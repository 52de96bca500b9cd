"""One replica: what clients are told while the only copy is silent, and once it is gone."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import psrpc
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
def single():
    with psrpc.LocalCluster(servers=2) as cluster:
        with psrpc.connect(cluster.address) as ps:
            counts(ps)
        yield cluster


@pytest.mark.slow
def test_a_silent_server_is_named_and_the_push_settles_once(single, name):
    frozen = single.servers["server-0"]
    with psrpc.connect(single.address) as patient, psrpc.connect(single.address, timeout_s=1.5) as ps:
        counts(patient, name).push(KEYS, ONES)
        table = counts(ps, name)
        freeze(frozen)
        try:
            with pytest.raises((psrpc.DeadlineError, psrpc.UnavailableError), match="server-0") as early:
                table.push(KEYS, ONES)
            eventually(lambda: any("wait for server server-0" in text for text in status(single).problems))
            with pytest.raises(psrpc.UnavailableError, match="server-0") as late:
                table.push(KEYS, ONES)
            for error in (early.value, late.value):
                assert error.applied in ("some", "unknown")
                assert "server-1" not in str(error) and not error.pending.done()
        finally:
            wake(frozen)
        early.value.pending.result(PATIENCE_S)
        late.value.pending.result(PATIENCE_S)
        assert values_of(counts(patient, name)) == {3}


def test_lost_rows_raise_and_the_rest_go_on(single, name):
    with psrpc.connect(single.address) as ps:
        table = counts(ps, name)
        table.push(KEYS, ONES)
        kill(single.servers["server-0"])
        for call in (lambda: table.pull(KEYS), table.size):
            with pytest.raises(psrpc.DataLostError, match=r"server-0.*restore a checkpoint"):
                call()
        with pytest.raises(psrpc.DataLostError) as raised:
            table.push(KEYS, ONES)
        assert raised.value.applied == "some"
        pulls = [table.pull_async([key]) for key in range(64)]
        assert {pull.result().item() for pull in pulls if not pull.exception()} == {2}
        assert {type(pull.exception()) for pull in pulls} == {type(None), psrpc.DataLostError}
        assert status(single).problems[0].startswith("128 shards are lost with server server-0")

        for each in status(single).view.tables:  # With no table left there is nothing to lose.
            ps.drop_table(each.spec.name)
        healed(single)
        assert values_of(counts(ps)) == {0}


def test_a_server_restarted_at_its_name_and_address_is_known_to_be_empty():
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        listen = f"--listen=127.0.0.1:{reserved.getsockname()[1]}"
        with psrpc.LocalCluster(1, server_args=[listen]) as cluster, psrpc.connect(cluster.address) as ps:
            table = counts(ps)
            table.push(KEYS, ONES)
            freeze(cluster.scheduler)  # So it never sees the address unanswered.
            kill(cluster.servers["server-0"])
            pulled = table.pull_async(KEYS)
            with ThreadPoolExecutor(1) as pool:
                joined = pool.submit(cluster.add_server, "server-0")
                eventually(lambda: is_listening(reserved.getsockname()))
                wake(cluster.scheduler)
                joined.result()
            assert isinstance(pulled.exception(PATIENCE_S), psrpc.DataLostError)
            with psrpc.connect(cluster.address) as newcomer, pytest.raises(psrpc.DataLostError):
                counts(newcomer).pull(KEYS)


def is_listening(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0
