"""Deciding a schema from a sample of the training files."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast, get_args

import numpy as np

from psrpc.data.cells import UNIT, BadRows, Cells, Survey
from psrpc.data.columns import choose_label, choose_role, choose_user_and_item, find_column
from psrpc.data.files import file_size
from psrpc.data.labels import MAX_CLASSES, LabelReader, SeenLabels, choose_classes, choose_task
from psrpc.data.reader import Encoder
from psrpc.data.scaling import fit_scale, fit_sparse
from psrpc.data.schema import Column, Reading, Role, Schema, Task, distinct_names, plain_name
from psrpc.data.sources import SAMPLE_BYTES, detect_format, open_matched, open_table
from psrpc.data.table import ABSENT, Table
from psrpc.data.text import Source, Stream
from psrpc.data.values import NO_NUMBER
from psrpc.errors import InvalidArgumentError
from psrpc.kernels.jit import Array

_MAX_SAMPLED_FILES = 64
# If the sample may have missed a class, the labels in this much text are read.
_LABEL_SCAN_BYTES = 1 << 30
_Sample = list[tuple[Table, Cells]]
_Claims = dict[int, str]  # The flag that names each column, without its dashes.
_CLAIMED: dict[str | None, Role] = {"ignore": "ignored", "weight": "weight", "label": "label"}


def infer_schema(
    paths: Sequence[str] | Stream,
    *,
    task: str | None = None,
    positive: str | None = None,
    classes: Sequence[str] = (),
    ratings: bool = False,
    **options: Any,
) -> Schema:
    """Decide how to read the training files `paths`, and every later file.

    Options are the flags, as typed: those that name columns, and the fields of Reading.
    With `ratings`, each example is (user, item).
    """
    flags = {flag: options.pop(flag, ()) for flag in ("categorical", "numeric", "ignore")}
    flags |= {flag: [name] for flag in ("label", "weight") if (name := options.pop(flag, None)) is not None}
    task = _check_options(task, ratings, positive, classes)
    reading, sources = Reading(**options), _filled(paths)
    format, layout = detect_format(sources[0], reading), replace(reading, skip_bad_rows=0)
    schema = Schema(format, "regression", weighted="weight" in flags, layout=layout, reading=reading)
    if format == "table":
        schema, claims = _name_columns(sources[0], schema, flags)
    elif ratings or (needs := [f for f in flags if flags[f] and (f, *flags[f]) != ("weight", "label")]):
        need = "ratings need" if ratings else f"--{needs[0]} needs"
        raise InvalidArgumentError(f"{need} a table with columns, but {sources[0]} is in {format} format")
    schema, sample = _take_sample(sources, replace(schema, partitions=_partitions(sources)))

    if format != "table":
        has_weights = any(cells.survey(1).categories.any() for _, cells in sample)
        # In Vowpal Wabbit's format any row may have a weight, also one that the sample missed.
        has_weights |= format == "vw" and schema.sampled
        schema = replace(schema, weighted=schema.weighted or has_weights)
        schema = _with_task(schema, sources, sample, task, classes, positive)
        offsets, keys, values = zip(*(cells.sparse or () for _, cells in sample), strict=True)
        rows = np.concatenate([*map(np.diff, offsets)]), np.concatenate(keys), np.concatenate(values)
        schema = replace(schema, scaling=fit_sparse(*rows, _targets(schema, sample)))
    else:
        surveys = _survey_columns(sample, schema)
        if triples := schema.layout.delimiter == "::" and not schema.named and len(schema.columns) in (3, 4):
            claims = {0: "categorical", 1: "categorical", **claims}
        if "label" in flags and task == "implicit":
            raise InvalidArgumentError("--task implicit learns from pairs alone; drop --label")
        if "label" not in flags and task != "implicit":
            free = {i: survey for i, survey in surveys.items() if i not in claims}
            at, guessed = choose_label(schema.names, free, schema.named, ratings or triples)
            schema = _with_columns(schema, {at: Column(schema.names[at], "label", "a guess" * guessed)})
            task = task or ("regression" if triples else None)
        schema = _with_task(schema, sources, sample, task, classes, positive)
        if ratings:
            schema = _with_user_and_item(schema, claims, flags["categorical"])
        else:
            schema = _with_roles(schema, sample, surveys, claims)
    return _with_bad_rows(_with_statistics(schema, sample), sources)


def adapt_schema(schema: Schema, paths: Sequence[str], **reading: Any) -> Schema:
    """A model's schema, with the flags and the counts of rows of some new training files."""
    schema, sample = _take_sample(sources := _filled(paths), replace(schema, reading=Reading(**reading)))
    _with_statistics(schema, sample)  # So that a bad row is found now, if it is in the sample.
    return _with_bad_rows(schema, sources)


