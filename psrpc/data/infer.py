"""Deciding a schema from a bounded sample of the training files."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast, get_args

import numpy as np

from psrpc.data.cells import UNIT, BadRows, Cells, Survey
from psrpc.data.columns import choose_label, choose_role, choose_user_and_item, find_column
from psrpc.data.files import file_size
from psrpc.data.jit import Array
from psrpc.data.labels import MAX_CLASSES, LabelReader, Tally, choose_classes, choose_task, merge_synonyms
from psrpc.data.reader import Encoder
from psrpc.data.scaling import fit_scale, fit_sparse
from psrpc.data.schema import Column, Reading, Role, Schema, Task, distinct_names, plain_name
from psrpc.data.sources import SAMPLE_BYTES, Source, detect_format, open_matched, open_table
from psrpc.data.table import ABSENT, Table
from psrpc.data.text import Stream
from psrpc.data.values import NO_NUMBER
from psrpc.errors import InvalidArgumentError

_MAX_SAMPLED_FILES = 64
# If the sample may have missed a class, the labels in this much text are read.
LABEL_SCAN_BYTES = 1 << 30


class _Block(NamedTuple):
    table: Table
    cells: Cells


def infer_schema(
    paths: Sequence[str] | Stream,
    *,
    label: str | None = None,
    task: str | None = None,
    categorical: Sequence[str] = (),
    numeric: Sequence[str] = (),
    ignore: Sequence[str] = (),
    weight: str | None = None,
    positive: str | None = None,
    classes: Sequence[str] = (),
    ratings: bool = False,
    **reading: Any,
) -> Schema:
    """Decide how to read the training files `paths`, and every later file. Options are the flags, as typed.

    With `ratings`, each example is (user, item). `reading` are the fields of Reading.
    """
    task, given, sources = (
        _check_options(task, ratings, positive, classes),
        Reading(**reading),
        _filled(paths),
    )
    if isinstance(paths, Stream):
        paths.gather(SAMPLE_BYTES)
    format, layout = detect_format(sources[0], given), replace(given, skip_bad_rows=0)
    schema = Schema(format, "regression", weighted=weight is not None, layout=layout, reading=given)
    flags = {"--categorical": categorical, "--numeric": numeric, "--ignore": ignore}
    flags |= {
        flag: [str(name)] for flag, name in (("--label", label), ("--weight", weight)) if name is not None
    }
    claims: dict[int, str] = {}
    if format == "table":
        schema, claims, triples = _name_columns(sources[0], schema, flags)
    elif ratings or any(flags[flag] for flag in flags if (flag, weight) != ("--weight", "label")):
        need = "ratings need" if ratings else f"{next(flag for flag in flags if flags[flag])} needs"
        raise InvalidArgumentError(
            f"{need} a table with columns, but {_name(sources[0])} is in {format} format"
        )

    schema, sample = _take_sample(sources, replace(schema, partitions=_partitions(sources)))
    surveys = _survey_columns(sample, schema)
    if format != "table":
        seen = any((cells.stops[:, 1] > cells.starts[:, 1]).any() for _, cells in sample)
        schema = replace(schema, weighted=schema.weighted or seen or (format == "vw" and schema.sampled))
    elif task != "implicit":
        schema = _with_label(schema, surveys, claims, ratings or triples)
        task = task or ("regression" if triples and label is None else None)
    elif label is not None:
        raise InvalidArgumentError("--task implicit learns from pairs alone; drop --label")
    schema = _with_task(schema, sources, sample, task, classes, positive)

    targets = None
    if schema.task == "regression":
        labels = np.concatenate([LabelReader(table, schema, True)(cells, {}) for table, cells in sample])
        targets = np.nan_to_num(labels.astype(np.float64), nan=np.median(np.nan_to_num(labels)))
    if ratings:
        schema = _with_user_and_item(schema, claims, categorical)
    elif format == "table":
        schema = _with_roles(schema, sample, surveys, claims, targets)
    else:
        offsets, keys, values = zip(*(cells.sparse or () for _, cells in sample), strict=True)
        joined = np.cumsum(np.concatenate([[0], *map(np.diff, offsets)]))
        schema = replace(
            schema, scaling=fit_sparse(joined, np.concatenate(keys), np.concatenate(values), targets)
        )
    return _with_bad_rows(_with_statistics(schema, sample), sources)


def adapt_schema(schema: Schema, paths: Sequence[str], **reading: Any) -> Schema:
    """A model's schema, with the flags and the counts of rows of some new training files."""
    schema, sample = _take_sample(sources := _filled(paths), replace(schema, reading=Reading(**reading)))
    _with_statistics(schema, sample)  # So that a bad row is found now, if it is in the sample.
    return _with_bad_rows(schema, sources)


def check_test_files(paths: Sequence[str], schema: Schema) -> list[str]:
    """Refuse files of the wrong kind now, not after hours of training. Returns lines to print."""
    if schema.reading.skip_bad_rows:
        skipped = _with_bad_rows(schema, paths).skipped
        return [f"Skipped in the test files: {skipped}"] if skipped else []
    for table in (open_matched(path, schema) for path in paths[:1]):
        list(Encoder(table, schema, True).encode(table.first_rows(BadRows(0)), BadRows(0)))
    return []


