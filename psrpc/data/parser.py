"""The parser of CSV, TSV and their relatives."""

from typing import Any, NamedTuple

import numpy as np

from psrpc.data.cells import FORM, UNIT
from psrpc.data.jit import INT, Array, eight_bytes, inlined, kernel, writes


class Rows(NamedTuple):
    """Whole rows of any width, with their quotes removed.

    Attributes:
        ends: -1, then where each cell ends in `data`. The next begins one byte later.
        firsts: Per row, and one more: the number of its first cell. `lines` has that of its first line.
        filled: Per row: whether it holds anything but blanks, delimiters and quotes.
        used: How many bytes of the text these are. In the next row, a quote is still open.
        stray: That quote closes on a later line in mid-cell, so it has swallowed the rows between.
    """

    data: Array
    ends: Array
    firsts: Array
    lines: Array
    filled: Array
    used: int
    stray: bool


def with_one_byte(text: bytes, delimiter: str) -> tuple[bytes, bytes]:
    """Return the text and the delimiter, changed so that the delimiter is one byte."""
    if delimiter == " ":
        return b"\n".join(UNIT.encode().join(line.split()) for line in text.split(b"\n")), UNIT.encode()
    if len(delimiter.encode()) > 1:
        return text.replace(delimiter.encode(), UNIT.encode()), UNIT.encode()
    return text, delimiter.encode()


def split_rows(text: bytes, delimiter: bytes, quote: bytes) -> Rows:
    """`text` ends with a line break. `quote` is empty if quotes are ordinary characters."""
    data = np.frombuffer(bytearray(text), np.uint8)
    room = len(data) + 2
    ends, firsts, lines, filled = (np.empty(room, kind) for kind in (np.int32, np.int32, np.int32, np.bool_))
    count, used, stray = _split.run(data, delimiter[0], (quote or b"\n")[0], ends, firsts, lines, filled)
    ends = ends[: firsts[count] + 1]
    if not text.isascii():
        import pyarrow.compute  # Only now, or a full-width comma would become a delimiter.

        buffers = [None, pyarrow.py_buffer(ends + 1), pyarrow.py_buffer(data)]
        cells = pyarrow.Array.from_buffers(pyarrow.string(), len(ends) - 1, buffers)
        _, offsets, plain = pyarrow.compute.utf8_normalize(cells, FORM).buffers()
        data, ends = np.frombuffer(plain or b"", np.uint8), np.frombuffer(offsets, np.int32, len(ends)) - 1
    return Rows(data, ends, firsts[: count + 1], lines[: count + 1], filled[:count], used, stray)


@inlined
def _holds(word: np.uint64, quote: int) -> bool:
    """Whether any of these eight bytes is a quote or a line break."""
    ones = np.uint64(0x0101010101010101)
    a, b = word ^ ones * np.uint64(quote), word ^ ones * np.uint64(10)
    return bool(((a - ones) & ~a | (b - ones) & ~b) & ones << np.uint64(7))


@kernel(writes(np.uint8), INT, INT, writes(np.int32), writes(np.int32), writes(np.int32), writes(np.bool_))
def _split(
    data: Array, delimiter: int, quote: int, ends: Array, firsts: Array, lines: Array, filled: Array
) -> tuple[Any, ...]:
    """Quoted cells are unquoted in place, and padded with blanks."""
    # Unsigned indices spare the checks for negative ones.
    one, eight, size = np.uint64(1), np.uint64(8), np.uint64(len(data))
    ends[0], firsts[0], lines[0] = -1, 0, 0
    i, n, rows, line = np.uint64(0), one, 0, 0
    while i < size:
        start = i
        while data[i] != 10:
            while i + eight < size and not _holds(eight_bytes(data, np.int64(i)), quote):
                for j in range(8):  # With no branch, which cells of uneven length would mispredict.
                    ends[n] = i + np.uint64(j)
                    n += np.uint64(data[i + np.uint64(j)] == delimiter)
                i += eight
            while data[i] != 10 and data[i] != quote:
                ends[n] = i
                n += np.uint64(data[i] == delimiter)
                i += one
            if data[i] == 10 or np.int64(i) != ends[n - one] + 1:
                i += np.uint64(data[i] != 10)
                continue
            to, opened, i = i, line, i + one
            while i < size and (data[i] != quote or data[i + one] == quote):
                line += data[i] == 10
                i += np.uint64(data[i] == quote)
                data[to], to, i = data[i], to + one, i + one
            if i >= size or (line > opened and data[i + one] != delimiter and data[i + one] > 32):
                return rows, np.int64(start), i < size
            i += one
            while data[i] != delimiter and data[i] != 10:
                data[to], to, i = data[i], to + one, i + one
            while to < i:
                data[to], to = 32, to + one
        while start < i and (data[start] <= 32 or data[start] == delimiter or data[start] == 34):
            start += one
        ends[n], filled[rows] = i, start < i
        i, n, rows, line = i + one, n + one, rows + 1, line + 1
        firsts[rows], lines[rows] = n - one, line
    return rows, np.int64(size), False
