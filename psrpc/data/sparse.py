"""LIBSVM, svmlight, libffm and Vowpal Wabbit text."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from psrpc.data.cells import CELLS, Cells
from psrpc.data.parser import split_rows
from psrpc.data.schema import Role, Schema
from psrpc.data.text import Chunk, Text, TextTable
from psrpc.data.values import MISSING, POINT, category, first_bytes, plain_number
from psrpc.errors import InvalidArgumentError
from psrpc.kernels.hashing import mix
from psrpc.kernels.jit import INT, Array, helper, kernel, writes

_LABEL = re.compile(rb"[^,;:]+|\d+(,\d+)+|[-+]?[\d.]+:[\d.e+-]+")
_FEATURE = re.compile(rb"(qid|-?\d+)(:\d+)?:[^,;:|]*")
_VW_LINE = re.compile(
    rb"\s*[-+\d.]+ [^|,;\t]{0,80}\|\S* +[^\s|]+( +[^\s|]+)*( +\|\S.*| +\| +\S+:[-\d.].*)?\s*"
)
_QID = int.from_bytes(b"qid:", "little")
_ITEMS = {
    "libsvm": "index:value, with an index from 0 to 2^64-1 and a finite value",
    "libffm": "field:index:value, with an index from 0 to 2^64-1 and a finite value",
    "vw": "part of `label [weight] ['tag] |namespace name[:value] ...`",
}
_OUTPUTS = writes(np.int64), writes(np.int32, 2), writes(np.int64), writes(np.uint64), writes(np.float64)


def _first_rows(text: Text) -> list[list[bytes]]:
    return [row for line in text.first_lines() if (row := line.partition(b"#")[0].split(None, 20)[:20])]


def detect(text: Text) -> str | None:
    """Return "libsvm", "libffm" or "vw" if most lines with features look like that."""
    lines = [line[:2000].rpartition(b" ")[0] if line[2000:] else line for line in text.first_lines()]
    if 2 * sum(bool(_VW_LINE.fullmatch(line)) for line in lines) > sum(b"|" in line for line in lines):
        return "vw"
    rows = [
        row[bool(_LABEL.fullmatch(row[0]) and not _FEATURE.fullmatch(row[0])) :] for row in _first_rows(text)
    ]
    good = [row for row in rows if row and all(map(_FEATURE.fullmatch, row))]
    if not good or 2 * len(good) < sum(map(bool, rows)):
        return None
    return "libffm" if 2 * sum(row[-1].count(b":") == 2 for row in good) > len(good) else "libsvm"


def _has_weights(text: Text, schema: Schema, predicting: bool) -> bool:
    """Tell `label:weight` at the start of rows from the first feature of rows that have no label."""
    rows = [b":".join(row[:2]).decode().split(":") for row in _first_rows(text) if row[0].count(b":") == 1]
    words = [word for row in rows for word in [*row, ""][:3]]
    labels, weights, indices = Cells.of(words, 3).survey(range(3)).numbers.T
    if not rows or schema.format != "libsvm" or (labels % 1).any() or (labels < 0).any():
        return bool(rows) or schema.weighted
    if not predicting and not schema.has_sample:
        return schema.weighted or (2 <= len(set(labels)) <= 26 and len(set(weights)) > 1)
    if not (predicting and schema.weighted) or (labels >= indices).any():
        return schema.weighted
    if schema.classes and not set(labels) & set(schema.scaling.keys):
        return set(labels) <= set(Cells.of(schema.classes).survey().numbers)
    raise InvalidArgumentError(
        f"{text.name}: {':'.join(words[:2])[:60]!r} could be a feature, or a label and a weight as in the "
        "training files; begin each row with a label alone, such as 0"
    )


class SparseTable(TextTable):
    def __init__(self, text: Text, schema: Schema, predicting: bool) -> None:
        super().__init__(text)
        self._format = schema.format
        self._weighted = schema.format != "vw" and _has_weights(text, schema, predicting)

    def match(self, schema: Schema) -> None:
        pass

    def place(self, schema: Schema, role: Role) -> int:
        return ("label", "weight").index(role)

    def parse(self, chunks: Iterable[Chunk]) -> Iterator[Cells]:
        return map(self._parse, chunks)

    def _parse(self, chunk: Chunk) -> Cells:
        vw = self._format == "vw"
        text = chunk.text.replace(b"|", b" |") if vw else re.sub(rb"#.*", b"", chunk.text)
        items = split_rows(text.replace(b"\t", b" ").replace(b"\r", b" "), b" ", b"")
        count, room = len(items.filled), len(items.bounds)
        bad, heads = np.full(count, -1), np.zeros((count, 4), np.int32)
        offsets, keys, values = np.zeros(count + 1, np.int64), np.empty(room, np.uint64), np.empty(room)
        options = () if vw else (self._format == "libffm", self._weighted)
        (_parse_vw if vw else _parse_libsvm).run(*items[:3], *options, bad, heads, offsets, keys, values)
        rows = np.flatnonzero(items.filled & (bad < 0))
        culprits, bad_rows = Cells(items.data, items.bounds, bad), np.flatnonzero(bad >= 0).tolist()
        faults = {chunk.line + row: self._fault(culprits.text(0, row)[:60]) for row in bad_rows}
        cells = Cells(items.data, heads.reshape(-1, 2), 2 * rows, chunk.line + rows, chunk.locate, faults)
        cells.sparse = np.r_[0, offsets[rows + 1]], keys[: offsets[-1]], values[: offsets[-1]]
        if not vw and len(rows) and not cells.text(0, 0):  # With no labels, a row with no features is empty.
            lines = enumerate(chunk.text.split(b"\n")[:-1], chunk.line)
            cells.gaps = [number for number, line in lines if not line.strip()]
        return cells

    def _fault(self, item: str) -> str:
        if re.fullmatch(r"\d+(,\d+)+", item):
            return f"{item!r} is several labels, or has a decimal comma; give each row one label, such as 1.5"
        remedy = f"mend the line, or give --format if the file is not {self._format}"
        return f"{item!r} is not {_ITEMS[self._format]}; {remedy}"


@helper
def _find(data: Array, start: int, stop: int, byte: int) -> int:
    while start < stop and data[start] != byte:
        start += 1
    return start


@helper
def _index(data: Array, start: int) -> tuple[Any, int]:
    """Read digits and a colon. Also return where the next part begins, or 0 if this is not such."""
    index, i = np.uint64(0), start
    while 48 <= data[i] <= 57:
        digit = np.uint64(data[i] - 48)
        if i - start > 18 and index > (np.uint64(2**64 - 1) - digit) // np.uint64(10):
            return index, 0
        index, i = index * np.uint64(10) + digit, i + 1
    return index, i + 1 if start < i and data[i] == 58 else 0


@helper
def _value(data: Array, start: int, stop: int) -> float:
    """0 for `nan` and the other spellings of no value, and NaN if it is bad."""
    value = plain_number(data, start, stop, POINT)
    if math.isnan(value) and start < stop and category(data, start, stop, POINT, True) == MISSING:
        return 0.0
    return value


@kernel(*CELLS, INT, INT, *_OUTPUTS)
def _parse_libsvm(
    data: Array, bounds: Array, firsts: Array, fielded: int, weighted: int,
    bad: Array, heads: Array, offsets: Array, keys: Array, values: Array,
) -> None:  # fmt: skip
    """Per row, `bad` gets the number of its first bad item, and `heads` the bounds of its label and its weight."""
    for row in range(len(bad)):
        n, is_first = offsets[row], True
        for item in range(firsts[row], firsts[row + 1]):
            start, stop = bounds[item, 0] + 0, bounds[item, 1] + 0
            if start == stop or first_bytes(data, start, start + 4) | 0x202020 == _QID:
                continue
            key, begin = _index(data, start)
            if begin and fielded:  # Each field may number its indices from 0, so it is part of the key.
                index, begin = _index(data, begin)
                key = mix(key + np.uint64(1)) + index
            if begin and not (is_first and weighted and not fielded):
                keys[n], values[n] = key, _value(data, begin, stop)
                good, n = not math.isnan(values[n]), n + (values[n] != 0)
            else:
                colon = _find(data, start, stop, 58)
                is_one_label = start < colon == _find(data, start, colon, 44)
                good = is_first and is_one_label and (weighted != 0 or colon == stop)
                heads[row, 0], heads[row, 1] = start, colon
                heads[row, 2], heads[row, 3] = min(colon + 1, stop), stop
            if not good:
                bad[row], n = item, offsets[row]
                break
            is_first = False
        offsets[row + 1] = n


@kernel(*CELLS, *_OUTPUTS)
def _parse_vw(
    data: Array, bounds: Array, firsts: Array, bad: Array, heads: Array, offsets: Array, keys: Array, values: Array
) -> None:  # fmt: skip
    """As `_parse_libsvm`. Each bar has had a blank put before it."""
    for row in range(len(bad)):
        n, leading, spaces, space, scale = offsets[row], 0, 0, np.uint64(0), 1.0
        for item in range(firsts[row], firsts[row + 1]):
            start, stop = bounds[item, 0] + 0, bounds[item, 1] + 0
            if start == stop:
                continue
            opens, colon = data[start] == 124, _find(data, start, stop, 58)
            name, good = category(data, start + opens, colon, POINT, False), True
            value = _value(data, colon + 1, stop) if colon < stop else 1.0
            if opens:
                space, scale = mix(name + np.uint64(1)), value
                good, spaces = not math.isnan(value), spaces + 1
            elif spaces:
                keys[n], values[n] = space + name, value * scale
                good, n = abs(values[n]) < 1e100, n + (values[n] != 0)
            elif data[start] != 39 and data[stop + 1] != 124:  # A tag begins with ' or touches the bar.
                heads[row, leading % 2 * 2], heads[row, leading % 2 * 2 + 1] = start, stop
                leading, good = leading + 1, leading < 2 and colon == stop
            bad[row] = -1 if good and spaces else item  # A row needs a bar.
            if not good:
                n = offsets[row]
                break
        offsets[row + 1] = n
