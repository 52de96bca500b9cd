"""admit_after, expire_after_s and max_rows, with the test in charge of messages and time."""

import numpy as np
import pytest

from psrpc import init, optim
from psrpc.errors import InvalidArgumentError
from psrpc.kernels.keys import mix64
from psrpc.protocol.client.coalesce import Coalesced
from psrpc.protocol.client.steps import Write
from psrpc.protocol.server import eviction, move
from psrpc.protocol.server.node import Node
from psrpc.protocol.wire.operation import ASSIGN, DELETE
from psrpc.protocol.wire.resend import ResendPolicy
from psrpc.protocol.wire.shards import to_bitmap
from psrpc.spec import TableSpec
from psrpc.store import ages
from psrpc.store.table import TableStore
from tests.protocol.rig import Rig, member, push

KEYS = list(range(100))


def stored(rig, table, name="a", which=-1):
    store = rig.nodes[name].replica.tables[table.id].stores()[which]
    return sorted(key for shard in range(rig.cluster.view.shards) for key in store.shard_keys(shard).tolist())


def candidates(rig, table, name="a"):
    return stored(rig, table, name, 0)


def edit(table, kind, keys):
    values = np.full((len(keys), 1), 9, np.float32) if kind == ASSIGN else None
    return Write(table.id, kind, np.array(keys, np.uint64), values, np.dtype(np.float32))


def kill(rig, name):
    del rig.nodes[name]
    rig.cluster.servers.detach(name, 0)
    rig.cluster.servers.found_gone(name, 0)
    rig.publish()
    for other, node in rig.nodes.items():  # Some chains pause, to be put in another order.
        rig.cluster.servers.heartbeat(other, node.finished_moves(), 0)
    rig.publish()


def test_a_key_is_stored_at_its_nth_push_and_the_earlier_ones_are_discarded():
    rig = Rig("ab", replicas=2)
    session, table = rig.connect(TableSpec("t", init=init.Constant(0.5), admit_after=3))
    for value in (1, 10):
        rig.call(session, push(table, KEYS, value))
    assert set(rig.rows(session, table, KEYS)) == {0.5} and stored(rig, table) == []
    rig.call(session, push(table, [1, 2, 500], 100))
    rig.call(session, push(table, [1], 1000))
    assert rig.rows(session, table, [1, 2, 3, 500]) == [1100.5, 100.5, 0.5, 0.5]
    for name in "ab":
        assert stored(rig, table, name) == [1, 2]
        assert candidates(rig, table, name) == [0, *KEYS[3:], 500]


def test_pushes_that_the_client_joined_count_one_by_one():
    rig = Rig()
    session, table = rig.connect(TableSpec("t", admit_after=3))
    pushes = [(table, push(table, keys), object()) for keys in ([1, 2], [1], [1, 2], [1])]
    session.submit(Coalesced(pushes), 0)
    rig.deliver()
    assert rig.rows(session, table, [1, 2]) == [2, 0] and candidates(rig, table) == [2]


def test_an_assign_admits_at_once_and_a_delete_forgets_the_count():
    rig = Rig()
    session, table = rig.connect(TableSpec("t", admit_after=2))
    rig.call(session, push(table, [1, 2]), edit(table, ASSIGN, [1]), edit(table, DELETE, [2]))
    rig.call(session, push(table, [1, 2]))
    assert rig.rows(session, table, [1, 2]) == [10, 0] and candidates(rig, table) == [2]


def test_a_sync_round_counts_as_one_push():
    rig, spec = Rig("ab", replicas=2), TableSpec("t", consistency="sync", admit_after=2, max_rows=60)
    workers = [rig.connect(spec, workers=2) for _ in range(2)]
    for expected in (set(), {2}):
        for session, table in workers:
            rig.call(session, push(table, KEYS))
        assert set(rig.rows(session, table, KEYS)) - {0} == expected
    assert len(stored(rig, table)) == 60 and stored(rig, table) == stored(rig, table, "b")


def test_the_candidates_are_bounded_and_the_coldest_is_forgotten(monkeypatch):
    monkeypatch.setattr(eviction, "LEAST_CANDIDATES", 10)
    rig = Rig()
    session, table = rig.connect(TableSpec("t", admit_after=2))
    for key in KEYS:
        rig.call(session, push(table, [key]))
    assert candidates(rig, table) == KEYS[-10:]
    rig.call(session, edit(table, ASSIGN, range(1000, 1030)), push(table, range(2000, 2100)))
    assert len(candidates(rig, table)) == 30


