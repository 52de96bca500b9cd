"""Rows that are dicts: JSON Lines, and lists of dicts. Values are spelled as text, to read as in a CSV export."""

import json
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache, partial
from typing import Any

import numpy as np

from psrpc.data.cells import UNIT, BadRows, Cells
from psrpc.data.files import Split
from psrpc.data.schema import Role, Schema, listing, plain_name
from psrpc.data.table import MAX_COLUMNS, Table
from psrpc.data.text import Chunk, Text, TextTable

log = logging.getLogger(__name__)
Record = Mapping[Any, Any]
LISTS = (list, tuple, np.ndarray, set, frozenset)
_BLOCK_CELLS = 200_000
# Numbers keep their spelling, so that a long id loses no digits.
_decode = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str).decode


def spell(value: object) -> str:
    if type(value) in (int, float):
        return repr(value)
    if isinstance(value, (*LISTS, Mapping)):
        raise ValueError
    if isinstance(value, datetime) and value.tzinfo:
        value = value.astimezone(UTC)
    return "" if value is None else value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _nesting(value: object) -> Role | None:
    if isinstance(value, LISTS) and not any(isinstance(item, (*LISTS, Mapping)) for item in value):
        return "list"
    return "ignored" if isinstance(value, (*LISTS, Mapping)) else None


class _Records(Table):
    """A key that a row lacks has no value there."""

    def _find_columns(self, records: Iterable[Record], schema: Schema, warn: bool = True) -> None:
        names: dict[str, str] = {}
        nested: dict[str, Role] = {}
        for record in records:
            for key, value in record.items():
                names.setdefault(name := plain_name(str(key)), str(key))
                if not isinstance(value, str) and nested.get(name) != "ignored" and (role := _nesting(value)):
                    nested[name] = role
            if len(names) > MAX_COLUMNS:
                break
        lost = [c.name for c in schema.features if schema.named and plain_name(c.name) not in names]
        if len(lost) < len(schema.features) or not names:
            if lost and names and warn:
                log.warning(
                    "%s: the first rows lack %s, which is taken to have no value", self.name, listing(lost)
                )
            names |= {plain_name(c.name): c.name for c in schema.columns if c.name in lost or not names}
        self.names, self.width, self.filled = list(names.values()), len(names), len(names)
        places = {name: at for at, name in enumerate(names)}
        self.nested = {places[name]: role for name, role in nested.items()}
        self._place_of = lru_cache(2 * MAX_COLUMNS, typed=True)(lambda key: places.get(plain_name(str(key))))

    def _check_nesting(self, at: int, name: str) -> None:
        pass  # Each row is checked.

    def _cells(
        self, records: Iterable[tuple[int, Record]], locate: Callable[[int], str], bad: BadRows
    ) -> Cells:
        words: list[str] = []
        numbers = []
        for number, record in records:
            row, key = [""] * self.width, None
            try:
                for key, value in record.items():
                    if role := self.wanted.get(at := self._place_of(key)):  # type: ignore[arg-type]
                        if role in ("list", "vector") and isinstance(value, LISTS):
                            value = UNIT.join(spell(item) or "NA" for item in value)
                        row[at] = value if type(value) is str else spell(value)  # type: ignore[index]
            except ValueError:
                bad.add(locate, number, f"{key} holds a list or a record, unlike other rows; flatten it")
                continue
            if record and not any(row) and not any(self._place_of(key) in self.wanted for key in record):
                bad.add(
                    locate,
                    number,
                    f"the row has none of the columns {listing(self.names or ())}; rename its keys",
                )
                continue
            words += row
            numbers.append(number)
        return Cells.of(words, self.width or 1, lambda row: locate(numbers[row]), self.order)


class JsonTable(_Records, TextTable):
    def __init__(self, text: Text, schema: Schema, predicting: bool) -> None:
        super().__init__(text)
        # A rare key may first appear far down, so more of the first training file is looked through.
        first = Chunk(text.head) if schema.columns else next(text.chunks(size=4 << 20, keep=True), Chunk(b""))
        self._find_columns(
            (record for _, record in self._decode(first, BadRows(math.inf))), schema, predicting
        )

    def _decode(self, chunk: Chunk, bad: BadRows) -> Iterator[tuple[int, Record]]:
        for number, line in enumerate(chunk.text.decode().split("\n")):
            try:
                record, fault = _decode(line), "is JSON, but not an object"
            except json.JSONDecodeError as error:
                record, fault = None, f"is not JSON ({error.msg} at character {error.colno})"
            except RecursionError:
                record, fault = None, "is nested too deeply to read"
            if isinstance(record, dict):
                yield number, record
            elif line.strip():
                bad.add(
                    partial(self.text.locate, chunk),
                    number,
                    f"the line {fault}; write one flat object a line",
                )

    def parse(self, chunks: Iterable[Chunk], bad: BadRows) -> Iterator[Cells]:
        for chunk in chunks:
            records, size = list(self._decode(chunk, bad)), _BLOCK_CELLS * 8 // (self.width + 1) + 1
            for start in range(0, len(records), size):
                if len(
                    cells := self._cells(records[start : start + size], partial(self.text.locate, chunk), bad)
                ):
                    yield cells


class DictTable(_Records):
    """The columns of `records`. It can `cut` any others that have the same keys."""

    name = "the list of dicts"

    def __init__(self, records: Sequence[Record], schema: Schema) -> None:
        self._find_columns(records, schema)

    def read(self, split: Split | None, bad: BadRows) -> Iterator[Cells]:
        return iter(())  # It keeps no rows, so dates are read in the order of the training files.

    def cut(self, records: Sequence[Record], bad: BadRows) -> Iterator[Cells]:
        size = _BLOCK_CELLS // (self.width + 1) + 1
        for start in range(0, len(records), size):
            numbered = enumerate(records[start : start + size], start + 1)
            if len(cells := self._cells(numbered, f"{self.name}, row {{}}".format, bad)):
                yield cells


def write_json_lines(records: Sequence[Record], path: str) -> None:
    def plain(value: Any) -> object:
        if (role := _nesting(value)) is None:
            return spell(value)
        return list(map(spell, value)) if role == "list" else {}

    with open(path, "w") as file:
        file.writelines(json.dumps({str(k): plain(v) for k, v in row.items()}) + "\n" for row in records)
