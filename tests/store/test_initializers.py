import hashlib
from statistics import NormalDist

import numpy as np
import pytest

from psrpc import init
from psrpc.errors import InvalidArgumentError
from psrpc.kernels.keys import mix64
from psrpc.spec import TableSpec
from psrpc.store.table import TableStore

KEYS = np.append(np.arange(3000, dtype=np.uint64), np.array([2**63, 2**64 - 1], np.uint64))


def drawn(initializer, name="t", dim=8, dtype="float32"):
    return TableStore(TableSpec(name, dim, dtype, init=initializer), 256).pull(KEYS)


def fractions(name, seed, dim):
    """The documented draw, which stored models rely on."""
    digest = hashlib.sha256(seed.to_bytes(8, "little") + name.encode()).digest()
    streams = mix64(mix64(KEYS) ^ np.frombuffer(digest[:8], "<u8"))
    bits = mix64(streams[:, None] + np.arange(1, dim + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15))
    return ((bits >> np.uint64(12)) + 0.5) / 2**52


def test_uniform_is_the_documented_function():
    expected = -1 + 4 * fractions("users", 2**64 - 1, 8)
    assert np.array_equal(drawn(init.Uniform(-1, 3, seed=2**64 - 1), "users"), expected.astype(np.float32))


def test_normal_is_the_quantile_of_the_same_draw():
    expected = np.vectorize(NormalDist(2, 3).inv_cdf)(fractions("t", 0, 8))
    np.testing.assert_allclose(drawn(init.Normal(3, mean=2), dtype="float64"), expected, rtol=0, atol=3e-8)


def test_normal_keeps_its_bits():
    assert (
        hashlib.sha256(drawn(init.Normal(), dtype="float64").tobytes()).hexdigest()[:16] == "5e7a808aa9c9efca"
    )


def test_draws_are_evenly_spread_and_independent():
    tables = [drawn(init.Uniform()), drawn(init.Uniform(seed=1)), drawn(init.Uniform(), "u")]
    columns = np.hstack([*tables, np.roll(tables[0], 1, axis=0)])
    assert np.abs(np.corrcoef(columns.T) - np.eye(32)).max() < 4.5 / len(KEYS) ** 0.5
    ordered = np.sort(tables[0], axis=None)
    assert np.abs(ordered - np.linspace(0, 1, len(ordered))).max() < 1.95 / len(ordered) ** 0.5


@pytest.mark.parametrize("initializer", [init.Zeros(), init.Constant(-2.5), init.Uniform(), init.Normal()])
@pytest.mark.parametrize("dim", [1, 8])
def test_a_row_starts_the_same_whether_pulled_pushed_or_deleted(initializer, dim):
    expected, spec = drawn(initializer, dim=dim), TableSpec("t", dim, init=initializer)
    store = TableStore(TableSpec.from_proto(spec.to_proto()), 3)
    assert np.array_equal(store.pull(KEYS[::-1].copy()), expected[::-1]) and store.size() == 0
    twice = np.repeat(KEYS[::2], 2)
    store.push(twice, np.ones((len(twice), dim), np.float32))
    changed = expected.copy()
    changed[::2] = changed[::2] + 1 + 1
    assert np.array_equal(store.pull(KEYS), changed)
    store.delete(KEYS[1:])
    assert np.array_equal(store.pull(KEYS)[1:], expected[1:])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: init.Uniform(1, 0), "swap them"),
        (lambda: init.Normal(-1), "std must be 0 or more"),
        (lambda: init.Constant(float("inf")), "value must be a number"),
        (lambda: init.Normal(seed=-1), "seed must be"),
        (lambda: init.build("constant", {}), "needs the parameter 'value'"),
        (lambda: init.build("xavier", {}), "use one of zeros"),
        (lambda: TableSpec("t", dtype="int32", init=init.Normal()), "gives fractions"),
        (lambda: TableSpec("t", dtype="int32", init=init.Constant(2**31)), "whole number"),
    ],
)
def test_bad_parameters_are_named(make, message):
    with pytest.raises(InvalidArgumentError, match=message):
        make()
