"""Turning files, streams and frames into examples."""

import logging
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from psrpc.data.cells import BadRows, Cells
from psrpc.data.examples import Examples
from psrpc.data.features import SparseEncoder, TableEncoder
from psrpc.data.files import Split, find_files
from psrpc.data.labels import LabelReader, read_weights
from psrpc.data.records import DictTable
from psrpc.data.schema import Reading, Role, Schema
from psrpc.data.sources import as_dict, as_rows, is_frame, open_matched
from psrpc.data.table import Table
from psrpc.data.text import Stream
from psrpc.data.values import EITHER, POINT
from psrpc.errors import InvalidArgumentError
from psrpc.kernels.jit import Array

log = logging.getLogger(__name__)
_SIDES: tuple[Role, ...] = ("user", "item")  # In the order of an example's two keys.


def make_splits(paths: Sequence[str], schema: Schema, target_bytes: int) -> list[Split]:
    """Cut files into splits of about `target_bytes`, in file order, each row in exactly one.

    A compressed file, or one with line breaks inside quotes, is one split however large.
    A file that lacks a column is refused here.
    """
    return [split for path in paths for split in open_matched(path, schema).splits(target_bytes)]


def read(split: Split, schema: Schema) -> Iterator[Examples]:
    """Yield a split's labelled rows in order, in blocks of about 1 MiB of text. No block is empty."""
    encode, bad = Encoder(open_matched(split.path, schema), schema), BadRows(schema.reading.skip_bad_rows)
    yield from filter(len, (encode(cells, bad) for cells in encode.table.read(split)))


class Ids:
    """The ids of users and items, as they were first written.

    Attributes:
        texts: For "user" and "item": the text of each key.
    """

    def __init__(self) -> None:
        self.texts: dict[str, dict[int, str]] = {side: {} for side in _SIDES}
        self._warned = False

    def add(self, side: str, keys: Array, cells: Cells, place: int, rows: Array) -> None:
        """`keys` are those of the cells at `place` in `rows`."""
        # Spellings that share a key, such as 7 and 007, nearly always differ in length. That is quick to compare.
        lengths, texts = np.diff(cells.bounds[cells.firsts[rows] + place]).ravel(), self.texts[side]
        firsts = np.sort(np.unique(keys ^ lengths.astype(np.uint64) << 32, return_index=True)[1])
        for key, length, row in zip(*(each[firsts].tolist() for each in (keys, lengths, rows)), strict=True):
            if (known := texts.get(key)) is None:
                texts[key] = cells.as_written(place, row)
            elif (
                len(known) != length and not self._warned and (text := cells.as_written(place, row)) != known
            ):
                self._warned = True
                log.warning(
                    "%s: the %ss %.60r and %.60r count as one; if they are two, begin every id with a letter",
                    *(cells.locate(cells.lines[row]), side, known, text),
                )


class Encoder:
    """Turns one table's cells into examples. In prediction, labels and weights are not read."""

    def __init__(self, table: Table, schema: Schema, predicting: bool = False) -> None:
        self.table, self._place = table, partial(table.place, schema)
        self._weighted = schema.weighted and not predicting
        self._labels = None if predicting or schema.task == "implicit" else LabelReader(table, schema)
        self._features = (
            TableEncoder(schema, table.places) if schema.columns else SparseEncoder(schema.scaling)
        )

    def __call__(self, cells: Cells, bad: BadRows, ids: Ids | None = None) -> Examples:
        """Leaves out the bad rows. Adds to `ids` the text of each key."""
        faults: dict[int, str] = {}
        labels = self._labels(cells, faults) if self._labels else np.ones(len(cells), np.float32)
        weights = read_weights(cells, self._place("weight"), faults) if self._weighted else None
        examples = Examples(labels, *self._features(cells, faults), weights)
        bad.add(cells.locate, {**cells.faults, **{cells.lines[row]: faults[row] for row in faults}})
        if not (faults or ids):
            return examples
        examples = examples.where(good := ~np.isin(np.arange(len(cells)), list(faults)))
        if ids:
            for at, side in enumerate(_SIDES):
                ids.add(side, examples.keys[at::2], cells, self._place(side), good.nonzero()[0])
        return examples