def check_test_files(paths: Sequence[str], schema: Schema) -> list[str]:
    """Refuse files of the wrong kind now, not after hours of training. Returns lines to print."""
    encode = Encoder(open_matched(paths[0], schema), schema)
    for cells in encode.table.first_rows():
        encode(cells, _sampled_faults(schema))
    skipped = _with_bad_rows(schema, paths).skipped
    return [f"Skipped in the test files: {skipped}"] if skipped else []


def _filled(paths: Sequence[str] | Stream) -> Sequence[Source]:
    if isinstance(paths, Stream):
        paths.gather(SAMPLE_BYTES)
        return [paths]
    if not (filled := [path for path in paths if file_size(path)]):
        raise InvalidArgumentError(f"{paths[0]} is empty")
    return filled


def _sampled_faults(schema: Schema) -> BadRows:
    """Rows to skip are counted later, over all the data."""
    return BadRows(math.inf if schema.reading.skip_bad_rows else 0)


def _with_bad_rows(schema: Schema, sources: Sequence[Source]) -> Schema:
    """Count them in one pass, since each worker sees only some. A stream's are counted as it is read."""
    bad = BadRows(schema.reading.skip_bad_rows)
    for path in (path for path in sources if bad.allowed and isinstance(path, str)):
        encode = Encoder(open_matched(path, schema), schema)
        for cells in encode.table.read():
            encode(cells, bad)
    return replace(schema, skipped=str(bad) if bad.count else "")


def _check_options(
    task: str | None, ratings: bool, positive: str | None, classes: Sequence[str]
) -> Task | None:
    if task is not None and task not in get_args(Task):
        raise InvalidArgumentError(f"--task {task} is not one of {', '.join(get_args(Task))}")
    if task == "implicit" and not ratings:
        raise InvalidArgumentError("--task implicit needs --model mf")
    if ratings and task not in (None, "regression", "implicit"):
        raise InvalidArgumentError(f"ratings are a regression; drop --task {task}")
    task = task or ("regression" if ratings else None)
    if positive is not None and task not in (None, "binary"):
        raise InvalidArgumentError(f"--positive is for a binary task, not {task}; drop it")
    if classes and task in ("regression", "implicit"):
        raise InvalidArgumentError(f"the {task} task has no classes; drop --classes")
    if classes and task is None:
        task = "multiclass" if len(classes) > 2 else "binary"
    return "binary" if positive is not None else cast(Task | None, task)


def _name_columns(source: Source, schema: Schema, flags: dict[str, Sequence[str]]) -> tuple[Schema, _Claims]:
    """A column whose role is still open is taken to be categorical."""
    typed = {plain_name(name) for names in flags.values() for name in names if not name.isdecimal()}
    if (table := open_table(source, schema, typed)).width < 2:
        raise InvalidArgumentError(
            f"{source} has no rows with both a label and a feature; give --delimiter if its cells are not "
            "separated by commas, semicolons, tabs, bars, spaces or ::, or --format if it is not a table"
        )
    names = distinct_names(
        table.names[: table.filled] if table.names else [str(i + 1) for i in range(table.width)]
    )
    claims: _Claims = {}
    for flag, wanted in flags.items():
        for at in (find_column(names, name, f"--{flag}") for name in wanted):
            if claims.setdefault(at, flag) != flag:
                raise InvalidArgumentError(
                    f"column {names[at]} is in both --{claims[at]} and --{flag}; choose one"
                )
    columns = []
    for i, name in enumerate(names):
        nested = (table.nested or {}).get(i)
        if nested == "ignored" and i not in claims:
            columns.append(Column(name, "ignored", "records"))
        else:
            role = _CLAIMED.get(claims.get(i), "list" if nested == "list" else "categorical")
            columns.append(Column(name, role))
    if all(column.role == "ignored" for column in columns):
        raise InvalidArgumentError(f"every column of {source} is in --ignore, or holds records")
    schema = _with_columns(replace(schema, named=table.names is not None), dict(enumerate(columns)))
    table.match(schema)
    layout = table.layout if table.layout.delimiter else schema.layout
    return replace(schema, layout=layout, decimal_mark=table.mark, date_order=table.order), claims


