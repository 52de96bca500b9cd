import numpy as np
import pytest

from psrpc import optim
from psrpc.errors import InvalidArgumentError, ResourceExhaustedError
from psrpc.kernels import memory
from psrpc.kernels.keys import mix64
from psrpc.protocol.client.steps import Write
from psrpc.protocol.server import budget
from psrpc.protocol.wire import capacity
from psrpc.protocol.wire.operation import ASSIGN, DELETE, LOAD
from psrpc.protocol.wire.shards import to_bitmap
from psrpc.spec import TableSpec, empty_bytes, rows_bytes
from psrpc.store.layout import record_dtype
from tests.protocol.rig import Rig, push

LIMIT = 2**20
SPEC = TableSpec("t", 64)
SYNC = TableSpec("sync", 64, consistency="sync")


class Machines(Rig):
    """Each server's system refuses the mappings for which `refuses[name](size)` is true."""

    def __init__(self, monkeypatch, *arguments, **limits):
        super().__init__(*arguments)
        self.refuses, self._running, real = {}, None, memory._map
        for server in self.cluster.view.servers:
            server.max_memory_bytes = self.members[server.name].max_memory_bytes = limits.get(server.name, 0)

        def mapped(size):
            return real(2**62 if self.refuses.get(self._running, lambda _: False)(size) else size)

        monkeypatch.setattr(memory, "_map", mapped)

    def _clock_s(self, name):  # It is read just before that server runs.
        self._running = name
        return super()._clock_s(name)

    def sizes(self, table):
        return [node.replica.tables[table.id].store.size() for node in self.nodes.values()]


def fill(rig, session, table, step=100, write=push, start=0):
    """Write new keys until some are refused. Returns the error, and the first key of that call."""
    for first in range(start, start + 1000 * step, step):
        call = rig.call(session, write(table, range(first, first + step)))
        assert call in session.finished
        if call.error:
            assert isinstance(call.error, ResourceExhaustedError)
            return call.error, first
    pytest.fail("nothing was refused")


def load(table, keys):
    records = np.zeros((len(keys), table.spec.record_bytes), np.uint8)
    return Write(table.id, LOAD, np.array(keys, np.uint64), records, records.dtype)


def delete(table, keys):
    return Write(table.id, DELETE, np.array(keys, np.uint64), None, table.spec.number)


def rows_that_fit(spec, limit=LIMIT):
    return (limit - empty_bytes(spec, 16)) // rows_bytes(spec, 1)


@pytest.mark.parametrize("optimizer", [None, optim.Adam(0.1), optim.RowwiseAdagrad(0.1), optim.FTRL(0.1)])
@pytest.mark.parametrize("options", [{}, {"dtype": "float64", "max_rows": 9}])
def test_a_definition_gives_the_size_of_its_records(optimizer, options):
    spec = TableSpec("t", 3, optimizer=optimizer, **options)
    assert spec.record_bytes == record_dtype(spec).itemsize


