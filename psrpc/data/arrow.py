"""Parquet files and data frames. Values are spelled as text, so that they read exactly as in a CSV export."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate, islice, starmap
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from psrpc.data.cells import FORM, UNIT, Cells, padded
from psrpc.data.files import CHUNK_BYTES, Split, open_file
from psrpc.data.schema import Role, plain_name
from psrpc.data.table import Table
from psrpc.data.values import POINT
from psrpc.errors import InvalidArgumentError

_BATCH_CELLS = 200_000


def _nesting(kind: Any) -> Role | None:
    kind = getattr(kind, "storage_type", kind)  # UUIDs and other extension types.
    if not pa.types.is_nested(kind):
        return None
    flat = "list" in str(kind).partition("<")[0] and not (_nesting(kind.value_type) or "binary" in str(kind))
    return "list" if flat else "ignored"


def _spelled(column: Any) -> Any:
    column = getattr(column, "storage", column)
    if _nesting(column.type):
        offsets = np.r_[0, pc.list_value_length(column).fill_null(0).to_numpy().cumsum()].astype(np.int32)
        items = _spelled(pc.list_flatten(column)).fill_null("NA")
        return pc.binary_join(pa.ListArray.from_arrays(offsets, items), UNIT)
    if pa.types.is_timestamp(column.type) and column.type.tz:
        column = column.cast(pa.timestamp(column.type.unit))  # UTC, which needs no table of zones.
    if "binary" in str(column.type):
        return column.cast(pa.binary())
    column = pa.concat_arrays([column.cast(pa.string())])  # A slice has the buffer of the whole column.
    return column if bytes(column.buffers()[2] or b"").isascii() else pc.utf8_normalize(column, FORM)


class _ArrowTable(Table):
    def __init__(self, name: str, schema: Any, rows: int, size: int) -> None:
        self.name, self.names, self.width, self.filled = name, schema.names, len(schema), len(schema)
        if len({plain_name(name) for name in schema.names}) < self.width:
            raise InvalidArgumentError(f"{name} has two columns with the same name; rename one")
        self.nested = {i: role for i, kind in enumerate(schema.types) if (role := _nesting(kind))}
        self.nulls = [i for i, kind in enumerate(schema.types) if pa.types.is_null(kind)]
        self._row_bytes = max(4 * self.width, size // max(1, rows), 1)
        self._batch_rows = max(1, min(CHUNK_BYTES // self._row_bytes, _BATCH_CELLS // max(1, self.width)))

    def _cells(self, batch: Any, first_row: int) -> Cells:
        columns = [pa.nulls(len(batch), pa.binary())] * self.width
        for at, name in ((at, name) for at, name in enumerate(self.names or ()) if at in self.wanted):
            try:
                text = _spelled(column := batch.column(name))
                if self.mark != POINT and pa.types.is_floating(column.type):  # 2.3750 reads only one way.
                    text = pc.replace_substring_regex(text, r"\.\d{3}$", r"\00")
                columns[at] = text.view(pa.binary())
            except pa.ArrowException as error:
                raise InvalidArgumentError(
                    f"{self.name}: column {name} cannot be read ({error}); convert it to numbers or text"
                ) from None
        _, offsets, data = pa.concat_arrays(columns).buffers()
        ends, rows = np.frombuffer(offsets, np.int32, self.width * len(batch) + 1), np.arange(len(batch))
        bounds = np.stack([side.reshape(self.width, -1).T.ravel() for side in (ends[:-1], ends[1:])], axis=1)
        cells = Cells(padded(data or b""), bounds, rows * self.width, rows + first_row, self.locate)
        cells.mark, cells.order, names = self.mark, self.order, self.names or ()
        cells.written = lambda cell: batch.column(names[cell % self.width])[cell // self.width].as_py()
        return cells


class FrameTable(_ArrowTable):
    def __init__(self, frame: Any) -> None:
        super().__init__("the data frame", frame.schema, len(frame), frame.get_total_buffer_size())
        self._frame = frame.combine_chunks() if len(frame) < 1000 * len(frame.to_batches()) else frame

    def read(self, split: Split | None = None) -> Iterator[Cells]:
        return starmap(self._cells, _numbered(self._frame.to_batches(self._batch_rows), 1))


def _numbered(batches: Iterable[Any], first_row: int) -> Iterator[tuple[Any, int]]:
    for batch in filter(len, batches):
        yield batch, first_row
        first_row += len(batch)


class ParquetTable(_ArrowTable):
    def __init__(self, path: str) -> None:
        self.name = path
        with self._open() as file:
            groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
            self._rows = [group.num_rows for group in groups]
            self._first_rows = list(accumulate(self._rows, initial=1))
            super().__init__(path, file.schema_arrow, sum(self._rows), sum(g.total_byte_size for g in groups))

    @contextmanager
    def _open(self) -> Iterator[Any]:
        with open_file(self.name) as raw:
            try:
                yield pyarrow.parquet.ParquetFile(raw, pre_buffer=False, buffer_size=64 << 10)
            except pa.ArrowException as error:
                raise InvalidArgumentError(
                    f"{self.name} is damaged or cut short ({error}); copy it again"
                ) from None

    def splits(self, target_bytes: int) -> list[Split]:
        splits, start, size = [], 0, 0
        for group, rows in enumerate(self._rows, 1):
            size += rows * self._row_bytes
            if size >= target_bytes or group == len(self._rows):
                splits.append(Split(self.name, start, group))
                start, size = group, 0
        return splits

    def read(self, split: Split | None = None) -> Iterator[Cells]:
        if split and split.stop > len(self._rows):
            raise InvalidArgumentError(f"{self.name} has shrunk since the job began; run it again")
        with self._open() as file:
            for group in range(split.start, split.stop) if split else range(len(self._rows)):
                yield from starmap(self._cells, self._batches(file, group, self._batch_rows))

    def sample(self, budget_bytes: int) -> tuple[list[Cells], float]:
        total, budget = sum(self._rows), max(1, budget_bytes // self._row_bytes)
        if total <= 2 * budget:
            return list(self.read()), 1.0
        full = [group for group, rows in enumerate(self._rows) if rows]
        groups = sorted({full[i * (len(full) - 1) // 15] for i in range(16)})
        share, blocks = max(1, budget // len(groups)), []
        with self._open() as file:
            for group in groups:
                # A row group cannot be sought in. Take the front of each batch, for a limited distance.
                reach = min(self._rows[group], 64 * share)
                rows = min(max(share, reach // 16), 8 * CHUNK_BYTES // self._row_bytes + 1)
                for batch, first_row in islice(self._batches(file, group, rows), -(-reach // rows)):
                    blocks.append(self._cells(batch.slice(0, share * rows // reach + 1), first_row))
        return blocks, max(1.001, total / sum(map(len, blocks)))

    def _batches(self, file: Any, group: int, rows: int) -> Iterator[tuple[Any, int]]:
        names = [name for i, name in enumerate(self.names or ()) if i in self.wanted]
        return _numbered(file.iter_batches(rows, [group], names, use_threads=False), self._first_rows[group])


def as_table(frame: Any) -> Any:
    """An Arrow table or, if a pandas column mixes types, a list of dicts. A pandas index is not a column."""
    columns = getattr(frame, "columns", None)
    if len(getattr(frame, "shape", (0, 0))) != 2 or not getattr(columns, "is_unique", True):
        raise InvalidArgumentError("give a table whose columns each have a name of their own")
    if not hasattr(frame, "iloc"):
        # Arrow can neither decode nor write the categories that Polars makes.
        table, plain = pa.table(frame), pa.dictionary(pa.int32(), pa.string())
        views = [
            f.with_type(plain) if "dictionary<values=string_view" in str(f.type) else f for f in table.schema
        ]
        return table.cast(pa.schema(views))
    spans = [name for name, kind in frame.dtypes.items() if re.search(r"(interval|period)\[", repr(kind))]
    frame = frame.astype(dict.fromkeys(spans, str)) if spans else frame
    try:
        return pa.Table.from_pandas(frame, preserve_index=False, nthreads=1).replace_schema_metadata()
    except (pa.ArrowException, OverflowError):
        return frame.to_dict("records")
