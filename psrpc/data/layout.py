"""Settling a delimited file's delimiter, quoting and header: by flags, by the model, or by its first lines."""

import logging
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median_high
from typing import NamedTuple

import numpy as np

from psrpc.data.cells import Cells
from psrpc.data.columns import is_usual_name
from psrpc.data.parser import split_rows
from psrpc.data.schema import Reading, Schema, listing, plain_name
from psrpc.data.text import Text
from psrpc.data.values import EITHER, NO_NUMBER
from psrpc.errors import InvalidArgumentError

log = logging.getLogger(__name__)
_DELIMITERS = ("\t", "::", ";", ",", "|")
_MAX_TITLE_ROWS = 30
_MAX_UNIT_COLUMNS = 100


class _Row(NamedTuple):
    cells: list[str]
    filled: list[str]
    first_line: int
    stop_line: int


class _Trial:
    """The first rows that are not empty, as one delimiter cuts them.

    Attributes:
        width: The most common number of cells above 1, which `share` of the rows have.
        header: The number of the first row that holds most of the `known` names.
    """

    def __init__(self, text: bytes, delimiter: str, schema: Schema, known: Collection[str]) -> None:
        quote = _choose_quote(text, delimiter, schema)
        self.layout = replace(schema.reading, delimiter=delimiter, quote=quote, skip_bad_rows=0)
        found = split_rows(text, delimiter, b'"' if quote is None else quote.encode())
        data, widths = Cells(*found[:3]), np.diff(found.firsts)
        self.rows: list[_Row] = []
        for row in np.flatnonzero(found.filled).tolist():
            cells = [data.text(column, row) for column in range(widths[row])]
            self.rows.append(_Row(cells, [cell for cell in cells if cell], *found.lines[row : row + 2]))
        counts = Counter(len(row.cells) for row in self.rows if len(row.cells) > 1)
        counts = counts or Counter(widths[widths > 1].tolist())  # There may be only empty ones.
        self.width = max(counts, key=counts.__getitem__, default=1)
        titles = next((i for i, row in enumerate(self.rows) if len(row.cells) > 1), 0)
        self.share = counts[self.width] / max(1, len(self.rows) - titles / 2)
        features = {plain_name(column.name) for column in schema.features if schema.named} or set(known)
        hits = [set(map(plain_name, row.filled)) & set(known) for row in self.rows[:_MAX_TITLE_ROWS] if known]
        headers = (i for i, hit in enumerate(hits) if len(hit) > len(known) / 2 or features <= hit)
        self.header = next(headers, None)


def _choose_quote(text: bytes, delimiter: str, schema: Schema) -> str | None:
    """None stands for the double quote, where nothing says otherwise."""
    if schema.reading.quote is not None:
        return schema.reading.quote
    lines = [line.split(delimiter.encode()) for line in text.splitlines() if line.strip()]
    # The first line may be a title, unless it opens a quote.
    even, ours = len(set(map(len, lines[not text.startswith(b'"') :]))) <= 1, schema.layout
    if delimiter == ours.delimiter and ours.quote is not None and (ours.quote or even):
        return ours.quote
    if delimiter in ("::", " ", ",", ";"):
        return None if delimiter in (",", ";") else ""
    # Programs that write tabs often leave quotes unescaped: "Hello," she said
    opening = [cell.rstrip() for line in lines for cell in line if cell.startswith(b'"')]
    unclosed = even and delimiter.encode() in text and any(cell.count(b'"') & 1 for cell in opening)
    return "" if unclosed or any(re.match(rb'"(?:[^"]|"")*+"(?!$)', cell) for cell in opening) else None


