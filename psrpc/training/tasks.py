"""Cuts a job's files into tasks, each a fair sample of the whole, and sets rows aside for validation."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np

from psrpc.data import Schema, Split, file_size, make_splits, read
from psrpc.errors import ResourceExhaustedError
from psrpc.v1 import job_pb2

# Feature values that a worker shuffles at a time, at 12 bytes each. A task is sized to fit.
BUFFER_ENTRIES = 2**22
_MOST_FILES = 20_000
_MOST_SPLITS = 8192


@dataclass(frozen=True)
class Piece:
    """A split as one job sees it.

    Attributes:
        number: Its place in the data. With a row's place in the split, this decides if the row is held out.
        held_share: The fraction of its first `held_within` rows that are held out.
    """

    path: str
    start: int
    stop: int
    number: int
    held_share: float
    held_within: int

    @property
    def split(self) -> Split:
        return Split(self.path, self.start, self.stop)

    def to_json(self) -> str:
        return json.dumps(astuple(self), separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> "Piece":
        return cls(*json.loads(text))


class Dataset:
    """Some files, cut up.

    Attributes:
        spill: The rows are sorted by label, in splits too large to mix in memory.
    """

    def __init__(self, paths: Sequence[str], schema: Schema, *, rows: float, held_rows: float = 0) -> None:
        if len(paths) > _MOST_FILES:
            raise ResourceExhaustedError(f"{len(paths):,} files are more than {_MOST_FILES:,}; join some")
        sizes = {path: max(file_size(path), 1) for path in paths}
        total = sum(sizes.values())
        self._buffers = math.ceil(rows * (schema.features_per_row + 1) / (0.75 * BUFFER_ENTRIES)) or 1
        # A task needs this many splits to hold every class of a sorted file in about the right share.
        self._mix = min(max(16, 4 * len(schema.classes)), 256)
        wanted = 1 if self._buffers == 1 else min(self._buffers * self._mix, _MOST_SPLITS)
        splits = make_splits(paths, schema, math.ceil(total / wanted))
        counts = Counter(split.path for split in splits)
        shares = [sizes[split.path] / total / counts[split.path] for split in splits]
        coarse = self._buffers > 1 and max(shares) > 4 / wanted
        self.spill = coarse and _sorted_by_label(splits, schema)
        self.rows, self.held_rows, self._coarse = rows, held_rows, coarse

        # Validation reads only the splits, and the leading rows, that it needs.
        held_share = held_rows / max(rows, 1)
        sparse = 0 < held_share < 0.1 and not self.spill
        stride = max(min(int(0.2 / held_share), len(splits) // (4 * self._mix)), 1) if sparse else 1
        within = 2**62
        if sparse and coarse:
            within, held_share = math.ceil(held_rows / 0.2 / len(splits[::stride])), 0.2
        else:
            held_share *= stride
        self.pieces = [
            Piece(
                s.path, s.start, s.stop, number, held_share if number % stride == stride // 2 else 0, within
            )
            for number, s in enumerate(splits)
        ]

    def training_tasks(self, workers: int, seed: int, epoch: int) -> list[job_pb2.Task]:
        """Each takes one split, drawn afresh every epoch, from each stretch of the data."""
        if self.spill or self._buffers == 1:
            return _tasks([self.pieces], workers)
        count = min(self._buffers, _MOST_SPLITS // self._mix)
        count = math.ceil(count / workers) * workers
        if self._coarse:
            count = min(count, workers if len(self.pieces) >= 4 * workers else 1)
        count = min(count, len(self.pieces))
        random = np.random.default_rng([seed, epoch])
        groups: list[list[Piece]] = [[] for _ in range(count)]
        for start in range(0, len(self.pieces), count):
            for group, piece in zip(
                random.permutation(count), self.pieces[start : start + count], strict=False
            ):
                groups[group].append(piece)
        return _tasks(groups, workers)

    def evaluation_tasks(self, workers: int, *, held: bool) -> list[job_pb2.Task]:
        pieces = [piece for piece in self.pieces if piece.held_share or not held]
        count = min(len(pieces), 2 * workers)
        return _tasks([pieces[first::count] for first in range(count)], 1)


def _tasks(groups: list[list[Piece]], workers: int) -> list[job_pb2.Task]:
    """With fewer groups than workers, several workers read the same group and share out its rows."""
    parts = max(workers // max(len(groups), 1), 1)
    shares = [(group, part) for group in groups for part in range(parts)]
    return [
        job_pb2.Task(id=number, splits=[piece.to_json() for piece in group], part=part, parts=parts)
        for number, (group, part) in enumerate(shares)
    ]


def _sorted_by_label(splits: Sequence[Split], schema: Schema) -> bool:
    """Whether neighbouring rows have the same label far more often than chance allows."""
    heads = (next(iter(read(split, schema)), None) for split in splits[:: math.ceil(len(splits) / 8)])
    steps = np.concatenate([np.empty(0), *(np.diff(head.labels) for head in heads if head is not None)])
    if schema.task == "regression":
        return bool(np.square(steps).sum() < 0.2 * len(steps) * 2 * schema.label_std**2)
    chance = 1 - float(np.square(schema.class_shares).sum())
    return bool(np.count_nonzero(steps) < 0.2 * len(steps) * chance)
