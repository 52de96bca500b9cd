import numpy as np
import pytest

import psrpc
from psrpc.optim import Adagrad


def test_random_calls_match_a_dict(ps, name):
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
