"""The store alone, with no network: plugins beside built-in optimizers, limits, and pauses. One job.

Times are CPU time, and the network would only bring each ratio nearer to 1.
"""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from statistics import median
from typing import Any

import numpy as np

from psrpc import optim
from psrpc.kernels.keys import mix64
from psrpc.spec import TableSpec
from psrpc.store import limited
from psrpc.store.limited import LimitedStore
from psrpc.store.table import TableStore

SHARDS, BATCHES = 256, 32
EMBEDDING = 10**6, 16, 8192
SHAPES = EMBEDDING, (10**7, 1, 100_000), (2048, 4096, 256)  # Rows, dim, and keys in a step.
SHRINKING_ROWS = 10**7

Step = Callable[[int], None]


@optim.custom
def loop_sgd(row, grad, lr):
    for i in range(len(row)):
        row[i] -= lr * grad[i]


@optim.custom
def array_sgd(row, grad, lr):
    row -= lr * grad


@optim.custom(state={"total": "dim"})
def loop_adagrad(row, grad, total, lr, eps=1e-10):
    for i in range(len(row)):
        total[i] += grad[i] * grad[i]
        row[i] -= lr * grad[i] / (math.sqrt(total[i]) + eps)


@optim.custom(state={"total": "dim"})
def array_adagrad(row, grad, total, lr, eps=1e-10):
    total += grad * grad
    row -= lr * grad / (np.sqrt(total) + eps)


PLUGINS = {
    "SGD": {"built in": optim.SGD, "loop": loop_sgd, "arrays": array_sgd},
    "Adagrad": {"built in": optim.Adagrad, "loop": loop_adagrad, "arrays": array_adagrad},
}


def _keys(numbers: np.ndarray) -> np.ndarray:
    return mix64(numbers.astype(np.uint64))


def _filled(spec: TableSpec, rows: int) -> Any:
    limited.prepare(spec)
    store = (LimitedStore if spec.has_limits else TableStore)(spec, SHARDS)
    for numbers in np.array_split(np.arange(rows), rows * spec.dim // 2**20 + 1):
        store.assign(_keys(numbers), np.zeros((len(numbers), spec.dim), np.float32))
    return store


def _stepper(store: TableStore, batches: list[np.ndarray]) -> Step:
    grads = np.random.default_rng(0).random((len(batches[0]), store.spec.dim), np.float32)

    def step(index: int) -> None:
        store.pull(batches[index])
        store.push(batches[index], grads)

    return step


def _batches(rows: int, count: int) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [_keys(rng.choice(rows, min(count, rows), replace=False)) for _ in range(BATCHES)]


def _cpu_ms(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.thread_time()
    result = function(*arguments)
    return (time.thread_time() - start) * 1e3, result


def _interleave(steps: dict[str, Step], rounds: int) -> dict[str, float]:
    times = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            times[name] += [_cpu_ms(step, index)[0] for index in range(BATCHES)]
    return {name: median(each) for name, each in times.items()}


def _plugins(kinds: dict[str, Any], rows: int, dim: int, count: int, rounds: int) -> dict[str, float]:
    batches = _batches(rows, count)
    stores = {name: _filled(TableSpec("t", dim, optimizer=kind(0.1)), rows) for name, kind in kinds.items()}
    timings = _interleave({name: _stepper(store, batches) for name, store in stores.items()}, rounds)
    for store in stores.values():
        np.testing.assert_allclose(store.pull(batches[0]), stores["built in"].pull(batches[0]), rtol=1e-4)
    return timings


def _streamer(store: Any, rows: int, count: int) -> Step:
    """Pushes keys never seen before, and evicts as a head does."""
    grads, every_shard = np.ones((count, store.spec.dim), np.float32), np.ones(SHARDS, np.bool_)
    first = rows

    def step(_: int) -> None:
        nonlocal first
        keys, first = _keys(np.arange(first, first + count)), first + count
        if store.spec.has_limits:
            store.times.advance(every_shard, 1, first)
        store.pull(keys)
        store.push(keys, grads)
        if store.spec.max_rows:
            store.delete(store.coldest(every_shard, store.times.at(1, first), count))
            assert store.size() == rows

    return step


def _limits(rows: int, dim: int, count: int, rounds: int) -> dict[str, dict[str, float]]:
    plain, batches = TableSpec("t", dim, optimizer=optim.SGD(0.1)), _batches(rows, count)
    options = {"none": {}, "admit_after": {"admit_after": 3}, "max_rows": {"max_rows": rows}}
    stores = {name: _filled(replace(plain, **limits), rows) for name, limits in options.items()}
    row_bytes = {name: store.nbytes / rows for name, store in stores.items()}
    stored = _interleave({name: _stepper(store, batches) for name, store in stores.items()}, rounds)
    new = _interleave({name: _streamer(store, rows, count) for name, store in stores.items()}, rounds)
    return {
        name: {"row_bytes": row_bytes[name], "stored_ms": stored[name], "new_ms": new[name]}
        for name in stores
    }


def _shrinking(rows: int) -> dict[str, float]:
    store = _filled(TableSpec("t", 16), rows)
    before, is_left = store.nbytes, True
    pauses = [_cpu_ms(store.abandon, np.arange(SHARDS) % 4 == 0)[0]]
    while is_left:
        pause, is_left = _cpu_ms(store.tidy)
        pauses.append(pause)
    return {
        "rows": rows,
        "longest_ms": max(pauses),
        "total_ms": sum(pauses),
        "freed": 1 - store.nbytes / before,
    }


def measure(rounds: int, shrink: int) -> dict[str, Any]:
    shapes = [(max(rows // shrink, 1), dim, max(count // shrink, 1)) for rows, dim, count in SHAPES]
    return {
        "plugins": {
            f"{name}, {count:,} of {rows:,} rows of {dim:,}": _plugins(kinds, rows, dim, count, rounds)
            for rows, dim, count in shapes
            for name, kinds in PLUGINS.items()
        },
        "limits": _limits(*shapes[0], rounds),
        "shrinking": _shrinking(max(SHRINKING_ROWS // shrink, 1)),
    }
