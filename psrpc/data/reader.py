"""Cutting files into splits, and streaming a split's examples."""

import logging
from collections.abc import Iterator, Sequence
from typing import Literal

from psrpc.data.examples import Examples
from psrpc.data.features import SparseEncoder, TableEncoder
from psrpc.data.files import Split
from psrpc.data.labels import LabelReader
from psrpc.data.schema import Schema
from psrpc.data.sources import Block, Source
from psrpc.errors import InvalidArgumentError

log = logging.getLogger(__name__)


def make_splits(paths: Sequence[str], schema: Schema, target_bytes: int) -> list[Split]:
    """Cut files into splits of about `target_bytes`, in file order, each row in exactly one.

    A compressed file, or one with line breaks inside quotes, is one split however large.
    A file that lacks a column is refused here.
    """
    if target_bytes < 1:
        raise InvalidArgumentError(f"a split needs at least 1 byte, not {target_bytes}")
    return [split for path in paths for split in Source(path, schema).splits(target_bytes)]


def read(
    split: Split, schema: Schema, *, labels: Literal["required", "optional"] = "required"
) -> Iterator[Examples]:
    """Yield a split's rows in order, in blocks of about 1 MiB of text. No block is empty.

    With optional labels, one that is absent or names no known class is NaN.
    """
    source = Source(split.path, schema)
    encode, skipped = Encoder(source, schema, labels_required=labels == "required"), 0
    for block in source.read(split):
        skipped += block.cells.skipped
        yield encode(block)
    if skipped and labels == "optional":
        log.warning(
            "%s: rows whose cells are all blank get no prediction (%d of them); write NA in a cell to get one",
            split.path,
            skipped,
        )


class Encoder:
    """Turns one file's blocks into examples."""

    def __init__(self, source: Source, schema: Schema, *, labels_required: bool) -> None:
        self._labels = LabelReader(source, schema, labels_required)
        self._table = TableEncoder(schema, source.places)
        self._sparse = SparseEncoder(schema.scaling)

    def __call__(self, block: Block) -> Examples:
        labels = self._labels(block.cells)
        return Examples(labels, *(self._sparse(block.sparse) if block.sparse else self._table(block.cells)))
