"""LIBSVM, svmlight, libffm and Vowpal Wabbit text."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from psrpc.data.cells import BadRows, Cells
from psrpc.data.jit import BYTES, INT, Array, inlined, kernel, writes
from psrpc.data.schema import Role, Schema
from psrpc.data.table import ABSENT
from psrpc.data.text import Chunk, Text, TextTable
from psrpc.data.values import MISSING, POINT, category, mix, plain_number
from psrpc.errors import InvalidArgumentError

_LABEL = re.compile(rb"[^,;:]+|\d+(,\d+)+|[-+]?[\d.]+:[\d.e+-]+")
_FEATURE = re.compile(rb"(qid|-?\d+)(:\d+)?:[^,;:|]*")
_VW_LINE = re.compile(
    rb"\s*[-+\d.]+ [^|,;\t]{0,80}\|\S* +[^\s|]+( +[^\s|]+)*( +\|\S.*| +\| +\S+:[-\d.].*)?\s*"
)
_QID = int.from_bytes(b"qid:", "big")
_ITEMS = {
    "libsvm": "index:value, with an index from 0 to 2^64-1 and a finite value",
    "libffm": "field:index:value, with an index from 0 to 2^64-1 and a finite value",
    "vw": "part of `label [weight] ['tag] |namespace name[:value] ...`",
}
_OUTPUTS = writes(np.int32, 3), writes(np.int64), writes(np.uint64), writes(np.float64), writes(np.int32)


def _first_rows(head: bytes) -> list[list[bytes]]:
    rows = (line.partition(b"#")[0].split(None, 20)[:20] for line in head.split(b"\n", 200)[:200])
    return [row for row in rows if row]


def detect(head: bytes) -> str | None:
    """Return "libsvm", "libffm" or "vw" if most lines with features look like that."""
    lines = [
        line[:2000].rpartition(b" ")[0] if line[2000:] else line for line in head.split(b"\n", 200)[:200]
    ]
    if 2 * sum(bool(_VW_LINE.fullmatch(line)) for line in lines) > sum(b"|" in line for line in lines):
        return "vw"
    rows = [
        row[1:] if _LABEL.fullmatch(row[0]) and not _FEATURE.fullmatch(row[0]) else row
        for row in _first_rows(head)
    ]
    good = [row for row in rows if row and all(map(_FEATURE.fullmatch, row))]
    if not good or 2 * len(good) < sum(map(bool, rows)):
        return None
    return "libffm" if 2 * sum(row[-1].count(b":") == 2 for row in good) > len(good) else "libsvm"


def has_weights(text: Text, schema: Schema, predicting: bool) -> bool:
    """Tell `label:weight` at the start of rows from the first feature of rows that have no label."""
    rows = [row for row in _first_rows(text.head) if row[0].count(b":") == 1]
    labels, weights = (
        Cells.of([row[0].split(b":")[i].decode() for row in rows]).survey(0).numbers for i in (0, 1)
    )
    if not rows or schema.format != "libsvm" or (labels % 1).any() or (labels < 0).any():
        return bool(rows) or schema.weighted
    if not predicting:
        return schema.weighted or (
            not schema.estimated_rows and 2 <= len(set(labels)) <= 26 and len(set(weights)) > 1
        )
    seconds = Cells.of([b"".join(row[1:2]).partition(b":")[0].decode() for row in rows]).survey(0).numbers
    if not schema.weighted or (labels >= seconds).any():
        return schema.weighted
    if schema.classes and not set(labels) & set(schema.scaling.keys):
        return set(labels) <= set(Cells.of(schema.classes).survey(0).numbers)
    raise InvalidArgumentError(
        f"{text.name}: {rows[0][0].decode()[:60]!r} could be a feature, or a label and a weight as in the "
        "training files; begin each row with a label alone, such as 0"
    )


class SparseTable(TextTable):
    def __init__(self, text: Text, schema: Schema, predicting: bool) -> None:
        super().__init__(text)
        self._format = schema.format
        self.weighted = schema.format == "vw" or has_weights(text, schema, predicting)

    def match(self, schema: Schema) -> None:
        pass

    def place(self, schema: Schema, role: Role) -> int:
        return {"label": 0, "weight": 1}.get(role, ABSENT)

    def parse(self, chunks: Iterable[Chunk], bad: BadRows) -> Iterator[Cells]:
        return filter(len, (self._parse(chunk, bad) for chunk in chunks))

    def _parse(self, chunk: Chunk, bad: BadRows) -> Cells:
        data, vw = np.frombuffer(chunk.text, np.uint8), self._format == "vw"
        lines, room = np.count_nonzero(data == 10), np.count_nonzero(data <= 32 if vw else data == 58)
        bounds, offsets = np.zeros((2, lines + 1, 2), np.int32), np.zeros(lines + 1, np.int64)
        keys, values, faults = np.empty(room, np.uint64), np.empty(room), np.full(lines, -1, np.int32)
        options = () if vw else (self._format == "libffm", self.weighted)
        rows = (_parse_vw if vw else _parse_libsvm).run(data, *options, bounds, offsets, keys, values, faults)
        for line in np.flatnonzero(faults >= 0).tolist():
            item = re.split(rb"\s", chunk.text[faults[line] : faults[line] + 60])[0].decode(errors="replace")
            fault = f"is not {_ITEMS[self._format]}; mend the line, or give --format if the file is not {self._format}"
            if re.fullmatch(r"\d+(,\d+)+", item):
                fault = "is several labels, or has a decimal comma; give each row one label, such as 1.5"
            bad.add(partial(self.text.locate, chunk), line, f"{item!r} {fault}")

        def locate(row: int) -> str:
            return self.text.locate(chunk, chunk.text.count(b"\n", 0, bounds[0, row, 0]))

        cells = Cells(data, bounds[0, :rows], bounds[1, :rows], locate)
        if not chunk.text.isascii():
            cells = Cells.of([cells.text(column, row) for row in range(rows) for column in (0, 1)], 2, locate)
        return replace(cells, sparse=(offsets[: rows + 1], keys[: offsets[rows]], values[: offsets[rows]]))


@inlined
def _value(data: Array, start: int, stop: int) -> float:
    """0 for `nan` and the other spellings of no value, and NaN if it is bad."""
    value = plain_number(data, start, stop, POINT)
    return (
        0.0
        if math.isnan(value) and start < stop and category(data, start, stop, POINT, True) == MISSING
        else value
    )


@kernel(BYTES, INT, INT, *_OUTPUTS)
def _parse_libsvm(
    data: Array, fielded: int, weighted: int, bounds: Array, offsets: Array, keys: Array, values: Array, faults: Array
) -> int:  # fmt: skip
    """Count the good rows. `bounds` gets the starts and stops of Cells, and `faults` each line's first bad item."""
    rows = i = 0
    for line in range(len(faults)):
        items, count = 0, offsets[rows]
        while data[i] != 10 and data[i] != 35 and faults[line] < 0:  # 35 begins a comment.
            if data[i] == 32 or data[i] == 9 or data[i] == 13:
                i += 1
                continue
            start, items = i, items + 1
            key, good = np.uint64(0), True
            for part in range(2 if fielded else 1):
                begin, index = i, np.uint64(0)
                while 48 <= data[i] <= 57:
                    digit = np.uint64(data[i] - 48)
                    if i - begin > 18 and index > (np.uint64(2**64 - 1) - digit) // np.uint64(10):
                        good = False
                    index, i = index * np.uint64(10) + digit, i + 1
                good &= begin < i and data[i] == 58
                i += good
                # Some writers number each field's indices from 0, so the field is part of the key.
                key = mix(key + np.uint64(1)) + index if part else index
            begin = i
            while data[i] > 32 and data[i] != 35:
                i += 1
            if items == 1:
                bounds[0, rows, 0] = bounds[1, rows, 0] = bounds[0, rows, 1] = bounds[1, rows, 1] = start
            if good and not (items == 1 and weighted and not fielded):
                keys[count], values[count] = key, _value(data, begin, i)
                faults[line] = start if math.isnan(values[count]) else -1
                count += values[count] != 0
                continue
            prefix, colon = 0, i
            for j in range(start, i):
                colon = min(colon, j) if data[j] == 58 or data[j] == 44 else colon
                prefix = prefix << 8 | data[j] | 32 if j < start + 4 else prefix
            if (
                items == 1
                and start < colon
                and prefix != _QID
                and (colon == i or (weighted and data[colon] == 58))
            ):
                bounds[1, rows, 0], bounds[0, rows, 1], bounds[1, rows, 1] = colon, min(colon + 1, i), i
            elif prefix != _QID:
                faults[line] = start
        while data[i] != 10:
            i += 1
        i += 1
        if items and faults[line] < 0:
            rows += 1
            offsets[rows] = count
    return rows


