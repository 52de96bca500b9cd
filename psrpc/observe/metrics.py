"""Plain counters for the data path, and the form in which a scrape reads them."""

import contextlib
import operator
import threading
import time
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

SECONDS = tuple(float(f"{digits}e{power}") for power in range(-5, 2) for digits in (1, 2.5, 5))
_MAX_PENDING = 250


class Buckets(NamedTuple):
    bounds: Sequence[float]
    counts: list[int]
    """Of the values up to each bound, then of all."""
    total: float


class Histogram:
    """It sorts values into buckets in bulk. One at a time, on cold caches, costs more."""

    __slots__ = ("_buckets", "_lock", "_pending")

    def __init__(self, bounds: Sequence[float] = SECONDS) -> None:
        self._buckets = Buckets(bounds, [0] * (len(bounds) + 1), 0.0)
        self._pending: list[float] = []
        self._lock = threading.Lock()

    def add(self, value: float) -> None:
        self._pending.append(value)
        if len(self._pending) > _MAX_PENDING:
            self.read()

    def read(self) -> Buckets:
        with self._lock:
            values, self._pending = self._pending, []
            values.sort()
            added = [*(bisect_right(values, bound) for bound in self._buckets.bounds), len(values)]
            bounds, counts, total = self._buckets
            self._buckets = Buckets(bounds, list(map(operator.add, counts, added)), total + sum(values))
            return self._buckets


class Stopwatch:
    """The time for which at least one wait was open, so that waits which overlap count once."""

    def __init__(self) -> None:
        self._open = 0
        self._since_s = self._total_s = 0.0

    def start(self, now_s: float) -> None:
        if not self._open:
            self._since_s = now_s
        self._open += 1

    def stop(self, now_s: float) -> float | None:
        """If no wait is left, return when the first began."""
        self._open -= 1
        if self._open:
            return None
        self._total_s += now_s - self._since_s
        return self._since_s

    def read(self) -> float:
        """A wait that has not ended counts too, or a stuck job would look idle."""
        return self._total_s + (time.monotonic() - self._since_s if self._open else 0)


Value = float | Buckets


class Metric(NamedTuple):
    name: str
    """Without the prefix psrpc_."""
    help: str
    values: Value | Mapping[Any, Value]
    """By a tuple of the values of `labels`, if it has any."""
    labels: tuple[str, ...] = ()
    is_histogram: bool = False

    @property
    def kind(self) -> Literal["counter", "gauge", "histogram"]:
        if self.is_histogram:
            return "histogram"
        return "counter" if self.name.endswith("_total") else "gauge"


Source = Callable[[], Iterable[Metric]]

is_on = False
"""This process has a metrics port."""
_sources: list[Source] = []


@contextlib.contextmanager
def reporting(source: Source) -> Iterator[None]:
    """Let scrapes call `source`, on the shared loop."""
    _sources.append(source)
    try:
        yield
    finally:
        _sources.remove(source)


def read() -> list[Metric]:
    return [metric for source in _sources for metric in source()]