class Reader:
    """Reads anything that a model can score, in the layout that it remembers. `reading` are Reading's fields.

    Unless it is `labelled`, every row gives one example, whose label is 1, or there is an error.

    Attributes:
        skipped: How many bad rows the latest `read` has passed over.
        ids: With `ids`, for "user" and "item": the text of each key that has been read.
    """

    def __init__(self, schema: Schema, labelled: bool = False, ids: bool = False, **reading: Any) -> None:
        self._schema, self._predicting = replace(schema, reading=Reading(**reading)), not labelled
        self._ids = Ids() if ids else None
        self.ids = self._ids.texts if self._ids else {}
        # Strings in a frame may have been copied from a file with decimal commas, or not.
        self.skipped, self._mark = 0, POINT if schema.decimal_mark == POINT else EITHER
        self._for_keys: dict[tuple[Any, ...], tuple[DictTable, Encoder]] = {}

    def read(self, data: Any) -> Iterator[Examples]:
        """`data` is a frame, a Stream, "-" for standard input, or one or more files, folders and globs."""
        bad, self.skipped = BadRows(None if self._predicting else self._schema.reading.skip_bad_rows), 0
        for encode, blocks in [self._open_frame(data)] if is_frame(data) else self._open_files(data):
            for cells in _minding_gaps(blocks) if self._predicting else blocks:
                try:
                    examples = encode(cells, bad, self._ids)
                except InvalidArgumentError:
                    if encode.table.is_stream:  # The rows above the bad one cannot be read again.
                        yield from filter(len, [encode(cells.above(bad.line), BadRows(math.inf), self._ids)])
                    raise
                if bad.count.bit_length() > self.skipped.bit_length():  # Ever less often, for a long stream.
                    log.warning("Skipped so far: %s", bad)
                self.skipped = bad.count
                if len(examples):
                    yield examples

    def _open_files(self, data: Any) -> Iterator[tuple[Encoder, Iterator[Cells]]]:
        schema = self._schema
        if isinstance(data, str | list | tuple) and list(data[:2]) == ["-"]:
            data = Stream(sys.stdin.buffer)
        if (encoding := schema.layout.encoding) not in (None, "utf-8") and not schema.reading.encoding:
            log.warning("Text is read as %s, as it was in training (change with --encoding)", encoding)
        if isinstance(data, list | tuple) and not data:
            return
        for source in [data] if isinstance(data, Stream) else find_files(data, as_given=True):
            table = open_matched(source, schema, self._predicting)
            yield Encoder(table, schema, self._predicting), table.read()

    def _open_frame(self, frame: Any) -> tuple[Encoder, Iterator[Cells]]:
        if self._schema.format != "table":
            raise InvalidArgumentError(
                f"a model of {self._schema.format} rows has no columns; give it such a file"
            )
        if row := as_dict(frame):
            table, encode = self._for_dicts("the data frame", [row])
            if table.reads_as_arrow(row):
                return encode, table.cut([(1, row)], table.locate)
        if isinstance(rows := as_rows(frame), Sequence):
            table, encode = self._for_dicts("the list of dicts", rows, warn=True)
            return encode, table.cut(enumerate(rows, 1), table.locate)
        from psrpc.data.arrow import FrameTable

        (whole := FrameTable(rows)).match(self._schema)
        whole.mark = self._mark
        return Encoder(whole, self._schema, self._predicting), whole.read()

    def _for_dicts(self, name: str, rows: Sequence[Any], warn: bool = False) -> tuple[DictTable, Encoder]:
        """Matching columns costs far more than reading a row does."""
        keys = name, *dict.fromkeys(chain.from_iterable(rows))
        if (found := self._for_keys.get(keys)) is None:
            (table := DictTable(name, rows, self._schema, warn)).match(self._schema)
            table.mark = self._mark
            found = table, Encoder(table, self._schema, self._predicting)
            self._for_keys = {keys: found, **(self._for_keys if len(self._for_keys) < 256 else {})}
        return found


def _minding_gaps(blocks: Iterator[Cells]) -> Iterator[Cells]:
    """An empty line that may be a row must not shift the predictions below it."""
    gap = None
    for cells in blocks:
        gap = cells.gaps[0] if gap is None and len(cells.gaps) else gap
        if gap is not None and len(cells) and gap < cells.lines[-1]:
            raise InvalidArgumentError(
                f"{cells.locate(gap)}: the line is empty, and may be a row with no values; delete it, "
                "or write NA on it to get a prediction"
            )
        yield cells
    if gap is not None:
        log.warning("%s: empty lines at the end are not rows, and get no prediction", cells.locate(gap))
