"""The parser of CSV, TSV and their relatives.

Arrow's parser is several times slower on click logs, which would show in the time of a whole epoch.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from psrpc.data.cells import FORM, UNIT, padded
from psrpc.kernels.jit import INT, Array, called, kernel, writes
from psrpc.kernels.memory import CACHE_LINE, address_of, matches


class Rows(NamedTuple):
    """Whole rows of any width, with their quotes removed. The first four fields and `written` are as in Cells.

    Attributes:
        firsts: Has one more entry, for the row that would come next. So has `lines`.
        filled: Per row: whether it holds anything but blanks, delimiters and quotes.
        rest: The text from a row in which a quote is still open.
        stray: That quote closes on a later line in mid-cell, so it has swallowed the rows between.
    """

    data: Array
    bounds: Array
    firsts: Array
    lines: Array
    filled: Array
    rest: bytes
    stray: bool
    written: Callable[[int], str]


def split_rows(text: bytes, delimiter: str | bytes, quote: bytes) -> Rows:
    """`text` ends with a line break. `quote` is empty if quotes are ordinary characters.

    The delimiter " " stands for any run of blanks, and b" " for each space.
    """
    if len(byte := delimiter.encode() if isinstance(delimiter, str) else delimiter) > 1:
        text, byte = text.replace(byte, UNIT.encode()), UNIT.encode()
    elif delimiter == " ":
        text, byte = b"\n".join(UNIT.encode().join(line.split()) for line in text.split(b"\n")), UNIT.encode()
    data = padded(text)
    # Memory costs nothing until it is touched, so there is room for a cell in every byte.
    bounds, filled = np.empty((len(data), 2), np.int32), np.empty(len(data), np.bool_)
    firsts, lines = np.empty((2, len(data)), np.int32)
    count, used, stray = _split.run(data, byte[0], (quote or b"\n")[0], bounds, firsts, lines, filled)
    bounds = bounds[: firsts[count]]

    def written(cell: int, data: Array = data, bounds: Array = bounds) -> str:
        return data[slice(*bounds[cell])].tobytes().decode()

    if count and not text.isascii():
        import pyarrow.compute  # Only now, or a full-width comma would become a delimiter.

        buffers = [None, pyarrow.py_buffer(bounds), pyarrow.py_buffer(data)]
        pieces = pyarrow.Array.from_buffers(pyarrow.string(), bounds.size - 1, buffers)
        _, offsets, plain = pyarrow.compute.utf8_normalize(pieces, FORM).buffers()
        data, bounds = padded(plain or b""), np.frombuffer(offsets, np.int32, bounds.size).reshape(-1, 2)
    firsts, lines = firsts[: count + 1].astype(np.int64), lines[: count + 1].astype(np.int64)
    return Rows(data, bounds, firsts, lines, filled[:count], text[used:], stray, written)


@called
def _unquote(data: Array, start: int, closed: int, stop: int, quote: int) -> None:
    """Undouble the quotes up to the closing one and drop that. Blanks fill the room that this leaves."""
    to = start
    while start < stop:
        start += start <= closed and data[start] == quote
        if start < stop:
            data[to], to, start = data[start], to + 1, start + 1
    while to < stop:
        data[to], to = 32, to + 1


@kernel(writes(np.uint8), INT, INT, writes(np.int32, 2), writes(np.int32), writes(np.int32), writes(np.bool_))
def _split(
    data: Array, delimiter: int, quote: int, bounds: Array, firsts: Array, lines: Array, filled: Array
) -> tuple[int, int, bool]:
    """Return the number of whole rows, their size, and whether a stray quote follows."""
    start = used = cells = rows = line = opened = firsts[0] = lines[0] = 0
    closed, inside, doubled = -1, False, False
    for block in range(0, len(data) - CACHE_LINE, CACHE_LINE):
        at = address_of(data) + block
        marks = matches(at, np.uint8(delimiter)) | matches(at, np.uint8(quote)) | matches(at, np.uint8(10))
        while marks:
            i, marks = block + trailing_zeros(marks), marks & (marks - 1)
            byte = data[np.uint64(i)]  # Unsigned indices spare the checks for negative ones.
            if byte == quote != 10:
                if inside and line > opened and data[i + 1] > 32 and data[i + 1] not in (delimiter, quote):
                    return rows, used, True
                if inside:
                    inside, closed = False, i
                elif i == start:
                    inside, doubled, opened = True, False, line
                elif i == closed + 1:
                    inside = doubled = True
                continue
            line += byte == 10
            if inside:
                continue
            bounds[np.uint64(cells), 0], bounds[np.uint64(cells), 1] = start, i
            if closed > start:
                is_plain = closed + 1 == i and not doubled
                bounds[cells, 0], bounds[cells, 1] = start + 1, i - is_plain
                if not is_plain:
                    _unquote(data, start + 1, closed, i, quote)
            cells, start = cells + 1, i + 1
            if byte == 10:
                while used < i and (data[used] <= 32 or data[used] in (delimiter, quote, np.int64(34))):
                    used += 1
                filled[rows], used, rows = used < i, start, rows + 1
                firsts[rows], lines[rows] = cells, line
    return rows, used, False
