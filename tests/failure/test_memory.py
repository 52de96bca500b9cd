import numpy as np
import pytest

import psrpc
from tests.failure.tools import eventually, healed, status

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
