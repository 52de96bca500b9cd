"""Plain counters for the data path, and the form in which a scrape reads them."""

import contextlib
import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

SECONDS = tuple(float(f"{digits}e{power}") for power in range(-5, 2) for digits in (1, 2.5, 5))


class Histogram:
    """prometheus_client's takes two locks and scans its buckets for each value."""

    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float] = SECONDS) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value

    def copy(self) -> "Histogram":
        """For a scrape, which is written out on another thread."""
        copy = Histogram(self.bounds)
        copy.counts, copy.total = self.counts.copy(), self.total
        return copy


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


Value = float | Histogram


class Metric(NamedTuple):
    name: str
    """Without the prefix psrpc_."""
    help: str
    values: Value | Mapping[tuple[str, ...], Value]
    """By the values of `labels`, if it has any."""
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
