"""Tables of delimited text."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator
from functools import partial

import numpy as np

from psrpc.data.cells import BadRows, Cells
from psrpc.data.layout import find_layout
from psrpc.data.parser import Rows, split_rows, with_one_byte
from psrpc.data.schema import Schema
from psrpc.data.text import MAX_ROW_BYTES, Chunk, Text, TextTable
from psrpc.errors import InvalidArgumentError

log = logging.getLogger(__name__)
_TOTALS = ("total", "totals", "grand total", "sum")
_GAP = (
    "the row is empty, and leaving it out would shift every later prediction; "
    "delete it, or write NA in a cell to get a prediction for it"
)


class DelimitedTable(TextTable):
    """`known` holds plain names that a header would have."""

    def __init__(self, text: Text, schema: Schema, known: Collection[str], predicting: bool) -> None:
        super().__init__(text)
        self.layout, self.names, self.width, self.filled, skip_bytes = find_layout(
            text, schema, known, predicting
        )
        text.body += skip_bytes
        self.quote = ('"' if self.layout.quote is None else self.layout.quote).encode()
        # A writer of CSV that quotes one cell well has quoted them all well.
        self._trust_quotes = self.layout.quote is not None or (
            self.layout.delimiter in (",", ";")
            and bool(re.search(rb'(?m)(^|[,;])"[^"\n]*"([,;"]|\r?$)', text.head))
        )

    def parse(self, chunks: Iterable[Chunk], bad: BadRows) -> Iterator[Cells]:
        rest, gap = Chunk(b""), None
        for chunk in chunks:
            text, delimiter = with_one_byte(chunk.text, self.layout.delimiter or ",")
            chunk = (rest if rest.text else chunk)._replace(text=rest.text + text)
            rows = split_rows(chunk.text, delimiter, self.quote)
            rest = Chunk(chunk.text[rows.used :], chunk.offset, chunk.line + int(rows.lines[-1]))
            if rows.stray or len(rest.text) > MAX_ROW_BYTES:
                break
            self._check_quotes(chunk, rows, delimiter)
            locate = partial(self.text.locate, chunk)
            full, filled = np.diff(rows.firsts) == self.width, rows.filled
            if self.width == 1:  # This is how pandas writes a row with no value.
                filled = filled | (np.diff(rows.ends[rows.firsts]) > 2)
            for row in np.flatnonzero(filled & ~full).tolist():
                bad.add(
                    locate,
                    rows.lines[row],
                    f"the row has {rows.firsts[row + 1] - rows.firsts[row]} cells and the table {self.width}; mend "
                    f"or delete it, quote any cell that holds {self.layout.delimiter!r}, or give --delimiter",
                )
            kept = np.flatnonzero(filled & full)
            if bad.allowed is None:
                empty = np.flatnonzero(full & ~filled)
                # With no label to tell them apart, a spacer could be a row whose values are all missing.
                unlabelled = "label" not in self.wanted.values()
                if unlabelled and len(kept) and (gap or (len(empty) and empty[0] < kept[-1])):
                    raise InvalidArgumentError(f"{gap or locate(rows.lines[empty[0]])}: {_GAP}")
                gap = gap or (locate(rows.lines[empty[0]]) if len(empty) else None)
            if len(kept) > 2 and self._ends_with_totals(self._cells(chunk, rows, kept)):
                bad.add(locate, rows.lines[kept[-1]], "the last row holds totals; delete it")
                kept = kept[:-1]
            if len(kept):
                yield self._cells(chunk, rows, kept)
        if rest.text:
            raise InvalidArgumentError(
                f"{self.text.locate(rest)}: a quote opens a cell and is not closed at the end of one; close it and "
                'write a quote inside a quoted cell as "", or give --quote none if quotes are ordinary text'
            )
        if gap and self.width > 1:
            log.warning("%s: empty rows, of which this is the first, get no prediction", gap)

    def _cells(self, chunk: Chunk, rows: Rows, kept: np.ndarray) -> Cells:
        if len(kept) == len(rows.filled):
            starts, stops = (rows.ends[:-1] + 1).reshape(len(kept), -1), rows.ends[1:].reshape(len(kept), -1)
        else:
            places = rows.firsts[kept, None] + np.arange(self.width)
            starts, stops = rows.ends[places] + 1, rows.ends[places + 1]
        lines = rows.lines[kept]
        return Cells(
            rows.data, starts, stops, lambda row: self.text.locate(chunk, lines[row]), self.mark, self.order
        )

    def _check_quotes(self, chunk: Chunk, rows: Rows, delimiter: bytes) -> None:
        """Two ditto or inch marks can pass for the quotes of one cell, which holds all the rows between."""
        if not self._trust_quotes and rows.lines[-1] > len(rows.filled):
            lines = chunk.text.split(b"\n")
            for row in np.flatnonzero(np.diff(rows.lines) > 1):
                first, stop = rows.lines[row : row + 2]
                if all(line.count(delimiter) == self.width - 1 for line in lines[first:stop] if line.strip()):
                    raise InvalidArgumentError(
                        f"{self.text.locate(chunk, first)}: quotes join {stop - first} lines that could each be "
                        """a row; give --quote none if they are rows, or --quote '"' if they are one"""
                    )

    def _ends_with_totals(self, cells: Cells) -> bool:
        if cells.text(0, len(cells) - 1).casefold().rstrip(":") not in _TOTALS:
            return False
        numbers = np.nan_to_num(cells.flattened().survey(0).numbers, posinf=0).reshape(len(cells), -1)
        last, sums, peaks = abs(numbers[-1]), abs(numbers[:-1].sum(axis=0)), abs(numbers[:-1]).max(axis=0)
        words = cells.survey(0).categories
        return bool(
            ((last >= 0.99 * sums) & (peaks > 0) & ((last > peaks) | np.isclose(last, sums))).any()
            and words[-1] not in words[:-1]
        )