def _with_columns(schema: Schema, changes: dict[int, Column]) -> Schema:
    columns = tuple((dict(enumerate(schema.columns)) | changes).values())
    return replace(schema, columns=columns, label=next((c.name for c in columns if c.role == "label"), None))


def _partitions(sources: Sequence[Source]) -> tuple[str, ...]:
    """Spark and Hive move a column out of the files and into folder names, such as day=3."""
    folders = {name for source in sources for name in os.path.dirname(str(source)).split("/") if "=" in name}
    counts = Counter(folder.partition("=")[0] for folder in folders)
    return tuple(sorted(name for name, count in counts.items() if count > 1))


def _take_sample(sources: Sequence[Source], schema: Schema) -> tuple[Schema, _Sample]:
    """Rows from across the training files. The schema gets an estimate of how many they hold."""
    count = min(len(sources), _MAX_SAMPLED_FILES)
    sizes = {source: file_size(source) if isinstance(source, str) else 1 for source in sources}
    chosen = [sources[i * (len(sources) - 1) // max(1, count - 1)] for i in range(count)]
    sample, estimate, size = [], 0.0, sum(sizes[source] for source in chosen)
    for source in chosen:
        table = open_matched(source, schema)
        blocks, ratio = table.sample(max(16 << 10, SAMPLE_BYTES * sizes[source] // size))
        if schema.weighted and table.place(schema, "weight") == ABSENT:
            raise InvalidArgumentError(f"{source} lacks the column of weights; add it, or drop --weight")
        for cells in blocks:
            _sampled_faults(schema).add(cells.locate, cells.faults)
            sample.append((table, cells))
        estimate += sum(map(len, blocks)) * ratio * (sum(sizes.values()) / size)
    if (rows := sum(len(cells) for _, cells in sample)) < 2:
        raise InvalidArgumentError(f"{sources[0]} has no rows to train on beyond its first; check the file")
    return replace(schema, sampled=estimate > rows, estimated_rows=round(estimate)), sample


def _survey_columns(sample: _Sample, schema: Schema) -> dict[int, Survey]:
    used = [i for i, column in enumerate(schema.columns) if column.role == "categorical"]
    parts = [cells.survey([table.places[i] for i in used]) for table, cells in sample]
    grids = [np.concatenate(field).T for field in zip(*parts, strict=True)]
    return {i: Survey(*fields) for i, *fields in zip(used, *grids, strict=True)}


def _with_task(
    schema: Schema, sources: Sequence[Source], sample: _Sample,
    task: Task | None, classes: Sequence[str], positive: str | None,
) -> Schema:  # fmt: skip
    if task in ("regression", "implicit"):
        return replace(schema, task=task)
    seen, per_file = SeenLabels(max(1, schema.reading.skip_bad_rows)), dict[Table, set[int]]()
    for table, cells in sample:
        per_file.setdefault(table, set()).update(seen.add(cells, LabelReader(table, schema).place))
    if not seen.rows:
        return schema  # Reading the labels reports the first row, which has none.
    has_classes = (task or choose_task(seen, schema.label)) != "regression"
    if schema.sampled and has_classes and not classes and seen.may_lack_classes():
        _scan_labels(sources, schema, seen)
    seen.merge_synonyms(list(per_file.values()))
    if task != "multiclass":
        seen.drop_stray()
    if (task := task or choose_task(seen, schema.label)) == "regression":
        return schema
    return replace(schema, task=task, classes=choose_classes(seen, task, classes, positive, schema))


def _scan_labels(sources: Sequence[Source], schema: Schema, seen: SeenLabels) -> None:
    scanned = 0
    for table in (open_matched(path, schema) for path in sources if isinstance(path, str)):
        for cells in table.read():
            seen.add(cells, table.place(schema, "label"))
            if (scanned := scanned + len(cells.data)) > _LABEL_SCAN_BYTES or len(seen.labels) > MAX_CLASSES:
                return


def _targets(schema: Schema, sample: _Sample) -> Array | None:
    """The labels of a regression, by which scales are chosen."""
    if schema.task != "regression":
        return None
    labels = np.concatenate([LabelReader(table, schema)(cells, {}) for table, cells in sample])
    return np.nan_to_num(labels.astype(np.float64), nan=np.median(np.nan_to_num(labels)))


def _with_user_and_item(schema: Schema, claims: _Claims, categorical: Sequence[str]) -> Schema:
    names = schema.names
    pair = [find_column(names, name, "--categorical") for name in categorical]
    if "numeric" in claims.values() or len(pair) not in (0, 2) or len(set(pair)) != len(pair):
        raise InvalidArgumentError("ratings use two columns only; name them with --categorical USER,ITEM")
    free = [i for i, column in enumerate(schema.columns) if column.role == "categorical"]
    user, item = pair or choose_user_and_item(names, free)
    others = [i for i, column in enumerate(schema.columns) if column.role not in ("label", "weight")]
    roles: dict[int, Role] = {**dict.fromkeys(others, "ignored"), user: "user", item: "item"}
    return _with_columns(replace(schema, ratings=True), {i: Column(names[i], roles[i]) for i in roles})


def _with_roles(schema: Schema, sample: _Sample, surveys: dict[int, Survey], claims: _Claims) -> Schema:
    targets, width = _targets(schema, sample), sum(column.role != "ignored" for column in schema.columns)
    chosen = {}
    for i, column in enumerate(schema.columns):
        if column.role == "categorical":
            chosen[i] = choose_role(column.name, surveys[i], targets, claims.get(i), schema.sampled, width)
        elif column.role == "list" and claims.get(i) != "categorical":
            lists = [
                cells.text(table.places[i], row)
                for table, cells in sample[:8]
                for row in range(len(cells))[:200]
            ]
            found = Cells.of(UNIT.join(lists).split(UNIT)).survey()
            numbers = found.numbers[found.categories > NO_NUMBER]
            if len(numbers) and np.isfinite(numbers).all() and (i in claims or (numbers % 1).any()):
                chosen[i] = Column(column.name, "vector", scale=fit_scale(numbers, None, centred=False))
    if not (schema := _with_columns(schema, chosen)).features:
        raise InvalidArgumentError(
            f"no column is left to learn from beside the label, {schema.label}; "
            "name one with --categorical or --numeric"
        )
    return schema


def _with_statistics(schema: Schema, sample: _Sample) -> Schema:
    blocks = [Encoder(table, schema)(cells, _sampled_faults(schema)) for table, cells in sample]
    labels = np.concatenate([block.labels for block in blocks], dtype=np.float64)
    weights = np.concatenate(
        [np.ones(len(b)) if b.weights is None else b.weights for b in blocks], dtype=np.float64
    )
    if not weights.any():
        raise InvalidArgumentError(f"every row sampled from {sample[0][0].name} is bad, or has a weight of 0")
    if schema.ratings and schema.task == "regression" and not np.ptp(labels):
        raise InvalidArgumentError(
            f"every rating in column {schema.label} is {labels[0]:g}; to learn from pairs alone, give --task implicit"
        )
    counts = np.bincount(labels.astype(np.int64), weights, len(schema.classes)) if schema.classes else ()
    mean = float(np.average(labels, weights=weights))
    square = sum(float(np.square(block.values, dtype=np.float64).sum()) for block in blocks)
    return replace(
        schema,
        class_shares=tuple(float(count / weights.sum()) for count in counts),
        label_mean=mean,
        label_std=float(np.average((labels - mean) ** 2, weights=weights) ** 0.5),
        label_min=float(labels.min()),
        label_max=float(labels.max()),
        weight_mean=float(weights.mean()),
        estimated_rows=schema.estimated_rows if schema.sampled else len(labels),
        features_per_row=sum(len(block.keys) for block in blocks) / len(labels),
        row_norm=float(f"{(square / len(labels)) ** 0.5:.6g}") or 1.0,
    )
