"""`Tables`, which serves many stores in one kernel call, against twins that take one operation at a time."""

import numpy as np
import pytest

from psrpc import init, optim
from psrpc.kernels import memory
from psrpc.kernels.keys import mix64
from psrpc.protocol.wire.columns import Columns
from psrpc.protocol.wire.operation import ASSIGN, DELETE, PULL, PUSH, Operation
from psrpc.spec import TableSpec
from psrpc.store.limited import LimitedStore
from psrpc.store.table import TableStore
from psrpc.store.tables import Tables

SHARDS = 8
KEYS = mix64(np.arange(6000, dtype=np.uint64))


@optim.custom(state={"steps": 1})
def slowing(row, grad, steps, lr):
    steps[0] += 1
    for i in range(len(row)):
        row[i] -= lr * grad[i] / steps[0]


SPECS = [
    TableSpec("inline"),
    TableSpec("odd", 3, "int32", init=init.Constant(7)),
    TableSpec("long", 5, "int64"),
    TableSpec("line", 16, optimizer=optim.SGD(0.5), init=init.Uniform()),
    TableSpec("state", 19, optimizer=optim.Adam(0.1), init=init.Normal()),
    TableSpec("double", 1, "float64", init=init.Normal()),
    TableSpec("capped", 3, optimizer=optim.SGD(0.5), max_rows=10**6),
    TableSpec("admitting", 2, init=init.Normal(), admit_after=2),
    TableSpec("plugin", 3, optimizer=slowing(0.5), init=init.Uniform()),
]


def apply(store, operation):
    if operation.kind == DELETE:
        store.delete(operation.keys)
    else:
        (store.push if operation.kind == PUSH else store.assign)(operation.keys, operation.values)


class Twins:
    def __init__(self, specs):
        self.rng = np.random.default_rng(0)
        self.batched, self.single = (
            {
                1000 - 7 * at: (LimitedStore if spec.has_limits else TableStore)(spec, SHARDS)
                for at, spec in enumerate(specs)
            }
            for _ in range(2)
        )
        self.ids, self.tables = list(self.batched), Tables(self.batched)

    def both(self, table):
        return self.batched[table], self.single[table]

    def operation(self, table, kind, keys):
        spec, values = self.single[table].spec, None
        if kind in (PUSH, ASSIGN):
            values = self.rng.integers(1, 99, (len(keys), spec.dim)).astype(spec.dtype)
        return Operation(table, kind, keys, values)

    def read(self, parts, lookup=None):
        """Returns the batch's lookup."""
        columns = Columns.of([self.operation(table, PULL, keys) for table, keys in parts])
        rows = [self.single[table].pull(keys) for table, keys in parts]
        expected = b"".join(each.tobytes() + bytes(-each.nbytes % 8) for each in rows)
        columns.lookup, out = lookup, np.full(len(expected), 255, np.uint8)
        self.tables.read(columns, out)
        assert out.tobytes() == expected
        return columns.lookup

    def write(self, parts, kinds=(PUSH,), lookup=None):
        """Returns the operations that the kernel left to their stores."""
        operations = [self.operation(table, int(self.rng.choice(kinds)), keys) for table, keys in parts]
        columns, left, position = Columns.of(operations), [], -1
        columns.lookup = lookup
        while (position := self.tables.write(columns, position + 1)) >= 0:
            left.append(operation := operations[position])
            apply(self.batched[operation.table], operation)
        for operation in operations:
            apply(self.single[operation.table], operation)
        return left

    def check(self):
        for table in self.ids:
            batched, single = ((store.size(), *map(bytes, store.export(KEYS))) for store in self.both(table))
            assert batched == single, self.single[table].spec.name


def test_a_batch_does_what_its_operations_do_one_by_one():
    twins = Twins(SPECS)
    rng = twins.rng
    for step in range(1, 61):
        known = KEYS[: 100 * step]
        tables = rng.choice(twins.ids, rng.choice([1, 4, 20])).tolist()
        parts = [(table, rng.choice(known, rng.choice([0, 1, 33, 700]))) for table in tables]
        for store in (*twins.batched.values(), *twins.single.values()):
            if store.spec.has_limits:
                store.times.advance(np.arange(SHARDS) <= step % SHARDS, 1, 1000 * step)
        lookup = twins.read(parts)
        for _ in range(2):
            twins.write(parts, (PUSH, PUSH, PUSH, PUSH, ASSIGN, DELETE), lookup if step % 3 else None)
        twins.read(parts, lookup)
    twins.check()
    assert min(store.size() for store in twins.batched.values()) > 1000


