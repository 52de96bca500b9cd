"""A rewritten optimizer must do what NumPy does with the original."""

import dis
import importlib
import math

import numpy as np
import pytest

from psrpc import optim
from psrpc.spec import TableSpec
from psrpc.store.optimizers.loops import as_loops
from psrpc.store.table import TableStore

EPS = 1e-8


@optim.custom(state={"mean": "dim", "square": "dim", "step": 1})
def loops_adam(row, grad, mean, square, step, lr=0.1, beta=0.9):
    step[0] += 1
    g = grad + 0.01 * row
    mean[:] = beta * mean + (1 - beta) * g
    square += (1 - beta) * (np.square(g) - square)
    correction = math.sqrt(1 - beta ** step[0])
    row -= lr * correction * mean / (np.sqrt(square) + EPS) / step[0]


@optim.custom(state={"total": 1})
def loops_rowwise(row, grad, total, lr=0.1):
    total[0] += np.mean(grad * grad)
    size = np.max(np.abs(row))
    row -= lr * grad / np.sqrt(total[0] + size)


@optim.custom
def loops_across_elements(row, grad, lr=0.1):
    row -= lr * grad * row[0]
    row -= np.mean(row)
    row += 0.5 * row[::-1]
    backwards = row[::-1]
    row[:] = backwards + grad
    row -= np.dot(lr, grad)


@optim.custom
def loops_aliases(row, grad, lr=0.1):
    same = row
    same -= lr * grad
    lr = lr * grad
    scale = 2.0
    scale *= grad
    change = grad * 2
    change = change + scale
    row -= lr
    row += scale


@pytest.mark.parametrize(
    ("definition", "loops"),
    [(loops_adam, 2), (loops_rowwise, 1), (loops_across_elements, 0), (loops_aliases, 0)],
)
def test_only_statements_that_work_element_by_element_become_loops(definition, loops):
    function, scratch_rows, may_raise = as_loops(definition)
    assert may_raise
    assert sum(each.opname == "FOR_ITER" for each in dis.get_instructions(function)) == loops
    results = []
    for step, scratch in ((definition.function, []), (function, list(np.empty((scratch_rows, 5))))):
        rng = np.random.default_rng(0)
        row, state = (
            rng.normal(size=5),
            [np.zeros(5 if size == "dim" else size) for _, size in definition.state],
        )
        for grad in rng.normal(size=(3, 5)):
            step(row, grad, *state, *definition.defaults.values(), *scratch)
        results.append(np.concatenate([row, *state]))
    np.testing.assert_allclose(*results, rtol=1e-12)


def test_a_table_runs_the_loops_with_their_scratch_rows():
    store, keys = TableStore(TableSpec("t", 5, optimizer=loops_adam()), 1), np.arange(2, dtype=np.uint64)
    grads, rows = np.random.default_rng(0).normal(size=(2, 5)).astype(np.float32), np.zeros((2, 5))
    store.push(keys, grads)
    for row, grad in zip(rows, grads, strict=True):
        loops_adam.function(row, grad, np.zeros(5), np.zeros(5), np.zeros(1))
    np.testing.assert_allclose(store.pull(keys), rows, rtol=1e-5)


@optim.custom(state={"short": 1})
def loops_out_of_range(row, grad, short, lr=0.1):
    row += grad
    row -= short[1]


def test_a_loop_that_raises_halfway_leaves_its_row_as_it_was():
    store, keys = TableStore(TableSpec("t", 5, optimizer=loops_out_of_range()), 1), np.zeros(1, np.uint64)
    assert "IndexError" in store.push(keys, np.ones((1, 5), np.float32))
    assert not store.pull(keys).any()


def test_a_file_edited_since_its_import_is_not_read(tmp_path, monkeypatch):
    source = "import psrpc\n@psrpc.optim.custom\ndef loops_edited(row, grad, lr):\n    row {}= lr * grad\n"
    (path := tmp_path / "loops_edited.py").write_text(source.format("-"))
    monkeypatch.syspath_prepend(tmp_path)
    definition = importlib.import_module("loops_edited").loops_edited
    assert as_loops(definition)[0] is not definition.function and not as_loops(definition).may_raise
    path.write_text(source.format("+") + "\n")
    assert as_loops(definition)[0] is definition.function