def test_a_row_expires_soon_after_its_time_and_never_before():
    rig = Rig("ab", replicas=2)
    session, table = rig.connect(TableSpec("t", expire_after_s=80, admit_after=2))
    rig.call(session, push(table, KEYS), push(table, KEYS[:50]))
    rig.wait(45)
    rig.call(session, push(table, [1]), edit(table, ASSIGN, [2]))
    rig.rows(session, table, KEYS)
    rig.wait(34.9)
    assert stored(rig, table) == KEYS[:50] and candidates(rig, table) == KEYS[50:]
    rig.wait(10.2)
    for name in "ab":
        assert stored(rig, table, name) == [1, 2] and candidates(rig, table, name) == []
    rig.wait(45)
    assert stored(rig, table) == []


def test_a_large_table_expires_in_small_steps_within_the_same_time(monkeypatch):
    monkeypatch.setattr(ages, "SWEEP_PAGES", 2)
    rig = Rig()
    session, table = rig.connect(TableSpec("t", expire_after_s=8))
    rig.call(session, push(table, range(30_000)))
    store, sizes = rig.nodes["a"].replica.tables[table.id].store, []
    rig.wait(7.99)
    for _ in range(110):
        sizes.append(store.size())
        rig.wait(0.01)
    assert sizes[0] == 30_000 and sizes[-1] == 0 and -np.diff(sizes).min() < 2000


@pytest.mark.parametrize("offset_s", [-1e6, 1e6])
def test_a_new_head_goes_on_from_the_old_ones_time_whatever_its_own_clock_says(offset_s):
    rig = Rig("ab", replicas=2)
    rig.clock_offsets_s = {"a": 2e6, "b": 2e6 + offset_s}
    session, table = rig.connect(TableSpec("t", expire_after_s=80))
    rig.call(session, push(table, KEYS))
    rig.wait(55)
    kill(rig, "a")
    rig.wait(24.9)
    assert stored(rig, table, "b") == KEYS
    rig.wait(20.2)
    assert stored(rig, table, "b") == []


def test_expiry_does_not_pile_up_behind_a_replica_that_is_silent():
    rig = Rig("ab", replicas=2)
    session, table = rig.connect(TableSpec("t", expire_after_s=1000))
    rig.call(session, push(table, KEYS))
    for now_s in range(0, 500, 5):
        rig.nodes["a"].tick(now_s)
    assert len(rig.nodes["a"].outbox.requests) == 1


def test_the_rows_written_longest_ago_are_evicted_with_their_state():
    rig = Rig()
    session, table = rig.connect(TableSpec("t", optimizer=optim.SGD(1, momentum=0.5), max_rows=100))
    for key in [*KEYS, 0, 1]:
        rig.call(session, push(table, [key]))
    rig.rows(session, table, [2, 3])
    rig.call(session, push(table, [100, 101, 102]))
    assert stored(rig, table) == [0, 1, *range(5, 103)]
    rig.call(session, push(table, [0, 2]))
    assert rig.rows(session, table, [0, 2]) == [-4.25, -1]


def test_a_stream_of_new_keys_leaves_the_warm_rows_and_takes_no_more_memory():
    rig = Rig()
    session, table = rig.connect(TableSpec("t", max_rows=40_000))
    store, warm, sizes = rig.nodes["a"].replica.tables[table.id].store, range(1000), []
    for turn in range(1, 200):
        rig.call(session, push(table, range(turn * 2000, (turn + 1) * 2000)))
        if turn % 10 == 0:
            rig.call(session, push(table, warm))
        sizes.append(store.nbytes)
        assert store.size() <= 40_000
    assert set(rig.rows(session, table, warm)) == {19} and store.size() == 40_000
    assert set(range(200 * 2000 - 28_000, 200 * 2000)) <= set(stored(rig, table))
    assert sizes[-1] < 1.15 * sizes[50]


@pytest.mark.parametrize("limit", [1, 5, 100])
def test_the_heads_shares_add_up_to_the_limit_and_a_failover_keeps_it(limit):
    rig = Rig("abc", replicas=3)
    session, table = rig.connect(TableSpec("t", max_rows=limit))
    rig.call(session, push(table, range(1000)))
    kept = stored(rig, table)
    assert len(kept) == limit and stored(rig, table, "b") == stored(rig, table, "c") == kept
    kill(rig, "a")
    rig.call(session, push(table, range(1000, 2000)))
    kept = stored(rig, table, "b")
    assert len(kept) == limit and min(kept) >= 1000 and stored(rig, table, "c") == kept


