"""A part: some of a table's records as a safetensors file, with one named column for each of their fields."""

import hashlib
import json
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from psrpc.checkpoint.folder import Folder
from psrpc.checkpoint.manifest import PART_FILE, damaged, read_file
from psrpc.errors import InvalidArgumentError
from psrpc.spec import TableSpec
from psrpc.store.layout import candidates_spec, record_dtype
from psrpc.v1 import checkpoint_pb2 as pb

Array = NDArray[Any]
Columns = dict[str, Array]
KEYS = "keys"


def spec_of(part: pb.Part, table: TableSpec) -> TableSpec:
    """What gives the columns of one of a table's parts."""
    return candidates_spec(table) if part.candidates else table


def entry_dtype(spec: TableSpec) -> np.dtype[np.void]:
    """A key with its record. The fields are a part's columns."""
    record = record_dtype(spec)
    return np.dtype([(KEYS, np.uint64), *((name, record[name]) for name in record.names or ())])


def empty_columns(spec: TableSpec, rows: int) -> Columns:
    entry = entry_dtype(spec)
    return {name: np.empty(rows, entry[name]) for name in entry.names or ()}


def to_columns(spec: TableSpec, slices: list[tuple[Array, Array]]) -> Columns:
    """Join keys and their records, as a store exports them: uint8[len(keys), bytes]."""
    record = record_dtype(spec)
    fields = [records.view(record)[:, 0] for _, records in slices]
    columns = {name: np.concatenate([each[name] for each in fields]) for name in record.names or ()}
    return {KEYS: np.concatenate([keys for keys, _ in slices]), **columns}


def to_records(columns: Columns, spec: TableSpec) -> Array:
    """The records as a store loads them."""
    if (record := record_dtype(spec)).names == ("values",):
        return columns["values"].view(np.uint8)
    records = np.zeros((len(columns[KEYS]), 1), record)
    for name in records.dtype.names or ():
        records[name][:, 0] = columns[name]
    return records.view(np.uint8)


def write(folder: Folder, file: str, spec: TableSpec, columns: Columns) -> pb.Part:
    _check_file(file)
    content = safetensors.numpy.save(columns, {"table": spec.name})
    folder.write(file, content)
    sha256 = hashlib.sha256(content).hexdigest()
    return pb.Part(file=file, rows=len(columns[KEYS]), size_bytes=len(content), sha256=sha256)


def read(folder: Folder, part: pb.Part, table: TableSpec) -> Columns:
    """Refuse a file that is not exactly what the manifest describes.

    The columns are read-only views of the file's bytes. safetensors would hold the GIL while it copied them, and so
    stop a follower's pulls for milliseconds.
    """
    _check_file(part.file)
    content, entry = read_file(folder, part), entry_dtype(spec_of(part, table))
    start, columns = 8 + int.from_bytes(content[:8], "little"), {}
    try:
        header = json.loads(content[8:start])
        for name in [KEYS] if part.removed else entry.names or ():
            listed, number, shape = header.pop(name), entry[name].base, [part.rows, *entry[name].shape]
            first, end = listed["data_offsets"]
            if (listed["dtype"], listed["shape"]) != (f"{number.kind.upper()}{8 * number.itemsize}", shape):
                raise ValueError(name)
            data = memoryview(content)[start + first : start + end]
            columns[name] = np.frombuffer(data, number).reshape(shape)
        if header.keys() - {"__metadata__"}:
            raise ValueError(header)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise damaged(folder, f"{part.file} does not have the columns of table {table.name!r}") from None
    return columns


def _check_file(file: str) -> None:
    if not PART_FILE.fullmatch(file):
        raise InvalidArgumentError(f"{file!r:.80} is not the name of a part")