def _name(source: Source) -> str:
    return source if isinstance(source, str) else source.name


def _filled(paths: Sequence[str] | Stream) -> Sequence[Source]:
    if isinstance(paths, Stream):
        return [paths]
    if not (filled := [path for path in paths if file_size(path)]):
        raise InvalidArgumentError(f"{paths[0]} is empty" if paths else "no training files were given")
    return filled


def _sampled_faults(schema: Schema) -> BadRows:
    """Rows to skip are counted later, over all the data."""
    return BadRows(math.inf if schema.reading.skip_bad_rows else 0)


def _with_bad_rows(schema: Schema, sources: Sequence[Source]) -> Schema:
    """Count them in one pass, since each worker sees only some. A stream's are counted as it is read."""
    bad = BadRows(schema.reading.skip_bad_rows)
    for table in (open_matched(path, schema) for path in sources if bad.allowed and isinstance(path, str)):
        for _ in Encoder(table, schema, True).encode(table.read(None, bad), bad):
            pass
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


def _name_columns(
    source: Source, schema: Schema, flags: dict[str, Sequence[str]]
) -> tuple[Schema, dict[int, str], bool]:
    """Also return the flag that claims each column, and whether the file is `::` ratings."""
    typed = frozenset(plain_name(name) for names in flags.values() for name in names if not name.isdecimal())
    table = open_table(source, schema, typed)
    if table.width < 2:
        raise InvalidArgumentError(
            f"{table.name} has no rows with both a label and a feature; give --delimiter if its cells are not "
            "separated by commas, semicolons, tabs, bars, spaces or ::, or --format if it is not a table"
        )
    names = distinct_names(
        table.names[: table.filled] if table.names else [str(i + 1) for i in range(table.width)]
    )
    claims: dict[int, str] = {}
    for flag, wanted in flags.items():
        for name in wanted:
            at = find_column(names, name, flag)
            if claims.setdefault(at, flag) != flag:
                raise InvalidArgumentError(
                    f"column {names[at]} is in both {claims[at]} and {flag}; choose one"
                )
    claims = {i: "--ignore" for i, role in table.nested.items() if role == "ignored"} | claims
    if list(claims.values()).count("--ignore") >= len(names):
        raise InvalidArgumentError(f"every column of {table.name} is in --ignore, or holds records")
    columns = []
    for i, name in enumerate(names):
        claimed: Any = {"--ignore": "ignored", "--weight": "weight", "--label": "label"}.get(
            claims.get(i, "")
        )
        role: Role = claimed or ("list" if table.nested.get(i) == "list" else "categorical")
        columns.append(Column(name, role, "records" if role == table.nested.get(i) == "ignored" else ""))
    triples = table.layout.delimiter == "::" and table.names is None and len(names) in (3, 4)
    if triples:
        claims = {0: "--categorical", 1: "--categorical", **claims}
    schema = replace(schema, columns=tuple(columns), named=table.names is not None)
    table.match(schema)
    if table.layout.delimiter:
        schema = replace(schema, layout=table.layout, decimal_mark=table.mark)
    return replace(schema, date_order=table.order), claims, triples


def _partitions(sources: Sequence[Source]) -> tuple[str, ...]:
    """Spark and Hive move a column out of the files and into folder names, such as day=3."""
    folders = {
        name for source in sources for name in os.path.dirname(_name(source)).split("/") if "=" in name
    }
    counts = Counter(folder.partition("=")[0] for folder in folders)
    return tuple(sorted(name for name, count in counts.items() if count > 1))


