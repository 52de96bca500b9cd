"""CSV, TSV and their relatives."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from psrpc.data.cells import BOUNDS, Cells, check_width
from psrpc.data.files import CHUNK_BYTES, Chunk, Split, TextFile
from psrpc.data.header import find_layout, with_delimiter
from psrpc.data.jit import BYTES, INT, Array, kernel, writes
from psrpc.data.spelling import settle_spelling
from psrpc.data.values import EITHER, POINT
from psrpc.errors import InvalidArgumentError


class DelimitedTable:
    """`known` holds plain names that a header would have."""

    def __init__(self, file: TextFile, known: Collection[str]) -> None:
        self.path, self._file = file.path, file
        self._layout = layout = find_layout(file.head, known)
        self.names, self.width, self.filled = layout.names, layout.width, layout.filled
        self.separator = layout.separator
        self.nested: frozenset[int] = frozenset()
        check_width(file.path, self.width)
        file.body += layout.skip_bytes
        self._quoted = layout.quoted and layout.separator not in ("::", " ")
        if self._quoted:
            file.cut = self._cut
        self._mark, self._order = EITHER, EITHER
        # Where semicolons separate cells, commas are as likely as points.
        usual = EITHER if self.separator == ";" else POINT
        self._mark, self._order = settle_spelling(self._looks(), usual)

    def splits(self, target_bytes: int) -> list[Split]:
        return self._file.splits(target_bytes)

    def read(self, split: Split, unused: Collection[int]) -> Iterator[Cells]:
        return map(self._parse, self._file.chunks(split.start, split.stop))

    def sample(self, budget_bytes: int, unused: Collection[int]) -> tuple[list[Cells], float]:
        chunks, ratio = self._file.sample(budget_bytes)
        return [self._parse(chunk) for chunk in chunks], ratio

    def _looks(self) -> Iterator[list[Cells]]:
        yield [self._parse(chunk) for chunk in islice(self._file.chunks(size=16 << 10), 1)]
        yield self.sample(CHUNK_BYTES, ())[0]

    def _cut(self, chunk: Chunk, last: bool) -> int:
        if b'"' not in chunk.text:
            return len(chunk.text) if last else chunk.text.rfind(b"\n") + 1
        end, opened, stray = _last_row_end.run(
            np.frombuffer(chunk.text, np.uint8), ord(self._layout.delimiter)
        )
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

        def locate(row: int) -> str:
            return self._file.locate(next(islice(self._find_rows(chunk), row, None))[0])

        text = with_delimiter(chunk.text, self.separator)
        cells = self._parse_plain(text, locate) or self._parse_with_arrow(text, chunk, locate)
        keep = np.zeros(len(cells), np.bool_)
        _mark_filled.run(cells.data, cells.starts, cells.stops, keep)
        if not keep.all():
            cells = replace(
                cells, starts=cells.starts[keep], stops=cells.stops[keep], skipped=int((~keep).sum())
            )
        if chunk.final and len(cells) > 1 and self._ends_with_totals(cells):
            raise InvalidArgumentError(f"{locate(len(cells) - 1)}: the last row holds totals; delete it")
        return replace(cells, mark=self._mark, order=self._order)

    def _ends_with_totals(self, cells: Cells) -> bool:
        word = cells.text(0, len(cells) - 1)
        return (
            word.casefold().rstrip(":") in ("total", "totals", "grand total", "sum")
            and all(cells.text(0, row) != word for row in range(len(cells) - 1))
            and self._file.head.count(b"\n" + word.encode()) <= 1
        )

    def _parse_plain(self, text: bytes, locate: Callable[[int], str]) -> Cells | None:
        """Full ASCII rows with no quotes need no parser and no copy, and most large files are such."""
        if (self._quoted and b'"' in text) or not text.isascii():
            return None
        data = np.frombuffer(text if text.endswith(b"\n") else text + b"\n", np.uint8)
        ends = np.empty(len(data) + 1, np.int32)
        rows = _find_ends.run(data, ord(self._layout.delimiter), self.width, ends)
        if not rows:
            return None
        ends = ends[: rows * self.width + 1]
        return Cells(data, (ends[:-1] + 1).reshape(rows, -1), ends[1:].reshape(rows, -1), locate)

    def _parse_with_arrow(self, text: bytes, chunk: Chunk, locate: Callable[[int], str]) -> Cells:
        import pyarrow as pa
        import pyarrow.csv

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
                pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
        except pa.ArrowInvalid as error:
            for where, width in self._find_rows(chunk):
                if width != self.width:
                    raise InvalidArgumentError(
                        f"{self._file.locate(where)}: the row has {width} cells and the table {self.width}; "
                        f"mend or delete it, and quote any cell that holds {self.separator!r}"
                    ) from None
            raise InvalidArgumentError(f"{self._file.locate(chunk.offset)} or later: {error}") from None
        return Cells.of_arrow([column.combine_chunks() for column in table.columns], locate)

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


@kernel(BYTES, INT, INT, writes(np.int32))
def _find_ends(data: Array, delimiter: int, width: int, ends: Array) -> int:
    """Write -1 and then where each cell ends. Count the rows, or return 0 unless all have this width."""
    ends[0], n, rows = -1, np.uint64(1), 0
    for i in range(len(data)):
        ends[n] = i
        n += np.uint64((data[i] == delimiter) | (data[i] == 10))
    for i in range(len(data)):
        rows += data[i] == 10
    if n != rows * width + 1:
        return 0
    for row in range(1, rows + 1):
        if data[ends[row * width]] != 10:
            return 0
    return rows


@kernel(BYTES, INT)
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


@kernel(BYTES, BOUNDS, BOUNDS, writes(np.bool_))
def _mark_filled(data: Array, starts: Array, stops: Array, filled: Array) -> None:
    for row in range(len(filled)):
        for column in range(starts.shape[1]):
            for i in range(starts[row, column], stops[row, column]):
                if data[i] > 32 and data[i] != 34:
                    filled[row] = True
                    break
            if filled[row]:
                break
