"""A worker's loop: pull, compute, push."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from psrpc.observe import trace
from psrpc.training.batches import Batch
from psrpc.training.feed import Cancelled, Item, feed
from psrpc.training.implicit import PairScoring, scoring_for
from psrpc.training.losses import loss_for
from psrpc.training.metrics import Tally
from psrpc.training.plan import Plan
from psrpc.training.scoring import Scoring
from psrpc.v1 import job_pb2

if TYPE_CHECKING:
    from psrpc.client.blocking import Client

_REPORT_INTERVAL_S = 0.1
_PUSHES_IN_FLIGHT = 2
# Shorter ones would only use up a trace's room.
_SHORTEST_WAIT_S = 1e-4


def work(
    plan: Plan,
    ps: "Client",
    tasks: Iterable[job_pb2.Task],
    report: Callable[[job_pb2.TaskReport], None],
    cancelled: threading.Event,
) -> None:
    """Do each task in turn. `report` must copy what it keeps."""
    items = feed(plan, tasks, cancelled)
    steps = _Steps(plan, ps, items, report, cancelled)
    while steps.next_task():
        pass
    steps.settle()


class _Steps:
    def __init__(
        self,
        plan: Plan,
        ps: "Client",
        items: Iterator[Item[Batch]],
        send: Callable[[job_pb2.TaskReport], None],
        cancelled: threading.Event,
    ) -> None:
        self._plan, self._ps, self._items, self._send, self._cancelled = plan, ps, items, send, cancelled
        self._loss = loss_for(plan.schema)
        self._tables = [ps.table(name) for name in plan.tables]
        self._pushes: deque[Future[Any]] = deque()
        self._last_pushed: Batch | None = None
        self._report = job_pb2.TaskReport()
        self._lap_start = time.monotonic()

    def next_task(self) -> bool:
        """Returns False if there was none."""
        report = self._report = job_pb2.TaskReport()
        if (item := self._next_item()) is None:
            return False
        report.task = item.task
        tally = None if self._plan.epoch else Tally(self._loss)
        # An early pull is one push staler, which the other modes promise not to be.
        early = tally is not None or self._plan.recipe.consistency == "async"
        batch, pull, reported_at = item.content, None, time.monotonic()
        while batch is not None:
            pull = pull or self._pull(batch)
            self._lap("communicating_s")
            following = self._next_batch()
            following_pull = self._pull(following) if early and following is not None else None
            rows = pull.result()
            self._lap("communicating_s")
            scoring = scoring_for(self._plan.schema)(batch, *(rows[table] for table in self._tables))
            if tally is None:
                self._learn(batch, scoring)
            else:
                tally.add(scoring.scores, batch.labels, batch.weights)
                report.loss = tally.loss
                self._lap("computing_s")
            report.examples += len(batch)
            report.weight += batch.total_weight
            if time.monotonic() > reported_at + _REPORT_INTERVAL_S:
                self._send(report)
                reported_at = time.monotonic()
            batch, pull = following, following_pull
        self._await_pushes(0)
        report.finished = True
        report.tally = b"" if tally is None else tally.to_bytes()
        self._send(report)
        return True

    def settle(self) -> None:
        """A sync push is only held when it returns. A pull waits until its round has been applied."""
        if self._plan.recipe.consistency == "sync" and self._last_pushed is not None:
            self._pull(self._last_pushed).result()

    def _learn(self, batch: Batch, scoring: Scoring | PairScoring) -> None:
        plan = self._plan
        pace = plan.pace_at(self._report.task, self._report.examples)
        loss, gradients = scoring.learn(self._loss, pace, plan.recipe.factor_l2 or 0.0)
        self._report.loss += loss
        self._lap("computing_s")
        self._pushes.append(self._ps.push_many_async(dict(zip(self._tables, gradients, strict=True))))
        self._last_pushed = batch
        self._await_pushes(_PUSHES_IN_FLIGHT)

    def _pull(self, batch: Batch) -> Future[Any]:
        return self._ps.pull_many_async(dict.fromkeys(self._tables, batch.keys))

    def _await_pushes(self, leave: int) -> None:
        while len(self._pushes) > leave:
            self._pushes.popleft().result()
        self._lap("communicating_s")

    def _next_batch(self) -> Batch | None:
        item = self._next_item()
        assert item is not None, "a task ends with an empty item"
        return item.content

    def _next_item(self) -> Item[Batch] | None:
        item = next(self._items, None)
        if self._cancelled.is_set():
            raise Cancelled
        self._lap("reading_s")
        return item

    def _lap(self, account: str) -> None:
        """Charge the time since the last lap to a field of Timing."""
        now, timing = time.monotonic(), self._report.timing
        setattr(timing, account, getattr(timing, account) + now - self._lap_start)
        if trace.is_on and account == "computing_s":
            trace.add("compute", self._lap_start, now)
        elif trace.is_on and now > self._lap_start + _SHORTEST_WAIT_S:
            trace.add("wait", self._lap_start, now, on="data" if account == "reading_s" else "servers")
        self._lap_start = now
