import numpy as np
import pytest

import psrpc
from psrpc.client import ragged
from psrpc.client.driver import Driver
from psrpc.optim import Adagrad
from psrpc.protocol.client.request import SessionRequest
from psrpc.protocol.wire.operation import ASSIGN, DELETE, PULL


@pytest.fixture
def requests(monkeypatch):
    """The operations of each request sent."""
    sent, prepare = [], SessionRequest.prepare
    monkeypatch.setattr(SessionRequest, "prepare", lambda it: (sent.append(it.operations), prepare(it)))
    return sent


@pytest.mark.parametrize("consistency", ["async", "bounded", "sync"])
def test_a_large_call_keeps_each_key_in_one_request(cluster, name, requests, consistency):
    keys = np.random.default_rng(0).permutation(3000)
    lengths = keys % 2048
    values = np.repeat(keys, lengths)
    with psrpc.connect(cluster.address, rank=0, workers=1, group=name) as ps:
        table = ps.ragged_table(name, 2048, dtype="float64", consistency=consistency)
        table.assign(keys, values, lengths)
        table.push(keys, values, lengths)
        pulled, pulled_lengths = table.pull(keys)
        table.delete(np.arange(200_000))
        assert table.size() == 0
    np.testing.assert_array_equal(pulled, 2 * values)
    np.testing.assert_array_equal(pulled_lengths, lengths)
    lengths_table, spans = min(each.table for operations in requests for each in operations), []
    for operations in requests:
        with_length = [each for each in operations if each.table == lengths_table and len(each.keys)]
        in_request = np.concatenate([each.keys for each in operations])
        assert np.isin(in_request, [key for each in with_length for key in each.keys]).all()
        spans += {each.kind for each in with_length}
    assert min(spans.count(kind) for kind in (ASSIGN, PULL, DELETE)) > 2


@pytest.mark.parametrize("consistency", ["async", "sync"])
def test_a_key_that_repeats_throughout_a_large_push_steps_once(cluster, name, consistency):
    keys = np.arange(12_000) % 3
    with psrpc.connect(cluster.address, rank=0, workers=1, group=name) as ps:
        table = ps.ragged_table(name, 500, optimizer=Adagrad(lr=1), consistency=consistency)
        lengths = np.where(np.arange(len(keys)) < len(keys) - 3, 500, keys + 1)
        table.push(keys, np.ones(lengths.sum()), lengths)
        assert table.pull(range(3))[1].tolist() == [1, 2, 3]
        np.testing.assert_allclose(table.pull(range(3), [500] * 3)[0], -1)


@pytest.mark.parametrize("later_lengths", [[3, 9], [12, 70, 64], [70, 2], [0]])
def test_a_value_that_changes_during_a_pull_is_whole(ps, name, monkeypatch, later_lengths):
    table, run, left = ps.ragged_table(name, 70), Driver.run, list(later_lengths)
    table.assign([1, 2], [5] * 5 + [4] * 4, [5, 4])

    def run_then_change(driver, call):
        run(driver, call)
        if left and not call.writes:
            length = left.pop(0)
            table.assign([1], [length] * length, [length])

    monkeypatch.setattr(Driver, "run", run_then_change)
    values, lengths = table.pull([2, 1, 2])
    assert lengths[1] in later_lengths
    assert values.tolist() == np.repeat(lengths, lengths).tolist()


def test_calls_with_no_keys(ps, name):
    table = ps.ragged_table(name, 70)
    table.push([], [], [])
    table.assign([], [], [])
    table.delete([])
    assert [len(array) for array in table.pull([])] == [0, 0]


@pytest.mark.parametrize("chunk_bytes", [100, ragged.CHUNK_BYTES])
def test_random_calls_match_a_dict(ps, name, monkeypatch, chunk_bytes):
    monkeypatch.setattr(ragged, "CHUNK_BYTES", chunk_bytes)
    rng, rows, sizes = np.random.default_rng(0), np.zeros((30, 70)), np.zeros(30, int)
    table = ps.ragged_table(name, 70, dtype="int32")
    for _ in range(20):
        keys, lengths = rng.integers(0, 30, 9), rng.choice([0, 1, 8, 9, 33, 70], 9)
        table.push(keys, values := rng.integers(-9, 9, lengths.sum()), lengths)
        for key, numbers in zip(keys, np.split(values, np.cumsum(lengths)[:-1]), strict=True):
            rows[key, : len(numbers)] += numbers
            sizes[key] = len(numbers)
        table.delete([gone := rng.integers(30)])
        rows[gone] = sizes[gone] = 0
        pulled, pulled_lengths = table.pull(range(30))
        np.testing.assert_array_equal(pulled_lengths, sizes)
        np.testing.assert_array_equal(pulled, rows[np.arange(70) < sizes[:, None]])


async def test_a_sync_round_steps_once(cluster, name):
    async with (
        psrpc.aio.connect(cluster.address, rank=0, workers=2, group=name) as first,
        psrpc.aio.connect(cluster.address, rank=1, workers=2, group=name) as second,
    ):
        mine = await first.ragged_table(name, 20, optimizer=Adagrad(lr=1), consistency="sync")
        theirs = await second.ragged_table(name, 20)
        await mine.push([1, 2], np.ones(12), [2, 10])
        await theirs.push([1], np.ones(2), [2])
        values, lengths = await mine.pull([1, 2, 3])
        np.testing.assert_allclose(values, [-1] * 12)
        assert lengths.tolist() == [2, 10, 0]


def test_bad_lengths_reopening_and_dropping(ps, name):
    table = ps.ragged_table(name, 10)
    table.assign([1], np.ones(10), [10])
    for values, lengths in ((np.ones(11), [11]), (np.ones(3), [2]), ([], [-1]), ([1], [1.0]), ([1], [1, 0])):
        with pytest.raises(psrpc.InvalidArgumentError, match="lengths"):
            table.push([1], values, lengths)
    with pytest.raises(psrpc.InvalidArgumentError, match="ragged_table"):
        ps.table(name)
    assert (table.size(), table.pull([1])[0].sum()) == (1, 10)
    ps.drop_table(name)
    assert not ps.ragged_table(name, 12).pull([1], [12])[0].any()
