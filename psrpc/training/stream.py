"""Trains on rows as they arrive, in one pass. The process that reads them is the only worker."""

import contextlib
import queue
import threading
import time
from collections.abc import Generator
from dataclasses import asdict, replace

import numpy as np

from psrpc.client.blocking import Client
from psrpc.data import Examples
from psrpc.errors import Error, InvalidArgumentError, ResourceExhaustedError
from psrpc.training import model_checkpoint, warm
from psrpc.training.batches import Batch, in_order
from psrpc.training.diagnosis import diagnose
from psrpc.training.implicit import GROUP, scoring_for
from psrpc.training.inputs import Setup
from psrpc.training.journal import Epoch
from psrpc.training.losses import loss_for
from psrpc.training.metrics import Tally, shown_loss
from psrpc.training.model import model_of
from psrpc.training.ranking import Pairs, ids_from_arrays, ids_to_arrays
from psrpc.training.recipe import batch_size_for
from psrpc.training.result import Result, Watcher
from psrpc.training.saved import Saved
from psrpc.training.tables import NO_STATE, ModelTables

SAVE_INTERVAL_S = 10.0
# Saves are spaced out to take at most this share of the time.
_SAVING_SHARE = 0.1
_REPORT_INTERVAL_S = 10.0
_BLOCKS_AHEAD = 4
# Enough to take in what the producer had already written to the pipe.
_BLOCKS_AFTER_STOP = 3
_POLL_S = 0.1
# After a stop, how long to wait for rows that have been read and are being parsed. The first may load kernels.
_GRACE_S, _FIRST_GRACE_S = 0.5, 5.0
_FIRST_BATCH_ROWS = 16


