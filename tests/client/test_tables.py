"""Tables through real servers, on every lane."""

import threading
import tracemalloc

import numpy as np
import pytest

import psrpc
from psrpc.optim import SGD, Adagrad


@pytest.fixture
def ps(cluster, lane):
    with psrpc.connect(cluster.address, transport=lane) as client:
        assert {opened.name for opened in client._driver.dialer.lanes.values()} <= {lane}
        yield client


def test_keys_may_be_unsorted_repeated_and_extreme(ps, name):
    table = ps.table(name, dim=2)
    keys = np.array([2**64 - 1, 0, 2**63, 7, 0, 2**64 - 1], np.uint64)
    table.push(keys, np.arange(12).reshape(6, 2))
    assert table.pull(keys).tolist() == [[10, 12], [10, 12], [4, 5], [6, 7], [10, 12], [10, 12]]
    assert table.pull([-1, 2**63, 5]).tolist() == [[10, 12], [4, 5], [0, 0]]
    assert table.pull(np.array([-1], np.int32)).tolist() == [[10, 12]]
    assert table.size() == 4


def test_empty_calls(ps, name):
    table = ps.table(name, dim=3)
    table.push([], [])
    table.assign([], np.empty((0, 3)))
    table.delete([])
    assert (
        table.pull([]).shape == table.push_pull([], []).shape == table.pull_async([]).result().shape == (0, 3)
    )
    assert ps.pull_many({}) == {}
    assert table.size() == 0


def test_repeated_keys_step_once_however_large_the_push(ps, name):
    table = ps.table(name, dim=16, optimizer=Adagrad(lr=1))
    keys = np.tile(np.arange(130_000), 2)  # Several slabs, each of several chunks.
    table.push(keys, np.ones((len(keys), 16), np.float32))
    np.testing.assert_allclose(table.pull(keys), -1, rtol=1e-6)
    ps.drop_table(name)


def test_random_calls_match_a_dict(ps, name):
    rng, model = np.random.default_rng(0), {}
    table = ps.table(name, dim=3, dtype=np.int64)
    for _ in range(150):
        keys = rng.integers(0, 600, rng.choice([1, 5, 400]))
        values = np.asfortranarray(rng.integers(-9, 9, (len(keys), 3)))
        action = rng.choice(["push", "push_async", "push_pull", "assign", "delete"])
        pulled = table.delete(keys) if action == "delete" else getattr(table, action)(keys, values)
        for key, row in zip(keys.tolist(), values, strict=True):
            if action == "delete":
                model.pop(key, None)
            else:
                model[key] = row + (0 if action == "assign" else model.get(key, 0))
        expected = [model.get(key, np.zeros(3)) for key in keys.tolist()]
        np.testing.assert_array_equal(pulled if action == "push_pull" else table.pull(keys), expected)
    stored = {
        key: row.tolist()
        for keys, rows in table.items()
        for key, row in zip(keys.tolist(), rows, strict=True)
    }
    assert stored == {key: row.tolist() for key, row in model.items()}


@pytest.mark.parametrize("shape", [(), (5,), (1201, 1003)])
def test_tensors(ps, name, shape):
    tensor = ps.tensor(name, shape, optimizer=SGD(lr=0.5))
    values = np.random.default_rng(0).integers(-99, 99, shape[::-1]).astype(np.float32).T
    tensor.assign(values)
    out = np.empty(shape[::-1], np.float32).T
    assert tensor.push_pull(values, out=out) is out
    np.testing.assert_array_equal(out, values / 2)
    tensor.push_async(values)
    np.testing.assert_array_equal(tensor.pull_async().result(), np.zeros(shape))
    ps.drop_table(name)


def test_a_large_call_needs_little_extra_memory(ps, name):
    table = ps.table(name, dim=256)
    keys, values = np.arange(120_000), np.ones((120_000, 256), np.float32)
    tracemalloc.start()
    try:
        table.push(keys, values)
        table.push_async(keys, values).result()
        table.pull(keys, out=values)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (values == 2).all()
    assert peak < values.nbytes * 0.75
    ps.drop_table(name)


def test_many_tables_at_once(ps, name):
    first, second, tensor = ps.table(name, 2), ps.table(name + "b", dtype="int32"), ps.tensor(name + "c", 3)
    ps.push_many({first: ([1, 1], [[1, 2], [3, 4]]), second: ([9], [5]), tensor: [1, 2, 3]})
    with pytest.raises(psrpc.InvalidArgumentError, match="whole numbers"):
        ps.push_many({first: ([1], [[1, 1]]), second: ([9], [0.5])})
    pulled = ps.pull_many_async({first: [1], second: [9, 8], tensor: None}).result()
    assert [rows.tolist() for rows in pulled.values()] == [[[4, 6]], [[5], [0]], [1, 2, 3]]


@pytest.mark.parametrize("count", [1, 5000])
def test_async_calls_keep_their_order_and_their_own_copies(ps, name, count):
    table = ps.table(name, optimizer=SGD(lr=1))
    keys, values, pulls = np.arange(count), np.empty(count, np.float32), []
    for step in range(1, 61):
        keys[:], values[:] = np.arange(count), -step
        table.push_async(keys, values)
        if step % 20 == 0:
            pulls.append(table.pull_async(keys))
            table.set_lr(2)
        keys[:], values[:] = 10**9, np.nan
    assert [set(pull.result().ravel()) for pull in pulls] == [{210}, {210 + 1220}, {210 + 1220 + 2020}]


def test_threads_share_a_client(ps, name):
    table = ps.table(name, dtype="int64")

    def work():
        for _ in range(100):
            table.push([1, 2], [1, 2])
            table.push_async([2], [1])

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert table.pull([1, 2]).ravel().tolist() == [400, 1200]
