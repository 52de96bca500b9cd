import numpy as np
import pytest

from psrpc import optim
from psrpc.kernels.keys import mix64
from psrpc.protocol.wire.columns import Columns
from psrpc.protocol.wire.operation import PULL, PUSH, Operation
from psrpc.spec import TableSpec
from psrpc.store.table import TableStore
from psrpc.store.tables import Tables

SHARDS = 12
ALL = np.ones(SHARDS, np.bool_)


@pytest.mark.parametrize("dim", [1, 4])
@pytest.mark.parametrize("seed", range(3))
def test_marks_are_exactly_the_written_keys_through_growth_removal_and_packing(dim, seed):
    rng, store = np.random.default_rng(seed), TableStore(TableSpec("t", dim), SHARDS)
    store.track()
    pool, stored, marked = rng.integers(0, 2**64, 30_000, np.uint64), set(), set()
    for _ in range(120):
        keys, chosen = rng.choice(pool, rng.integers(1, 3000)), rng.random(SHARDS) < 0.3
        inside = set(pool[chosen[mix64(pool) % np.uint64(SHARDS)]].tolist())
        action = rng.choice(["push", "assign", "push", "delete", "mark", "take", "others", "drop"])
        if action in ("push", "assign"):
            getattr(store, action)(keys, np.ones((len(keys), dim), np.float32))
            stored.update(keys.tolist())
            marked.update(keys.tolist())
        elif action == "delete":
            store.delete(keys)
            stored -= set(keys.tolist())
        elif action == "mark":
            store.mark(keys)
            marked.update(keys.tolist())
        elif action == "drop":
            store.drop(chosen)
            while store.tidy():
                pass
            stored -= inside
        else:
            taken = store.take_marks(chosen, is_marked=action == "take").tolist()
            assert sorted(taken) == sorted(inside & (marked if action == "take" else stored - marked))
            marked -= inside
        marked &= stored
    assert set(store.take_marks(ALL).tolist()) == marked


def test_nothing_is_marked_until_asked_and_then_a_pulls_lookup_still_serves_its_push():
    store = TableStore(TableSpec("t", 4, optimizer=optim.SGD(lr=1)), SHARDS)
    tables, keys, rows = Tables({1: store}), np.arange(50, dtype=np.uint64), np.ones((50, 4), np.float32)
    store.assign(keys, rows)
    assert not len(store.take_marks(ALL))
    for between in (store.track, lambda: None, lambda: store.take_marks(ALL)):
        tables.read(pull := Columns.of([Operation(1, PULL, keys[:9])]), np.empty(9 * 16, np.uint8))
        between()
        push = Columns.of([Operation(1, PUSH, keys[:9], rows[:9])])
        push.lookup = pull.lookup
        assert tables.write(push, 0) == -1
        assert sorted(store.take_marks(ALL).tolist()) == list(range(9))
        store.mark(keys[:4])
