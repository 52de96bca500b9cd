"""LIBSVM, svmlight and libffm text."""

import math
import re
from dataclasses import dataclass, replace

import numpy as np

from psrpc.data.cells import Cells
from psrpc.data.files import Chunk, TextFile
from psrpc.data.jit import BYTES, INT, Array, kernel, writes
from psrpc.data.values import POINT, mix, plain_number
from psrpc.errors import InvalidArgumentError

_LABEL = re.compile(rb"[^,;:]+|\d+(,\d+)+")
_FEATURE = re.compile(rb"(qid|-?\d+)(:\d+)?:[^,;:|]*")
_QID = int.from_bytes(b"qid:", "big")


@dataclass(frozen=True)
class SparseRows:
    """Parsed rows, not yet scaled. `labels` has one column, whose cell is empty where a row has no label."""

    labels: Cells
    offsets: Array
    keys: Array
    values: Array


def detect(head: bytes) -> str | None:
    """Return "libsvm" or "libffm" if most lines with features look like that."""
    rows = [line.partition(b"#")[0].split(None, 20)[:20] for line in head.split(b"\n", 200)[:200]]
    rows = [row[1:] if row and _LABEL.fullmatch(row[0]) else row for row in rows]
    rows = [row for row in rows if row]
    features = [item for row in rows if all(map(_FEATURE.fullmatch, row)) for item in row]
    if not features or 2 * sum(all(map(_FEATURE.fullmatch, row)) for row in rows) < len(rows):
        return None
    return "libffm" if 2 * sum(item.count(b":") == 2 for item in features) > len(features) else "libsvm"


def parse(file: TextFile, chunk: Chunk, format: str) -> SparseRows:
    data = np.frombuffer(chunk.text, np.uint8)
    fielded = format == "libffm"
    lines, colons = np.count_nonzero(data == 10) + 1, np.count_nonzero(data == 58)
    starts, stops = np.empty(lines, np.int32), np.empty(lines, np.int32)
    offsets = np.zeros(lines + 1, np.int64)
    keys, values = np.empty(colons, np.uint64), np.empty(colons)
    rows, bad = _parse.run(data, fielded, starts, stops, offsets, keys, values)
    if bad >= 0:
        item = re.split(rb"\s", chunk.text[bad : bad + 60])[0].decode(errors="replace")
        if re.fullmatch(r"\d+(,\d+)+", item):
            raise InvalidArgumentError(
                f"{file.locate(chunk.offset + bad)}: {item!r} is several labels, or has a decimal comma; "
                "give each row one label, with a decimal point if any"
            )
        raise InvalidArgumentError(
            f"{file.locate(chunk.offset + bad)}: {item!r} is not {'field:' if fielded else ''}index:value, "
            f"with an index from 0 to 2^64-1 and a finite value; mend the line, or give --format if the "
            f"file is not {format}"
        )

    def locate(row: int) -> str:
        return file.locate(chunk.offset + int(starts[row]))

    labels = Cells(data, starts[:rows, None], stops[:rows, None], locate)
    if not chunk.text.isascii():
        labels = replace(Cells.of([labels.text(0, row) for row in range(rows)]), locate=locate)
    return SparseRows(labels, offsets[: rows + 1], keys[: offsets[rows]], values[: offsets[rows]])


@kernel(
    BYTES, INT, writes(np.int32), writes(np.int32), writes(np.int64), writes(np.uint64), writes(np.float64)
)
def _parse(
    data: Array, fielded: int, starts: Array, stops: Array, offsets: Array, keys: Array, values: Array
) -> tuple[int, int]:
    """Fill the arrays. Return the number of rows, and where the first bad item begins or -1."""
    rows = count = i = 0
    size = len(data)
    while i < size:
        items = 0
        while i < size and data[i] != 10:
            if data[i] == 32 or data[i] == 9 or data[i] == 13:
                i += 1
                continue
            if data[i] == 35:  # A comment.
                while i < size and data[i] != 10:
                    i += 1
                break
            start = i
            key, good = np.uint64(0), True
            for part in range(2 if fielded else 1):
                begin, index = i, np.uint64(0)
                while i < size and 48 <= data[i] <= 57:
                    digit = np.uint64(data[i] - 48)
                    if i - begin > 18 and index > (np.uint64(2**64 - 1) - digit) // np.uint64(10):
                        good = False
                    index, i = index * np.uint64(10) + digit, i + 1
                if begin < i < size and data[i] == 58:
                    i += 1
                else:
                    good = False
                # Some writers number each field's indices from 0, so the field is part of the key.
                key = mix(key + np.uint64(1)) + index if part else index
            begin = i
            while i < size and data[i] > 32 and data[i] != 35:
                i += 1
            if i == start:
                return rows, start
            if items == 0:
                starts[rows] = stops[rows] = start
            items += 1
            if good:
                value = plain_number(data, begin, i, POINT)
                if math.isnan(value):
                    return rows, start
                if value != 0:
                    keys[count], values[count] = key, value
                    count += 1
                continue
            prefix, colon = 0, False
            for j in range(start, i):
                colon |= data[j] == 58 or data[j] == 44
                prefix = prefix << 8 | data[j] | 32 if j < start + 4 else prefix
            if items == 1 and not colon:
                stops[rows] = i
            elif prefix != _QID:
                return rows, start
        i += 1
        if items:
            rows += 1
            offsets[rows] = count
    return rows, -1
