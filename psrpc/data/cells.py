"""Rows cut into cells, whatever file they came from."""

import math
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final

import numpy as np

from psrpc.data.jit import BYTES, INT, Array, kernel, reads, writes
from psrpc.data.values import EITHER, POINT, category, date, number, of_number, trim
from psrpc.errors import InvalidArgumentError

BOUNDS = reads(np.int32, 2)
MAX_COLUMNS = 20_000
# Makes one of the two ways to store an accent, and plain ones of no-break spaces and full-width digits.
_FORM: Final = "NFKD"


def check_width(path: str, width: int) -> None:
    if width > MAX_COLUMNS:
        raise InvalidArgumentError(
            f"{path} has {width:,} columns and the limit is {MAX_COLUMNS:,}; write it in LIBSVM format"
        )


def _normalized(column: Any) -> Any:
    if str(column.type) != "string" or bytes(column.buffers()[2] or b"").isascii():
        return column
    import pyarrow.compute

    return pyarrow.compute.utf8_normalize(column, _FORM)


@dataclass(frozen=True)
class Cells:
    """Some rows of a file, cut into cells but not yet interpreted.

    Attributes:
        starts: int32 [rows, columns], into `data`; likewise `stops`.
        locate: Names a row's file and line. Slow, so only for errors.
        skipped: How many rows were left out because every cell was blank.
    """

    data: Array
    starts: Array
    stops: Array
    locate: Callable[[int], str]
    mark: int = POINT
    order: int = EITHER
    skipped: int = 0

    def __len__(self) -> int:
        return len(self.starts)

    @staticmethod
    def of(words: Sequence[str]) -> "Cells":
        """One column of words that did not come from a file."""
        encoded = [unicodedata.normalize(_FORM, word).encode(errors="replace") for word in words]
        ends = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
        return Cells(np.frombuffer(b"".join(encoded), np.uint8), ends[:-1, None], ends[1:, None], str)

    @staticmethod
    def of_arrow(columns: Sequence[Any], locate: Callable[[int], str]) -> "Cells":
        """Lay Arrow string and binary arrays end to end, so that one kernel call can reach every cell."""
        import pyarrow

        joined = pyarrow.concat_arrays([_normalized(column).view(pyarrow.binary()) for column in columns])
        _, offsets, data = joined.buffers()
        ends = np.frombuffer(offsets, np.int32, len(joined) + 1)
        starts, stops = (side.reshape(len(columns), -1).T.copy() for side in (ends[:-1], ends[1:]))
        return Cells(np.frombuffer(data or b"", np.uint8), starts, stops, locate)

    def text(self, column: int, row: int) -> str:
        cell = self.data[self.starts[row, column] : self.stops[row, column]]
        return unicodedata.normalize("NFC", cell.tobytes().decode(errors="replace").strip())

    def flattened(self, columns: Array | slice = slice(None)) -> "Cells":
        """These columns' cells as one column, row after row, so that one call surveys them all."""
        starts, stops = (side[:, columns].ravel()[:, None] for side in (self.starts, self.stops))
        return replace(self, starts=starts, stops=stops)

    def survey(self, column: int, *, as_label: bool = False) -> "Survey":
        """Read a column in every way at once."""
        n = len(self)
        found = Survey(np.empty(n, np.uint64), np.empty(n), np.full(n, np.nan), np.zeros(n, np.int32))
        _survey.run(self.data, self.starts, self.stops, column, self.mark, self.order, as_label,
                    found.categories, found.numbers, found.dates, found.words)  # fmt: skip
        return found


@dataclass(frozen=True)
class Survey:
    """Per cell: its category, its value as a number and as a date (else NaN), and its count of words."""

    categories: Array
    numbers: Array
    dates: Array
    words: Array

    @staticmethod
    def by_column(parts: list["Survey"], width: int) -> list["Survey"]:
        """Join surveys of flattened cells, and part them into their columns."""
        fields = zip(*(vars(part).values() for part in parts), strict=True)
        grids = [np.concatenate(field).reshape(-1, width).T for field in fields]
        return [Survey(*column) for column in zip(*grids, strict=True)]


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
