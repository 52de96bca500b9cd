"""Files, streams and frames in, examples out. Every fault in them is an InvalidArgumentError, ready to print.

Start at `reader.py`. A format (`table.py`) cuts rows into cells. `infer.py` decides from a sample what the columns
are, and `features.py` and `labels.py` then turn cells into examples.

paths = find_files(["clicks/"])
schema = infer_schema(paths, label="click")
for examples in Reader(schema).read(paths):
    ...
"""

from psrpc.data.examples import Examples
from psrpc.data.features import column_keys
from psrpc.data.files import Split, file_size, find_files
from psrpc.data.infer import adapt_schema, check_test_files, infer_schema
from psrpc.data.reader import Reader, make_splits, read
from psrpc.data.schema import Reading, Schema
from psrpc.data.sources import is_frame, save_frame
from psrpc.data.text import Stream

__all__ = [
    "Examples", "Reader", "Reading", "Schema", "Split", "Stream", "adapt_schema", "check_test_files",
    "column_keys", "file_size", "find_files", "infer_schema", "is_frame", "make_splits", "read", "save_frame",
]  # fmt: skip
