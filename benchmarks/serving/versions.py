"""A large table in which every number of a row is the version that last wrote it. So a torn row shows."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from psrpc import optim
from psrpc.bench.drivers import keys_of
from psrpc.bench.workloads import FILL_ROWS, LR, Rows, Values, WrongResultError

ROWS, DIM = 10_000_000, 16


class Versions:
    def __init__(self, ps: Any, rows: int, name: str = "rows") -> None:
        self.table = ps.table(name, DIM, optimizer=optim.SGD(lr=LR))
        self.expected, self.latest = np.zeros(rows, np.float32), 0
        self.random = np.random.default_rng(0)
        self.change(rows)

    def change(self, count: int) -> Rows:
        """Push to that many distinct random rows, so that they reach a new version. Return their numbers."""
        self.latest += 1
        changed = self.random.choice(len(self.expected), max(count, 1), replace=False)
        for start in range(0, len(changed), FILL_ROWS):
            rows = changed[start : start + FILL_ROWS]
            gradients = (self.expected[rows] - self.latest) / np.float32(LR)
            self.table.push(keys_of(rows), np.repeat(gradients[:, None], DIM, axis=1))
        self.expected[changed] = self.latest
        return changed

    def verify(self, table: Any) -> None:
        """Raise unless a copy of the table has every row at its latest version."""
        for start in range(0, len(self.expected), FILL_ROWS):
            wanted = self.expected[start : start + FILL_ROWS]
            if (table.pull(keys_of(start + np.arange(len(wanted)))) != wanted[:, None]).any():
                raise WrongResultError(f"some rows from {start} on are not at their latest version")


def check_whole(values: Values) -> None:
    if (values != values[:, :1]).any() or not values[:, 0].all():
        raise WrongResultError("a row was torn or missing")


def is_increment(checkpoint: Path | str) -> bool:
    return any(
        "parent" in table for table in json.loads(Path(checkpoint, "manifest.json").read_text())["tables"]
    )
