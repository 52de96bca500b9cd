"""Rows cut into cells, whatever they came from."""

import math
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Final, NamedTuple

import numpy as np

from psrpc.data.jit import BYTES, INT, Array, kernel, reads, writes
from psrpc.data.values import EITHER, POINT, category, date, number, of_number, trim
from psrpc.errors import InvalidArgumentError

BOUNDS = reads(np.int32, 2)
# Makes one of the two ways to store an accent, and plain ones of no-break spaces and full-width digits.
FORM: Final = "NFKD"
# Parts the elements of a list within its cell. It also stands in for a delimiter that is not one byte.
UNIT: Final = "\x1f"

Features = tuple[Array, Array, Array]  # Offsets, keys and values.


class Survey(NamedTuple):
    """Per cell: its category, its value as a number and as a date (else NaN), and its count of words."""

    categories: Array
    numbers: Array
    dates: Array
    words: Array


@dataclass(frozen=True)
class Cells:
    """Some rows, cut into cells but not yet interpreted.

    Attributes:
        starts: int32 [rows, columns], into `data`; likewise `stops`.
        locate: Names a row's file and line. Slow, so only for errors.
        sparse: The unscaled features of LIBSVM and its like, whose two cells are the label and the weight.
    """

    data: Array
    starts: Array
    stops: Array
    locate: Callable[[int], str] = str
    mark: int = POINT
    order: int = EITHER
    sparse: Features | None = None

    def __len__(self) -> int:
        return len(self.starts)

    @staticmethod
    def of(
        words: Sequence[str], width: int = 1, locate: Callable[[int], str] = str, order: int = EITHER
    ) -> "Cells":
        """Cells from strings, row after row."""
        encoded = [unicodedata.normalize(FORM, word).encode(errors="replace") for word in words]
        ends = np.array([0, *accumulate(map(len, encoded))], np.int32)
        data = np.frombuffer(b"".join(encoded), np.uint8)
        return Cells(data, ends[:-1].reshape(-1, width), ends[1:].reshape(-1, width), locate, POINT, order)

    def text(self, column: int, row: int) -> str:
        cell = self.data[self.starts[row, column] : self.stops[row, column]]
        return unicodedata.normalize("NFC", cell.tobytes().decode(errors="replace").strip())

    def flattened(self, columns: Array | slice = slice(None)) -> "Cells":
        """These columns' cells as one column, row after row, so that one call surveys them all."""
        starts, stops = (side[:, columns].ravel()[:, None] for side in (self.starts, self.stops))
        return replace(self, starts=starts, stops=stops)

    def survey(self, column: int, *, as_label: bool = False) -> Survey:
        """Read a column in every way at once."""
        n = len(self)
        found = Survey(np.empty(n, np.uint64), np.empty(n), np.full(n, np.nan), np.zeros(n, np.int32))
        _survey.run(self.data, self.starts, self.stops, column, self.mark, self.order, as_label, *found)
        return found


@dataclass
class BadRows:
    """Counts the rows that are passed over, and raises at one too many. `allowed` is None in prediction."""

    allowed: float | None
    count: int = 0
    first_faults: list[str] = field(default_factory=list)

    def add(self, locate: Callable[[int], str], row: int, fault: str) -> None:
        self.count += 1
        if self.count > (self.allowed or 0):
            hint = "" if self.allowed is None else ". To pass over such rows, give --skip-bad-rows N"
            hint = f". That is more bad rows than --skip-bad-rows {self.allowed}" if self.allowed else hint
            raise InvalidArgumentError(f"{locate(row)}: {fault}{hint}")
        if self.count <= 3 and self.allowed != math.inf:
            self.first_faults.append(f"{locate(row)}: {fault.partition('; ')[0]}")

    def __str__(self) -> str:
        more = "; and others" if self.count > len(self.first_faults) else ""
        return f"{self.count:,} bad row{'s' * (self.count != 1)} ({'; '.join(self.first_faults)}{more})"


@kernel(
    BYTES, BOUNDS, BOUNDS, INT, INT, INT, INT,
    writes(np.uint64), writes(np.float64), writes(np.float64), writes(np.int32),
)  # fmt: skip
def _survey(
    data: Array, starts: Array, stops: Array, column: int, mark: int, order: int, as_label: int,
    categories: Array, numbers: Array, dates: Array, words: Array,
) -> None:  # fmt: skip
    for row in range(len(starts)):
        start, stop = trim(data, starts[row, column] + 0, stops[row, column] + 0)
        if as_label and stop - start > 1 and data[stop - 1] == 46:  # ">50K." is ">50K".
            stop -= 1
        categories[row] = category(data, start, stop, mark, True)
        numbers[row] = number(data, start, stop, mark)
        if as_label and not math.isnan(numbers[row]):
            categories[row] = of_number(numbers[row])
        elif not as_label and math.isnan(numbers[row]):
            dates[row] = date(data, start, stop, order)
            for i in range(start, stop):
                words[row] += i == start or (data[i] == 32 and data[i - 1] != 32)
