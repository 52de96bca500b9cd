"""Rows cut into cells, whatever they came from."""

import math
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Final, NamedTuple

import numpy as np

from psrpc.data.values import EITHER, POINT, category, date, number, of_number, trim
from psrpc.errors import InvalidArgumentError
from psrpc.kernels.jit import INT, Array, kernel, reads, writes
from psrpc.kernels.memory import CACHE_LINE

# Both ways to store an accent then read alike. No-break spaces and full-width digits become plain ones.
FORM: Final = "NFKD"
# Separates the elements of a list within its cell. It also stands in for a delimiter that is not one byte.
UNIT: Final = "\x1f"
CELLS = reads(np.uint8), reads(np.int32, 2), reads(np.int64)

Features = tuple[Array, Array, Array]  # Offsets, keys and values.


class Survey(NamedTuple):
    """Per cell: its category, its value as a number and as a date (else NaN), and its count of words."""

    categories: Array
    numbers: Array
    dates: Array
    words: Array


def padded(text: Any) -> Array:
    """Kernels load many bytes at once, and so past the last cell."""
    return np.frombuffer(bytearray().join([text, bytes(CACHE_LINE)]), np.uint8)


@dataclass
class Cells:
    """Some rows, cut into cells but not yet interpreted.

    Attributes:
        data: Is `padded`.
        bounds: [cells, 2]: where each starts and stops in `data`.
        firsts: The number of each row's first cell.
        lines: The line of each row, which `locate` names. That is slow, so it is only for errors.
        faults: By line, what is wrong with those that could not be cut.
        gaps: The empty lines, where a row with no values would look the same.
        written: Gives a cell, by its number, as it was before it was put in FORM.
        sparse: The unscaled features of LIBSVM and its like, whose two cells are the label and the weight.
    """

    data: Array
    bounds: Array
    firsts: Array
    lines: Sequence[int] | Array = ()
    locate: Callable[[int], str] = str
    faults: Mapping[int, str] = field(default_factory=dict)
    mark: int = POINT
    order: int = EITHER
    gaps: Sequence[int] | Array = ()
    sparse: Features | None = None
    written: Callable[[int], object] | None = None

    def __len__(self) -> int:
        return len(self.firsts)

    @staticmethod
    def of(words: Sequence[str], width: int = 1, **fields: Any) -> "Cells":
        """Cells from strings, row after row."""
        if (text := "\0".join(["", *words])).count("\0") > len(words):
            return Cells.of([word.replace("\0", " ") for word in words], width, **fields)
        data = padded(unicodedata.normalize(FORM, text).encode(errors="replace"))
        ends = (data == 0).nonzero()[0][: len(words) + 1].astype(np.int32).repeat(2)[1:-1].reshape(-1, 2)
        ends[:, 0] += 1
        return Cells(data, ends, np.arange(0, len(words), width), written=words.__getitem__, **fields)

    def text(self, column: int, row: int) -> str:
        cell = self.data[slice(*self.bounds[self.firsts[row] + column].tolist())]
        return unicodedata.normalize("NFC", cell.tobytes().decode(errors="replace").strip())

    def as_written(self, column: int, row: int) -> str:
        found = self.written and self.written(int(self.firsts[row]) + column)
        return found.strip() if isinstance(found, str) else self.text(column, row)

    def above(self, line: int) -> "Cells":
        rows = int(np.searchsorted(self.lines, line))
        sparse = self.sparse and (self.sparse[0][: rows + 1], *self.sparse[1:])
        return replace(self, firsts=self.firsts[:rows], lines=self.lines[:rows], faults={}, sparse=sparse)

    def survey(self, columns: int | Sequence[int] = 0, *, as_label: bool = False) -> Survey:
        """Read a column in every way at once. Several columns give [rows, columns]."""
        places = np.add.outer(self.firsts, np.array(columns, np.int64))
        found = Survey(*(np.empty(places.shape, kind) for kind in (np.uint64, float, float, np.int32)))
        _survey.run(
            self.data, self.bounds, places.ravel(), self.mark, self.order, as_label, *map(np.ravel, found)
        )
        return found


@dataclass
class BadRows:
    """Counts the rows that are passed over, and raises at one too many. `allowed` is None in prediction."""

    allowed: float | None
    count: int = 0
    line: int = 0  # Of the latest.
    first_faults: list[str] = field(default_factory=list)

    def add(self, locate: Callable[[int], str], faults: Mapping[int, str]) -> None:
        for line in sorted(faults):
            self.count, self.line = self.count + 1, line
            if self.count > (self.allowed or 0):
                raise InvalidArgumentError(f"{locate(line)}: {faults[line]}{self._hint()}")
            if self.count <= 3 and self.allowed != math.inf:
                self.first_faults.append(f"{locate(line)}: {faults[line].partition('; ')[0]}")

    def _hint(self) -> str:
        if self.allowed:
            return f". That is more bad rows than --skip-bad-rows {self.allowed}"
        return "" if self.allowed is None else ". To pass over such rows, give --skip-bad-rows N"

    def __str__(self) -> str:
        more = "; and others" if self.count > len(self.first_faults) else ""
        return f"{self.count:,} bad row{'s' * (self.count != 1)} ({'; '.join(self.first_faults)}{more})"


@kernel(*CELLS, INT, INT, INT, writes(np.uint64), writes(np.float64), writes(np.float64), writes(np.int32))
def _survey(
    data: Array, bounds: Array, places: Array, mark: int, order: int, as_label: int,
    categories: Array, numbers: Array, dates: Array, words: Array,
) -> None:  # fmt: skip
    for n in range(len(places)):
        start, stop = trim(data, bounds[places[n], 0] + 0, bounds[places[n], 1] + 0)
        if as_label and stop - start > 1 and data[stop - 1] == 46:  # ">50K." is ">50K".
            stop -= 1
        categories[n] = category(data, start, stop, mark, True)
        numbers[n], dates[n], words[n] = number(data, start, stop, mark), math.nan, 0
        if as_label and not math.isnan(numbers[n]):
            categories[n] = of_number(numbers[n])
        elif not as_label and math.isnan(numbers[n]):
            dates[n] = date(data, start, stop, order)
            for i in range(start, stop):
                words[n] += i == start or (data[i] == 32 and data[i - 1] != 32)
