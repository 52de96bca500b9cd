"""A client's calls, as metrics and as spans. With neither wanted, nothing is measured."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator

from psrpc.observe import trace
from psrpc.observe.metrics import Histogram, Metric
from psrpc.protocol.client.call import Call
from psrpc.protocol.wire.operation import PULL, PUSH
from psrpc.protocol.wire.outbox import Outbox

_KINDS: dict[tuple[int, int], str] = {(PUSH, PUSH): "push", (PULL, PULL): "pull", (PUSH, PULL): "push_pull"}

# For the whole process, since a worker opens a session for each pass.
_seconds = {kind: Histogram() for kind in (*_KINDS.values(), "other")}
_totals: Counter[str] = Counter()


class Meter:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._resends = 0

    def record(self, call: Call) -> None:
        """`call` has just ended."""
        now_s = time.monotonic()
        kind = _KINDS.get((call.steps[0].kind, call.steps[-1].kind), "other")
        _seconds[kind].add(now_s - (started_s := call.started_s or now_s))
        if trace.is_on:
            names = ", ".join(table.spec.name for table in call.tables[:8])
            trace.add(kind, started_s, now_s, overlaps=True, tables=names, bytes=call.nbytes)
        if call.error:
            _totals["failed"] += 1
        if resends := self._outbox.resends - self._resends:
            _totals["resends"] += resends
            self._resends += resends


@contextlib.contextmanager
def waiting(cause: str) -> Iterator[None]:
    started_s = time.monotonic()
    try:
        yield
    finally:
        trace.add("wait", started_s, time.monotonic(), overlaps=True, cause=cause)


def report() -> Iterator[Metric]:
    seconds = {(kind,): histogram.read() for kind, histogram in _seconds.items()}
    meaning = "From the start of a client's call to its answer."
    yield Metric("call_seconds", meaning, seconds, ("kind",), is_histogram=True)
    yield Metric("failed_calls_total", "Calls that ended in an error.", _totals["failed"])
    yield Metric(
        "resends_total", "Batches sent again because they or their acks were lost.", _totals["resends"]
    )
