"""Compiled readers of one cell, `data[start:stop]`, as a number, a category or a date.

Numba's cache does not notice when a kernel's callee in another file changes. After editing this file,
delete the `__pycache__` beside it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_F = TypeVar("_F", bound=Callable[..., Any])


def kernel(function: _F) -> _F:
    """Compile a loop over arrays that its caller owns. Counting references would cost more than parsing."""
    return cast(_F, numba.njit(nogil=True, cache=True, error_model="numpy", _nrt=False)(function))


# A file's decimal mark and its order of day and month. With EITHER, a cell that reads both ways is AMBIGUOUS.
EITHER, POINT, COMMA = 0, ord("."), ord(",")
DAY_FIRST, MONTH_FIRST = 1, 2
AMBIGUOUS = math.inf

# The category of every spelling of "no value".
MISSING = np.uint64(0)
# The categories up to this one ("none", "-") are names of their own, but no value in a column of numbers.
NO_NUMBER = np.uint64(5)


def _packed(words: str) -> Array:
    return np.array([int.from_bytes(word.encode(), "big") for word in words.split()], np.uint64)


_NO_VALUE = _packed(r"none - -- . nat  na n/a nan null <na> #n/a #div/0! #value! \n ?")
_MONTHS = _packed("jan feb mar apr may jun jul aug sep oct nov dec")
_POWERS = 10.0 ** np.arange(309)
_LOWER = np.frombuffer(bytes(range(256)).lower(), np.uint8)
_NOT_IN_NUMBERS = np.array([byte not in b"0123456789+-.," for byte in range(256)], np.uint8)


@kernel
def mix(x: np.uint64) -> np.uint64:
    """SplitMix64's finalizer."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@kernel
def trim(data: Array, start: int, stop: int) -> tuple[int, int]:
    """Drop surrounding blanks, and the quotes that a blank hid from the CSV parser."""
    while start < stop and data[start] <= 32:
        start += 1
    while start < stop and data[stop - 1] <= 32:
        stop -= 1
    if stop - start > 1 and data[start] == 34 and data[stop - 1] == 34:
        return start + 1, stop - 1
    return start, stop


@kernel
def plain_number(data: Array, start: int, stop: int, mark: int) -> float:
    """Read sign, digits, decimal mark and exponent. NaN if there is anything else, or on overflow."""
    i = start
    negative = i < stop and data[i] == 45
    if i < stop and (negative or data[i] == 43):
        i += 1
    mantissa, exponent, digits, fraction = 0, 0, 0, 0
    while i < stop:
        byte = np.int64(data[i])
        if 48 <= byte <= 57:
            digits += 1
            if mantissa < 10**17:
                mantissa = mantissa * 10 + int(byte - 48)
                exponent -= fraction
            else:
                exponent += 1 - fraction
        elif byte == mark and not fraction:
            fraction = 1
        else:
            break
        i += 1
    if digits == 0:
        return math.nan
    if i < stop:
        if data[i] | 32 != 101 or i + 1 == stop:  # e
            return math.nan
        sign = -1 if data[i + 1] == 45 else 1
        i += 2 if data[i + 1] == 45 or data[i + 1] == 43 else 1
        if not 0 < stop - i <= 3:
            return math.nan
        power = 0
        for j in range(i, stop):
            if not 48 <= data[j] <= 57:
                return math.nan
            power = power * 10 + data[j] - 48
        exponent += sign * power
    value: float = mantissa * 1.0
    if exponent < 0:
        value = value / _POWERS[-exponent] if exponent > -309 else 0.0
    elif exponent > 0:
        value *= _POWERS[min(exponent, 308)]
        if value > 1e100:  # So that squares stay finite.
            return math.nan
    return -value if negative else value