@pytest.mark.parametrize("spec", [SPEC, TableSpec("t"), TableSpec("t", 4, optimizer=optim.Adam(0.1))])
@pytest.mark.parametrize("batches", [1, 7])
def test_a_load_fits_exactly_as_foreseen_and_pushes_never_store_more(spec, batches):
    most, rig = rows_that_fit(spec), Rig(max_memory_bytes=LIMIT)
    session, table = rig.connect(spec)
    fill(rig, session, table, most // 50)
    assert 0.8 * most < rig.nodes["a"].replica.tables[table.id].store.size() <= most
    rig.cluster.drop_table("t", 0)
    session, table = rig.connect(spec)
    for keys in np.array_split(np.arange(most), batches):
        assert rig.call(session, load(table, keys)).error is None
    assert isinstance(rig.call(session, load(table, [most])).error, ResourceExhaustedError)


def test_a_head_stops_at_the_limit_of_its_replica(monkeypatch):
    rig = Machines(monkeypatch, "ab", 2, b=LIMIT)
    session, table = rig.connect(SPEC)
    shares = capacity.shares(rig.cluster.view, [SPEC]).values()
    assert [(2 * nbytes, server.name) for nbytes, server in shares] == [
        (LIMIT - empty_bytes(SPEC, 16), "b")
    ] * 2
    for start in range(0, 10**6, 10**5):
        error, _ = fill(rig, session, table, start=start)
        assert "server b would pass its --max-memory" in str(error)
    assert all(0.9 * rows_that_fit(SPEC) < size <= rows_that_fit(SPEC) for size in rig.sizes(table))


def test_deleted_rows_make_room_in_their_own_table_only():
    rig = Rig(max_memory_bytes=LIMIT)
    session, table, other = rig.connect(SPEC, TableSpec("other", 64))
    _, stored = fill(rig, session, table)
    rig.call(session, delete(table, range(1, stored)))
    assert isinstance(rig.call(session, push(other, range(500))).error, ResourceExhaustedError)
    assert rig.call(session, push(table, range(stored, 2 * stored - 1))).error is None


def test_a_table_that_is_made_later_counts():
    rig = Rig(max_memory_bytes=LIMIT)
    session, table = rig.connect(SPEC)
    rig.call(session, push(table, [0]))
    rig.connect(*[TableSpec(f"t{at}") for at in range(LIMIT // empty_bytes(SPEC, 16))])
    assert isinstance(rig.call(session, push(table, [1])).error, ResourceExhaustedError)


def test_candidates_count():
    spec, rig = TableSpec("t", admit_after=3), Rig(max_memory_bytes=LIMIT)
    session, table = rig.connect(spec)
    _, counted = fill(rig, session, table)
    assert 0.8 * LIMIT < empty_bytes(spec, 16) + rows_bytes(spec, 0, counted) <= LIMIT


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_refused_push_to_a_sync_table_counts_as_an_empty_one(replicas):
    rig = Rig("ab", replicas, max_memory_bytes=LIMIT)
    (greedy, table), (modest, same) = (rig.connect(SYNC, workers=2) for _ in range(2))
    error = rig.call(greedy, push(table, range(7000))).error
    assert isinstance(error, ResourceExhaustedError) and error.applied == "none"
    assert rig.call(modest, push(same, [1, 2])).error is None
    assert rig.rows(greedy, table, [1, 2, 3]) == [1, 1, 0]
    assert not any(node.replica.tables[table.id].rounds.nbytes for node in rig.nodes.values())


def test_rows_that_a_round_will_store_are_set_aside_once_however_many_push_them():
    spec = TableSpec("sync", 64, optimizer=optim.Adam(0.1), consistency="sync")
    rig = Rig(max_memory_bytes=5 * LIMIT)
    workers = [rig.connect(spec, SPEC, workers=5) for _ in range(5)]
    for session, table, _ in workers[:4]:  # 1.2 MB of rows, and as much of pushes.
        assert rig.call(session, push(table, range(1500))).error is None
    session, table, other = workers[4]
    fill(rig, session, other)
    rig.call(session, push(table, []))
    tables = rig.nodes["a"].replica.tables
    assert tables[table.id].store.size() == 1500
    assert sum(each.store.nbytes for each in tables.values()) < 4 * LIMIT


def test_writes_that_a_replica_has_not_acknowledged_count(monkeypatch):
    monkeypatch.setattr(budget, "LEAST_QUEUE_BYTES", 0)
    rig = Rig("ab", 2, max_memory_bytes=LIMIT)
    session, table = rig.connect(SPEC)
    rig.call(session, push(table, range(200)))
    calls = [rig.submit(session, push(table, range(200))) for _ in range(30)]
    for _ in range(len(rig.wire)):
        rig.deliver_one()
    for node in rig.nodes.values():
        assert 0.8 < sum(entry.columns.nbytes for entry in node.outbox.requests) / (LIMIT / 2) < 1
    rig.deliver()
    assert calls[0].error is None and "wait for a sync round or a replica" in str(calls[-1].error)
    assert rig.call(session, push(table, range(200))).error is None


@pytest.mark.parametrize(
    ("rows", "value", "error"), [(5000, 1, ResourceExhaustedError), (1, np.nan, InvalidArgumentError)]
)
def test_the_parts_of_a_ragged_write_are_refused_together(rows, value, error):
    rig = Rig(max_memory_bytes=LIMIT)
    specs = TableSpec("r/from-0", 8), TableSpec("r/from-8", 64, optimizer=optim.SGD(1))
    session, *tables = rig.connect(*specs, TableSpec("r", dtype="int32", max_length=72))
    steps = [push(table, range(rows), value if table is tables[1] else 1) for table in tables]
    steps[-1].kind = ASSIGN
    refused = rig.call(session, *steps).error
    assert isinstance(refused, error) and refused.applied == "none"
    assert not any(table.store.size() for table in rig.nodes["a"].replica.tables.values())


@pytest.mark.parametrize("spec", [SPEC, SYNC], ids=["async", "sync"])
@pytest.mark.parametrize("short", ["a", "c", "abc"])
def test_a_refused_mapping_refuses_new_rows_along_the_chain_until_there_is_memory(spec, short, monkeypatch):
    rig = Machines(monkeypatch, "abc", 3)
    session, table = rig.connect(spec, workers=1)
    rig.call(session, push(table, range(100)))
    rig.refuses = dict.fromkeys(short, lambda size: size != memory.HEADROOM_BYTES)
    for start in range(100, 10**6, 10**5):
        error, _ = fill(rig, session, table, 1000, start=start)
    assert f"server {short[0]} is out of memory" in str(error) or short == "abc"
    assert error.applied == "none" and len(set(rig.sizes(table))) == 1
    assert rig.call(session, push(table, range(100))).error is None
    assert rig.rows(session, table, [0, 99]) == [2, 2]
    rig.refuses = {}
    rig.call(session, push(table, range(100)))
    assert rig.call(session, push(table, range(10**7, 10**7 + 20_000))).error is None


def test_a_replica_with_no_memory_for_an_entry_waits_and_keeps_its_rows(monkeypatch):
    rig = Machines(monkeypatch, "ab", 2)
    session, table = rig.connect(SPEC)
    rig.call(session, push(table, range(100)))
    rig.refuses = {"b": lambda _: True}
    keys = np.arange(100, 50_000, dtype=np.uint64)
    keys = keys[rig.nodes["a"].replica.tables[table.id].flags(rig.nodes["a"].duties.headed)[mix64(keys) % 16]]
    calls = [rig.call(session, push(table, keys)), rig.call(session, push(table, keys[-1:]))]
    rig.wait(5)
    assert not any(call in session.finished for call in calls)
    reader, same = rig.connect(SPEC)
    assert rig.rows(reader, same, range(100)) == [1] * 100
    rig.refuses = {}
    rig.wait(1)
    assert all(call in session.finished for call in calls)
    assert len(set(rig.sizes(table))) == 1


def test_a_copy_waits_for_a_server_that_is_out_of_memory_and_writes_go_on(monkeypatch):
    rig = Machines(monkeypatch, "ab")
    session, table = rig.connect(SPEC)
    rig.call(session, push(table, range(200)))
    rig.call(session, push(table, range(200, 22_000)))
    rig.refuses = {"b": lambda size: size > memory.HEADROOM_BYTES}
    rig.cluster.servers.drain("a", False, 0)
    rig.publish()
    rig.wait(5)
    assert not rig.nodes["a"].finished_moves() and rig.sizes(table)[1] < 16_384
    assert rig.call(session, push(table, [0])) in session.finished
    rig.refuses = {}
    rig.wait(1)
    assert rig.nodes["a"].finished_moves() and rig.sizes(table)[1] == 22_000


def test_rows_pushed_to_the_limit_can_be_loaded_where_the_shards_are_grouped_otherwise():
    def make(halves):
        rig = Rig("ab", max_memory_bytes=8 * LIMIT)
        for chain, shards in zip(rig.cluster.view.chains, halves, strict=True):
            chain.shards = to_bitmap(shards)
        return rig, *rig.connect(SPEC)

    rig, session, table = make([0x00FF, 0xFF00])
    for start, step in enumerate((1000, 100, 100, 10, 10, 10, 10)):
        fill(rig, session, table, step, start=start * 10**6)
    stores = [node.replica.tables[table.id].store for node in rig.nodes.values()]
    keys = np.concatenate([store.shard_keys(shard) for store in stores for shard in range(16)])
    for halves in ([0x0F0F, 0xF0F0], [0x5555, 0xAAAA]):
        rig, session, table = make(halves)
        for some in np.array_split(keys, 20):
            assert rig.call(session, load(table, some)).error is None
