"""Turning files, streams and frames into examples."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Literal

import numpy as np

from psrpc.data.cells import BadRows, Cells
from psrpc.data.examples import Examples
from psrpc.data.features import SparseEncoder, TableEncoder
from psrpc.data.files import Split, find_files
from psrpc.data.labels import LabelReader
from psrpc.data.records import DictTable
from psrpc.data.schema import Reading, Schema
from psrpc.data.sources import as_rows, is_frame, open_matched
from psrpc.data.table import ABSENT, Table
from psrpc.data.text import Stream
from psrpc.data.values import MISSING
from psrpc.errors import InvalidArgumentError

log = logging.getLogger(__name__)
Labels = Literal["required", "optional"]


def make_splits(paths: Sequence[str], schema: Schema, target_bytes: int) -> list[Split]:
    """Cut files into splits of about `target_bytes`, in file order, each row in exactly one.

    A compressed file, or one with line breaks inside quotes, is one split however large.
    A file that lacks a column is refused here.
    """
    if target_bytes < 1:
        raise InvalidArgumentError(f"a split needs at least 1 byte, not {target_bytes}")
    return [split for path in paths for split in open_matched(path, schema).splits(target_bytes)]


def read(split: Split, schema: Schema, *, labels: Labels = "required") -> Iterator[Examples]:
    """Yield a split's rows in order, in blocks of about 1 MiB of text. No block is empty.

    With optional labels, one that is absent or names no known class is NaN, and no row is passed over.
    """
    table = open_matched(split.path, schema, labels == "optional")
    bad = BadRows(None if labels == "optional" else schema.reading.skip_bad_rows)
    yield from Encoder(table, schema, labels == "required").encode(table.read(split, bad), bad)


class Reader:
    """Reads anything that a model can score, in the layout that it remembers. `reading` are Reading's fields.

    Attributes:
        skipped: How many bad rows the latest `read` has passed over.
        ids: With `ids`, for "user" and "item": the text of each key that has been read.
    """

    def __init__(
        self, schema: Schema, labels: Labels = "optional", ids: bool = False, **reading: Any
    ) -> None:
        self._schema, self._required = replace(schema, reading=Reading(**reading)), labels == "required"
        self.ids: dict[str, dict[int, str]] = {"user": {}, "item": {}} if ids else {}
        self.skipped = 0
        self._for_keys: dict[tuple[Any, ...], tuple[DictTable, Encoder]] = {}

    def read(self, data: Any) -> Iterator[Examples]:
        """`data` is a frame, a Stream, "-" for standard input, or one or more files, folders and globs."""
        bad = BadRows(self._schema.reading.skip_bad_rows if self._required else None)
        self.skipped = 0
        for encoder, blocks in self._open(data, bad):
            for examples in encoder.encode(blocks, bad, self.ids):
                if (
                    bad.count.bit_length() > self.skipped.bit_length()
                ):  # Ever less often, as a stream may be endless.
                    log.warning("Skipped so far: %s", bad)
                self.skipped = bad.count
                yield examples
        self.skipped = bad.count

    def _open(self, data: Any, bad: BadRows) -> Iterator[tuple["Encoder", Iterator[Cells]]]:
        schema = self._schema
        if is_frame(data):
            if schema.format != "table":
                raise InvalidArgumentError(
                    f"a model of {schema.format} rows has no columns; give it such a file"
                )
            yield self._open_frame(as_rows(data), bad)
            return
        data = [data] if isinstance(data, str | os.PathLike | Stream) else data
        if not isinstance(data, Sequence) or not all(isinstance(x, str | os.PathLike | Stream) for x in data):
            raise InvalidArgumentError(
                f"data is a {type(data).__name__}; give a path, a list of paths, a data frame or a list of dicts"
            )
        data = [Stream(sys.stdin.buffer)] if list(data) == ["-"] else data
        if schema.layout.encoding not in (None, "utf-8") and not schema.reading.encoding:
            log.warning(
                "Text is read as %s, as it was in training (change with --encoding)", schema.layout.encoding
            )
        for source in data if not data or isinstance(data[0], Stream) else find_files(data):
            table = open_matched(source, schema, not self._required)
            yield Encoder(table, schema, self._required), table.read(None, bad)

    def _open_frame(self, rows: Any, bad: BadRows) -> tuple["Encoder", Iterator[Cells]]:
        if not isinstance(rows, Sequence):
            from psrpc.data.arrow import FrameTable

            (frame := FrameTable(rows)).match(self._schema)
            return Encoder(frame, self._schema, self._required), frame.read(None, bad)
        # Matching columns costs far more than reading a row does.
        keys = tuple(dict.fromkeys(chain.from_iterable(rows)))
        if (found := self._for_keys.get(keys)) is None:
            (table := DictTable(rows, self._schema)).match(self._schema)
            found = table, Encoder(table, self._schema, self._required)
            self._for_keys = {keys: found, **(self._for_keys if len(self._for_keys) < 256 else {})}
        return found[1], found[0].cut(rows, bad)


class Encoder:
    """Turns one table's cells into examples. Unless labels are `required`, weights are not read."""

    def __init__(self, table: Table, schema: Schema, required: bool) -> None:
        self._labels = LabelReader(table, schema, required)
        self._features = (
            TableEncoder(schema, table.places) if schema.columns else SparseEncoder(schema.scaling)
        )
        self._weighted, self._place = schema.weighted and required, partial(table.place, schema)

    def encode(
        self, blocks: Iterable[Cells], bad: BadRows, ids: dict[str, dict[int, str]] | None = None
    ) -> Iterator[Examples]:
        for cells in blocks:
            faults: dict[int, str] = {}
            labels = self._labels(cells, faults)
            weights = self._weights(cells, faults) if self._weighted else None
            examples = Examples(labels, *self._features(cells, faults), weights)
            rows = np.delete(np.arange(len(cells)), list(faults)) if faults or ids else None
            for row in sorted(faults):
                bad.add(cells.locate, row, faults[row])
            if rows is not None:
                examples = examples.take(rows)
                for side, (role, texts) in enumerate((ids or {}).items()):
                    keys, firsts = np.unique(examples.keys[side::2], return_index=True)
                    place, pairs = self._place(role), zip(keys.tolist(), rows[firsts].tolist(), strict=True)  # type: ignore[arg-type]
                    texts.update({key: cells.text(place, row) for key, row in pairs if key not in texts})
            if len(examples):
                yield examples

    def _weights(self, cells: Cells, faults: dict[int, str]) -> Any:
        if (place := self._place("weight")) == ABSENT:
            return np.ones(len(cells), np.float32)
        found = cells.survey(place, as_label=True)
        weights = np.where((found.categories == MISSING) & bool(cells.sparse), 1, found.numbers)
        good = (weights >= 0) & (weights < 1e30)
        for row in np.flatnonzero(~good).tolist():
            fault = f"the weight {cells.text(place, row)[:60]!r} is not a number from 0 to 1e30; mend or delete the row"
            faults.setdefault(row, fault)
        return np.where(good, weights, 0).astype(np.float32)