@kernel(BYTES, *_OUTPUTS)
def _parse_vw(data: Array, bounds: Array, offsets: Array, keys: Array, values: Array, faults: Array) -> int:
    """As `_parse_libsvm`."""
    rows = i = 0
    for line in range(len(faults)):
        items, spaces, count, space, scale, first = 0, 0, offsets[rows], np.uint64(0), 1.0, i
        bounds[0, rows, 0] = bounds[1, rows, 0] = bounds[0, rows, 1] = bounds[1, rows, 1] = i
        while data[i] != 10:
            if data[i] <= 32 or faults[line] >= 0:
                i += 1
                continue
            opens = data[i] == 124  # A bar, and the name of a namespace.
            start = colon = i = i + opens
            while data[i] > 32 and data[i] != 124:
                colon, i = colon + (colon == i and data[i] != 58), i + 1
            value = _value(data, colon + 1, i) if colon < i else 1.0
            if opens or spaces:
                name = category(data, start, colon, POINT, False)
                faults[line] = start if not abs(value * (1.0 if opens else scale)) < 1e100 else -1
                if opens:
                    space, scale, spaces = mix(name + np.uint64(1)), value, spaces + 1
                elif value * scale != 0:
                    keys[count], values[count], count = space + name, value * scale, count + 1
            elif data[start] != 39 and data[i] != 124:  # A tag begins with ' or touches the bar.
                faults[line] = start if items > 1 or colon < i else -1
                bounds[0, rows, items & 1], bounds[1, rows, items & 1], items = start, i, items + 1
        i += 1
        faults[line] = first if items and not spaces else faults[line]
        if spaces and faults[line] < 0:
            rows += 1
            offsets[rows] = count
    return rows
