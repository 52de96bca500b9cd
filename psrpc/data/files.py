"""Finding and opening files, on disk or at fsspec URLs."""

import io
import lzma
import os
import posixpath
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

from psrpc.errors import InvalidArgumentError

CHUNK_BYTES = 1 << 20
# A Zstandard file may begin with a skippable frame.
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<lz4>\x04\x22\x4d\x18)|(?P<parquet>PAR1\x15)|(?P<zip>PK\x03\x04)|(?P<bz2>BZh[1-9])"
)


@dataclass(frozen=True)
class Split:
    """Part of a file: the rows that begin in bytes `start` to `stop`, or those Parquet row groups."""

    path: str
    start: int
    stop: int


@contextmanager
def naming_failures(path: str) -> Iterator[None]:
    """Name the file in failures to find, open or decompress it. Each fsspec backend has errors of its own."""
    kinds = (
        Exception if "://" in path else (OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)
    )
    try:
        yield
    except (InvalidArgumentError, UnicodeError):
        raise
    except kinds as error:
        if (reason := getattr(error, "strerror", None)) or "://" in path:
            raise InvalidArgumentError(f"cannot read {path}: {reason or repr(error)}") from None
        raise InvalidArgumentError(f"{path} is damaged or cut short ({error}); copy it again") from None


def _on_file_system(path: str) -> tuple[Any, str]:
    import fsspec  # Late, so that a worker with local files never pays for it.

    if "://" in path:
        return fsspec.url_to_fs(path, use_listings_cache=False)  # type: ignore[no-any-return]
    return fsspec.filesystem("file"), os.path.abspath(os.path.expanduser(path))


def find_files(patterns: Any, as_given: bool = False) -> list[str]:
    """Expand one or more files, folders and globs to absolute paths or URLs.

    They are sorted and without repeats or, `as_given`, only within each folder or glob.
    """
    listed = [patterns] if isinstance(patterns, str | os.PathLike) else patterns
    if not isinstance(listed, Sequence) or not all(isinstance(each, str | os.PathLike) for each in listed):
        raise InvalidArgumentError(
            f"data is a {type(patterns).__name__}; give a path, a list of paths, a data frame or a list of dicts"
        )
    found: list[str] = []
    for pattern in [os.fspath(each) for each in listed]:
        if pattern == "-":
            raise InvalidArgumentError(
                "standard input (-) cannot be a test file, or one of several; for a file, write ./-"
            )
        with naming_failures(pattern):
            found += sorted(set(_expand(pattern.removeprefix("file://"))))
    if not found:
        raise InvalidArgumentError("no data was given; name a file, a folder or a glob")
    return found if as_given else sorted(set(found))


def _expand(pattern: str) -> list[str]:
    fs, path = _on_file_system(pattern)
    if fs.isfile(path):
        return [pattern if "://" in pattern else path]
    if not (matches := [path] if fs.exists(path) else fs.glob(path)):
        hint = "" if "://" in pattern else f" (the current folder is {os.getcwd()})"
        raise InvalidArgumentError(f"no file matches {pattern}{hint}")
    # Names that begin with . or _ are passed over within folders, and those that a shell would hide in globs.
    fixed = len(re.sub(r"[^/]*[*?[].*", "", path))
    entries = [
        entry if entry.get("type") == "file" else fs.info(name)  # This follows links.
        for match in matches
        for name, entry in fs.find(match, detail=True).items()
        if not re.search(r"/[._]", name[len(match) :])
        if match == path or not re.search(r"(^|/)(\.|_.*/)", name[fixed:])
    ]
    if other := next((entry["name"] for entry in entries if entry["type"] == "other"), None):
        raise InvalidArgumentError(f"{other} is not a regular file; save it to one, or give - and pipe it in")
    paths = [entry["name"] for entry in entries if entry["type"] == "file" and entry["size"] != 0]
    if not paths:
        raise InvalidArgumentError(f"{pattern} holds no data files")
    for folder in {re.sub(r"(/[^/]*=[^/]*)+$", "", posixpath.dirname(name)) for name in paths}:
        if log := next((name for name in ("_delta_log", ".hoodie") if fs.exists(f"{folder}/{name}")), None):
            raise InvalidArgumentError(
                f"{folder} has a {log} folder, so it is a Delta Lake or Hudi table, whose files also hold "
                "deleted rows; export the table to Parquet, or pass it as a data frame"
            )
    return [fs.unstrip_protocol(name) for name in paths] if "://" in pattern else paths


def file_version(path: str) -> tuple[int, object]:
    """A file's size, and something that changes when it is written again."""
    with naming_failures(path):
        if "://" not in path:
            status = os.stat(path)
            return status.st_size, (status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
        fs, inner = _on_file_system(path)
        return int((info := fs.info(inner))["size"]), repr(info)


def file_size(path: str) -> int:
    return file_version(path)[0]


@contextmanager
def open_file(path: str) -> Iterator[IO[bytes]]:
    with naming_failures(path):
        fs, inner = _on_file_system(path) if "://" in path else (None, path)
        with fs.open(inner, "rb", block_size=CHUNK_BYTES) if fs else open(path, "rb") as file:
            yield file


def container(source: str | bytes) -> str | None:
    """Name the compression, or "parquet", from a path or from the first bytes. None means plain text."""
    if isinstance(source, str):
        with open_file(source) as file:
            source = file.read(8)
    return found.lastgroup if (found := _MAGIC.match(source)) else None


def decompressed(path: str, raw: IO[bytes], codec: str | None) -> IO[bytes]:
    if codec in (None, "xz"):
        return lzma.open(raw) if codec else raw
    if codec == "zip":
        archive = zipfile.ZipFile(raw)
        members = [m for m in archive.infolist() if m.file_size and not m.filename.startswith("__MACOSX/")]
        if len(members) == 1:
            # Raised for a password, or an unknown method.
            with suppress(RuntimeError):
                return archive.open(members[0])
        raise InvalidArgumentError(
            f"{path} is a workbook, or a zip archive that is locked or does not hold just one file; "
            "unpack it, or save it as CSV"
        )
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(raw, compression=codec))