def _take_sample(sources: Sequence[Source], schema: Schema) -> tuple[Schema, list[_Block]]:
    """Rows from across the training files. The schema gets an estimate of how many they hold."""
    count = min(len(sources), _MAX_SAMPLED_FILES)
    sizes = {source: file_size(source) if isinstance(source, str) else 1 for source in sources}
    chosen = [sources[i * (len(sources) - 1) // max(1, count - 1)] for i in range(count)]
    sample, estimate, size = [], 0.0, sum(sizes[source] for source in chosen)
    for source in chosen:
        table = open_matched(source, schema)
        blocks, ratio = table.sample(
            max(16 << 10, SAMPLE_BYTES * sizes[source] // size), _sampled_faults(schema)
        )
        if schema.weighted and table.place(schema, "weight") == ABSENT:
            raise InvalidArgumentError(f"{table.name} lacks the column of weights; add it, or drop --weight")
        sample += [_Block(table, cells) for cells in blocks]
        estimate += sum(map(len, blocks)) * ratio * (sum(sizes.values()) / size)
    if (rows := sum(len(cells) for _, cells in sample)) < 2:
        raise InvalidArgumentError(
            f"{_name(sources[0])} has no rows to train on beyond its first; check the file"
        )
    return replace(schema, sampled=estimate > rows, estimated_rows=round(estimate)), sample


def _survey_columns(sample: list[_Block], schema: Schema) -> dict[int, Survey]:
    used = [i for i, column in enumerate(schema.columns) if column.role == "categorical"]
    parts = [cells.flattened(np.array(table.places)[used]).survey(0) for table, cells in sample if used]
    grids = [np.concatenate(field).reshape(-1, len(used)).T for field in zip(*parts, strict=True)]
    return {i: Survey(*fields) for i, *fields in zip(used, *grids, strict=True)}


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
    schema: Schema, sources: Sequence[Source], sample: list[_Block],
    task: Task | None, classes: Sequence[str], positive: str | None,
) -> Schema:  # fmt: skip
    if task in ("regression", "implicit"):
        return replace(schema, task=task)
    tally, per_file = Tally(max(1, schema.reading.skip_bad_rows)), dict[Table, set[int]]()
    for table, cells in sample:
        per_file.setdefault(table, set()).update(tally.add(cells, LabelReader(table, schema, True).place))
    if not tally.rows:
        return schema  # Reading the labels reports the first row, which has none.
    has_classes = (task or choose_task(tally, schema.label)) != "regression"
    if schema.sampled and has_classes and not classes and tally.may_lack_classes():
        _scan_labels(sources, schema, tally)
    merge_synonyms(tally, list(per_file.values()))
    if task != "multiclass":
        tally.drop_stray()
    task = task or choose_task(tally, schema.label)
    if task == "regression":
        return schema
    found = choose_classes(tally, task, classes, positive, schema.label, schema.sampled)
    return replace(schema, task=task, classes=found)


def _scan_labels(sources: Sequence[Source], schema: Schema, tally: Tally) -> None:
    scanned = 0
    for table in (open_matched(path, schema) for path in sources if isinstance(path, str)):
        for cells in table.read(None, _sampled_faults(schema)):
            tally.add(cells, table.place(schema, "label"))
            scanned += len(cells.data) + len(cells)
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
        if c.role in ("label", "weight")
        else Column(c.name, "user" if i == user else "item" if i == item else "ignored")
        for i, c in enumerate(schema.columns)
    )
    return replace(schema, columns=columns, ratings=True)


def _with_roles(
    schema: Schema,
    sample: list[_Block],
    surveys: dict[int, Survey],
    claims: dict[int, str],
    targets: Array | None,
) -> Schema:
    columns, width = list(schema.columns), sum(column.role != "ignored" for column in schema.columns)
    for i, survey in surveys.items():
        if columns[i].role != "label":
            forced = claims[i].removeprefix("--") if i in claims else None
            columns[i] = choose_role(
                columns[i].name, survey, targets, forced=forced, sampled=schema.sampled, width=width
            )
    for i in (
        i for i, column in enumerate(columns) if column.role == "list" and claims.get(i) != "--categorical"
    ):
        texts = [
            cells.text(table.places[i], row) for table, cells in sample[:8] for row in range(len(cells))[:200]
        ]
        found = Cells.of(UNIT.join(texts).split(UNIT)).survey(0)
        numbers = found.numbers[found.categories > NO_NUMBER]
        if len(numbers) and np.isfinite(numbers).all() and (i in claims or (numbers % 1).any()):
            columns[i] = Column(columns[i].name, "vector", scale=fit_scale(numbers, None, centred=False))
    if not replace(schema, columns=tuple(columns)).features:
        raise InvalidArgumentError(
            f"no column is left to learn from beside the label, {schema.label}; "
            "name one with --categorical or --numeric"
        )
    return replace(schema, columns=tuple(columns))


def _with_statistics(schema: Schema, sample: list[_Block]) -> Schema:
    keys, square, parts = 0, 0.0, []
    for table, cells in sample:
        for block in Encoder(table, schema, True).encode([cells], _sampled_faults(schema)):
            keys += len(block.keys)
            square += float(np.square(block.values, dtype=np.float64).sum())
            parts.append([block.labels, np.ones(len(block)) if block.weights is None else block.weights])
    labels, weights = np.concatenate([np.empty((2, 0)), *parts], axis=1)
    if not weights.any():
        raise InvalidArgumentError(
            f"every row sampled from {sample[0].table.name} is bad, or has a weight of 0"
        )
    if schema.ratings and schema.task == "regression" and not np.ptp(labels):
        raise InvalidArgumentError(
            f"every rating in column {schema.label} is {labels[0]:g}; to learn from pairs alone, give --task implicit"
        )
    counts = (
        np.bincount(labels.astype(np.int64), weights, len(schema.classes)) if schema.classes else np.empty(0)
    )
    mean = float(np.average(labels, weights=weights))
    return replace(
        schema,
        class_shares=tuple((counts / weights.sum()).tolist()),
        label_mean=mean,
        label_std=float(np.average((labels - mean) ** 2, weights=weights) ** 0.5),
        label_min=float(labels.min()),
        label_max=float(labels.max()),
        weight_mean=float(weights.mean()),
        estimated_rows=schema.estimated_rows if schema.sampled else len(labels),
        features_per_row=keys / len(labels),
        row_norm=float(f"{(square / len(labels)) ** 0.5:.6g}") or 1.0,
    )
