"""Measures the store in one process: `python tests/store/measure.py [memory speed routing custom growth]`."""

import math
import sys
import time
from statistics import median

import numpy as np
import psutil

from psrpc import optim
from psrpc.spec import TableSpec
from psrpc.store import keys
from psrpc.store.table import TableStore, prepare

SHARDS = 256
rng = np.random.default_rng(0)


def key_of(numbers):
    return keys.mix64(numbers.astype(np.uint64))


def empty(dim, optimizer=None):
    spec = TableSpec("t", dim, optimizer=optimizer or optim.SGD(0.1))
    prepare(spec)
    return TableStore(spec, SHARDS)


def fill(store, rows, batch=8192):
    """Returns the CPU seconds that each push took."""
    values, seconds = np.ones((batch, store.spec.dim), np.float32), []
    for start in range(0, rows, batch):
        new = key_of(np.arange(start, min(start + batch, rows)))
        began = time.thread_time()
        store.push(new, values[: len(new)])
        seconds.append(time.thread_time() - began)
    return seconds


def stepper(rows, dim, batch, optimizer=None, store=None):
    """A function that pulls and pushes the next of 32 random batches."""
    if store is None:
        fill(store := empty(dim, optimizer), rows, batch)
    batches = [key_of(rng.choice(rows, batch, replace=False)) for _ in range(32)]
    grads = rng.random((batch, dim), np.float32)
    out = np.empty_like(grads)

    def step(i):
        store.pull(batches[i % 32], out)
        store.push(batches[i % 32], grads)

    return step


def dense_stepper(rows, dim, batch):
    """The same work in NumPy, on rows numbered from 0, which need no index."""
    table, grads = np.ones((rows, dim), np.float32), np.ones((batch, dim), np.float32)
    batches = [rng.choice(rows, batch, replace=False) for _ in range(32)]

    def step(i):
        table[batches[i % 32]] = table.take(batches[i % 32], axis=0) - 0.1 * grads

    return step


def compare(steps, calls=32, rounds=5):
    """Print the median CPU time of each function, run in turns."""
    seconds = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            for i in range(calls):
                began = time.thread_time()
                step(i)
                seconds[name].append(time.thread_time() - began)
    for name, times in seconds.items():
        print(f"{name:58}{median(times) * 1e6:10.1f} us")


def speed():
    source, target = np.ones((32, 256, 4096), np.float32), np.ones((256, 4096), np.float32)

    def copies(i):
        np.copyto(target, source[i])
        np.copyto(source[i], target)

    one, key, value = empty(1), np.array([7], np.uint64), np.ones((1, 1), np.float32)
    compare(
        {
            "pull + push 8,192 of 1M x 16": stepper(10**6, 16, 8192),
            "  NumPy, rows numbered from 0 (x 16)": dense_stepper(10**6, 16, 8192),
            "pull + push 100,000 of 10M x 1": stepper(10**7, 1, 100_000),
            "  NumPy, rows numbered from 0 (x 1)": dense_stepper(10**7, 1, 100_000),
            "pull + push 256 of 8,192 x 4096": stepper(8192, 4096, 256),
            "two NumPy copies of 256 of 8,192 x 4096": copies,
            "push one key, 100 times": lambda _: [one.push(key, value) for _ in range(100)],
        }
    )


def memory():
    kept, process = [], psutil.Process()
    for dim, rows, tables in ((16, 10**7, 1), (1, 10**7, 1), (16, 10, 2000)):
        fill(empty(dim), 10)
        before = process.memory_info().rss
        for _ in range(tables):
            kept.append(empty(dim))
            fill(kept[-1], rows, min(rows, 8192))
        used = (process.memory_info().rss - before) / tables
        print(f"{rows:,} rows x {dim}: {used:,.0f} bytes resident, {used / rows:.1f} a row")


def growth():
    for dim, rows in ((16, 10**7), (1, 10**8)):
        seconds = fill(store := empty(dim), rows)
        print(
            f"growing to {rows:,} x {dim} by 8,192: median push {median(seconds) * 1e3:.2f} ms, "
            f"longest {max(seconds) * 1e3:.1f} ms"
        )
        if dim > 1:
            began = time.thread_time()
            store.drop(np.arange(SHARDS) < SHARDS // 4)
            print(f"dropping a quarter of its shards: {(time.thread_time() - began) * 1e3:.0f} ms")
    compare(
        {
            "pull + push 100,000 of 10M x 1": stepper(10**7, 1, 100_000),
            "pull + push 100,000 of 100M x 1": stepper(10**8, 1, 100_000, store=store),
        }
    )


@optim.custom
def own_sgd(row, grad, lr):
    for i in range(len(row)):
        row[i] -= lr * grad[i]


@optim.custom
def array_sgd(row, grad, lr):
    row -= lr * grad


@optim.custom(state={"total": "dim"})
def own_adagrad(row, grad, total, lr, eps=1e-10):
    for i in range(len(row)):
        total[i] += grad[i] * grad[i]
        row[i] -= lr * grad[i] / (math.sqrt(total[i]) + eps)


def custom():
    for rows, dim, batch in ((10**6, 16, 8192), (10**7, 1, 100_000), (2048, 4096, 256)):
        compare(
            {
                f"pull + push {batch:,} of {rows:,} x {dim}, {each.name}": stepper(rows, dim, batch, each)
                for each in (
                    kind(0.1) for kind in (optim.SGD, own_sgd, array_sgd, optim.Adagrad, own_adagrad)
                )
            }
        )


def routing():
    owners = np.arange(SHARDS, dtype=np.int32) % 4
    for count in (8192, 100_000):
        distinct = key_of(np.arange(32 * count)).reshape(32, count)
        skewed = key_of(rng.zipf(1.1, 32 * count)).reshape(32, count)
        compare(
            {
                f"unique, {count:,} distinct": lambda i, given=distinct: keys.unique(given[i]),
                f"unique, {count:,} Zipf": lambda i, given=skewed: keys.unique(given[i]),
                f"route {count:,} to 4 servers": lambda i, given=distinct: keys.route(given[i], owners, 4),
            }
        )


if __name__ == "__main__":
    for measure in (memory, speed, routing, custom, growth):
        if measure.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            measure()
