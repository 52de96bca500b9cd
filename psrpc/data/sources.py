"""Opening a file, a stream or a frame as the table that it is."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any

from psrpc.data import sparse
from psrpc.data.delimited import DelimitedTable
from psrpc.data.files import container, file_version
from psrpc.data.records import JsonTable, write_json_lines
from psrpc.data.schema import FORMATS, Format, Reading, Schema, plain_name
from psrpc.data.table import Table
from psrpc.data.text import Stream, Text
from psrpc.errors import InvalidArgumentError

SAMPLE_BYTES = 4 << 20
Source = str | Stream
# These have commas or bars enough to pass for a table.
_OTHER_FORMATS = {
    "HTML or XML": rb"(?i)\s*<(\?xml|!doctype|html)",
    "ARFF": rb"(?i)(%[^\n]*+\n|\s)*+@relation\s",
    "a Git LFS pointer to data that was not fetched": rb"version https://git-lfs",
}


def _is_parquet(source: Source) -> bool:
    return isinstance(source, str) and container(source) == "parquet"


def detect_format(source: Source, reading: Reading) -> Format:
    if reading.format or _is_parquet(source):
        return FORMATS[reading.format or "parquet"]
    text = Text(source, reading.encoding)
    for name, pattern in _OTHER_FORMATS.items():
        if re.match(pattern, text.head):
            raise InvalidArgumentError(
                f"{text.name} looks like {name}; convert it to CSV, Parquet or LIBSVM, or give --format"
            )
    return FORMATS[(not reading.delimiter and sparse.detect(text.head)) or "csv"]


def open_table(source: Source, schema: Schema, known: Collection[str], predicting: bool = False) -> Table:
    """`known` holds plain names that a header would have."""
    asked = schema.reading.format
    if FORMATS.get("parquet" if _is_parquet(source) else asked or "", schema.format) != schema.format:
        name = getattr(source, "name", source)
        raise InvalidArgumentError(f"{name} is not in {schema.format} format, as the training files are")
    table: Table
    if isinstance(source, str) and _is_parquet(source):
        from psrpc.data.arrow import ParquetTable  # Late, so that plain text never pays for loading Arrow.

        table = ParquetTable(source)
    else:
        text = Text(source, schema.reading.encoding or schema.layout.encoding)
        if schema.format != "table":
            return sparse.SparseTable(text, schema, predicting)
        lines = [line.strip() for line in text.head.split(b"\n", 200)[:200] if line.strip()]
        if not asked and re.match(rb'\s*(\[\s*\{\s*"|\{\s*\n)', text.head):
            raise InvalidArgumentError(
                f"{text.name} is one JSON document; write one object on each line, as `jq -c '.[]'` does"
            )
        objects = sum(bool(re.match(rb'\{\s*("|\}$)', line)) for line in lines)
        if asked == "jsonl" or (not asked and objects and 2 * objects >= len(lines)):
            table = JsonTable(text, schema, predicting)
        else:
            table = DelimitedTable(text, schema, known, predicting)
    table.check_width()
    return table


def open_matched(source: Source, schema: Schema, predicting: bool = False) -> Table:
    """Open a table, ready to be read as `schema` says."""
    if isinstance(source, Stream):
        return _open_matched.__wrapped__(source, schema, predicting, None)
    return _open_matched(source, schema, predicting, file_version(source))


@lru_cache(maxsize=16)
def _open_matched(source: Source, schema: Schema, predicting: bool, version: object) -> Table:
    known = {plain_name(c.name) for c in schema.columns if schema.named and c.role != "ignored"}
    table = open_table(source, schema, known, predicting)
    table.match(schema)
    return table


def is_frame(data: object) -> bool:
    """Whether this is a pandas, Polars or Arrow table, a list of dicts, or one dict."""
    if isinstance(data, list | tuple):
        return bool(data) and all(isinstance(row, Mapping) for row in data)
    return isinstance(data, Mapping) or hasattr(data, "__arrow_c_stream__") or hasattr(data, "iloc")


def as_rows(frame: Any) -> Any:
    """A list of dicts, or an Arrow table."""
    if isinstance(frame, Mapping | Sequence):
        return [frame] if isinstance(frame, Mapping) else frame
    from psrpc.data.arrow import as_table

    return as_table(frame)


def save_frame(frame: Any, folder: str | os.PathLike[str]) -> str:
    """Write a frame where workers can read it, and return the path."""
    from psrpc.data.arrow import write_parquet

    rows, path = as_rows(frame), os.path.join(os.path.abspath(folder), "frame")
    (write_json_lines if isinstance(rows, Sequence) else write_parquet)(rows, path)
    return path
