"""What a benchmark step is, how it is timed, and the exact result it must give.

Other systems' environments load this file by its path, so it imports nothing but NumPy.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64]
Values = NDArray[np.float32]

# With whole gradients, a power of two keeps every float32 result exact in any order of addition.
LR = 0.5
FILL_ROWS = 100_000
ZIPF_EXPONENT = 1.05
WARMUP_SHARE = 0.25


class WrongResultError(Exception):
    """A system returned other values than the pushes made so far add up to."""


@dataclass(frozen=True)
class Workload:
    """A step of kind `sparse` pulls a batch, then pushes its gradients (SGD).

    `dense` adds to one tensor of `dim` numbers, then pulls it. `tiny` adds to one row.
    With several `tables`, row `r` is in table `r % tables`, and a batch holds an equal run of rows from each.
    """

    name: str
    kind: Literal["sparse", "dense", "tiny"]
    rows: int
    dim: int
    batch_rows: int = 1
    batch_count: int = 1
    in_flight: int = 1
    zipf: bool = False
    tables: int = 1
    calls: Literal["blocking", "futures", "asyncio"] = "blocking"
    sync: bool = False
    servers: int = 1
    replicas: int = 1
    max_memory: str | None = None

    def shrunk(self, factor: int) -> Self:
        """Return the same step on a smaller table, and with fewer batches to match."""
        if self.kind != "sparse":
            return self
        rows = max(self.rows // factor, self.batch_rows)
        return replace(self, rows=rows, batch_count=max(self.batch_count // factor, 2))


EMBEDDING = Workload("embedding", "sparse", 1_000_000, 16, batch_rows=8192, batch_count=128)
SCALAR = Workload("scalar", "sparse", 10_000_000, 1, batch_rows=100_000, batch_count=48)
DENSE = Workload("dense", "dense", 1, 4 * 2**20)
TINY = Workload("tiny", "tiny", 64, 1, batch_count=64)
PIPELINED = replace(TINY, name="pipelined", in_flight=64)
ZIPF = replace(EMBEDDING, name="zipf", zipf=True)
WORKLOADS = {workload.name: workload for workload in (EMBEDDING, SCALAR, DENSE, TINY, PIPELINED)}

# 82 rows are one of 100 servers' share of 8,192.
SMALL = replace(EMBEDDING, name="small", batch_rows=82, batch_count=8192, max_memory="8GiB")
TABLES = replace(EMBEDDING, name="tables", tables=26, batch_rows=26 * 315, max_memory="8GiB")
REAL_STEPS = {
    workload.name: workload
    for workload in (
        SMALL,
        replace(SMALL, name="small_async", calls="futures"),
        replace(SMALL, name="small_sync", sync=True),
        replace(SMALL, name="small_replicated", servers=2, replicas=2, max_memory=None),
        TABLES,
        replace(EMBEDDING, name="spread", servers=8),
        replace(TABLES, name="tables_spread", servers=8, max_memory=None),
    )
}


class Load:
    """A workload's batches of row numbers, made beforehand, and the values that they lead to.

    Step `i` uses `batches[i % batch_count]` and pushes `values`.
    """

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.batches = _batches(workload)
        # Both signs keep the sums of much-repeated rows within float32's whole numbers.
        self._by_position = np.random.default_rng(1).choice([-3, -2, -1, 1, 2, 3], workload.batch_rows)
        self._by_column = np.arange(workload.dim) % 3 + 1
        self.values: Values = np.outer(self._by_position, self._by_column).astype(np.float32)

    def initial(self, rows: Rows) -> Values:
        """Sparse rows start unlike their neighbours, so that a misplaced row shows. Others start at zero."""
        start = rows % 251 + 1 if self.workload.kind == "sparse" else np.zeros(len(rows))
        return np.repeat(start.astype(np.float32)[:, None], self.workload.dim, axis=1)

    def chunks(self) -> Iterator[Rows]:
        """Yield every row of the table, in pieces."""
        for start in range(0, self.workload.rows, FILL_ROWS):
            yield np.arange(start, min(start + FILL_ROWS, self.workload.rows))

    def expected(self, rows: Rows, pushed: list[range]) -> Values:
        """Return `rows` as they stand once the steps in `pushed` (a range per client) are applied."""
        count = len(self.batches)
        times = sum(np.bincount(np.arange(r.start, r.stop) % count, minlength=count) for r in pushed)
        totals = np.zeros(self.workload.rows, np.int32)
        for batch, repeats in zip(self.batches, np.asarray(times), strict=True):
            np.add.at(totals, batch, (repeats * self._by_position).astype(np.int32))
        scale = -LR if self.workload.kind == "sparse" else 1
        return (self.initial(rows) + scale * np.outer(totals[rows], self._by_column)).astype(np.float32)

    def verify(self, rows: Rows, got: Values, pushed: list[range]) -> None:
        """Raise unless `got` is exact. Large batches overlap, so one of them shows any lost or doubled push."""
        wanted = self.expected(rows, pushed)
        wrong = np.flatnonzero(got.ravel() != wanted.ravel())
        if len(wrong):
            raise WrongResultError(
                f"{self.workload.name}: {len(wrong)} of {wanted.size} values are wrong, "
                f"such as {got.flat[wrong[0]]} for {wanted.flat[wrong[0]]}"
            )


def _batches(workload: Workload) -> list[Rows]:
    rng = np.random.default_rng(0)
    indexes = range(workload.batch_count)
    if workload.kind != "sparse":
        return [np.array([index]) for index in indexes]
    if workload.zipf:
        shares = np.cumsum(np.arange(1, workload.rows + 1) ** -ZIPF_EXPONENT)
        by_rank = rng.permutation(workload.rows)
        return [by_rank[shares.searchsorted(rng.random(workload.batch_rows) * shares[-1])] for _ in indexes]
    tables = workload.tables
    rows, batch_rows = workload.rows // tables, workload.batch_rows // tables
    return [
        np.concatenate([rng.choice(rows, batch_rows, replace=False) * tables + t for t in range(tables)])
        for _ in indexes
    ]


@dataclass(frozen=True)
class Timing:
    steps_per_s: float
    p99_ms: float
    longest_ms: float


class Driver(ABC):
    """One system taking one workload's steps."""

    warmup_s = 0.0

    def __init__(self, load: Load) -> None:
        self.load = load
        self.steps = 0

    @abstractmethod
    def step(self, batch: int) -> None:
        """Take a step, leaving fewer than `in_flight` pushes unanswered."""

    def settle(self) -> None:  # noqa: B027
        """Wait for the pushes in flight."""

    @abstractmethod
    def result(self) -> Values:
        """Return what the last step pulled or, if steps do not pull, the whole table."""

    def check(self) -> None:
        workload = self.load.workload
        if workload.kind == "sparse":
            last = self.steps - 1
            self.load.verify(self.load.batches[last % workload.batch_count], self.result(), [range(last)])
        else:
            self.load.verify(np.arange(workload.rows), self.result(), [range(self.steps)])

    def take_steps(self, seconds: float) -> list[float]:
        """Return the time of the start, then the time at which each step ended."""
        step, count, now = self.step, len(self.load.batches), time.perf_counter
        index, stamps = self.steps, [now()]
        end = stamps[0] + seconds
        while True:
            step(index % count)
            index += 1
            stamps.append(now())
            if stamps[-1] >= end:
                return stamps

    def run(self, seconds: float) -> Timing:
        """Take steps for `seconds`, and at least one."""
        stamps = self.take_steps(seconds)
        self.settle()
        stamps[-1] = time.perf_counter()
        taken = len(stamps) - 1
        self.steps += taken
        # A pipelined push is waited for `in_flight` steps after it was sent.
        lag, times = min(self.load.workload.in_flight, taken), np.array(stamps)
        waits_ms = (times[lag:] - times[:-lag]) * 1000
        return Timing(taken / (stamps[-1] - stamps[0]), float(np.percentile(waits_ms, 99)), waits_ms.max())

    def measure(self, seconds: float) -> Timing:
        """Warm up, time, and check the result."""
        self.run(0)  # The first step may compile or connect, and so use up the warm-up.
        self.run(max(self.warmup_s, seconds * WARMUP_SHARE))
        timing = self.run(seconds)
        self.check()
        return timing
