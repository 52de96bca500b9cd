"""Finding a delimited file's separator, its header and where its rows begin."""

import csv
import math
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from psrpc.data.cells import Cells
from psrpc.data.values import EITHER, NO_NUMBER

# The parser wants one byte, so "::" and runs of spaces are replaced by this.
UNIT = "\x1f"
_SEPARATORS = ("\t", "::", ";", ",", "|")
_HEAD_LINES = 200
_MAX_TITLE_ROWS = 30


@dataclass(frozen=True)
class Layout:
    """How a delimited file is laid out.

    Attributes:
        quoted: Quotes enclose cells, rather than being ordinary characters.
        names: One per column, or None if there is no header.
        filled: The number of columns, less any at the right that are empty in the first rows.
        skip_bytes: Titles and the header.
    """

    separator: str
    quoted: bool
    names: tuple[str, ...] | None
    width: int
    filled: int
    skip_bytes: int

    @property
    def delimiter(self) -> str:
        return _delimiter(self.separator)


def plain_name(name: str) -> str:
    """Column names match whatever their case, spaces, hyphens and underscores."""
    return re.sub(r'[\s_\-"#]+', "", name).casefold()


def _delimiter(separator: str) -> str:
    return UNIT if separator in ("::", " ") else separator


def with_delimiter(text: bytes, separator: str) -> bytes:
    """Make the separator one byte, keeping every line."""
    if separator == " ":
        return b"\n".join(UNIT.encode().join(line.split()) for line in text.split(b"\n"))
    return text.replace(b"::", UNIT.encode()) if separator == "::" else text


@dataclass(frozen=True)
class _Row:
    cells: list[str]
    first_line: int
    stop_line: int

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


def _rows(lines: list[bytes], separator: str) -> tuple[list[_Row], bool]:
    """Return the rows that are not empty, and whether quotes enclose cells."""
    texts = [with_delimiter(line, separator).decode(errors="replace") for line in lines]
    quoted = separator in (",", ";") or not any(
        # Programs that write tabs often leave quotes unescaped: "Hello," she said
        re.match(r'"(?:[^"]|"")*+"(?!\s*$)', cell)
        for text in texts
        for cell in (text.split(_delimiter(separator)) if '"' in text else ())
    )
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(texts, delimiter=_delimiter(separator), quoting=quoting)  # type: ignore[arg-type]
    rows: list[_Row] = []
    first_line = 0
    try:
        for cells in reader:
            row = _Row([cell.strip() for cell in cells], first_line, reader.line_num)
            first_line = reader.line_num
            if any(row.cells):
                rows.append(row)
    except csv.Error:
        pass  # The rows so far show the layout. The real parser reports the fault, if it is one.
    return rows, quoted


def _usual_width(rows: list[_Row]) -> tuple[int, float]:
    """Return the most common number of cells above 1, and the share of rows that have it."""
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    if not widths:
        return 1, 0.0
    width = max(widths, key=widths.__getitem__)
    titles = next(i for i, row in enumerate(rows) if len(row.cells) > 1)
    return width, widths[width] / (len(rows) - titles / 2)


def _numbers(cells: list[str]) -> list[float | None]:
    """Per cell: a number (a date counts as one), NaN for text, or None for no value."""
    column = Cells.of(cells)
    found = Cells(column.data, column.starts, column.stops, str, EITHER).survey(0)
    values = np.where(np.isnan(found.numbers), found.dates, found.numbers).tolist()
    return [None if none else v for v, none in zip(values, found.categories <= NO_NUMBER, strict=True)]


def _is_header(row: _Row, below: list[_Row], known: Collection[str]) -> bool:
    if sum(plain_name(cell) in known for cell in row.filled) > len(known) / 2:
        return True
    values = _numbers(row.cells)
    numbers = [v for v in values if v is not None and not math.isnan(v)]
    texts = [i for i, v in enumerate(values) if v is not None and math.isnan(v)]
    if len(numbers) > 2 and numbers == list(range(len(numbers))) and not texts:
        return True  # What pandas writes for unnamed columns.
    if not below or not texts or numbers != sorted(set(numbers)):
        return False
    recurring = 0
    for i in texts[:50] + texts[50:][-50:]:
        column = [other.cells[i] for other in below if i < len(other.cells)]
        present = [v for v in _numbers(column) if v is not None]
        if present and sum(map(math.isnan, present)) <= len(present) // 10:
            return len(numbers) != 1 or len(texts) > 1  # Text above numbers.
        recurring += row.cells[i] in column
    return not numbers and not recurring


def find_layout(head: bytes, known: Collection[str]) -> Layout:
    """Work out the layout from a file's first lines. `known` holds plain names that a header would have."""
    lines = head.splitlines(keepends=True)[:_HEAD_LINES]
    tried = {s: _rows(lines, s) for s in _SEPARATORS if s.encode() in head or s == ","}
    separator = max(tried, key=lambda s: _usual_width(tried[s][0])[1])
    if _usual_width(tried[separator][0])[1] < 0.3 and not (lines and _names_one_column(lines[0], known)):
        tried[" "] = _rows(lines, " ")
        separator = " " if _usual_width(tried[" "][0])[1] > 0.8 else separator
    rows, quoted = tried[separator]
    width = _usual_width(rows)[0]

    names, first = None, None
    for i, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        lone_text = width > 1 and len(row.filled) == 1 and math.isnan(_numbers(row.filled)[0] or 0.0)
        if lone_text and plain_name(row.filled[0]) not in known:
            continue
        first = i if first is None else first
        sparse = len(row.filled) <= min(3, width // 2)
        below = [other for other in rows[i + 1 :] if len(other.cells) == width]
        comment = row.cells[0].startswith("#")
        titled = len(row.cells) != width and below and _is_header(below[0], below[1:], known)
        if not titled and (not sparse or len(row.filled) > width - 2) and _is_header(row, below, known):
            names, first = row.cells, i + 1
            break
        if not (sparse or comment or titled):
            break
    first = first or 0
    skip_lines = rows[first - 1].stop_line if names else rows[first].first_line if rows else 0
    body = rows[first:]
    filled = max((i + 1 for row in body for i, cell in enumerate(row.cells[:width]) if cell), default=0)
    if names is not None:
        # A separator at the end of only the header, or of only the rows, is harmless.
        named = max(i + 1 for i, name in enumerate(names) if name)
        widths = Counter(len(row.cells) for row in body)
        width = widths.most_common(1)[0][0] if body else len(names)
        if width < named or filled > len(names):
            width = len(names)
        names = (names + [""] * width)[:width]
        filled = min(width, max(filled, named))
    skip_bytes = sum(map(len, lines[:skip_lines]))
    return Layout(separator, quoted, (names and tuple(names)) or None, width, filled, skip_bytes)


def _names_one_column(line: bytes, known: Collection[str]) -> bool:
    return plain_name(line.decode(errors="replace")) in known
