"""Workers that never stop pushing, and check every pull against the exact sum of their pushes."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import psrpc
from tests.upgrade.rows import TIMEOUT_S, make_keys, make_rows, same

LANES = "grpc", "tcp", "shm"
WORKERS = 2 * len(LANES)
KEYS = make_keys(4000)
"""Enough that each of three servers is asked to keep the keys of a pull."""
WEIGHTS = make_rows(KEYS, 1, "int64")
"""What a step adds to the worker's own column."""
FEW = 240
STOP_KEY = make_keys(1, len(KEYS))
ADMIT_AFTER = 3
MAX_ROWS = 512

_workers = []
_progress = threading.Condition()


def open_tables(ps):
    ledger = {"dim": WORKERS, "dtype": "int64"}
    return {
        "blocking": ps.table("blocking", **ledger),
        "pipelined": ps.table("pipelined", **ledger),
        "sync": ps.table("sync", consistency="sync", **ledger),
        "admitting": ps.table("admitting", dtype="int64", admit_after=ADMIT_AFTER),
        "evicting": ps.table("evicting", dtype="int64", max_rows=MAX_ROWS),
    }


def own_keys(rank, step):
    return make_keys(8, 8 * (step * WORKERS + rank))


class Worker:
    def __init__(self, address, lane, rank):
        self.steps = 0
        self.should_stop = False
        self._rank = rank
        self._mine = WEIGHTS * (np.arange(WORKERS) == rank)
        self.done = ThreadPoolExecutor(1).submit(self._work, address, lane)
        self.done.add_done_callback(_announce)

    def _work(self, address, lane):
        with psrpc.connect(
            address, rank=self._rank, workers=WORKERS, transport=lane, timeout_s=TIMEOUT_S
        ) as ps:
            tables = open_tables(ps)
            for step in itertools.count(1):
                is_last = self._step(ps, step, **tables)
                self.steps = step
                _announce()
                if is_last:
                    return

    def _step(self, ps, step, blocking, pipelined, sync, admitting, evicting):
        rank, mine = self._rank, self._mine
        same(blocking.pull(KEYS)[:, rank], (step - 1) * WEIGHTS[:, 0])
        blocking.push(KEYS, mine)
        for at in range(0, FEW, 12):
            pipelined.push_async(KEYS[at : at + 12], mine[at : at + 12])
        # Each key is pushed in four steps in a row, so its count of pushes must survive moves and failovers.
        waiting = np.concatenate([own_keys(rank, step + ahead) for ahead in range(ADMIT_AFTER + 1)])
        fresh, synced = own_keys(rank, step), np.concatenate([STOP_KEY, KEYS[:FEW]])
        # The vote to stop goes through the sync table, so that all workers stop after the same round.
        vote = np.full((1, WORKERS), int(self.should_stop))
        ps.push_many(
            {
                sync: (synced, np.concatenate([vote, mine[:FEW]])),
                admitting: (waiting, np.ones(len(waiting), np.int64)),
                evicting: (fresh, make_rows(fresh, 1, "int64")),
            }
        )
        pulled = ps.pull_many({sync: synced, pipelined: KEYS[:FEW], admitting: fresh})
        same(pulled[sync][1:], np.tile(step * WEIGHTS[:FEW], WORKERS))
        same(pulled[pipelined][:, rank], step * WEIGHTS[:FEW, 0])
        same(pulled[admitting], np.full((len(fresh), 1), admitted(step)))
        return pulled[sync][0].any()


def admitted(step):
    """The final value of that step's own keys. Those of the first steps get fewer pushes."""
    return max(min(step, ADMIT_AFTER + 1) - (ADMIT_AFTER - 1), 0)


def _announce(*_):
    with _progress:
        _progress.notify_all()


def start(address, first_rank):
    _workers[:] = [Worker(address, lane, rank) for rank, lane in enumerate(LANES, first_rank)]


def wait_for_steps(count):
    """Raise what a worker has raised, or return the number of steps that all have taken."""
    goal = max(worker.steps for worker in _workers) + count
    with _progress:
        is_reached = _progress.wait_for(
            lambda: any(w.done.done() for w in _workers) or min(w.steps for w in _workers) >= goal,
            2 * TIMEOUT_S,
        )
    for worker in _workers:
        if worker.done.done():
            worker.done.result()
    assert is_reached, "the workers are stuck"
    return min(worker.steps for worker in _workers)


def stop():
    """Return the number of steps that each worker took."""
    for worker in _workers:
        worker.should_stop = True
    for worker in _workers:
        worker.done.result(2 * TIMEOUT_S)
    return [worker.steps for worker in _workers]
