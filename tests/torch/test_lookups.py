import numpy as np
import pytest

from psrpc.kernels.lookups import collect, distinct, spread


@pytest.mark.parametrize("lists", [[[5, 9, 5, 5, 2], [], [9, 5], [7, 7]], [[1, 2], [], [2]], [[]]])
def test_each_list_gets_its_own_distinct_keys(lists):
    for ids, keys, positions in zip(
        lists, *distinct([np.uint64(ids).tobytes() for ids in lists]), strict=True
    ):
        assert keys.tolist() == list(dict.fromkeys(ids))
        assert (keys if positions is None else keys[positions]).tolist() == ids


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("dim", [1, 3, 16])
def test_collecting_sums_what_spreading_repeats(dtype, dim):
    random = np.random.default_rng(0)
    (keys,), (positions,) = distinct([random.integers(20, size=100).tobytes()])
    rows, wide = random.random((len(keys), dim)).astype(dtype), random.random((100, 2, 2 * dim)).astype(dtype)
    assert np.array_equal(spread(rows, positions), rows[positions])
    for values in (wide[:, 1, :dim], wide[::-1, 0, ::2], np.broadcast_to(wide[0, 0, 0], (100, dim))):
        np.add.at(wanted := np.zeros_like(rows), positions, values)
        assert np.array_equal(collect(values, positions, len(keys)), wanted)
