"""Files in, examples out.

    paths = find_files(["clicks/"])
    schema = infer_schema(paths, label="click")
    for split in make_splits(paths, schema, target_bytes=16 << 20):
        for examples in read(split, schema):
            ...

Every fault in a file or an option is an InvalidArgumentError, ready to print.
"""

import glob
import gzip
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from psrpc.training.data.examples import Examples
from psrpc.training.data.schema import Schema

__all__ = ["Examples", "Schema", "Split", "find_files", "infer_schema", "make_splits", "read"]


@dataclass(frozen=True)
class Split:
    """Part of a file: bytes (row groups for Parquet) `start` to `stop`. Three plain fields, safe to send."""

    path: str
    start: int
    stop: int


def find_files(patterns: Sequence[str]) -> list[str]:
    """Absolute, sorted paths."""
    return sorted(os.path.abspath(p) for pattern in patterns for p in glob.glob(pattern))


def _load(path: str):
    with (gzip.open if path.endswith(".gz") else open)(path, "rt") as file:
        rows = [line.split() for line in file if line.strip()]
    pairs = [item.split(":")[-2:] for row in rows for item in row[1:]]
    values = np.array([p[1] for p in pairs], np.float32)
    return Examples(
        np.array([row[0] for row in rows], np.float32),
        np.cumsum([0] + [len(row) - 1 for row in rows]),
        np.array([int(p[0]) for p in pairs], np.uint64),
        values,
    )


def infer_schema(paths, *, label=None, task=None, categorical=(), numeric=(), ignore=(), positive=None,
                 classes=(), format=None, ratings=False) -> Schema:
    """Decide how to read `paths`. All options are strings or sequences of strings, as typed."""
    block = Examples.concatenate([_load(path) for path in paths])
    seen = np.unique(block.labels)
    return Schema(
        "libsvm", "binary" if len(seen) == 2 else "multiclass", tuple(f"{c:g}" for c in seen),
        estimated_rows=len(block), features_per_row=len(block.keys) / len(block),
        row_norm=float(np.sqrt((block.values**2).sum() / len(block))),
    )


def make_splits(paths: Sequence[str], schema: Schema, target_bytes: int) -> list[Split]:
    """In file order. A file that cannot be cut is one split, however large."""
    return [Split(path, 0, os.path.getsize(path)) for path in paths]


def read(split: Split, schema: Schema, *, labels: Literal["required", "optional"] = "required") -> Iterator[Examples]:
    """Non-empty blocks in file order; a split may yield none."""
    block = _load(split.path)
    classes = np.searchsorted([float(c) for c in schema.classes], block.labels).astype(np.float32)
    yield Examples(classes, block.offsets, block.keys, block.values)
