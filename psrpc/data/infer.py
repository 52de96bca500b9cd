"""Deciding a schema from a bounded sample of the training files."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from psrpc.data.cells import Survey
from psrpc.data.columns import choose_label, choose_role, choose_user_and_item, find_column
from psrpc.data.examples import Examples
from psrpc.data.files import reading
from psrpc.data.header import plain_name
from psrpc.data.jit import Array
from psrpc.data.labels import (
    MAX_CLASSES,
    LabelReader,
    Tally,
    choose_classes,
    choose_task,
    merge_synonyms,
)
from psrpc.data.reader import Encoder
from psrpc.data.scaling import fit_sparse
from psrpc.data.schema import Column, Schema, Task
from psrpc.data.sources import (
    ABSENT,
    SAMPLE_BYTES,
    Block,
    Source,
    detect_format,
    distinct_names,
    open_table,
)
from psrpc.errors import InvalidArgumentError

_FORMATS = {"libsvm": "libsvm", "libffm": "libffm", "csv": "table", "tsv": "table", "parquet": "table"}
_TASKS = ("binary", "multiclass", "regression")
_MAX_SAMPLED_FILES = 64
# If the sample may have missed a class, the labels in this much text are read.
LABEL_SCAN_BYTES = 1 << 30


@dataclass(frozen=True)
class _Sample:
    """Rows from across the training files, which hold `ratio` times as many."""

    files: list[tuple[str, list[Block]]]
    ratio: float

    @property
    def rows(self) -> int:
        return sum(len(block.cells) for _, blocks in self.files for block in blocks)


def infer_schema(
    paths: Sequence[str],
    *,
    label: str | None = None,
    task: str | None = None,
    categorical: Sequence[str] = (),
    numeric: Sequence[str] = (),
    ignore: Sequence[str] = (),
    positive: str | None = None,
    classes: Sequence[str] = (),
    format: str | None = None,
    ratings: bool = False,
) -> Schema:
    """Decide how to read the training files `paths`, and every later file. Options are as a user types them.

    Args:
        label: A column's name, or its position from 1. Likewise in `categorical`, `numeric` and `ignore`.
        task: "binary", "multiclass" or "regression".
        positive: The positive class of a binary task.
        classes: Every class, in order. Needed only when some are too rare to be found.
        format: "libsvm", "libffm", "csv", "tsv" or "parquet".
        ratings: Make each example (user, item) with a regression label. `categorical` may name the two.
    """
    task = _check_options(task, format, ratings, positive, classes)
    with reading("the training files"):
        filled = [path for path in paths if os.path.getsize(path)]
    if not filled:
        raise InvalidArgumentError(f"{paths[0]} is empty" if paths else "no training files were given")
    paths = filled
    schema = Schema(cast(Any, _FORMATS[format.lower()] if format else detect_format(paths[0])), "regression")
    flags = {"--categorical": categorical, "--numeric": numeric, "--ignore": ignore}
    flags["--label"] = [] if label is None else [label]
    claims: dict[int, str] = {}
    if schema.format == "table":
        schema, claims, triples = _name_columns(paths[0], schema, flags)
    elif ratings or any(flags.values()):
        need = "ratings need" if ratings else f"{next(flag for flag in flags if flags[flag])} needs"
        raise InvalidArgumentError(
            f"{need} a table with columns, but {paths[0]} is in {schema.format} format"
        )

    schema = replace(schema, partitions=_partitions(paths))
    sample = _take_sample(paths, schema)
    schema = replace(schema, sampled=sample.ratio > 1, estimated_rows=round(sample.rows * sample.ratio))
    surveys: dict[int, Survey] = {}
    if schema.format == "table":
        surveys = _survey_columns(sample, schema)
        schema = _with_label(schema, surveys, claims, ratings or triples)
        task = task or ("regression" if triples and label is None else None)
    schema = _with_task(schema, paths, sample, task, classes, positive)

    sources = [(Source(path, schema), blocks) for path, blocks in sample.files]
    labels = np.concatenate(
        [y for s, blocks in sources for y in map(LabelReader(s, schema, True), (b.cells for b in blocks))]
    )
    targets = labels.astype(np.float64) if schema.task == "regression" else None
    if ratings:
        schema = _with_user_and_item(schema, claims, categorical)
    elif schema.format == "table":
        schema = _with_roles(schema, surveys, claims, targets)
    else:
        rows = [block.sparse for _, blocks in sample.files for block in blocks if block.sparse]
        offsets = np.cumsum(np.concatenate([[0], *(np.diff(r.offsets) for r in rows)]))
        keys, values = np.concatenate([r.keys for r in rows]), np.concatenate([r.values for r in rows])
        schema = replace(schema, scaling=fit_sparse(offsets, keys, values, targets))
    encoded = (x for s, blocks in sources for x in map(Encoder(s, schema, labels_required=False), blocks))
    return _with_statistics(schema, labels, encoded)


def _check_options(
    task: str | None, format: str | None, ratings: bool, positive: str | None, classes: Sequence[str]
) -> Task | None:
    if format and format.lower() not in _FORMATS:
        raise InvalidArgumentError(f"--format {format} is not one of {', '.join(_FORMATS)}")
    if task is not None and task not in _TASKS:
        raise InvalidArgumentError(f"--task {task} is not one of {', '.join(_TASKS)}")
    if ratings and task not in (None, "regression"):
        raise InvalidArgumentError(f"ratings are a regression; drop --task {task}")
    task = "regression" if ratings else task
    if positive is not None and task not in (None, "binary"):
        raise InvalidArgumentError(f"--positive is for a binary task, not {task}; drop it")
    if classes and task == "regression":
        raise InvalidArgumentError("a regression has no classes; drop --classes")
    if classes and task is None:
        task = "multiclass" if len(classes) > 2 else "binary"
    return "binary" if positive is not None else cast(Task | None, task)


def _name_columns(
    path: str, schema: Schema, flags: dict[str, Sequence[str]]
) -> tuple[Schema, dict[int, str], bool]:
    """Also return the flag that claims each column, and whether the file is `::` ratings."""
    typed = frozenset(plain_name(name) for names in flags.values() for name in names if not name.isdecimal())
    table = open_table(path, typed)
    if table.width < 2:
        raise InvalidArgumentError(
            f"{path} has no rows with both a label and a feature; it should be LIBSVM, libffm, Parquet, "
            "or a table separated by commas, semicolons, tabs, bars, spaces or ::"
        )
    names = (
        distinct_names(table.names[: table.filled])
        if table.names
        else [str(i + 1) for i in range(table.width)]
    )
    claims: dict[int, str] = {}
    for flag, wanted in flags.items():
        for name in wanted:
            at = find_column(names, name, flag)
            if claims.setdefault(at, flag) != flag:
                raise InvalidArgumentError(
                    f"column {names[at]} is in both {claims[at]} and {flag}; choose one"
                )
    if len(table.nested | {i for i in claims if claims[i] == "--ignore"}) >= len(names):
        raise InvalidArgumentError(f"every column of {path} is in --ignore, or holds lists or records")
    columns = tuple(
        Column(name, "ignored", "lists or records")
        if i in table.nested and i not in claims
        else Column(name, "ignored" if claims.get(i) == "--ignore" else "categorical")
        for i, name in enumerate(names)
    )
    triples = table.separator == "::" and table.names is None and len(names) in (3, 4)
    if triples:
        claims = {0: "--categorical", 1: "--categorical", **claims}
    return replace(schema, columns=columns, named=table.names is not None), claims, triples


def _partitions(paths: Sequence[str]) -> tuple[str, ...]:
    """Spark and Hive move a column out of the files and into folder names, such as day=3."""
    folders = {folder for path in paths for folder in os.path.dirname(path).split(os.sep) if "=" in folder}
    counts = Counter(folder.partition("=")[0] for folder in folders)
    return tuple(sorted(name for name, count in counts.items() if count > 1))


def _take_sample(paths: Sequence[str], schema: Schema) -> _Sample:
    count = min(len(paths), _MAX_SAMPLED_FILES)
    chosen = [paths[i * (len(paths) - 1) // max(1, count - 1)] for i in range(count)]
    sizes = [os.path.getsize(path) for path in chosen]
    files, rows, estimate = [], 0, 0.0
    for path, size in zip(chosen, sizes, strict=True):
        blocks, ratio = Source(path, schema).sample(max(16 << 10, SAMPLE_BYTES * size // max(1, sum(sizes))))
        if blocks:
            files.append((path, blocks))
            rows += sum(len(block.cells) for block in blocks)
            estimate += sum(len(block.cells) for block in blocks) * ratio
    if rows < 2:
        raise InvalidArgumentError(f"{paths[0]} has no rows to train on beyond its first; check the file")
    return _Sample(files, estimate / rows * (sum(map(os.path.getsize, paths)) / sum(sizes)))


def _survey_columns(sample: _Sample, schema: Schema) -> dict[int, Survey]:
    used = [i for i, column in enumerate(schema.columns) if column.role != "ignored"]
    parts = []
    for path, blocks in sample.files:
        places = np.array(Source(path, schema).places)[used]
        parts += [block.cells.flattened(places).survey(0) for block in blocks]
    return dict(zip(used, Survey.by_column(parts, len(used)), strict=True))


def _with_label(schema: Schema, surveys: dict[int, Survey], claims: dict[int, str], ratings: bool) -> Schema:
    names = [column.name for column in schema.columns]
    at = next((i for i, flag in claims.items() if flag == "--label"), ABSENT)
    guessed = False
    if at == ABSENT:
        free = {i: survey for i, survey in surveys.items() if i not in claims}
        at, guessed = choose_label(names, free, schema.named, ratings)
    columns = list(schema.columns)
    columns[at] = Column(names[at], "label", "a guess" if guessed else "")
    return replace(schema, label=names[at], columns=tuple(columns))


def _with_task(
    schema: Schema,
    paths: Sequence[str],
    sample: _Sample,
    task: Task | None,
    classes: Sequence[str],
    positive: str | None,
) -> Schema:
    if task == "regression":
        return schema
    tally, per_file = Tally(), []
    for path, blocks in sample.files:
        place = Source(path, schema).label_place
        per_file.append(set[int]().union(*(tally.add(block.cells, place) for block in blocks)))
    if not tally.rows:
        return schema  # Reading the labels reports the first row, which has none.
    has_classes = (task or choose_task(tally, schema.label)) != "regression"
    if schema.sampled and has_classes and not classes and tally.may_lack_classes():
        _scan_labels(paths, schema, tally)
    merge_synonyms(tally, per_file)
    if task != "multiclass":
        tally.drop_stray()
    task = task or choose_task(tally, schema.label)
    if task == "regression":
        return schema
    found = choose_classes(tally, task, classes, positive, schema.label, schema.sampled)
    return replace(schema, task=task, classes=found)


def _scan_labels(paths: Sequence[str], schema: Schema, tally: Tally) -> None:
    scanned = 0
    for path in paths:
        source = Source(path, schema)
        for split in source.splits(LABEL_SCAN_BYTES):
            for block in source.read(split):
                tally.add(block.cells, source.label_place)
                scanned += len(block.cells.data) + len(block.cells)
                if scanned > LABEL_SCAN_BYTES or len(tally.labels) > MAX_CLASSES:
                    return


def _with_user_and_item(schema: Schema, claims: dict[int, str], categorical: Sequence[str]) -> Schema:
    names = [column.name for column in schema.columns]
    pair = [find_column(names, name, "--categorical") for name in categorical]
    if "--numeric" in claims.values() or len(pair) not in (0, 2) or len(set(pair)) != len(pair):
        raise InvalidArgumentError("ratings use two columns only; name them with --categorical USER,ITEM")
    free = [i for i, column in enumerate(schema.columns) if column.role == "categorical"]
    user, item = pair or choose_user_and_item(names, free)
    columns = tuple(
        c
        if c.role == "label"
        else Column(c.name, "user" if i == user else "item" if i == item else "ignored")
        for i, c in enumerate(schema.columns)
    )
    return replace(schema, columns=columns, ratings=True)


def _with_roles(
    schema: Schema, surveys: dict[int, Survey], claims: dict[int, str], targets: Array | None
) -> Schema:
    columns = list(schema.columns)
    for i, survey in surveys.items():
        if columns[i].role != "label":
            forced = claims[i].removeprefix("--") if i in claims else None
            columns[i] = choose_role(
                columns[i].name, survey, targets, forced=forced, sampled=schema.sampled, width=len(surveys)
            )
    if all(column.role in ("label", "ignored") for column in columns):
        raise InvalidArgumentError(
            f"no column is left to learn from beside the label, {schema.label}; "
            "name one with --categorical or --numeric"
        )
    return replace(schema, columns=tuple(columns))


def _with_statistics(schema: Schema, labels: Array, blocks: Iterable[Examples]) -> Schema:
    keys, square = 0, 0.0
    for block in blocks:
        keys += len(block.keys)
        square += float(np.square(block.values, dtype=np.float64).sum())
    counts = (
        np.bincount(labels.astype(np.int64), minlength=len(schema.classes)) if schema.classes else np.empty(0)
    )
    return replace(
        schema,
        class_shares=tuple((counts / len(labels)).tolist()),
        label_mean=float(labels.mean(dtype=np.float64)),
        label_std=float(labels.std(dtype=np.float64)),
        label_min=float(labels.min()),
        label_max=float(labels.max()),
        features_per_row=keys / len(labels),
        row_norm=float(f"{(square / len(labels)) ** 0.5:.6g}") or 1.0,
    )