@kernel
def _formatted_number(data: Array, start: int, stop: int, mark: int) -> float:
    """Read what a spreadsheet displays: -$1,234.50, (12), 45 %, 1 234,5 €."""
    sign, divisor, value = 1.0, 1.0, 0.0
    if stop - start > 2 and data[start] == 40 and data[stop - 1] == 41:
        sign, start, stop = -1.0, start + 1, stop - 1
    digits = run = groups = 0
    fraction = ended = signed = False
    i = start
    while i < stop:
        char = np.int64(data[i])
        if char == 0xC2 and i + 1 < stop:
            char, i = np.int64(data[i + 1]), i + 1
        elif char == 0xE2 and i + 2 < stop:
            char, i = np.int64(0x2000 | (data[i + 1] & 63) << 6 | data[i + 2] & 63), i + 2
        i += 1
        blank = char == 32 or char == 0xA0 or char == 0x202F
        before_digit = i < stop and 48 <= data[i] <= 57
        if 48 <= char <= 57 and not ended:
            value, digits, run = value * 10 + float(char - 48), digits + 1, run + 1
            divisor *= 10 if fraction else 1
        elif char == mark and not (fraction or ended) and (groups == 0 or run == 3):
            fraction = True
        elif (blank or char in (39, 0x2019, POINT, COMMA)) and digits and before_digit:
            if fraction or ended or value == 0 or run > 3 or (groups and run != 3):
                return math.nan
            groups, run = groups + 1, 0
        elif char in (43, 45, 0x2212) and not (digits or signed):
            sign, signed = (sign if char == 43 else -sign), True
        elif char == 37 and digits:
            divisor, ended = divisor * 100, True
        elif blank or char in (36, 0xA3, 0xA5, 0x20AC, 0x20B9):  # $ £ ¥ € ₹
            ended = digits > 0
        else:
            return math.nan
    if not 0 < digits < 100 or (groups and not fraction and run != 3):
        return math.nan
    return sign * value / divisor


@kernel
def number(data: Array, start: int, stop: int, mark: int) -> float:
    """Read a number in any spelling. NaN if it is not one."""
    result = math.nan
    for choice in (POINT, COMMA):
        if mark in (choice, EITHER):
            value = plain_number(data, start, stop, choice)
            if math.isnan(value):
                value = _formatted_number(data, start, stop, choice)
            if not math.isnan(value):
                result = value if math.isnan(result) or value == result else AMBIGUOUS
    return result


@kernel
def category(data: Array, start: int, stop: int, mark: int, fold: bool) -> np.uint64:
    """Hash a cell. Numbers count by value (7, 07, 7.0), and with `fold` A to Z count as a to z."""
    state = word = np.uint64(0)
    letters = 0
    for i in range(start, stop):
        if i > start and (i - start) & 7 == 0:
            state, word = mix(state ^ word) + np.uint64(1), np.uint64(0)
        byte = data[np.uint64(i)]
        letters += _NOT_IN_NUMBERS[byte]
        word = word << np.uint64(8) | np.uint64(_LOWER[byte] if fold else byte)
    if stop == start:
        return MISSING
    if stop - start < 8:
        for i in range(len(_NO_VALUE)):
            if word == _NO_VALUE[i]:
                return np.uint64(i + 1) if i < NO_NUMBER else MISSING
    # 1e+10 is a number, but 1e10 may be a hexadecimal id.
    if letters == 0 or (letters == 1 and stop - start > 4 and data[stop - 3] == 43):
        value = number(data, start, stop, mark)
        if abs(value) < 2.0**53:
            return mix(np.float64(value + 0.0).view(np.uint64) ^ np.uint64(0x9E3779B97F4A7C15))
    return mix(state ^ word)


