"""Each limit in docs/api.md at its stated size, with replicas, a move and a checkpoint."""

import ctypes
import mmap
import os
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest

import psrpc
from psrpc.checkpoint.folder import Folder
from psrpc.protocol.cluster.membership import MAX_SERVERS
from psrpc.protocol.cluster.saving import Save
from psrpc.protocol.cluster.sessions import MAX_SESSIONS
from psrpc.protocol.cluster.state import MAX_TABLES
from psrpc.spec import MAX_DIM, TableSpec
from psrpc.v1.scheduler_pb2 import OpenSessionRequest
from psrpc.v1.scheduler_pb2_grpc import SchedulerStub
from tests.checkpoint.clusters import restore, save
from tests.checkpoint.wiring import Wiring
from tests.failure.tools import KEYS, ONES, counts, healed, kill, values_of
from tests.protocol.rig import Rig, push
from tests.protocol.test_moves import finish_moves

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.fixture
def cluster(tmp_path, request):
    flags = [f"--shards={getattr(request, 'param', 256)}"]
    places = {"checkpoint_dir": tmp_path / "checkpoints", "state_dir": tmp_path / "state"}
    with psrpc.LocalCluster(2, 2, scheduler_args=flags, **places) as cluster:
        yield cluster
        kill(cluster.scheduler)  # One save is enough.


def shake(cluster):
    """Move shards to a new server, fail an old one over, then save and restore."""
    cluster.add_server()
    healed(cluster)
    kill(cluster.servers["server-0"])
    healed(cluster)
    # Thousands of tables are thousands of files, and a busy disk takes minutes to sync them.
    restore(cluster, save(cluster, "all", 900), 900)


def test_the_widest_rows_the_longest_values_and_the_longest_names(cluster):
    name, keys, lengths = "n" * 200, np.arange(6), [MAX_DIM, 0, 1, MAX_DIM // 2 + 1, 9, MAX_DIM]
    rows = np.random.default_rng(0).normal(size=(len(keys), MAX_DIM))
    values = np.arange(sum(lengths), dtype=np.float32)
    with psrpc.connect(cluster.address, rank=0, workers=1, group=name) as ps:
        wide = ps.table(name, MAX_DIM, dtype="float64", optimizer=psrpc.optim.Adam(), consistency="sync")
        expected = wide.push_pull(keys, rows)
        ps.ragged_table("r" * 188, MAX_DIM).assign(keys, values, lengths)
    shake(cluster)
    with psrpc.connect(cluster.address) as ps:
        np.testing.assert_array_equal(ps.table(name).pull(keys), expected)
        pulled, pulled_lengths = ps.ragged_table("r" * 188, MAX_DIM).pull(keys)
        np.testing.assert_array_equal(pulled, values)
        assert pulled_lengths.tolist() == lengths


def test_the_largest_tensor_and_the_most_axes(cluster):
    shapes = {"large": (2**20, 2**20), "axes": (2,) * 16 + (1,) * 16}
    with psrpc.connect(cluster.address) as ps:
        ps.tensor("large", shapes["large"])  # No machine holds its rows, so only its definition travels.
        ps.tensor("axes", shapes["axes"]).push(np.ones(shapes["axes"]))
    shake(cluster)
    with psrpc.connect(cluster.address) as ps:
        with pytest.raises(psrpc.InvalidArgumentError, match="shape"):
            ps.tensor("large", (1,))
        assert (ps.tensor("axes", shapes["axes"]).pull() == 1).all()


@pytest.mark.parametrize("cluster", [4096], indirect=True)
def test_the_most_tables_on_the_most_shards(cluster):
    names, keys = [f"t{number}" for number in range(MAX_TABLES)], KEYS[:20]
    with psrpc.connect(cluster.address) as ps:
        ps.push_many({counts(ps, name): (keys, ONES[:20] * n) for n, name in enumerate(names)})
        with pytest.raises(psrpc.ResourceExhaustedError, match="at most 4096 tables"):
            ps.table("another")
    shake(cluster)
    with psrpc.connect(cluster.address) as ps:
        assert [values_of(counts(ps, name), keys) for name in names] == [{n} for n in range(MAX_TABLES)]


def test_the_most_sessions(cluster):
    with psrpc.connect(cluster.address) as ps, grpc.insecure_channel(cluster.address) as channel:
        (table := counts(ps)).push(KEYS, ONES)
        request, stub = OpenSessionRequest(lease_s=3600), SchedulerStub(channel)
        with ThreadPoolExecutor(32) as pool:
            list(pool.map(lambda _: stub.OpenSession(request, timeout=60).session, range(MAX_SESSIONS - 1)))
        with pytest.raises(psrpc.ResourceExhaustedError, match="at most 65536 sessions"):
            psrpc.connect(cluster.address)
        table.push(KEYS, ONES)
        shake(cluster)
    with psrpc.connect(cluster.address) as ps:
        assert values_of(counts(ps)) == {2}


@pytest.mark.skipif(psutil.virtual_memory().total < 16 * 2**30, reason="it needs 10 GiB of memory")
def test_the_most_keys_in_a_call(cluster):
    keys = repeated(np.arange(distinct := 2**21, dtype=np.uint64), times=2**10)
    with psrpc.connect(cluster.address) as ps:
        ps.table("t").push(keys, np.broadcast_to(np.float32(1), len(keys)))
    shake(cluster)
    with psrpc.connect(cluster.address) as ps:
        rows = ps.table("t").pull(keys)
        assert (len(rows), rows.min(), rows.max(), ps.table("t").size()) == (2**31, 2**10, 2**10, distinct)


def repeated(array, times):
    """The array many times over, in the memory of one: the same pages are mapped again and again."""
    map_fixed, libc = 0x10, ctypes.CDLL(None)
    whole = np.frombuffer(mmap.mmap(-1, array.nbytes * times, prot=mmap.PROT_READ), array.dtype)
    with os.fdopen(os.memfd_create("keys"), "wb") as file:
        array.tofile(file)
        for start in range(whole.ctypes.data, whole.ctypes.data + whole.nbytes, array.nbytes):
            place, size = ctypes.c_void_p(start), ctypes.c_size_t(array.nbytes)
            libc.mmap(
                place, size, mmap.PROT_READ, mmap.MAP_SHARED | map_fixed, file.fileno(), ctypes.c_long(0)
            )
    return whole


async def test_the_most_servers(tmp_path):
    """In one process, since no test machine holds 1,024 servers."""
    rig = Rig([f"s{number}" for number in range(MAX_SERVERS)], replicas=2, shards=4096)
    keys = list(range(50_000))
    session, table = rig.connect(TableSpec("t"))
    rig.call(session, push(table, keys))
    rig.cluster.servers.drain("s7", False, 0)
    finish_moves(rig)
    assert not rig.nodes["s7"].duties.held
    await Save(wiring := Wiring(rig, tmp_path), Folder.at(tmp_path), 60).run()
    await wiring.restore()
    session, table = rig.connect(TableSpec("t"))
    assert set(rig.rows(session, table, keys)) == {1}