def test_shards_that_pause_lose_no_rows_and_still_count_toward_the_limit():
    rig = Rig("a")
    session, table = rig.connect(TableSpec("t", max_rows=100))
    rig.call(session, push(table, KEYS))
    node, odd = rig.nodes["a"], 0xAAAA
    frozen = [key for key in KEYS if mix64(np.array([key], np.uint64))[0] % 2]
    rig.cluster.view.chains[0].shards = to_bitmap(odd >> 1)
    rig.cluster.view.chains.add(shards=to_bitmap(odd), servers=[node.duties.member], paused=True)
    rig.cluster.servers._new_epoch()
    rig.publish()
    rig.wait(1)
    assert stored(rig, table) == KEYS
    new = [key for key in range(1000, 1300) if not mix64(np.array([key], np.uint64))[0] % 2]
    rig.call(session, push(table, new), shards=odd >> 1)
    assert len(kept := stored(rig, table)) == 100 and [key for key in kept if key < 1000] == frozen


def test_a_copy_made_amid_admissions_and_evictions_equals_its_source(monkeypatch):
    monkeypatch.setattr(move, "PIECE_BYTES", 100)
    rig, rng = Rig("a", replicas=2), np.random.default_rng(0)
    session, table = rig.connect(TableSpec("t", admit_after=3, max_rows=150))
    for _ in range(20):
        rig.call(session, push(table, rng.choice(600, 60, replace=False)))
    rig.nodes["b"] = Node(member("b"), ResendPolicy())
    rig.cluster.servers.attach(member("b"), 0)
    rig.publish()
    source, writes = rig.nodes["a"], 0
    while len(source.finished_moves()) < sum(bool(chain.since) for chain in source.view.chains):
        source.advance_moves(0)
        rig.call(session, push(table, rng.choice(600, 10, replace=False)))
        writes += 1
    keys = np.arange(600, dtype=np.uint64)
    copies = [
        [array.tobytes() for store in node.replica.tables[table.id].stores() for array in store.export(keys)]
        for node in rig.nodes.values()
    ]
    assert copies[0] == copies[1] and writes > 20 and len(stored(rig, table, "b")) == 150


def test_shards_that_have_left_are_freed_by_the_timer():
    rig = Rig("ab", replicas=2)
    session, table = rig.connect(TableSpec("t", 16))
    rig.call(session, push(table, range(20_000)))
    store = rig.nodes["a"].replica.tables[table.id].store
    rig.cluster.servers.drain("a", False, 0)
    rig.publish()
    assert store.size() == 0 and store.nbytes > 10**6
    rig.wait(1)
    assert store.nbytes < 10**5


def test_a_table_with_no_limits_has_no_times_and_no_timer():
    rig = Rig()
    session, table = rig.connect(TableSpec("t"))
    rig.call(session, push(table, KEYS))
    store = rig.nodes["a"].replica.tables[table.id].store
    assert (type(store), store.record_bytes, rig.nodes["a"].tick(0)) == (TableStore, 4, np.inf)


def test_an_optimizer_does_not_take_the_time_for_its_state():
    rig, adam = Rig(), optim.Adam(0.1)
    session, *tables = rig.connect(TableSpec("t", optimizer=adam), TableSpec("u", optimizer=adam, max_rows=9))
    for value in (1, -3, 2):
        rig.wait(1)
        rig.call(session, *[push(table, [1], value) for table in tables])
    assert rig.rows(session, tables[0], [1]) == rig.rows(session, tables[1], [1])


@pytest.mark.parametrize(
    "options",
    [
        {"admit_after": 0},
        {"admit_after": 256},
        {"max_rows": 0},
        {"max_rows": 1e6},
        {"expire_after_s": 0},
        {"expire_after_s": True},
        {"expire_after_s": np.nan},
        {"expire_after_s": "1h"},
        {"max_rows": 5, "shape": (1,)},
        {"max_rows": 5, "max_length": 3},
    ],
)
def test_a_wrong_limit_is_refused_by_name(options):
    with pytest.raises(InvalidArgumentError, match=next(iter(options))):
        TableSpec("t", **options)
