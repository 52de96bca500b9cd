"""Parquet files."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from psrpc.data.cells import Cells, check_width
from psrpc.data.files import CHUNK_BYTES, Split, reading
from psrpc.data.header import plain_name
from psrpc.data.spelling import settle_spelling
from psrpc.data.values import EITHER, POINT
from psrpc.errors import InvalidArgumentError

_BATCH_CELLS = 200_000


class ParquetTable:
    """A Parquet file. Its values are spelled out as text, so that they read exactly as in a CSV export."""

    separator = ""

    def __init__(self, path: str) -> None:
        self.path = path
        with self._open() as file:
            self._types = file.schema_arrow.types
            self.names: tuple[str, ...] | None = tuple(file.schema_arrow.names)
            groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
        self._rows = [group.num_rows for group in groups]
        self._bytes = [group.total_byte_size for group in groups]
        self.width = self.filled = len(self._types)
        check_width(path, self.width)
        if len({plain_name(name) for name in self.names}) < self.width:
            raise InvalidArgumentError(f"{path} has two columns with the same name; rename one")
        self._row_bytes = max(4 * self.width, sum(self._bytes) // max(1, sum(self._rows)), 1)
        self.nested = frozenset(i for i, kind in enumerate(self._types) if not _is_flat(kind))
        self._order = EITHER
        self._order = settle_spelling(self._looks(), POINT)[1]

    def _looks(self) -> Iterator[list[Cells]]:
        others = {i for i, kind in enumerate(self._types) if "string" not in str(kind)} | self.nested
        if len(others) < self.width:
            yield list(islice(self.read(Split(self.path, 0, len(self._rows)), others), 1))
            yield self.sample(CHUNK_BYTES, others)[0]

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with (
                reading(self.path),
                pyarrow.parquet.ParquetFile(self.path, pre_buffer=False, buffer_size=64 << 10) as file,
            ):
                yield file
        except pa.ArrowException as error:
            raise InvalidArgumentError(
                f"{self.path} is damaged or cut short ({error}); copy it again"
            ) from None

    def splits(self, target_bytes: int) -> list[Split]:
        splits, start, size = [], 0, 0
        for group, rows in enumerate(self._rows, 1):
            size += rows * self._row_bytes
            if size >= target_bytes or group == len(self._rows):
                splits.append(Split(self.path, start, group))
                start, size = group, 0
        return splits

    def read(self, split: Split, unused: Collection[int]) -> Iterator[Cells]:
        if split.stop > len(self._rows):
            raise InvalidArgumentError(f"{self.path} has shrunk since the job began; run it again")
        rows = min(CHUNK_BYTES // self._row_bytes, _BATCH_CELLS // self.width)
        with self._open() as file:
            for group in range(split.start, split.stop):
                for first_row, batch in self._batches(file, group, rows, unused):
                    yield self._cells(batch, first_row, unused)

    def sample(self, budget_bytes: int, unused: Collection[int]) -> tuple[list[Cells], float]:
        total, budget = sum(self._rows), max(1, budget_bytes // self._row_bytes)
        if total <= 2 * budget:
            return list(self.read(Split(self.path, 0, len(self._rows)), unused)), 1.0
        full = [group for group, rows in enumerate(self._rows) if rows]
        groups = sorted({full[i * (len(full) - 1) // 15] for i in range(16)})
        share = max(1, budget // len(groups))
        blocks = []
        with self._open() as file:
            for group in groups:
                # A row group cannot be sought in. Take the front of each batch, for a bounded distance.
                reach = min(self._rows[group], 64 * share)
                rows = min(max(share, reach // 16), 8 * CHUNK_BYTES // self._row_bytes + 1)
                for i, (first_row, batch) in enumerate(self._batches(file, group, rows, unused), 1):
                    blocks.append(self._cells(batch.slice(0, share * rows // reach + 1), first_row, unused))
                    if i * rows >= reach:
                        break
        return blocks, max(1.001, total / sum(map(len, blocks)))

    def _batches(
        self, file: Any, group: int, rows: int, unused: Collection[int]
    ) -> Iterator[tuple[int, Any]]:
        names = [name for i, name in enumerate(self.names or ()) if i not in unused]
        first_row = sum(self._rows[:group]) + 1
        for batch in file.iter_batches(max(1, rows), [group], names, use_threads=False):
            yield first_row, batch
            first_row += len(batch)

    def _cells(self, batch: Any, first_row: int, unused: Collection[int]) -> Cells:
        columns = []
        for i, name in enumerate(self.names or ()):
            if i in unused:
                columns.append(pa.nulls(len(batch), pa.binary()))
                continue
            column = batch.column(name)
            column = getattr(column, "storage", column)  # UUIDs and other extension types.
            if i in self.nested:
                raise InvalidArgumentError(
                    f"{self.path}: column {name} holds {column.type}, which is neither numbers nor text; "
                    "flatten it, or leave it out with --ignore"
                )
            if pa.types.is_timestamp(column.type) and column.type.tz:
                column = column.cast(pa.timestamp(column.type.unit))  # UTC, which needs no table of zones.
            columns.append(column.cast(pa.binary() if "binary" in str(column.type) else pa.string()))
        cells = Cells.of_arrow(columns, lambda row: f"{self.path}, row {first_row + row}")
        return replace(cells, order=self._order)


def _is_flat(kind: Any) -> bool:
    return not pa.types.is_nested(getattr(kind, "storage_type", kind))
