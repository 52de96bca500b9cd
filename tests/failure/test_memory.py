import resource
import threading

import numpy as np
import psutil
import pytest

import psrpc
from psrpc.runtime import loop
from tests.failure.tools import PATIENCE_S, eventually, healed, status

LIMIT = 32 * 2**20
BLOCK = 4096
ROWS = np.ones((BLOCK, 64), np.int64)


def test_past_the_limit_new_rows_are_refused_and_old_ones_work():
    with (
        psrpc.LocalCluster(1, server_args=["--max-memory=32MiB"]) as cluster,
        psrpc.connect(cluster.address) as ps,
    ):
        table = ps.table("wide", 64, dtype="int64")
        with pytest.raises(psrpc.ResourceExhaustedError, match=r"server-0.*--max-memory") as raised:
            for start in range(0, 2 * LIMIT // ROWS[0].nbytes, BLOCK):
                table.push(refused := np.arange(start, start + BLOCK), ROWS)
        assert raised.value.applied == ("some" if table.size() > start else "none")
        assert LIMIT / 3 < start * ROWS[0].nbytes < LIMIT
        assert status(cluster, skip_rows=False).servers[0].memory_bytes < 1.05 * LIMIT
        assert not table.pull(refused + BLOCK).any()

        table.push(old := np.arange(BLOCK), ROWS)
        assert (table.pull(old) == 2).all()

        table.delete(np.arange(start // 2))
        table.assign(refused, ROWS)
        assert (table.pull(refused) == 1).all()


def test_small_pushes_are_joined_under_the_limit_and_each_is_refused_alone():
    with (
        psrpc.LocalCluster(1, server_args=["--max-memory=32MiB"]) as cluster,
        psrpc.connect(cluster.address) as ps,
    ):
        table, stored = ps.table("wide", 64, dtype="int64"), 0
        for count in 2 ** np.arange(12, -1, -1):  # Until not even one more row fits.
            with pytest.raises(psrpc.ResourceExhaustedError):
                while stored < LIMIT // ROWS[0].nbytes:
                    table.push(np.arange(stored, stored + count), ROWS[:count])
                    stored += count
        keys = [stored + at if at % 50 == 7 else at % 2 for at in range(200)]
        retired, is_held, is_issued = ps._driver.session.retired, threading.Event(), threading.Event()
        loop.call_soon(lambda: (is_held.set(), is_issued.wait(PATIENCE_S)))  # So no answer comes in between.
        assert is_held.wait(PATIENCE_S)
        pushes = [table.push_async([key], ROWS[:1]) for key in keys]
        is_issued.set()
        errors = [pushed.exception(PATIENCE_S) for pushed in pushes]
        assert ps._driver.session.retired - retired == 2
        assert [error and (type(error), error.applied) for error in errors] == [
            (psrpc.ResourceExhaustedError, "none") if key > 1 else None for key in keys
        ]
        assert table.pull([0, 1])[:, 0].tolist() == [1 + keys.count(0), 1 + keys.count(1)]
        assert table.size() == stored


def test_no_push_or_new_table_ends_a_replica_when_the_system_refuses_memory():
    with psrpc.LocalCluster(2, replicas=2) as cluster, psrpc.connect(cluster.address, workers=1) as ps:
        tables = [ps.table(mode, 64, dtype="int64", consistency=mode) for mode in ("async", "sync")]
        for table in tables:
            table.push(np.arange(BLOCK), ROWS)
        for server in cluster.servers.values():
            limit = psutil.Process(server.pid).memory_info().vms + 200 * 2**20
            resource.prlimit(server.pid, resource.RLIMIT_AS, (limit, limit))
        keys = np.arange(BLOCK, 2**19)
        for table in tables:
            with pytest.raises(psrpc.ResourceExhaustedError, match="is out of memory"):
                table.push(keys, np.broadcast_to(ROWS[0], (len(keys), 64)))
            table.push(np.arange(BLOCK), ROWS)
            assert (table.pull(np.arange(BLOCK)) == 2).all()
        for number in range(100):
            ps.table(f"empty-{number}", 64, dtype="int64")
        for table in tables:
            assert (table.pull(np.arange(BLOCK)) == 2).all()
        assert [server.poll() for server in cluster.servers.values()] == [None, None]


@pytest.mark.slow
def test_a_new_server_makes_room():
    with (
        psrpc.LocalCluster(1, server_args=["--max-memory=32MiB"]) as cluster,
        psrpc.connect(cluster.address) as ps,
    ):
        table = ps.table("wide", 64, dtype="int64")
        with pytest.raises(psrpc.ResourceExhaustedError):
            for start in range(0, 2 * LIMIT // ROWS[0].nbytes, BLOCK):
                table.push(refused := np.arange(start, start + BLOCK), ROWS)
        cluster.add_server()
        healed(cluster)
        eventually(
            lambda: max(s.memory_bytes for s in status(cluster, skip_rows=False).servers) < 0.7 * LIMIT
        )
        table.assign(refused, ROWS)
        assert table.size() == start + BLOCK
