from dataclasses import replace

import numpy as np
import pytest

from psrpc.bench.drivers import keys_of
from psrpc.bench.workloads import EMBEDDING, LR, WORKLOADS, ZIPF, Driver, Load, WrongResultError

SMALL = [
    replace(w, dim=min(w.dim, 64), rows=min(w.rows, 500), batch_rows=min(w.batch_rows, 100))
    for w in [*WORKLOADS.values(), ZIPF]
]


class InMemory(Driver):
    """Applies each push once, except that the third is applied `third_push` times."""

    def __init__(self, load, third_push=1):
        super().__init__(load)
        self.weights = load.initial(np.arange(load.workload.rows))
        self.times = iter([1, 1, third_push])

    def step(self, batch):
        rows, sparse = self.load.batches[batch], self.load.workload.kind == "sparse"
        self.pulled = self.weights[rows] if sparse else self.weights
        np.add.at(self.weights, rows, next(self.times, 1) * (-LR if sparse else 1) * self.load.values)

    def result(self):
        return self.pulled


def after_steps(driver, count):
    for _ in range(count):
        driver.run(0)
    return driver


@pytest.mark.parametrize("workload", SMALL, ids=lambda w: w.name)
def test_a_correct_system_passes_the_check(workload):
    driver = after_steps(InMemory(Load(workload)), 150)
    driver.check()
    assert driver.steps == 150


@pytest.mark.parametrize("times", [0, 2], ids=["lost", "doubled"])
@pytest.mark.parametrize("workload", SMALL, ids=lambda w: w.name)
def test_one_wrong_push_fails_the_measurement(workload, times):
    driver = after_steps(InMemory(Load(workload), third_push=times), 150)
    with pytest.raises(WrongResultError, match=workload.name):
        driver.measure(0)


def test_rows_in_another_order_fail_the_check():
    driver = after_steps(InMemory(Load(SMALL[0])), 1)
    driver.pulled = driver.pulled[::-1]
    with pytest.raises(WrongResultError):
        driver.check()


def test_pushes_of_several_clients_add_up():
    load, rows = Load(SMALL[0]), np.arange(500)
    assert np.array_equal(load.expected(rows, [range(4), range(4, 300)]), load.expected(rows, [range(300)]))


def test_embedding_batches_are_distinct_unsorted_and_overlap():
    first, *others = Load(EMBEDDING).batches
    assert len(set(first)) == 8192
    assert not np.array_equal(first, np.sort(first))
    assert all(np.isin(first, other).any() for other in others)


def test_zipf_batches_repeat_rows():
    batch = Load(ZIPF.shrunk(10)).batches[0]
    assert len(batch) == 8192
    assert len(set(batch)) < 6000


def test_keys_are_distinct_and_use_all_64_bits():
    keys = keys_of(np.arange(100_000))
    assert len(set(keys.tolist())) == 100_000
    assert 0.45 < np.mean(keys >= 2**63) < 0.55