def test_only_plugins_and_admission_leave_stored_rows_to_python():
    twins = Twins(SPECS)
    parts = [(table, KEYS[:500]) for table in twins.ids]
    twins.write(parts, (ASSIGN,))
    assert [twins.single[each.table].spec.name for each in twins.write(parts)] == ["admitting", "plugin"]
    twins.check()


def test_a_batch_counts_only_its_new_keys():
    twins = Twins(SPECS)
    twins.write([(table, KEYS[:500]) for table in twins.ids], (ASSIGN,))
    for count in (500, 501, 6000):
        pushes = [twins.operation(table, PUSH, KEYS[:count]) for table in twins.ids]
        needed = sum(store.key_bytes * (count - 500) for store in twins.batched.values())
        assert twins.tables.find(Columns.of(pushes))[0] == needed


@pytest.mark.parametrize("dim", [1, 16])
def test_writes_to_one_table_ask_for_room_together_and_then_map_nothing(dim, monkeypatch):
    store, keys = TableStore(TableSpec("t", dim), 256), np.arange(300_000, dtype=np.uint64)
    tables = Tables({1: store})

    def lacks_room(*parts):
        return tables.find(Columns.of([Operation(1, PUSH, part, ones(store, part)) for part in parts]))[1]

    store.reserve(1, True)
    assert lacks_room(*np.split(keys, 100)) and not lacks_room(keys[:3000])
    store.reserve(len(keys), True)
    assert not lacks_room(*np.split(keys, 100))
    monkeypatch.setattr(memory, "_map", None)
    store.push(keys, ones(store, keys))
    assert store.size() == len(keys)


def ones(store, keys):
    return np.ones((len(keys), store.spec.dim), store.spec.dtype)


def tidy(store):
    while store.tidy():
        pass


MOST = np.arange(SHARDS) % 4 != 1
CHANGES = {
    "nothing": lambda store: None,
    "some deleted": lambda store: store.delete(KEYS[500:1500]),
    "all deleted": lambda store: store.delete(KEYS),
    "replaced": lambda store: (store.delete(KEYS[:900]), store.push(KEYS[-900:], ones(store, KEYS[-900:]))),
    "one inserted": lambda store: store.push(KEYS[3000:3001], ones(store, KEYS[:1])),
    "grown": lambda store: store.push(KEYS[3100:], ones(store, KEYS[3100:])),
    "dropped": lambda store: store.drop(MOST),
}


@pytest.fixture(params=[1, 16], ids=["inline", "pooled"])
def filled(request):
    """Two tables that are alike, down to the number of changes that each has had."""
    twins = Twins([TableSpec(name, request.param) for name in "ab"])
    twins.write([(table, KEYS[:3000]) for table in twins.ids])
    return twins


@pytest.mark.parametrize("count", [3000, 3100], ids=["stored", "some new"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_kept_lookup_is_not_trusted_after_a_change(filled, change, count):
    parts = [(table, KEYS[:count]) for table in filled.ids]
    lookup = filled.read(parts)
    for store in filled.both(filled.ids[1]):
        CHANGES[change](store)
    filled.write(parts, lookup=lookup)
    filled.check()


def test_a_kept_lookup_is_not_trusted_after_records_are_packed(filled):
    kept = KEYS[:3000][~MOST[mix64(KEYS[:3000]) % np.uint64(SHARDS)]]
    stores, parts = filled.both(filled.ids[0]), [(filled.ids[0], kept)]
    for store in stores:
        store.drop(MOST)
    lookup = filled.read(parts)
    for store in stores:
        tidy(store)
    filled.write(parts, lookup=lookup)
    filled.check()


@pytest.mark.parametrize(
    ("order", "cuts"),
    [((1, 0, 1), (100, 200)), ((0, 0, 0), (100, 200)), ((0, 1, 0), (150, 200)), ((0, 1, 0), (50, 150))],
)
def test_a_kept_lookup_is_not_used_for_other_tables_or_counts(filled, order, cuts):
    def parts(order, cuts):
        return [(filled.ids[at], keys) for at, keys in zip(order, np.split(KEYS[:300], cuts), strict=True)]

    lookup = filled.read(parts((0, 1, 0), (100, 200)))
    filled.write(parts(order, cuts), lookup=lookup)
    filled.write(parts((0, 1, 0), (100, 200)), lookup=lookup)
    filled.check()


def test_a_kept_lookup_spares_the_search(filled):
    """Given the lookup of other keys, which no server does, the push goes to their rows."""
    store, lookup = filled.batched[table := filled.ids[0]], filled.read([(filled.ids[0], KEYS[:1])])
    before = store.pull(KEYS[:2])
    filled.write([(table, KEYS[1:2])], lookup=lookup)
    assert (store.pull(KEYS[:2]) != before).all(axis=1).tolist() == [True, False]
