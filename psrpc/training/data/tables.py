"""Delimited text and Parquet, both read by Arrow into the same cells."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from psrpc.errors import InvalidArgumentError
from psrpc.training.data.cells import COMMA, DAY_FIRST, EITHER, MONTH_FIRST, POINT, Array, Cells, kernel
from psrpc.training.data.files import CHUNK_BYTES, Chunk, Split, TextFile, reading
from psrpc.training.data.header import find_layout, plain_name, with_delimiter

MAX_COLUMNS = 20_000
_BATCH_CELLS = 200_000


def _check_width(path: str, width: int) -> None:
    if width > MAX_COLUMNS:
        raise InvalidArgumentError(
            f"{path} has {width:,} columns and the limit is {MAX_COLUMNS:,}; write it in LIBSVM format"
        )


def _grid(columns: list[Any]) -> tuple[Array, Array, Array]:
    """Lay Arrow binary arrays end to end, so that one kernel call can reach every cell."""
    joined = pa.concat_arrays(columns)
    _, offsets, data = joined.buffers()
    ends = np.frombuffer(offsets, np.int32, len(joined) + 1)
    shape = (len(columns), len(columns[0]))
    return np.frombuffer(data or b"", np.uint8), ends[:-1].reshape(shape), ends[1:].reshape(shape)


class DelimitedTable:
    """CSV, TSV and their relatives. `known` holds plain names that a header would have."""

    def __init__(self, file: TextFile, known: Collection[str]) -> None:
        self.path, self._file = file.path, file
        self._layout = layout = find_layout(file.head, known)
        self.names, self.width, self.filled = layout.names, layout.width, layout.filled
        self.separator = layout.separator
        _check_width(file.path, self.width)
        file.body += layout.skip_bytes
        self._quoted = layout.quoted and layout.separator not in ("::", " ")
        if self._quoted:
            file.cut = self._cut
        self._mark, self._order = EITHER, EITHER
        self._settle_spelling()

    def splits(self, target_bytes: int) -> list[Split]:
        return self._file.splits(target_bytes)

    def read(self, split: Split, unused: Collection[int]) -> Iterator[Cells]:
        return map(self._parse, self._file.chunks(split.start, split.stop))

    def sample(self, budget_bytes: int, unused: Collection[int]) -> tuple[list[Cells], float]:
        chunks, ratio = self._file.sample(budget_bytes)
        return [self._parse(chunk) for chunk in chunks], ratio

    def _settle_spelling(self) -> None:
        """Take the decimal mark and the order of day and month from cells that read only one way."""
        head = next(self._file.chunks(size=64 << 10), None)
        votes = self._count_spellings([self._parse(head)] if head else [])
        if any(both and not (one or other) for one, other, both in votes):
            votes = self._count_spellings(self.sample(CHUNK_BYTES, ())[0])
        (points, commas, _), (day_first, month_first, _) = votes
        if commas and not points:
            self._mark = COMMA
        elif self.separator != ";" or (points and not commas):
            self._mark = POINT
        if bool(day_first) != bool(month_first):
            self._order = DAY_FIRST if day_first else MONTH_FIRST

    @staticmethod
    def _count_spellings(blocks: list[Cells]) -> Array:
        """For numbers, then dates: how many cells read only one way, only the other, and both ways."""
        votes = np.zeros((2, 3), np.int64)
        for cells in blocks:
            flat = replace(cells, starts=cells.starts.reshape(1, -1), stops=cells.stops.reshape(1, -1))
            one = replace(flat, mark=POINT, order=DAY_FIRST).survey(0)
            other = replace(flat, mark=COMMA, order=MONTH_FIRST).survey(0)
            for kind, (a, b) in enumerate([(one.numbers, other.numbers), (one.dates, other.dates)]):
                has_a, has_b = ~np.isnan(a), ~np.isnan(b)
                votes[kind] += (
                    (has_a & ~has_b).sum(),
                    (has_b & ~has_a).sum(),
                    (has_a & has_b & (a != b)).sum(),
                )
        return votes

    def _cut(self, chunk: Chunk, last: bool) -> int:
        if b'"' not in chunk.text:
            return len(chunk.text) if last else chunk.text.rfind(b"\n") + 1
        end, opened, stray = _last_row_end(np.frombuffer(chunk.text, np.uint8), ord(self._layout.delimiter))
        if stray or (last and opened >= 0):
            raise InvalidArgumentError(
                f"{self._file.locate(chunk.offset + opened)}: a quote opens a cell and is not closed at the "
                'end of one; close it, and write a quote inside a quoted cell as ""'
            )
        return len(chunk.text) if last else end

    def _parse(self, chunk: Chunk) -> Cells:
        if not chunk.text.isascii():
            try:
                chunk.text.decode()
            except UnicodeDecodeError as error:
                where = self._file.locate(chunk.offset + error.start)
                raise InvalidArgumentError(
                    f'{where}: the text is not UTF-8; save it as "CSV UTF-8", or convert it with iconv'
                ) from None
        text = with_delimiter(chunk.text, self.separator)
        delimiter = self._layout.delimiter
        names = [str(i) for i in range(self.width)]
        try:
            table = pa.csv.read_csv(
                pa.py_buffer(text),
                pa.csv.ReadOptions(use_threads=False, column_names=names, block_size=len(text) + 1),
                pa.csv.ParseOptions(
                    delimiter=delimiter,
                    quote_char=self._quoted and '"',
                    newlines_in_values=self._quoted,
                    invalid_row_handler=lambda row: "error" if row.text.strip(delimiter + ' \t"') else "skip",
                ),
                pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.binary())),
            )
        except pa.ArrowInvalid as error:
            for where, width in self._find_rows(chunk):
                if width != self.width:
                    raise InvalidArgumentError(
                        f"{self._file.locate(where)}: the row has {width} cells and the table {self.width}; "
                        f"mend or delete it, and quote any cell that holds {self.separator!r}"
                    ) from None
            raise InvalidArgumentError(f"{self._file.locate(chunk.offset)} or later: {error}") from None
        data, starts, stops = _grid(
            [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns]
        )

        def locate(row: int) -> str:
            return self._file.locate(next(at for i, (at, _) in enumerate(self._find_rows(chunk)) if i == row))

        cells = Cells(data, starts, stops, locate, self._mark, self._order)
        keep = np.zeros(len(cells), np.bool_)
        _mark_filled(data, starts, stops, keep)
        if keep.all():
            return cells
        return replace(cells, starts=starts.compress(keep, axis=1), stops=stops.compress(keep, axis=1))

    def _find_rows(self, chunk: Chunk) -> Iterator[tuple[int, int]]:
        """Yield the offset and width of each row that is not empty. Arrow does not keep line numbers."""
        delimiter = self._layout.delimiter.encode()
        offset = start = chunk.offset
        width, blank, inside = 1, True, False
        for line in chunk.text.splitlines(keepends=True):
            offset += len(line)
            for i, cell in enumerate(with_delimiter(line, self.separator).split(delimiter)):
                width += i > 0 and not inside
                blank = blank and not cell.strip(b' \t\r\n"') and not (inside and i > 0)
                if self._quoted and (inside or cell.startswith(b'"')):
                    inside ^= bool(cell.count(b'"') & 1)
            if not inside:
                if not blank:
                    yield start, width
                start, width, blank = offset, 1, True


@kernel
def _last_row_end(data: Array, delimiter: int) -> tuple[int, int, bool]:
    """Return where the last whole row ends, where a still open quote began or -1, and if it is a stray."""
    end = i = 0
    size = len(data)
    while i < size:
        if data[i] == 10:
            end = i + 1
        elif data[i] == 34 and (i == end or data[i - 1] == delimiter):
            opened, lines = i, 0
            i += 1
            while i < size and (data[i] != 34 or (i + 1 < size and data[i + 1] == 34)):
                lines += data[i] == 10
                i += 2 if data[i] == 34 else 1
            if i >= size:
                return end, opened, False
            # A stray quote would swallow the rows up to the next one, which then closes in mid-cell.
            if lines and i + 1 < size and data[i + 1] != delimiter and data[i + 1] > 32:
                return end, opened, True
        i += 1
    return end, -1, False


@kernel
def _mark_filled(data: Array, starts: Array, stops: Array, filled: Array) -> None:
    for row in range(len(filled)):
        for column in range(len(starts)):
            for i in range(starts[column, row], stops[column, row]):
                if data[i] > 32 and data[i] != 34:
                    filled[row] = True
                    break
            if filled[row]:
                break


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
        _check_width(path, self.width)
        if len({plain_name(name) for name in self.names}) < self.width:
            raise InvalidArgumentError(f"{path} has two columns with the same name; rename one")
        self._row_bytes = max(4 * self.width, sum(self._bytes) // max(1, sum(self._rows)), 1)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        import pyarrow.parquet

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
            try:
                binary = "binary" in str(column.type) and not pa.types.is_nested(column.type)
                columns.append((column if binary else column.cast(pa.string())).cast(pa.binary()))
            except pa.ArrowException:
                raise InvalidArgumentError(
                    f"{self.path}: column {name} holds {column.type}, which is neither numbers nor text; "
                    "flatten it, or leave it out with --ignore"
                ) from None
        return Cells(*_grid(columns), lambda row: f"{self.path}, row {first_row + row}")