@kernel
def date(data: Array, start: int, stop: int, order: int) -> float:
    """Read a date with an optional time, as seconds since 1970 on its own clock. NaN if it is not one."""
    parts = seconds = 0
    first = second = third = 0
    named, half_day, year_first, dotted = -1, 0, False, False
    i = start
    while i < stop:
        begin, value = i, 0
        if 48 <= data[i] <= 57:
            while i < stop and 48 <= data[i] <= 57:
                value, i = min(value * 10 + data[i] - 48, 10**6), i + 1
            if i - begin > 4 and parts < 4:
                return math.nan
            if parts == 0:
                year_first, dotted = i - begin == 4, i < stop and data[i] == 46
            elif parts == 2 and named < 0 and not year_first and i - begin != 4 and data[begin - 1] == 46:
                return math.nan  # 1.2.10 is a version.
            elif parts == 3 and (value > 24 or i == stop or data[i] != 58):
                return math.nan
            elif parts > 3 and data[begin - 1] != 58:
                break  # Fractions of a second, or a time zone.
        elif 97 <= data[i] | 32 <= 122:
            while i < stop and 97 <= data[i] | 32 <= 122:
                value, i = (value << 8 | data[i] | 32) if i - begin < 3 else value, i + 1
            if parts >= 3:
                half_day = 1 if value == 0x616D else 2 if value == 0x706D else half_day  # am, pm
                if parts == 3 and value != 0x74:  # T
                    return math.nan
                continue
            for month in range(12):
                if _MONTHS[month] == value and named < 0:
                    named, value = parts, month + 1
            if named != parts:
                return math.nan
        elif data[i] == 32 or 43 <= data[i] <= 47 or (data[i] == 58 and parts > 3):
            i += 1
            continue
        else:
            return math.nan
        if parts < 3:
            first, second, third = second, third, value
        elif parts < 6:
            seconds += value * (3600 if parts == 3 else 60 if parts == 4 else 1)
        parts += 1
    if parts < 3:
        return math.nan
    if half_day:
        seconds = seconds % 43200 + 43200 * (half_day - 1)
    year, month, day = (first, second, third) if year_first else (third, second, first)
    unsure = False
    if not year_first and named != 1 and not dotted:
        if named == 0 or order == MONTH_FIRST or (order == EITHER and month > 12):
            month, day = day, month
        else:
            unsure = order == EITHER and day <= 12 and day != month
    if year < 100 and not year_first:
        year += 2000 if year < 69 else 1900
    if not (1 <= month <= 12 and 1 <= day <= 31 and year >= 1000):
        return math.nan
    year, month = (year - 1, month + 9) if month < 3 else (year, month - 3)  # Leap days come last.
    days = 365 * year + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 + day - 719469
    return AMBIGUOUS if unsure else days * 86400.0 + seconds


@kernel
def next_word(data: Array, start: int, stop: int) -> tuple[int, int]:
    """Find the next run of letters and digits. It is empty at the end."""
    end = start
    while end < stop:
        byte = data[end]
        if not (byte > 127 or 97 <= byte | 32 <= 122 or 48 <= byte <= 57):
            if end > start:
                break
            start += 1
        end += 1
    return start, end


@dataclass(frozen=True)
class Cells:
    """Some rows of a file, cut into cells but not yet interpreted.

    Attributes:
        starts: int32 [columns, rows], into `data`; likewise `stops`.
        locate: Names a row's file and line. Slow, so only for errors.
    """

    data: Array
    starts: Array
    stops: Array
    locate: Callable[[int], str]
    mark: int = POINT
    order: int = EITHER

    def __post_init__(self) -> None:
        # Writable and read-only arrays would each get their own compiled copy of every kernel.
        for array in (self.data, self.starts, self.stops):
            array.flags.writeable = False

    def __len__(self) -> int:
        return int(self.starts.shape[1])

    @staticmethod
    def of(words: list[str] | tuple[str, ...]) -> "Cells":
        """One column of words that did not come from a file."""
        encoded = [word.encode(errors="replace") for word in words]
        ends = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
        return Cells(np.frombuffer(b"".join(encoded), np.uint8), ends[None, :-1], ends[None, 1:], str)

    def text(self, column: int, row: int) -> str:
        cell = self.data[self.starts[column, row] : self.stops[column, row]]
        return cell.tobytes().decode(errors="replace").strip()

    def survey(self, column: int, *, as_label: bool = False) -> "Survey":
        """Read a column in every way at once."""
        n = len(self)
        found = Survey(np.empty(n, np.uint64), np.empty(n), np.full(n, np.nan), np.zeros(n, np.int32))
        _survey(self.data, self.starts[column], self.stops[column], self.mark, self.order, as_label,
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
    def concatenate(parts: list["Survey"]) -> "Survey":
        return Survey(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


@kernel
def _survey(
    data: Array, starts: Array, stops: Array, mark: int, order: int, as_label: bool,
    categories: Array, numbers: Array, dates: Array, words: Array,
) -> None:  # fmt: skip
    for row in range(len(starts)):
        start, stop = trim(data, starts[row] + 0, stops[row] + 0)
        if as_label and stop - start > 1 and data[stop - 1] == 46:  # ">50K." is ">50K".
            stop -= 1
        categories[row] = category(data, start, stop, mark, True)
        numbers[row] = number(data, start, stop, mark)
        if as_label and not math.isnan(numbers[row]):
            categories[row] = mix(np.float64(numbers[row] + 0.0).view(np.uint64) ^ np.uint64(1))
        elif not as_label and math.isnan(numbers[row]):
            dates[row] = date(data, start, stop, order)
            for i in range(start, stop):
                words[row] += i == start or (data[i] == 32 and data[i - 1] != 32)
