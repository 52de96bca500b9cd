"""The workloads on psrpc, through the public blocking client.

The benchmark also runs this file on the released psrpc, so it uses only public names.
"""

import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psrpc import optim
from psrpc.bench.workloads import LR, Driver, Load, Rows, Values

SETTLE_TIMEOUT_S = 60


def keys_of(rows: Rows) -> NDArray[np.uint64]:
    """Scatter row numbers over all 64 bits. Each step can be undone, so distinct rows stay distinct."""
    keys = rows.astype(np.uint64)
    for _ in range(2):
        keys *= np.uint64(0xD6E8FEB86659FD93)
        keys ^= keys >> np.uint64(32)
    return keys


def table_names(name: str, load: Load) -> list[str]:
    count = load.workload.tables
    return [name] if count == 1 else [f"{name}-{index}" for index in range(count)]


class Sparse(Driver):
    def __init__(self, ps: Any, name: str, load: Load) -> None:
        super().__init__(load)
        options = {"consistency": "sync"} if load.workload.sync else {}
        self.tables = [
            ps.table(each, dim=load.workload.dim, optimizer=optim.SGD(lr=LR), **options)
            for each in table_names(name, load)
        ]
        self.table = self.tables[0]
        self.keys = [keys_of(batch) for batch in load.batches]
        self.pulled = np.empty_like(load.values)

    def fill(self) -> float:
        """Make every row by a push, as training does. Return the longest call in milliseconds."""
        longest_s = 0.0
        for chunk in self.load.chunks():
            for table, rows in self._by_table(chunk):
                keys, gradients = keys_of(rows), self.load.initial(rows) / np.float32(-LR)
                start = time.perf_counter()
                table.push(keys, gradients)
                longest_s = max(longest_s, time.perf_counter() - start)
        return longest_s * 1000

    def step(self, batch: int) -> None:
        self.table.pull(self.keys[batch], out=self.pulled)
        self.table.push(self.keys[batch], self.load.values)

    def result(self) -> Values:
        return self.pulled

    def check_every_batch(self) -> None:
        """Check a row of each batch in each table. Small batches seldom overlap, so `check` sees few pushes."""
        workload = self.load.workload
        sample = np.stack(self.load.batches)[:, :: workload.batch_rows // workload.tables].ravel()
        parts = list(self._by_table(sample))
        pulled = np.concatenate([table.pull(keys_of(rows)) for table, rows in parts])
        self.load.verify(np.concatenate([rows for _, rows in parts]), pulled, [range(self.steps)])

    def _by_table(self, rows: Rows) -> Iterator[tuple[Any, Rows]]:
        owners = rows % len(self.tables)
        return ((table, rows[owners == index]) for index, table in enumerate(self.tables))


class Futures(Sparse):
    def step(self, batch: int) -> None:
        self.table.pull_async(self.keys[batch], out=self.pulled).result(SETTLE_TIMEOUT_S)
        self.table.push_async(self.keys[batch], self.load.values).result(SETTLE_TIMEOUT_S)


class ManyTables(Sparse):
    def __init__(self, ps: Any, name: str, load: Load) -> None:
        super().__init__(ps, name, load)
        self.ps = ps
        self.prepare_calls(self.tables)

    def prepare_calls(self, tables: list[Any]) -> None:
        """Make each batch's arguments, outside the timing."""
        values = dict(zip(tables, np.split(self.load.values, len(tables)), strict=True))
        self.pulls = [dict(zip(tables, np.split(keys, len(tables)), strict=True)) for keys in self.keys]
        self.pushes = [{table: (keys, values[table]) for table, keys in pull.items()} for pull in self.pulls]

    def step(self, batch: int) -> None:
        self.rows = self.ps.pull_many(self.pulls[batch])
        self.ps.push_many(self.pushes[batch])

    def result(self) -> Values:
        return np.concatenate([self.rows[table] for table in self.pulls[0]])


class Dense(Driver):
    def __init__(self, ps: Any, name: str, load: Load) -> None:
        super().__init__(load)
        self.tensor = ps.tensor(name, load.values.shape)
        self.pulled = np.empty_like(load.values)

    def step(self, batch: int) -> None:
        self.tensor.push(self.load.values)
        self.tensor.pull(out=self.pulled)

    def result(self) -> Values:
        return self.pulled


class Tiny(Driver):
    def __init__(self, ps: Any, name: str, load: Load) -> None:
        super().__init__(load)
        self.table = ps.table(name)
        self.keys = [keys_of(batch) for batch in load.batches]

    def step(self, batch: int) -> None:
        self.table.push(self.keys[batch], self.load.values)

    def result(self) -> Values:
        return np.asarray(self.table.pull(np.concatenate(self.keys)))


class Pipelined(Tiny):
    def __init__(self, ps: Any, name: str, load: Load) -> None:
        super().__init__(ps, name, load)
        self.pending: deque[Future[None]] = deque()

    def step(self, batch: int) -> None:
        self.pending.append(self.table.push_async(self.keys[batch], self.load.values))
        if len(self.pending) == self.load.workload.in_flight:
            self.pending.popleft().result(SETTLE_TIMEOUT_S)

    def settle(self) -> None:
        while self.pending:
            self.pending.popleft().result(SETTLE_TIMEOUT_S)


def table_name(load: Load) -> str:
    """Return a name that no user's table has."""
    return f"bench-{load.workload.name}-{secrets.token_hex(8)}"


def open_driver(ps: Any, name: str, load: Load) -> Driver:
    if load.workload.tables > 1:
        return ManyTables(ps, name, load)
    if load.workload.kind == "sparse":
        return Futures(ps, name, load) if load.workload.calls == "futures" else Sparse(ps, name, load)
    if load.workload.kind == "dense":
        return Dense(ps, name, load)
    return Pipelined(ps, name, load) if load.workload.in_flight > 1 else Tiny(ps, name, load)


@contextmanager
def temporary_driver(
    ps: Any, load: Load, make: Callable[[Any, str, Load], Driver] = open_driver
) -> Iterator[Driver]:
    """Yield a driver on filled tables of its own, and drop those tables afterwards."""
    name = table_name(load)
    driver = make(ps, name, load)
    try:
        if isinstance(driver, Sparse):
            driver.fill()
        yield driver
    finally:
        for each in table_names(name, load):
            ps.drop_table(each)
