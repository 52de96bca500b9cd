"""A client is dead when its process is, and not when it is only busy."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import psrpc
from tests.failure.tools import KEYS, ONES, PATIENCE_S, counts, freeze, kill, python, values_of, wake

# It takes rank 1 in each group named, pushes once to that group's table, and then runs its input.
WORKER = """
import ctypes, sys, numpy as np, psrpc
address, *groups = sys.argv[1:]
tables = [psrpc.connect(address, rank=1, workers=2, group=group).table(group) for group in groups]
def push():
    for table in tables:
        table.push(np.arange(2000), np.full(2000, 100))
push()
print("pushed", flush=True)
for line in sys.stdin:
    try:
        exec(line)
        print("done", flush=True)
    except psrpc.Error as error:
        print(type(error).__name__, error, flush=True)
"""
MODES = {
    "sync": {"consistency": "sync"},
    "bounded": {"consistency": "bounded", "max_staleness": 1},
    "barrier": {},
}


@pytest.fixture
def groups(cluster, name):
    """By mode, rank 0's client and table; and the process of rank 1."""
    with contextlib.ExitStack() as stack:
        clients = {
            mode: stack.enter_context(psrpc.connect(cluster.address, rank=0, workers=2, group=name + mode))
            for mode in MODES
        }
        tables = {mode: counts(ps, name + mode, **MODES[mode]) for mode, ps in clients.items()}
        worker = stack.enter_context(python("-c", WORKER, cluster.address, *(name + mode for mode in MODES)))
        assert worker.stdout.readline() == "pushed\n"
        yield clients, tables, worker


def run_ahead(pool, clients, tables):
    """Three waits for rank 1."""
    for table in tables.values():
        for _ in range(3):
            table.push(KEYS, ONES)
    return [
        tables["sync"].pull_async(KEYS),
        tables["bounded"].pull_async(KEYS),
        pool.submit(clients["barrier"].barrier),
    ]


def tell(worker, line):
    print(line, file=worker.stdin, flush=True)
    return worker.stdout.readline().strip()


def test_a_killed_worker_is_left_behind_and_may_return(cluster, name, groups):
    clients, tables, worker = groups
    with ThreadPoolExecutor() as pool:
        waits = run_ahead(pool, clients, tables)
        assert tell(worker, "pass") == "done" and not any(wait.done() for wait in waits)
        kill(worker)
        for wait in waits:
            wait.result(PATIENCE_S)
        for mode, table in tables.items():
            assert values_of(table) == {103}
            with psrpc.connect(cluster.address, rank=1, workers=2, group=name + mode) as ps:
                returned = ps.table(name + mode)
                barrier = pool.submit(clients[mode].barrier)
                returned.push(KEYS, 100 * ONES)
                assert not barrier.done()
                ps.barrier()
                barrier.result(PATIENCE_S)
                table.push(KEYS, ONES)
                returned.push(KEYS, 100 * ONES)
                assert values_of(returned) == values_of(table) == {304}


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [4, 75])
def test_a_worker_that_holds_the_gil_is_not_dead(groups, seconds):
    """4 s is past a worker's lease; 75 s is past every other timeout too."""
    _, tables, worker = groups
    assert tell(worker, f"ctypes.PyDLL(None).sleep({seconds}); push()") == "done"
    for table in tables.values():
        table.push(KEYS, ONES)
        table.push(KEYS, ONES)
        assert values_of(table) == {202}


@pytest.mark.slow
def test_a_frozen_worker_is_left_behind_and_told_so(groups):
    clients, tables, worker = groups
    freeze(worker)
    with ThreadPoolExecutor() as pool:
        for wait in run_ahead(pool, clients, tables):
            wait.result(PATIENCE_S)
    wake(worker)
    answer = tell(worker, "push()")
    assert "session" in answer and "connect again" in answer
    assert values_of(tables["sync"]) == {103}