def _choose_delimiter(head: bytes, schema: Schema, known: Collection[str], predicting: bool) -> _Trial:
    if schema.reading.delimiter:
        return _Trial(head, schema.reading.delimiter, schema, known)
    ours, count = schema.layout.delimiter, len(schema.columns)
    found = [d for d in (*_DELIMITERS, ours) if d and (d.encode() in head or d in ("\t", ours))]
    tried = {delimiter: _Trial(head, delimiter, schema, known) for delimiter in found}
    ranked = sorted(tried.values(), key=lambda trial: -trial.share)
    if ranked[0].share < 0.3 and ranked[0].header is None:
        ranked[:0] = [trial for trial in [_Trial(head, " ", schema, known)] if trial.share > 0.8]
    if not schema.columns:
        return ranked[0]
    # Where a line is one cell, text may hold any delimiter but a tab.
    lone = tried[ours if ours and all(column.role != "text" for column in schema.features) else "\t"]
    for trial in ranked:
        if trial.header is not None:
            return trial if len(trial.rows[trial.header].cells) > 1 else lone
    may_be_lone = predicting and (count, len(schema.features)) == (2, 1)
    # Decimal commas between semicolons can pass for the commas of the training files.
    ours_first = sorted(ranked, key=lambda t: t.layout.delimiter != ours or (ours == "," and len(t.rows) > 4))
    for trial in ours_first:
        fits = trial.share > 0.5 and -2 <= trial.width - count <= 1
        if fits and (not may_be_lone or _has_labels(trial, schema)):
            return trial
    return lone if may_be_lone else ranked[0]


def _has_labels(trial: _Trial, schema: Schema) -> bool:
    """Tell a feature and its label from a lone feature that happens to hold the delimiter."""
    if trial.layout.delimiter in ("\t", schema.features[0].role != "text" and schema.layout.delimiter):
        return True
    at, classes = schema.columns[0].role != "label", {name.casefold() for name in schema.classes}
    labels = [row.cells[at] for row in trial.rows if len(row.cells) == 2]
    words = [label for label in labels if label.casefold() not in classes]
    return len(labels) - sum(map(_is_word, _values(words))) > len(trial.rows) / 2


def _values(cells: Sequence[str]) -> list[float | None]:
    """Per cell: a number (a date counts as one), NaN for a word, or None for no value."""
    found = Cells.of(cells, mark=EITHER).survey()
    values = np.where(np.isnan(found.numbers), found.dates, found.numbers).tolist()
    return [None if none else v for v, none in zip(values, found.categories <= NO_NUMBER, strict=True)]


def _is_word(value: float | None) -> bool:
    return value is not None and math.isnan(value)


def _is_header(row: _Row, below: list[_Row], schema: Schema) -> bool | None:
    """Judge a row that does not hold the expected names. None means that it is in doubt."""
    values, width = _values(row.cells), len(row.cells)
    numbers = [v for v in values if v is not None and not math.isnan(v)]
    words = [i for i, value in enumerate(values) if _is_word(value)]
    if len(numbers) > 2 and numbers == list(range(len(numbers))) and not words:
        return not schema.columns  # What pandas writes for unnamed columns.
    if not below:
        return schema.named and not {*map(plain_name, row.filled)}.isdisjoint(map(plain_name, schema.names))
    if not words or any(a >= b for a, b in pairwise(numbers)):
        return False
    above_numbers, recurs, alike, chance = 0, False, 0, 1.0
    for i in words[:50] + words[50:][-50:]:
        column = [other.cells[i] for other in below if i < len(other.cells)]
        present = [v for v in _values(column) if v is not None]
        above_numbers += bool(present) and sum(map(math.isnan, present)) <= len(present) // 10
        recurs |= row.cells[i] in column
        alike += row.cells[i] in column or all(len(cell.split()) > 2 for cell in [row.cells[i], *column[:3]])
        # Of a row holding a value that no other does, as Good and Turing estimate it.
        chance *= (list(Counter(column).values()).count(1) + 1) / (len(column) + 1)
    if not above_numbers and (numbers or recurs or alike == width or (width < 2 and not schema.columns)):
        return False
    usual = any(map(is_usual_name, row.filled)) and not recurs
    if schema.columns and not schema.named:
        typed = any(column.role in ("numeric", "date") for column in schema.columns)
        return not numbers and (usual or (above_numbers > 0 and (typed or None)))
    if above_numbers:  # A lone word among cells like those below may be a fault in a row.
        return (
            usual or above_numbers > 1 or alike + 1 < len(words) or (not alike and len(numbers) != 1) or None
        )
    return usual or chance < 0.05 or None