class StreamJob:
    """It runs until the stream ends or `stop` is set.

    Attributes:
        failure: What ended it early, such as a bad row. The rows before that cannot be read again, so `run`
            still gives their model. Raise this once that is saved.
    """

    def __init__(
        self,
        setup: Setup,
        ps: Client,
        name: str,
        watcher: Watcher,
        stop: threading.Event,
        *,
        shared: bool,
        checkpoints: bool,
    ) -> None:
        self._setup, self._ps, self._watcher, self._stop = setup, ps, watcher, stop
        self._schema, self._recipe, self._loss = setup.schema, setup.recipe, loss_for(setup.schema)
        self._is_implicit = setup.schema.task == "implicit"
        self._tables = ModelTables(ps, setup.recipe.tables(setup.schema, f"{name}/stream"))
        self._reader = setup.reader()
        self._earlier_ids = ids_from_arrays(setup.start.arrays) if setup.start else {}
        self._seen = Pairs(setup.start.state if setup.start else None)
        self._recent = np.empty(0, np.uint64)
        self._tally = Tally(self._loss)
        self._examples, self._weight, self._total_loss = 0, 0.0, 0.0
        self._reported, self._report_at = (0, 0.0, 0.0), 0.0
        self._shared, self._saved_examples, self._save_at = shared, 0, 0.0
        self._checkpoint = model_checkpoint.CHECKPOINT if checkpoints else None
        if shared:
            self._checkpoint = time.strftime(f"{name}-%Y%m%dT%H%M%SZ", time.gmtime())
        self.failure: Error | None = None

    def run(self, download: bool) -> Result:
        started = time.monotonic()
        self._watcher.say("Training as rows arrive. Each row's loss is taken before it is learned from")
        try:
            with contextlib.closing(self._arrivals()) as arrivals:
                for block in arrivals:
                    if block is not None:
                        self._learn(block)
                    self._report()
                    if time.monotonic() > self._save_at:
                        self._save()
        except (InvalidArgumentError, ResourceExhaustedError) as error:
            self.failure = error
        if not self._examples:
            raise self.failure or InvalidArgumentError("no rows came, so nothing was trained")
        try:
            self._save()
        except Error as error:
            self.failure = self.failure or error
        return self._result(time.monotonic() - started, download)

    def _arrivals(self) -> Generator[Examples | None, None, None]:
        """Blocks, and None now and then while none comes."""
        blocks: queue.Queue[Examples | BaseException | None] = queue.Queue(_BLOCKS_AHEAD)
        abandoned = threading.Event()

        def read() -> None:
            try:
                late = 0
                for block in self._reader.read(self._setup.source):
                    blocks.put(block)
                    if (late := late + self._stop.is_set()) == _BLOCKS_AFTER_STOP or abandoned.is_set():
                        break
                blocks.put(None)
            except BaseException as error:
                # Ctrl-C stops the producer too, perhaps in the middle of a line.
                blocks.put(None if self._stop.is_set() else error)

        # A daemon, since nothing can end a read that waits.
        threading.Thread(target=read, name="psrpc-stream", daemon=True).start()
        try:
            while True:
                grace_s = self._stop.is_set() and (_GRACE_S if self._examples else _FIRST_GRACE_S)
                try:
                    item = blocks.get(timeout=grace_s or _POLL_S)
                except queue.Empty:
                    if grace_s:
                        return
                    yield None
                    continue
                if isinstance(item, BaseException):
                    raise item
                if item is None:
                    return
                yield item
        finally:
            abandoned.set()
            for _ in range(blocks.qsize()):
                blocks.get()

    def _learn(self, block: Examples) -> None:
        if not self._examples and (start := self._setup.start):
            self._tables.upload(warm.with_state(start, self._recipe, [block]))
        first = 0
        while first < len(block):
            rows = block.slice(first, first := first + self._batch_size())
            [batch] = in_order(self._with_wrong_answers(rows) if self._is_implicit else rows, 2**62)
            self._step(batch)
            self._examples += len(rows)
        if self._is_implicit:
            self._seen.add([block])

    def _batch_size(self) -> int:
        """As for a file of the rows so far, since nobody knows how many will come."""
        if self._setup.batch_size_given:
            return self._recipe.batch_size or 1
        least = GROUP // 4 if self._is_implicit else _FIRST_BATCH_ROWS
        return batch_size_for(max(self._examples, (least // 2) ** 2), self._schema, self._recipe.rank)

    def _with_wrong_answers(self, rows: Examples) -> Examples:
        """A few pairs are too few to rank among, so the latest earlier ones join them, with no weight."""
        keys = np.concatenate([self._recent[2 * len(rows) :], rows.keys])
        self._recent = np.concatenate([self._recent, rows.keys])[-2 * GROUP :]
        weights = np.zeros(len(keys) // 2, np.float32)
        weights[-len(rows) :] = 1 if rows.weights is None else rows.weights
        ones = np.ones(len(keys), np.float32)
        return Examples(ones[: len(weights)], np.arange(0, len(keys) + 1, 2), keys, ones, weights)

    def _step(self, batch: Batch) -> None:
        tables = self._tables.tables
        rows = self._ps.pull_many(dict.fromkeys(tables, batch.keys))
        scoring = scoring_for(self._schema)(batch, *(rows[table] for table in tables))
        loss, gradients = scoring.learn(
            self._loss, 1 / self._schema.weight_mean, self._recipe.factor_l2 or 0.0
        )
        self._ps.push_many(dict(zip(tables, gradients, strict=True)))
        self._total_loss += loss
        self._weight += batch.total_weight
        if not self._is_implicit:
            self._tally.add(scoring.scores, batch.labels, batch.weights)

    def _report(self) -> None:
        """Whenever the rows have doubled, or some time has passed."""
        examples, total_loss, weight = self._reported
        if self._examples > examples and (
            self._examples >= 2 * examples or time.monotonic() > self._report_at
        ):
            mean = shown_loss(self._schema, self._total_loss, self._weight)
            lately = shown_loss(self._schema, self._total_loss - total_loss, self._weight - weight)
            self._watcher.say(
                f"{self._examples:,} rows, loss {mean:.4f}; on the last {self._examples - examples:,}, {lately:.4f}"
            )
            self._reported = self._examples, self._total_loss, self._weight
            self._report_at = time.monotonic() + _REPORT_INTERVAL_S

    def _save(self) -> None:
        if not self._checkpoint or self._saved_examples == self._examples:
            return
        started, is_first = time.monotonic(), not self._saved_examples
        try:
            path = model_checkpoint.save(
                self._ps, self._checkpoint, self._tables, self._all_but_rows(), alone=self._shared
            )
        except InvalidArgumentError as error:
            if not (self._shared and is_first):
                raise
            self._checkpoint = None
            self._watcher.say(f"Nothing is saved until the end: {error}")
            return
        if is_first:
            self._watcher.say(f"Saving as it goes, in {path}; predict and --init-from take that as a model")
        self._saved_examples, now = self._examples, time.monotonic()
        self._save_at = now + max(SAVE_INTERVAL_S, (now - started) / _SAVING_SHARE)

    def _all_but_rows(self) -> Saved:
        arrays = ids_to_arrays(self._reader.ids["item"] | self._earlier_ids) if self._schema.ratings else {}
        model = self._setup.model(arrays, self._seen.to_arrays() if self._is_implicit else {})
        return replace(model, schema=replace(self._schema, estimated_rows=self._examples))

    def _result(self, seconds: float, download: bool) -> Result:
        model = None
        if download or self._setup.test_paths:
            rest, (arrays, state) = self._all_but_rows(), self._tables.download()
            if not state:
                self._watcher.say(NO_STATE)
            model = replace(rest, arrays=rest.arrays | arrays, state=rest.state | state)
        if self._reader.skipped:
            self._watcher.say(f"Skipped {self._reader.skipped:,} bad rows")
        loss, metrics = shown_loss(self._schema, self._total_loss, self._weight), self._tally.metrics()
        epoch = Epoch(1, False, self._examples, seconds, loss, metrics)
        self._watcher.end_epoch(epoch)
        test: dict[str, float] = {}
        try:
            if model and self._setup.test_paths:
                test = model_of(model, **self._setup.reading).evaluate(self._setup.test_paths)
        except Error as error:
            self.failure = self.failure or error
        return Result(
            examples=self._examples,
            seconds=seconds,
            epochs=1,
            test=test,
            validation=metrics,
            history=[epoch],
            workers={},
            servers={},
            diagnosis=diagnose({}, {}),
            settings=asdict(self._recipe),
            model=model_of(model) if model and download else None,
        )
