"""Leads a job through its epochs: train, validate, stop, refit, test."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from psrpc.data import Examples, Reader
from psrpc.errors import InvalidArgumentError
from psrpc.observe import trace
from psrpc.training import shuffle, stopping, warm
from psrpc.training.diagnosis import WorkerLedger, diagnose, server_accounts
from psrpc.training.inputs import Inputs
from psrpc.training.journal import Epoch, Journal, epoch_title
from psrpc.training.losses import loss_for
from psrpc.training.metrics import Tally, shown_loss
from psrpc.training.model import model_of
from psrpc.training.model_checkpoint import CHECKPOINT
from psrpc.training.passes import Passes
from psrpc.training.plan import Plan
from psrpc.training.ranking import Pairs, Ranker, ids_from_arrays, ids_to_arrays
from psrpc.training.result import Result, Watcher
from psrpc.training.saved import Arrays, Saved
from psrpc.training.tables import NO_STATE, ModelTables
from psrpc.training.tasks import Dataset
from psrpc.v1 import job_pb2 as pb

if TYPE_CHECKING:
    from psrpc.client.blocking import Client

# Holding out more of the rows than this costs enough quality to train again with them.
_REFIT_ABOVE = 0.05
_SAVE_INTERVAL_S = 60.0
# A last epoch of short steps averages out the noise that the last few batches would leave in the weights.
_SETTLING_PACE = 0.3


class Job:
    """Epochs and tasks that the journal holds are not run again, which is all that resuming takes."""

    def __init__(
        self,
        inputs: Inputs,
        ps: "Client",
        journal: Journal,
        passes: Passes,
        watcher: Watcher,
        checkpoints: bool,
    ) -> None:
        self._name, self._inputs, self._ps, self._passes = journal.job, inputs, ps, passes
        self._journal, self._watcher, self._checkpoints = journal, watcher, checkpoints
        self._save_at = time.monotonic() + _SAVE_INTERVAL_S
        self._schema, self._recipe = inputs.schema, inputs.recipe
        self._loss = loss_for(self._schema)
        self._history: list[Epoch] = []
        self._ledger = WorkerLedger()
        self._is_implicit = self._schema.task == "implicit"

    def run(self, download: bool) -> Result:
        before = self._passes.servers()
        tables, best, epochs = self._fit()
        workers, servers = self._ledger.accounts(), server_accounts(before, self._passes.servers())
        test = self._test(best or tables)
        return Result(
            examples=sum(epoch.examples for epoch in self._history),
            seconds=0.0,
            epochs=epochs,
            test=test,
            validation=self._history[epochs - 1].validation,
            history=self._history,
            workers=workers,
            servers=servers,
            diagnosis=diagnose(workers, servers),
            settings=asdict(self._recipe),
            model=model_of(self._download(tables, best)) if download else None,
        )

    def _fit(self) -> tuple[ModelTables, ModelTables | None, int]:
        """Returns the tables last trained, any better copy of their rows, and the epochs asked for or chosen."""
        recipe = self._recipe
        tables = self._tables("first")
        if recipe.epochs:
            for number in range(1, recipe.epochs + 1):
                self._epoch(tables, number, settle=number == recipe.epochs and number > 2)
            return tables, None, recipe.epochs

        assert recipe.validation
        best = None if recipe.validation > _REFIT_ABOVE else tables.twin(f"{self._name}/best")
        losses: list[float] = []

        def keep_if_best(epoch: Epoch) -> None:
            if best and self._validation_loss(epoch) < min(losses, default=math.inf):
                tables.copy_to(best)

        while len(losses) < stopping.MOST_EPOCHS:
            losses.append(self._validation_loss(self._epoch(tables, len(losses) + 1, then=keep_if_best)))
            # Ranking metrics are as noisy as the loss of small data.
            rows = 0 if self._is_implicit else self._schema.estimated_rows
            if stopping.should_stop(losses, self._loss.baseline, rows):
                break
        epochs = stopping.best_epoch(losses)
        if best:
            self._watcher.say(f"Validation was best after epoch {epochs}; keeping that model")
            return tables, best, epochs
        tables.drop()
        self._watcher.say(f"Validation was best after epoch {epochs}; training again, on all rows")
        tables = self._tables("refit")
        for number in range(1, epochs + 2):
            self._epoch(tables, number, refit=True, settle=number > epochs)
        return tables, None, epochs

    def _tables(self, stage: str) -> ModelTables:
        tables = ModelTables(self._ps, self._recipe.tables(self._schema, f"{self._name}/{stage}"))
        if self._start and not self._journal.has_begun(refit=stage == "refit"):
            tables.upload(self._start)
        return tables

    @cached_property
    def _start(self) -> Saved | None:
        start = self._inputs.start
        return start and warm.with_state(start, self._recipe, self._rows("kept"))

    def _download(self, tables: ModelTables, best: ModelTables | None) -> Saved:
        arrays, state = tables.download(rows_from=best)
        if not state:
            self._watcher.say(NO_STATE)
        if self._schema.ratings:
            arrays, state = arrays | self._items[0], state | self._items[1]
        return self._inputs.model(arrays, state)

    @cached_property
    def _items(self) -> tuple[Arrays, Arrays]:
        """An mf's item ids and, for the implicit task, who has seen which. Workers know only keys."""
        reader, start, seen = self._inputs.reader(), self._inputs.start, self._seen_before()
        for block in reader.read(self._inputs.source):
            if self._is_implicit:
                seen.add([block])
        ids = reader.ids["item"] | (ids_from_arrays(start.arrays) if start else {})
        return ids_to_arrays(ids), seen.to_arrays() if self._is_implicit else {}

    @cached_property
    def _validation_pairs(self) -> tuple[Pairs, Pairs]:
        return self._seen_before().add(self._rows("kept")), Pairs().add(self._rows("held"))

    def _seen_before(self) -> Pairs:
        return Pairs(self._inputs.start.state if self._inputs.start else None)

    def _rows(self, rows: shuffle.Rows) -> Iterator[Examples]:
        """Read by this process, from all over the files."""
        pieces = [piece for piece in self._inputs.train.pieces if piece.held_share or rows != "held"]
        for index in shuffle.spread(len(pieces), np.random.default_rng(0)):
            yield from shuffle.select(pieces[index], self._schema, rows, 0, 1, self._recipe.seed)

    def _validate(self, tables: ModelTables) -> dict[str, float]:
        if not self._is_implicit:
            return self._evaluate("Validating", tables, self._inputs.train, held=True)
        if not (metrics := self._ranker(tables).metrics(*self._validation_pairs)):
            raise InvalidArgumentError(
                "no held-out pair is new to its user; raise --validation, or give --epochs"
            )
        return metrics

    def _test(self, tables: ModelTables) -> dict[str, float]:
        if not self._inputs.test:
            return {}
        if not self._is_implicit:
            return self._evaluate("Testing", tables, self._inputs.test, held=False)
        reader = Reader(self._schema, labelled=True, **self._inputs.reading)
        wanted = Pairs().add(reader.read(self._inputs.test_paths))
        if not (metrics := self._ranker(tables).metrics(Pairs(self._items[1]), wanted)):
            self._watcher.say("There are no test metrics, since every test pair is also a training pair")
        return metrics

    def _ranker(self, tables: ModelTables) -> Ranker:
        return Ranker(self._schema, self._items[0]["item_keys"], tables.look_up)

    def _epoch(
        self,
        tables: ModelTables,
        number: int,
        refit: bool = False,
        settle: bool = False,
        then: Callable[[Epoch], None] | None = None,
    ) -> Epoch:
        if (epoch := self._journal.ended(number, refit)) is None:
            started = time.monotonic()
            validate = bool(self._recipe.validation) and not refit
            examples, loss = self._train(tables, number, refit, validate, settle)
            validation = self._validate(tables) if validate else {}
            epoch = Epoch(number, refit, examples, time.monotonic() - started, loss, validation)
            if then:
                then(epoch)
            self._journal.end(epoch)
            self._save(within_epoch=False)
            self._watcher.end_epoch(epoch)
        self._history.append(epoch)
        return epoch

    def _train(
        self, tables: ModelTables, number: int, refit: bool, validate: bool, settle: bool
    ) -> tuple[int, float]:
        data, journal = self._inputs.train, self._journal
        workers = journal.begin(number, refit, self._passes.workers)
        tasks = data.training_tasks(workers, self._recipe.seed, number)
        earlier = {task.id: report for task in tasks if (report := journal.finished(number, refit, task.id))}
        pace = (_SETTLING_PACE if settle else 1.0) / self._schema.weight_mean
        plan = Plan(
            self._schema,
            self._inputs.recipe_for(workers),
            tables.names,
            "kept" if validate else "all",
            number,
            data.spill,
            pace,
        )
        rows = self._schema.estimated_rows * (1 - (self._recipe.validation or 0) * validate)
        if self._inputs.start and (settle or number == self._recipe.epochs):
            # A day's gain is small, and the noise that the last few batches would leave could outweigh it.
            plan = replace(plan, fading_task=len(tasks) - workers, task_rows=max(rows / len(tasks), 1))

        def record(event: pb.TrainResponse) -> None:
            self._ledger.note(event, time.monotonic())
            if event.report.finished:
                journal.finish(number, refit, event.report)
                self._save(within_epoch=True)

        self._watcher.begin_pass(epoch_title(number, refit), rows)
        with trace.span("epoch", number=number, refit=refit):
            reports = self._run(plan, [task for task in tasks if task.id not in earlier], earlier, record)
        self._ledger.end_pass()
        if not (examples := sum(report.examples for report in reports)):
            raise InvalidArgumentError("no rows are left to train on; hold out fewer with --validation")
        return examples, self._mean_loss(reports)

    def _evaluate(self, title: str, tables: ModelTables, data: Dataset, held: bool) -> dict[str, float]:
        self._watcher.begin_pass(title, data.held_rows if held else data.rows)
        plan = Plan(self._schema, self._recipe, tables.names, "held" if held else "all")
        tally = Tally(self._loss)
        with trace.span("validate" if held else "test"):
            reports = self._run(plan, data.evaluation_tasks(self._passes.workers, held=held), {}, None)
        for report in reports:
            tally.merge(report.tally)
        if held and not tally.weight:
            raise InvalidArgumentError("no rows were held out; raise --validation, or set it to 0")
        if not tally.weight:
            which = " with a weight above 0" if tally.examples else ""
            raise InvalidArgumentError(
                f"the test files hold no rows{which}; give other files, or leave out --test"
            )
        return tally.metrics()

    def _run(
        self,
        plan: Plan,
        tasks: Sequence[pb.Task],
        reports: dict[int, pb.TaskReport],
        record: Callable[[pb.TrainResponse], None] | None,
    ) -> list[pb.TaskReport]:
        """Returns every task's last report, in an order that does not depend on timing."""
        so_far = pb.TaskReport()

        def count(report: pb.TaskReport, earlier: pb.TaskReport) -> None:
            """A task's report replaces its earlier one."""
            so_far.examples += report.examples - earlier.examples
            so_far.weight += report.weight - earlier.weight
            so_far.loss += report.loss - earlier.loss

        def handle(event: pb.TrainResponse) -> None:
            if record:
                record(event)
            if event.HasField("lost"):
                again = "; its tasks go to others" if event.lost.tasks else ""
                self._watcher.say(f"Lost {event.lost.worker} ({event.lost.reason}){again}")
            if event.HasField("report"):
                count(event.report, reports.get(event.report.task, pb.TaskReport()))
                reports[event.report.task] = event.report
                if so_far.examples:
                    self._watcher.advance(so_far.examples, self._mean_loss([so_far]))

        for report in reports.values():
            count(report, pb.TaskReport())
        self._passes.run(self._name, plan, tasks, handle)
        return [reports[task] for task in sorted(reports)]

    def _mean_loss(self, reports: list[pb.TaskReport]) -> float:
        weight = sum(report.weight if self._schema.weighted else report.examples for report in reports)
        return shown_loss(self._schema, sum(report.loss for report in reports), weight)

    def _save(self, within_epoch: bool) -> None:
        if self._checkpoints and (not within_epoch or time.monotonic() > self._save_at):
            self._ps.checkpoint(CHECKPOINT)
            self._save_at = time.monotonic() + _SAVE_INTERVAL_S

    def _validation_loss(self, epoch: Epoch) -> float:
        """In the units of `Loss.baseline`."""
        if self._is_implicit:
            return -epoch.validation["ndcg_at_10"]
        if "rmse" in epoch.validation:
            return (epoch.validation["rmse"] / (self._schema.label_std or 1.0)) ** 2 / 2
        return epoch.validation["logloss"]
