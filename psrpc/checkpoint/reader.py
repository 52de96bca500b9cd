"""Reading a checkpoint with no cluster."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from psrpc.checkpoint import manifest, parts
from psrpc.checkpoint.folder import Folder
from psrpc.checkpoint.parts import KEYS, Array
from psrpc.errors import InvalidArgumentError
from psrpc.spec import TableSpec
from psrpc.v1 import checkpoint_pb2 as pb


@dataclass(frozen=True, eq=False)
class SavedTable:
    """A table or tensor as a checkpoint holds it.

    Attributes:
        keys: uint64[n]: the stored keys, ascending.
        values: [n, dim]: their rows. For a tensor, the whole tensor in its own shape.
        state: The optimizer's columns by name, each with one entry per key. A table with `admit_after`,
            `expire_after_s` or `max_rows` also has "idle-ns": the nanoseconds since each row was written.
        lr: The rate when it was saved, or None without an optimizer.
    """

    keys: Array
    values: Array
    state: dict[str, Array]
    lr: float | None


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
    saved = {table.spec.name: table for table in manifest.read_complete(folder).tables}
    names = list(saved if tables is None else [tables] if isinstance(tables, str) else tables)
    for name in names:
        if name not in saved:
            raise InvalidArgumentError(
                f"checkpoint {folder.url} has no table {name!r}; it has {', '.join(saved) or 'none':.500}"
            )
    return {name: _read_table(folder, saved[name]) for name in names}


def _read_table(folder: Folder, table: pb.SavedTable) -> SavedTable:
    spec = TableSpec.from_proto(table.spec)
    row_parts = [part for part in table.parts if not part.candidates]
    rows = sum(part.rows for part in row_parts)
    if rows * parts.entry_dtype(spec).itemsize > sum(part.size_bytes for part in row_parts):
        raise manifest.damaged(folder, f"the parts of table {spec.name!r} are too small for {rows} rows")
    columns, start = parts.empty_columns(spec, rows), 0
    for part in row_parts:
        for name, column in parts.read(folder, part, spec).items():
            columns[name][start : start + part.rows] = column
        start += part.rows
    order = np.argsort(columns[KEYS])
    for name in columns:
        columns[name] = columns[name][order]
    keys, values = columns.pop(KEYS), columns.pop("values")
    if spec.shape is not None:
        values = _tensor(spec, spec.shape, keys, values)
    return SavedTable(keys, values, columns, table.lr if table.HasField("lr") else None)


def _tensor(spec: TableSpec, shape: tuple[int, ...], keys: Array, values: Array) -> Array:
    size = math.prod(shape)
    every_key = np.arange(-(-size // spec.dim), dtype=np.uint64)
    if not np.array_equal(keys, every_key):
        # Rows that were never written are not stored. Only this case pays for loading the kernels.
        from psrpc.store.table import TableStore

        store = TableStore(TableSpec(spec.name, spec.dim, spec.dtype, init=spec.init), shards=1)
        store.assign(keys, values)
        values = store.pull(every_key)
    return values.reshape(-1)[:size].reshape(shape)
