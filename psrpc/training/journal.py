"""A job's progress, kept in a table so that a checkpoint carries it along with the weights."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from psrpc.errors import InvalidArgumentError
from psrpc.init import Zeros
from psrpc.v1 import job_pb2

if TYPE_CHECKING:
    from psrpc.client.blocking import Client

TITLES = {
    "logloss": "log-loss",
    "auc": "AUC",
    "accuracy": "accuracy",
    "rmse": "RMSE",
    "recall_at_10": "recall@10",
    "ndcg_at_10": "NDCG@10",
}
# The layout's version is part of the name, so another release finds nothing to resume.
_SUFFIX = "/journal-1"
_METRICS = ("logloss", "auc", "accuracy", "rmse")
_DIM = 3 + len(_METRICS)
# Rows of an epoch that are not tasks.
_RANKED, _BEGUN, _ENDED = range(2**32 - 3, 2**32)
_RANKING_METRICS = ("recall_at_10", "ndcg_at_10")
_FINGERPRINT = 0


@dataclass(frozen=True)
class Epoch:
    """One pass of training.

    Attributes:
        number: Counted from 1, and from 1 again when `refit`.
        refit: Part of the run on all rows that follows once validation has chosen the number of epochs.
        loss: Log-loss or RMSE over its examples, each scored before it was learned from.
        validation: Metrics on the held-out rows afterwards, if there are any.
    """

    number: int
    refit: bool
    examples: int
    seconds: float
    loss: float
    validation: dict[str, float] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return epoch_title(self.number, self.refit)


def epoch_title(number: int, refit: bool) -> str:
    return f"{'Refit' if refit else 'Epoch'} {number}"


def job_names(tables: Iterable[str]) -> list[str]:
    """The jobs whose journals are among these tables."""
    return [name.removesuffix(_SUFFIX) for name in tables if name.endswith(_SUFFIX)]


class Journal:
    def __init__(self, ps: "Client", job: str) -> None:
        self.job = job
        self._table = ps.table(job + _SUFFIX, _DIM, dtype="float64")
        self._rows = {
            key: row
            for keys, rows in self._table.items()
            for key, row in zip(keys.tolist(), rows.tolist(), strict=True)
        }

    @classmethod
    def claim(cls, ps: "Client", job: str, fingerprint: int) -> "Journal | None":
        """A new journal, or None if another job has this name."""
        try:
            # Of two jobs that start at once, the seeds make the second one's definition conflict.
            ps.table(job + _SUFFIX, _DIM, dtype="float64", init=Zeros(seed=secrets.randbits(63)))
        except InvalidArgumentError:
            return None
        journal = cls(ps, job)
        journal._write(_FINGERPRINT, [fingerprint])
        return journal

    @property
    def fingerprint(self) -> int:
        return int(self._rows.get(_FINGERPRINT, [0])[0])

    @property
    def entries(self) -> int:
        """The number of tasks and epochs finished."""
        return sum(key != _FINGERPRINT and key % 2**32 != _BEGUN for key in self._rows)

    def ended(self, number: int, refit: bool) -> Epoch | None:
        if (row := self._rows.get(_key(number, refit, _ENDED))) is None:
            return None
        validation = {name: value for name, value in zip(_METRICS, row[3:], strict=True) if value >= 0}
        validation.update(
            zip(_RANKING_METRICS, self._rows.get(_key(number, refit, _RANKED), ()), strict=False)
        )
        return Epoch(number, refit, int(row[0]), row[1], row[2], validation)

    def has_begun(self, refit: bool) -> bool:
        return _key(1, refit, _BEGUN) in self._rows

    def begin(self, number: int, refit: bool, workers: int) -> int:
        """Returns the number of workers that the epoch's tasks were first cut for."""
        if (key := _key(number, refit, _BEGUN)) not in self._rows:
            self._write(key, [workers])
        return int(self._rows[key][0])

    def finished(self, number: int, refit: bool, task: int) -> job_pb2.TaskReport | None:
        if (row := self._rows.get(_key(number, refit, task))) is None:
            return None
        return job_pb2.TaskReport(task=task, examples=int(row[0]), loss=row[1], weight=row[2], finished=True)

    def finish(self, number: int, refit: bool, report: job_pb2.TaskReport) -> None:
        self._write(_key(number, refit, report.task), [report.examples, report.loss, report.weight])

    def end(self, epoch: Epoch) -> None:
        if _RANKING_METRICS[0] in epoch.validation:
            ranks = [epoch.validation[name] for name in _RANKING_METRICS]
            self._write(_key(epoch.number, epoch.refit, _RANKED), ranks)
        metrics = [epoch.validation.get(name, -1.0) for name in _METRICS]
        self._write(
            _key(epoch.number, epoch.refit, _ENDED), [epoch.examples, epoch.seconds, epoch.loss, *metrics]
        )

    def _write(self, key: int, numbers: list[float]) -> None:
        self._rows[key] = row = numbers + [0.0] * (_DIM - len(numbers))
        self._table.assign(np.array([key], np.uint64), np.array([row]))


def _key(number: int, refit: bool, task: int) -> int:
    return refit << 62 | number << 32 | task
