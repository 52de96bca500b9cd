import numpy as np
import psutil
import pytest

from psrpc import init, optim
from psrpc.kernels.keys import mix64
from psrpc.spec import TableSpec
from psrpc.store.index import buckets, index
from psrpc.store.layout import record_dtype
from psrpc.store.table import TableStore

EDGES = np.array([0, 1, 2**63 - 1, 2**63, 2**64 - 1], np.uint64)


def unmix(mixed):
    x = mixed
    for shift, factor in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1)):
        x = (x ^ x >> np.uint64(shift) ^ x >> np.uint64(2 * shift)) * np.uint64(pow(factor, -1, 2**64))
    return x


def key_pool(kind, rng, count=5000):
    numbers = np.arange(count, dtype=np.uint64)
    anything = rng.integers(0, 2**64, count, np.uint64)
    pools = {
        "random": anything,
        "small": numbers,
        "strided": numbers << np.uint64(44),
        "one shard": unmix(numbers * np.uint64(256 * 7)),
        # With the salt 0, these all start their search at a page's last bucket, and must wrap round.
        "one bucket": unmix(anything | np.uint64(buckets.PAGE_BYTES - 64)),
    }
    return np.unique(np.append(pools[kind], EDGES))


def awkward(array):
    """A read-only copy at an unaligned address, as in a received frame."""
    room = np.empty(array.nbytes + 128, np.uint8)
    start = -room.ctypes.data % 64 + (array.itemsize if len(array) % 2 else 3)
    copy = room[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    copy.flags.writeable = False
    return copy


@pytest.mark.parametrize(
    ("kind", "dtype", "dim", "shards"),
    [
        ("random", "float32", 1, 256),
        ("random", "float32", 16, 256),
        ("random", "int64", 1, 4096),
        ("small", "int32", 1, 7),
        ("small", "float64", 3, 1),
        ("strided", "int64", 5, 16),
        ("strided", "float32", 2, 7),
        ("one shard", "int32", 33, 256),
        ("one shard", "float32", 1, 7),
        ("one bucket", "float32", 1, 16),
        ("one bucket", "float64", 2, 4),
    ],
)
@pytest.mark.parametrize("seed", range(2))
def test_a_store_behaves_like_a_dict(kind, dtype, dim, shards, seed, monkeypatch):
    monkeypatch.setattr(index.secrets, "randbits", lambda _: 0 if kind == "one bucket" else seed + 12345)
    rng = np.random.default_rng([seed, dim, shards])
    spec = TableSpec("t", dim, dtype, init=init.Constant(3))
    store, model, blank = TableStore(spec, shards), {}, np.full(dim, 3, dtype)
    pool = key_pool(kind, rng)
    shard_of = dict(zip(pool.tolist(), (mix64(pool) % np.uint64(shards)).tolist(), strict=True))

    def check_pull(keys):
        expected = np.array([model.get(key, blank) for key in keys.tolist()], dtype).reshape(-1, dim)
        assert np.array_equal(store.pull(keys), expected)

    batches, most = [EDGES], 0
    for _ in range(70):
        if rng.random() < 0.6:  # Otherwise repeat recent keys, whose places the store remembers.
            batches.append(awkward(rng.choice(pool, rng.choice([0, 1, 64, 65, 700, 2500]))))
        keys = batches[-1 - rng.integers(min(len(batches), 3))]
        values = awkward(rng.integers(-99, 99, (len(keys), dim)).astype(dtype))
        match rng.choice(["push", "push", "push", "assign", "load", "delete", "pull", "export", "drop"]):
            case "push":
                missing = sum(key not in model for key in keys.tolist())
                if not missing or len(model) + missing > most:
                    assert (store.growth_bytes(keys) > 0) == (missing > 0)
                store.push(keys, values)
                for key, value in zip(keys.tolist(), values, strict=True):
                    model[key] = model.get(key, blank) + value
            case "assign":
                store.assign(keys, values)
                model.update(zip(keys.tolist(), values, strict=True))
            case "load":
                store.load(keys, awkward(values.view(np.uint8)))
                model.update(zip(keys.tolist(), values, strict=True))
            case "delete":
                store.delete(keys)
                for key in keys.tolist():
                    model.pop(key, None)
            case "export":
                found, records = store.export(keys)
                assert found.tolist() == [key for key in keys.tolist() if key in model]
                assert records.tobytes() == b"".join(model[key].tobytes() for key in found.tolist())
            case "drop":
                chosen = rng.random(shards) < rng.choice([0.05, 0.3, 0.9])
                assert store.size(chosen) == sum(chosen[shard_of[key]] for key in model)
                store.drop(chosen)
                model = {key: row for key, row in model.items() if not chosen[shard_of[key]]}
        if rng.random() < 0.5:
            store.tidy()
        most = max(most, len(model))
        check_pull(keys)
        assert store.size() == len(model)
    check_pull(pool)
    listed = [(key, shard) for shard in range(shards) for key in store.shard_keys(shard).tolist()]
    assert sorted(listed) == sorted((key, shard_of[key]) for key in model)


@pytest.mark.parametrize("dim", [1, 4])
def test_a_table_grows_shrinks_and_grows_again(dim):
    """Large enough for several mappings, and for calls too long to be remembered."""
    keys = np.arange(400_000, dtype=np.uint64)
    values = np.repeat(keys[:, None] + 1, dim, axis=1).astype(np.float32)
    store = TableStore(TableSpec("t", dim), 256)
    estimate = store.growth_bytes(keys)
    store.push(keys, values)
    full = store.nbytes
    assert 0.8 < full / estimate < 1.2 and full / len(keys) < (28 if dim == 1 else 28 + 4 * dim)

    chosen = np.arange(256) % 4 != 1
    store.abandon(chosen)
    while store.tidy():
        pass
    kept = ~chosen[mix64(keys) % np.uint64(256)]
    assert np.array_equal(store.pull(keys), values * kept[:, None])
    assert store.nbytes < 0.35 * full

    store.push(keys, values)
    assert np.array_equal(store.pull(keys), values * (1 + kept[:, None]))


@pytest.mark.parametrize("dim", [1, 16])
def test_abandoned_shards_are_freed_in_small_steps_between_writes(dim, monkeypatch):
    monkeypatch.setattr(index, "_TIDY_KEYS", 2000)
    monkeypatch.setattr(index, "_TIDY_BYTES", 2**17)
    keys, chosen = np.arange(120_000, dtype=np.uint64), np.arange(64) % 4 != 1
    values = np.repeat(keys[:, None] + 1, dim, axis=1).astype(np.float32)
    store, rng = TableStore(TableSpec("t", dim), 64), np.random.default_rng(0)
    store.push(keys, values)
    kept = np.flatnonzero(~chosen[mix64(keys) % np.uint64(64)])
    sizes = [store.nbytes]
    store.abandon(chosen)
    assert store.size() == len(kept)
    while store.tidy():
        sizes.append(store.nbytes)
        some = rng.choice(kept, 300, replace=False)
        assert np.array_equal(store.pull(keys[some]), values[some])
        if len(sizes) % 2:
            store.delete(keys[some])
            store.push(keys[some], values[some])
    assert np.array_equal(store.pull(keys[kept]), values[kept]) and store.size() == len(kept)
    assert sizes[-1] < 0.35 * sizes[0] and -np.diff(sizes[1:]).min() < 0.05 * sizes[0]


def test_a_shard_that_returns_before_it_is_freed_starts_empty_and_stays():
    store, keys = TableStore(TableSpec("t", 2), 2), np.arange(100, dtype=np.uint64)
    store.push(keys, np.ones((100, 2), np.float32))
    store.abandon(first := np.array([True, False]))
    store.drop(first)
    store.push(keys, np.ones((100, 2), np.float32))
    while store.tidy():
        pass
    assert np.array_equal(store.pull(keys)[:, 0], 1 + mix64(keys) % np.uint64(2))


def test_rows_that_replace_deleted_ones_count_as_no_growth():
    store, keys = TableStore(TableSpec("t", 2), 4), np.arange(200, dtype=np.uint64)
    store.push(keys[:100], np.ones((100, 2), np.float32))
    store.delete(keys[:40])
    assert store.growth_bytes(keys[100:140]) == 0 < store.growth_bytes(keys[100:141])


def test_deleted_rows_make_room_for_new_ones():
    store, values = TableStore(TableSpec("t", 16), 256), np.ones((5000, 16), np.float32)
    store.push(EDGES, values[:5])
    sizes = []
    for turn in range(1, 40):
        keys = np.arange(turn * 5000, (turn + 1) * 5000, dtype=np.uint64)
        store.push(keys, values)
        store.delete(keys)
        sizes.append(store.nbytes)
    assert sizes[-1] < 1.3 * sizes[3] and store.pull(EDGES).all()


def test_a_small_table_takes_little_memory():
    def small():
        store = TableStore(TableSpec("t", 16), 256)
        store.push(EDGES, np.ones((5, 16), np.float32))
        return store

    small()
    before = psutil.Process().memory_info().rss
    stores = [small() for _ in range(300)]
    assert (psutil.Process().memory_info().rss - before) / len(stores) < 64 * 1024


def test_exported_records_carry_the_optimizers_state():
    spec = TableSpec("t", 3, optimizer=optim.Adam(0.1), init=init.Normal())
    source, target = TableStore(spec, 256), TableStore(spec, 5)
    grads = np.random.default_rng(0).normal(size=(2, 5, 3)).astype(np.float32)
    source.push(EDGES, grads[0])
    keys, records = source.export(EDGES)
    columns = records.view(record_dtype(spec))[:, 0]
    assert np.array_equal(columns["values"], source.pull(EDGES)) and (columns["step"] == 1).all()
    target.load(keys, records)
    for store in (source, target):
        store.push(EDGES, grads[1])
    assert np.array_equal(source.export(EDGES)[1], target.export(EDGES)[1])


def test_assign_keeps_the_state_and_delete_forgets_it():
    store, ones = TableStore(TableSpec("t", optimizer=optim.SGD(1, 0.5)), 4), np.ones((5, 1), np.float32)
    store.push(EDGES, ones)
    store.assign(EDGES, 10 * ones)
    store.delete(EDGES[:2])
    store.push(EDGES, ones)
    assert store.pull(EDGES)[:, 0].tolist() == [-1, -1, 8.5, 8.5, 8.5]


def test_each_shard_has_its_rate_until_it_is_dropped():
    store, keys = TableStore(TableSpec("t", optimizer=optim.SGD(8)), 3), np.arange(200, dtype=np.uint64)
    store.rates[:] = 1, 2, 3
    store.drop(np.array([True, False, False]))
    store.push(keys, np.full((200, 1), -1, np.float32))
    assert np.array_equal(store.pull(keys)[:, 0], np.array([8, 2, 3])[mix64(keys) % np.uint64(3)])


def test_keys_rewritten_in_place_are_looked_up_again():
    store, keys = TableStore(TableSpec("t"), 4), np.arange(200, dtype=np.uint64)
    store.assign(keys, np.ones((200, 1), np.float32))
    store.pull(keys)
    keys[100] = 999
    assert store.pull(keys).sum() == 199


@pytest.mark.parametrize(
    "values", [np.ones((4, 2), "f4"), np.ones((5, 3), "f4"), np.ones((5, 2)), np.ones((5, 2), "f4", "F")]
)
def test_wrong_values_are_refused_before_anything_is_stored(values):
    store = TableStore(TableSpec("t", 2), 4)
    for call in (store.push, store.assign, store.load):
        with pytest.raises(ValueError, match="expected"):
            call(EDGES, values)
    assert store.size() == 0


def test_keys_of_another_type_are_refused():
    store = TableStore(TableSpec("t"), 4)
    for keys in (np.arange(5), np.arange(100.0)):
        with pytest.raises(TypeError):
            store.push(keys, np.ones((len(keys), 1), np.float32))
    assert store.size() == 0
