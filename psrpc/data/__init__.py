"""Files in, examples out.

    paths = find_files(["clicks/"])
    schema = infer_schema(paths, label="click")
    for split in make_splits(paths, schema, target_bytes=16 << 20):
        for examples in read(split, schema):
            ...

Every fault in a file or an option is an InvalidArgumentError, ready to print.
"""

from psrpc.data.examples import Examples
from psrpc.data.files import Split, file_size, find_files
from psrpc.data.infer import infer_schema
from psrpc.data.reader import make_splits, read
from psrpc.data.schema import Schema

__all__ = ["Examples", "Schema", "Split", "file_size", "find_files", "infer_schema", "make_splits", "read"]
