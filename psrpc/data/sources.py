"""Opening a file of any format, and matching its columns to the training files'."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from psrpc.data import libsvm
from psrpc.data.cells import Cells
from psrpc.data.delimited import DelimitedTable
from psrpc.data.files import Split, TextFile, container, reading
from psrpc.data.header import plain_name
from psrpc.data.libsvm import SparseRows
from psrpc.data.schema import Column, Schema, listing
from psrpc.errors import InvalidArgumentError

if TYPE_CHECKING:
    from psrpc.data.parquet import ParquetTable

SAMPLE_BYTES = 4 << 20
ABSENT = -1
# These have commas or bars enough to pass for a table.
_OTHER_FORMATS = {
    "JSON": rb'[\s\[]*\{\s*"',
    "HTML or XML": rb"(?i)\s*<(\?xml|!doctype|html)",
    "ARFF": rb"(?i)(%[^\n]*+\n|\s)*+@relation\s",
    "Vowpal Wabbit's format": rb"[-+\d.]+ [^|,;\t\n]{0,40}\|\S* \S*[^\s|]( [^\s|]+)*( \|[a-zA-Z].*)?\s*\n",
    "a Git LFS pointer to data that was not fetched": rb"version https://git-lfs",
}


@dataclass(frozen=True)
class Block:
    """Rows as read. `cells` holds a table's cells, or only the labels of `sparse` rows."""

    cells: Cells
    sparse: SparseRows | None = None


def detect_format(path: str) -> str:
    if container(path) == "parquet":
        return "table"
    head = TextFile(path).head
    for name, pattern in _OTHER_FORMATS.items():
        if re.match(pattern, head):
            raise InvalidArgumentError(
                f"{path} looks like {name}; convert it to CSV, Parquet or LIBSVM, or give --format"
            )
    return libsvm.detect(head) or "table"


def open_table(path: str, known: frozenset[str]) -> "DelimitedTable | ParquetTable":
    with reading(path):
        status = os.stat(path)
    return _open_table(path, known, (status.st_ino, status.st_size, status.st_mtime_ns))


@lru_cache(maxsize=16)
def _open_table(path: str, known: frozenset[str], version: object) -> "DelimitedTable | ParquetTable":
    if container(path) != "parquet":
        return DelimitedTable(TextFile(path), known)
    # Imported late, so that plain text never pays for loading Arrow.
    from psrpc.data.parquet import ParquetTable

    return ParquetTable(path)


def distinct_names(names: Sequence[str]) -> list[str]:
    """Give blank and repeated names a name of their own."""
    seen: dict[str, int] = {}
    result = []
    for name in names:
        name = " ".join(name.split()) or "unnamed"
        count = seen[plain_name(name)] = seen.get(plain_name(name), 0) + 1
        result.append(name if count == 1 else f"{name} ({count})")
    return result


class Source:
    """One file, read as `schema` says.

    Attributes:
        places: For each of the schema's columns, its position in this file's cells, or ABSENT.
        label_place: The same for the label.
    """

    def __init__(self, path: str, schema: Schema) -> None:
        self.path, self._format = path, schema.format
        self.places: list[int] = []
        self.label_place = 0
        self._table = None
        if schema.format != "table":
            if container(path) == "parquet":
                raise InvalidArgumentError(f"{path} is Parquet, but the training files are {schema.format}")
            self._file = TextFile(path)
            return
        used = [column for column in schema.columns if column.role != "ignored"]
        self._table = open_table(path, frozenset(plain_name(c.name) for c in used if schema.named))
        self.places = self._match(self._table, schema)
        roles = [column.role for column in schema.columns]
        self.label_place = self.places[roles.index("label")] if "label" in roles else ABSENT
        wanted = {place for place, role in zip(self.places, roles, strict=True) if role != "ignored"}
        self._unused = frozenset(range(self._table.width)) - wanted

    def _match(self, table: "DelimitedTable | ParquetTable", schema: Schema) -> list[int]:
        columns = schema.columns
        if table.names is None and table.filled == 0:
            return [0] * len(columns)  # No rows.
        if table.names is not None and schema.named:
            places = {plain_name(name): i for i, name in enumerate(distinct_names(table.names))}
            found = [places.get(plain_name(column.name), ABSENT) for column in columns]
            lost = [c.name for c, at in zip(columns, found, strict=True) if at == ABSENT and _is_feature(c)]
            if lost:
                raise InvalidArgumentError(
                    f"{self.path} lacks the training columns {listing(lost)}; its own are "
                    f"{listing(table.names)}. Add or rename them, or name them in --ignore or --label"
                )
            return found
        needed = 1 + max((i for i, column in enumerate(columns) if column.role != "ignored"), default=0)
        if table.filled <= len(columns) <= table.width:
            return list(range(len(columns)))
        label = next((i for i, column in enumerate(columns) if column.role == "label"), None)
        if label is not None and table.width == len(columns) - 1:
            if schema.ratings and label + 1 == needed == table.width:
                return [*range(needed), ABSENT]  # Ratings with no timestamp.
            if table.separator != "::" or table.width != 3:
                return [*range(label), ABSENT, *range(label, table.width)]
        if schema.ratings and table.width == 2 and {c.role for c in columns[:2]} == {"user", "item"}:
            return [0, 1] + [ABSENT] * (len(columns) - 2)
        raise InvalidArgumentError(
            f"{self.path} has {table.width} columns and the training files {len(columns)}; without a header "
            "on both, give the same columns in the same order (the label may be left out)"
        )

    def splits(self, target_bytes: int) -> list[Split]:
        return (self._table or self._file).splits(target_bytes)

    def read(self, split: Split) -> Iterator[Block]:
        if self._table:
            yield from (Block(cells) for cells in self._table.read(split, self._unused) if len(cells))
            return
        for chunk in self._file.chunks(split.start, split.stop):
            rows = libsvm.parse(self._file, chunk, self._format)
            if len(rows.labels):
                yield Block(rows.labels, rows)

    def sample(self, budget_bytes: int) -> tuple[list[Block], float]:
        """Return rows from across the file, and how many times more it has. 1 means that these are all."""
        if self._table:
            found, ratio = self._table.sample(budget_bytes, self._unused)
            return [Block(cells) for cells in found if len(cells)], ratio
        chunks, ratio = self._file.sample(budget_bytes)
        parsed = (libsvm.parse(self._file, chunk, self._format) for chunk in chunks)
        return [Block(rows.labels, rows) for rows in parsed if len(rows.labels)], ratio


def _is_feature(column: Column) -> bool:
    return column.role not in ("label", "ignored")
