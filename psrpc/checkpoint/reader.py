"""Reading a checkpoint with no cluster."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from psrpc.checkpoint import chain, manifest, parts
from psrpc.checkpoint.folder import Folder
from psrpc.checkpoint.merge import Merge
from psrpc.checkpoint.parts import KEYS, Array
from psrpc.errors import InvalidArgumentError
from psrpc.inputs import as_keys, as_lengths, segment_cells
from psrpc.spec import TableSpec, units
from psrpc.store.layout import widened


@dataclass(frozen=True, eq=False)
class SavedTable:
    """A table or tensor as a checkpoint holds it.

    Attributes:
        keys: uint64[n]: the stored keys, ascending.
        values: [n, dim]: their rows. For a tensor, the whole tensor in its own shape.
        state: The optimizer's columns by name, each with one entry per key. A table with `admit_after`,
            `expire_after_s` or `max_rows` also has "idle-ns": the nanoseconds since each row was written.
            One with `storage` has "step-count", which its rounding depends on.
        lr: The rate when it was saved, or None without an optimizer.
    """

    keys: Array
    values: Array
    state: dict[str, Array]
    lr: float | None
    _spec: TableSpec | None = field(default=None, repr=False)
    _segments: list["SavedTable"] = field(default_factory=list, repr=False)

    def pull(self, keys: ArrayLike | None = None, lengths: ArrayLike | None = None) -> Any:
        """What the live table would have answered, with initial values for unknown keys.

        A table gives [len(keys), dim]. A tensor takes no keys. A ragged table gives its values and their lengths.
        """
        spec = self._spec or TableSpec("table", self.values.shape[-1], self.values.dtype.name)
        if (keys is None) != (spec.shape is not None) or not (lengths is None or spec.max_length):
            raise InvalidArgumentError(
                "a table's pull takes keys, a tensor's nothing, and only a ragged table's lengths"
            )
        if keys is None:
            return self.values.copy()
        rows = _pull(spec, self.keys, self.values, keys := as_keys(keys))
        if not spec.max_length:
            return rows
        counts = as_lengths(rows[:, 0] if lengths is None else lengths, len(keys), spec.max_length)
        values, ends, start = np.empty(counts.sum(), self._segments[0].values.dtype), np.cumsum(counts), 0
        for segment in self._segments:
            some, width = counts > start, segment.values.shape[1]
            used, places = segment_cells(start, width, counts[some], ends[some])
            values[places] = segment.pull(keys[some])[used]
            start += width
        return values, counts


def read_checkpoint(
    path: str | os.PathLike[str], tables: Iterable[str] | None = None
) -> dict[str, SavedTable]:
    """Read a checkpoint into memory, by table name, checking every byte that is read.

    Args:
        path: The checkpoint's folder or fsspec URL.
        tables: The names to read. By default, all.

    Raises:
        InvalidArgumentError: There is no such checkpoint or table, or a newer psrpc wrote it.
        DataLostError: It is damaged or incomplete.
    """
    folder = Folder.at(path)
    found = manifest.read_complete(folder)
    names = None if tables is None else [tables] if isinstance(tables, str) else list(tables)
    read: dict[str, SavedTable] = {}
    for unit in units(found.tables, names, f"checkpoint {folder.url}"):
        every = [table.spec.name for table in unit]
        wanted = [name for name in every if names is None or name in names or every[0] in names]
        read |= zip(
            wanted, map(_read_table, chain.trace(folder, found, [[name] for name in wanted])), strict=True
        )
        if every[0] in read:
            read[every[0]]._segments.extend(read[name] for name in every[1:])
    return {
        name: read[name] for name in ([table.spec.name for table in found.tables] if names is None else names)
    }


def _read_table(links: chain.Chain) -> SavedTable:
    (table,), folders = links[0].tables, [Folder.at(link.path) for link in links]
    spec = TableSpec.from_proto(table.spec)
    row_parts = [p for link in links for p in link.tables[0].parts if not p.candidates and not p.removed]
    rows = sum(part.rows for part in row_parts)
    if rows * parts.entry_dtype(spec).itemsize > sum(part.size_bytes for part in row_parts):
        raise manifest.damaged(folders[0], f"the parts of table {spec.name!r} are too small for {rows} rows")
    # Rows that later links replace are not kept, and the memory for them is never touched.
    columns, count = parts.empty_columns(spec, rows), 0
    for block in Merge(links, folders):
        for name, column in block.rows[0].items():
            columns[name][count : count + len(block.keys)] = column
        count += len(block.keys)
    order = np.argsort(columns[KEYS][:count])
    for name in columns:
        columns[name] = columns[name][order]
    keys, values = columns.pop(KEYS), widened(spec, columns.pop("values"))
    if spec.shape is not None:
        size = math.prod(spec.shape)
        if not np.array_equal(keys, every_key := np.arange(-(-size // spec.dim), dtype=np.uint64)):
            values = _pull(spec, keys, values, every_key)
        values = values.reshape(-1)[:size].reshape(spec.shape)
    return SavedTable(keys, values, columns, table.lr if table.HasField("lr") else None, spec)


def _pull(spec: TableSpec, stored: Array, values: Array, keys: Array) -> Array:
    places = np.searchsorted(stored, keys)
    if len(stored) and (is_known := stored.take(places, mode="clip") == keys).all():
        return values[places]
    # Rows that were never written are not stored. Only this case pays for loading the kernels.
    from psrpc.store.table import TableStore

    empty = TableSpec(spec.name, spec.dim, spec.dtype, init=spec.init, storage=spec.storage)
    rows = TableStore(empty, shards=1).pull(keys)
    if len(stored):
        rows[is_known] = values[places[is_known]]
    return rows
