"""The workloads on psrpc, through the public blocking client."""

import secrets
import time
from collections import deque
from collections.abc import Iterator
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


class Sparse(Driver):
    def __init__(self, ps: Any, name: str, load: Load) -> None:
        super().__init__(load)
        self.table = ps.table(name, dim=load.workload.dim, optimizer=optim.SGD(lr=LR))
        self.keys = [keys_of(batch) for batch in load.batches]
        self.pulled = np.empty_like(load.values)

    def fill(self) -> float:
        """Make every row by a push, as training does. Return the longest call in milliseconds."""
        longest_s = 0.0
        for rows in self.load.chunks():
            keys, gradients = keys_of(rows), self.load.initial(rows) / np.float32(-LR)
            start = time.perf_counter()
            self.table.push(keys, gradients)
            longest_s = max(longest_s, time.perf_counter() - start)
        return longest_s * 1000

    def step(self, batch: int) -> None:
        self.table.pull(self.keys[batch], out=self.pulled)
        self.table.push(self.keys[batch], self.load.values)

    def result(self) -> Values:
        return self.pulled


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
    if load.workload.kind == "sparse":
        return Sparse(ps, name, load)
    if load.workload.kind == "dense":
        return Dense(ps, name, load)
    return Pipelined(ps, name, load) if load.workload.in_flight > 1 else Tiny(ps, name, load)


@contextmanager
def temporary_driver(ps: Any, load: Load) -> Iterator[Driver]:
    """Yield a driver on a filled table of its own, and drop that table afterwards."""
    name = table_name(load)
    driver = open_driver(ps, name, load)
    try:
        if isinstance(driver, Sparse):
            driver.fill()
        yield driver
    finally:
        ps.drop_table(name)