def _may_be_units(body: list[_Row]) -> bool:
    """Whether the first row has no number, and has a word above a column of numbers."""
    width = len(body[0].cells) if body else 0
    rows = [row.cells[:_MAX_UNIT_COLUMNS] for row in body[:20] if len(row.cells) == width]
    if len(rows) < 3:
        return False
    width, values = len(rows[0]), _values([cell for row in rows for cell in row])
    if not all(value is None or _is_word(value) for value in values[:width]):
        return False
    columns = (values[at + width :: width] for at in range(width) if _is_word(values[at]))
    return any(None not in column[:2] and not any(map(_is_word, column)) for column in columns)


def find_layout(
    text: Text, schema: Schema, known: Collection[str], predicting: bool
) -> tuple[Reading, list[str] | None, int, int]:
    """Skip what is above the rows. Return the layout, then `names`, `width` and `filled` as a Table has them."""
    trial = _choose_delimiter(b"\n".join([*text.first_lines(), b""]), schema, known, predicting)
    rows, header = trial.rows, schema.reading.header
    width = trial.width if text.head.text.strip(b" \r\n") else len(schema.columns)
    header = False if header is None and schema.layout.header is False else header
    usual = median_high([len(row.filled) for row in rows] or [0])

    def in_doubt(row: _Row, what: str, flags: str) -> InvalidArgumentError:
        where = f"{text.name}, line {row.first_line + 1}"
        return InvalidArgumentError(
            f"{where}: cannot tell {what} from a row: {listing(row.filled, 5)}; {flags}"
        )

    at, first = trial.header if header is not False else None, None
    few = min(3, usual // 2, usual - 2)  # A title has no more filled cells than this.
    for row in rows[:at] if at and header is None else ():
        is_full = len(row.cells) == len(rows[at or 0].cells) and len(row.filled) > max(few, width > 1)
        if is_full and not row.cells[0].startswith("#"):
            raise in_doubt(
                row, "a title above the header", "put the header first, or give --header or --no-header"
            )
    for i, row in enumerate(rows[:_MAX_TITLE_ROWS] if at is None else ()):
        lone_word = width > 1 and len(row.filled) == 1 and _is_word(_values(row.filled)[0])
        if lone_word and not (len(row.cells) == width and not row.cells[0]):
            continue
        first = i if first is None else first
        below = [other for other in rows[i + 1 :] if len(other.cells) == width]
        titled = (
            len(row.cells) != width and bool(below) and _is_header(below[0], below[1:], schema) is not False
        )
        if not (titled or len(row.filled) <= few):
            if (verdict := _is_header(row, below, schema) if header is None else header) is None:
                raise in_doubt(row, "a header", "give --header or --no-header")
            at = i if verdict else None
            if verdict or not row.cells[0].startswith("#"):
                break
    first = first or 0
    touching = first and rows[first].first_line == rows[first - 1].stop_line
    if at is None and touching and len(rows[0].cells) == width:
        # With no header or empty line to set it apart, a title could be a row with few values.
        if predicting and width > 2 and header is None:
            raise in_doubt(rows[0], "a title", "delete it, or give --no-header if it is a row")
        first = 0 if width == 2 or header is False else first
    above = rows[at].stop_line if at is not None else rows[first].first_line if first else 0
    body = rows[first if at is None else at + 1 :]
    # Training opens a file many times, but only once to take its sample.
    if predicting or (schema.columns and not schema.has_sample):
        if above and at is None:
            fate = "gets no prediction" if predicting else "is not trained on"
            log.warning("%s: what is above line %d is taken for a title, and %s", text.name, above + 1, fate)
        if at is not None and _may_be_units(body):
            log.warning(
                "%s, line %d: words stand above numbers, and are read as a row; delete the line if it holds units",
                text.name,
                body[0].first_line + 1,
            )
    text.skip(above)
    filled = max((i + 1 for row in body for i, cell in enumerate(row.cells[:width]) if cell), default=0)
    names = None if at is None else rows[at].cells
    if names and trial.layout.delimiter == " ":  # R quotes them.
        names = [name.strip('"') for name in names]
    if names is not None:
        # A delimiter at the end of only the header, or of only the rows, is harmless.
        named = max(i + 1 for i, name in enumerate(names) if name)
        width = Counter(len(row.cells) for row in body).most_common(1)[0][0] if body else len(names)
        width = len(names) if width < named or filled > len(names) else width
        names, filled = (names + [""] * width)[:width], min(width, max(filled, named))
    return trial.layout, names, width, filled
