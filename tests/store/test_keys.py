from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from psrpc.kernels import keys as k
from psrpc.kernels.columns import HEADER, put_answer
from psrpc.protocol.wire.columns import Columns
from psrpc.protocol.wire.operation import PULL, Operation

DTYPES = ["float32", "float64", "int32", "int64"]
MASK = 2**64 - 1


def mix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
    return x ^ x >> 31


def some_keys(seed, count):
    """Read-only keys with repeats, at an address that is not a multiple of 64."""
    rng = np.random.default_rng(seed)
    pool = np.append(rng.integers(0, 2**64, count // 2, np.uint64), np.array([0, 2**63, MASK], np.uint64))
    keys = rng.choice(pool, count + 1)[1:]
    keys.flags.writeable = False
    return keys


def route(keys, owners, count):
    """The positions of each owner's keys. The owner `count` stands for none."""
    selections = Columns.of([Operation(1, PULL, keys)]).route(owners.astype(np.int32), count)
    return [selection.cast("I")[1:].tolist() for selection in selections]


def test_mix64_gives_splitmix64s_published_outputs_for_seed_0():
    states = np.array([0x9E3779B97F4A7C15 * i & MASK for i in range(4)], np.uint64)
    assert k.mix64(states).tolist() == [0, 0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]


@pytest.mark.parametrize("count", [0, 1, 2, 17, 3000])
@pytest.mark.parametrize("shards", [1, 7, 256])
def test_routing_follows_the_documented_hash(count, shards):
    keys = some_keys(count, count)
    shard_of = [mix(key) % shards for key in keys.tolist()]
    for owners in (np.arange(shards) % 4, np.arange(shards) % 3, np.full(shards, 1), np.full(shards, 3)):
        expected = [[i for i, shard in enumerate(shard_of) if owners[shard] == owner] for owner in range(3)]
        assert route(keys, owners, 3) == expected


@pytest.mark.parametrize("stride", [1, 256, 2**32, 2**48])
def test_small_and_strided_keys_spread_evenly(stride):
    keys = np.arange(40_000, dtype=np.uint64) * np.uint64(stride)
    assert all(abs(len(positions) - 10_000) < 400 for positions in route(keys, np.arange(256) % 4, 4))


def test_partition_keeps_equal_keys_together_and_in_order():
    keys = some_keys(0, 20_000)
    order, bounds = k.partition(keys, 4)
    parts = np.split(order, bounds[1:-1])
    assert sorted(order) == list(range(len(keys)))
    assert sum(len(set(keys[part])) for part in parts) == len(set(keys))
    for part in parts:
        assert 4500 < len(part) < 5500 and (np.diff(part.astype(int)) > 0).all()
        assert len(set(k.mix64(keys[part]) % 16)) == 16


@pytest.mark.parametrize("count", [20, 65, 5000])
def test_unique_lists_keys_in_the_order_first_seen(count):
    keys = some_keys(count, count)
    distinct, inverse = k.unique(keys)
    k.unique(some_keys(1, count))  # Its results must not share the scratch memory.
    assert distinct.tolist() == list(dict.fromkeys(keys.tolist()))
    assert np.array_equal(distinct[inverse], keys)
    for without_repeats in (distinct, distinct[:1], distinct[:0]):
        same, inverse = k.unique(without_repeats)
        assert same is without_repeats and inverse is None


def test_threads_do_not_share_scratch_memory():
    def works(seed):
        keys = some_keys(seed, 50_000)
        return all(np.array_equal(np.take(*k.unique(keys)), keys) for _ in range(5))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(works, range(4)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dim", [1, 19])
def test_add_rows_sums_in_order(dtype, dim):
    rng = np.random.default_rng(dim)
    values = (rng.normal(size=(500, dim)) * 1000).astype(dtype)
    index = rng.integers(0, 20, 500)
    out, expected = np.zeros((2, 20, dim), dtype)
    k.add_rows(out, index, values)
    np.add.at(expected, index, values)
    assert np.array_equal(out, expected)


def test_rows_of_every_size_move_whole():
    rng = np.random.default_rng(0)
    for size in [*range(1, 140), 1000]:
        rows, index = rng.integers(0, 256, (50, size), np.uint8), rng.permutation(50)[:40]
        assert np.array_equal(k.take_rows(rows, index), rows[index])
        out, header = np.zeros_like(rows), HEADER.pack(1, PULL, 0, 50, size, 0, 0)
        put_answer.run(header, np.array([40, *index], np.uint32), rows[:40], out)
        assert np.array_equal(out[index], rows[:40]) and not np.delete(out, index, 0).any()


@pytest.mark.parametrize("bad", [-1, 3, 2**32])
def test_an_index_out_of_range_changes_nothing(bad):
    out, rows, index = np.zeros((3, 2), np.float32), np.ones((2, 2), np.float32), np.array([0, bad])
    for call in (k.add_rows, lambda out, index, _: k.take_rows(out, index)):
        with pytest.raises(IndexError):
            call(out, index, rows)
    assert not out.any()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_all_finite_sees_one_bad_number_anywhere(dtype):
    values = np.full((37, 2), np.finfo(dtype).max, dtype)
    assert k.all_finite.run(values, values.itemsize)
    for position in range(values.size):
        spoiled = values.copy()
        spoiled.flat[position] = (np.nan, np.inf, -np.inf)[position % 3]
        assert not k.all_finite.run(spoiled, values.itemsize)


@pytest.mark.parametrize("size", [2**14 - 1, 2**14, 2**14 + 63, 2**14 + 255, 2**18 + 1, 2**18 + 321])
def test_long_copies_move_every_byte_and_no_other(size):
    source, target = (
        np.random.default_rng(size).integers(1, 256, (2, size), np.uint8),
        np.zeros(size + 2, np.uint8),
    )
    assert (k.take_rows(source, np.array([1, 0])) == source[::-1]).all()
    assert k.copy_into.run(target, 1, source[0]) == size + 1
    for offset in (-1, 3):
        with pytest.raises(ValueError, match="does not fit"):
            k.copy_into.run(target, offset, source[1])
    assert target.tolist() == [0, *source[0], 0]
