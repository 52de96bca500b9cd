"""Keeps small data parsed between a worker's passes, where parsing would be most of the work."""

import threading
from collections.abc import Iterator

from psrpc.data import Examples, Schema, Split, read
from psrpc.data.files import file_version

MOST_BYTES = 2**26


class ParsedSplits:
    """The splits of the latest schema, as many as fit. Safe in any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._schema: Schema | None = None
        self._blocks: dict[object, list[Examples]] = {}
        self._bytes = 0

    def read(self, split: Split, schema: Schema) -> Iterator[Examples]:
        if schema.estimated_rows * 12 * (schema.features_per_row + 1) > MOST_BYTES:
            yield from read(split, schema)
            return
        key = split, file_version(split.path)
        with self._lock:
            if schema != self._schema:
                self._schema, self._blocks, self._bytes = schema, {}, 0
            kept = self._blocks
        if key in kept:
            yield from kept[key]
            return
        blocks, size = [], 0
        for block in read(split, schema):
            size += 12 * (len(block.keys) + len(block))
            if self._bytes + size <= MOST_BYTES:
                blocks.append(block)
            else:
                blocks, size = [], MOST_BYTES + 1
            yield block
        with self._lock:
            if kept is self._blocks and self._bytes + size <= MOST_BYTES:
                kept[key] = blocks
                self._bytes += size
