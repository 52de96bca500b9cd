"""What one table must hold, given the pushes that were sent to it and those that were acknowledged."""

import threading
from dataclasses import dataclass

import numpy as np

from psrpc.errors import Error
from psrpc.protocol.wire.operation import Array

WORKERS = 3
DIM = 8
ROWS = 50_000
COUNTERS = np.arange(ROWS, ROWS + 64, dtype=np.uint64)
"""Rows that every push includes. They are enough to reach every server."""
KEYS = np.arange(ROWS + len(COUNTERS), dtype=np.uint64)


class BrokenPromiseError(Error):
    """The cluster did what it must not."""


@dataclass(eq=False)
class Push:
    """Each rank counts its pushes to a row in a column of its own. The other columns get random integers."""

    rank: int
    keys: Array
    values: Array

    @classmethod
    def of(cls, rank: int, keys: Array, random: np.random.Generator) -> "Push":
        values = random.integers(1, 2**30, size=(len(keys) + len(COUNTERS), DIM))
        values[:, :WORKERS] = np.arange(WORKERS) == rank
        return cls(rank, np.concatenate([keys, COUNTERS]), values)


class Ledger:
    """Thread-safe. It begins with the rows `start`, or with zeros."""

    def __init__(self, mode: str, start: Array | None = None) -> None:
        self.mode = mode
        self.start = np.zeros((len(KEYS), DIM), np.int64) if start is None else start
        self._sums = self.start.copy()
        self._in_flight: list[Push] = []
        self._save: tuple[Array, list[Push]] | None = None  # What it must hold, and what it may.
        self._lock = threading.Lock()

    def send(self, pushes: list[Push]) -> None:
        with self._lock:
            self._in_flight += pushes
            if self._save:
                self._save[1].extend(pushes)

    def acknowledge(self, pushes: list[Push]) -> None:
        with self._lock:
            for push in pushes:
                self._in_flight.remove(push)
                np.add.at(self._sums, push.keys, push.values)

    def check(self, rows: Array) -> None:
        """Raise unless these are the sums of the acknowledged pushes."""
        _compare(rows, self._sums, f"the {self.mode} table")

    def begin_save(self) -> None:
        with self._lock:
            self._save = self._sums.copy(), list(self._in_flight)

    def check_saved(self, rows: Array) -> None:
        """Raise unless each row has the pushes acknowledged before `begin_save`, and each rank's next few, once."""
        with self._lock:
            assert self._save
            (expected, later), self._save = self._save, None
        for push in later:
            # A sync table is cut at the same round in every row, so one row speaks for all.
            asked = np.full_like(push.keys, COUNTERS[0]) if self.mode == "sync" else push.keys
            is_saved = rows[asked, push.rank] > expected[asked, push.rank]
            np.add.at(expected, push.keys[is_saved], push.values[is_saved])
        _compare(rows, expected, f"the saved {self.mode} table")
        if self.mode == "sync" and len(set(counts := rows[COUNTERS[0], :WORKERS].tolist())) > 1:
            raise BrokenPromiseError(f"the saved sync table has a part of a round: {counts} pushes by rank")


def _compare(found: Array, expected: Array, table: str) -> None:
    if len(wrong := np.flatnonzero((found != expected).any(axis=1))):
        key = wrong[0]
        raise BrokenPromiseError(
            f"{len(wrong)} rows of {table} differ from the sum of their pushes; "
            f"key {key} has {found[key].tolist()}, not {expected[key].tolist()}"
        )
