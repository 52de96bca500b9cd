"""Finding files, and reading their text in bounded chunks of whole rows."""

import glob
import io
import lzma
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO

from psrpc.errors import InvalidArgumentError

CHUNK_BYTES = 1 << 20
MAX_ROW_BYTES = 8 << 20
_WINDOW_BYTES = 64 << 10
# A file that cannot be sought is sampled from this many times the sample's size.
_STREAM_REACH = 8

_MAGIC = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ\x00": "xz",
    b"\x04\x22\x4d\x18": "lz4",
    b"PAR1\x15": "parquet",
    b"PK\x03\x04": "zip",
    **{b"BZh%d" % level: "bz2" for level in range(1, 10)},
}
_BOM = b"\xef\xbb\xbf"


@dataclass(frozen=True)
class Split:
    """Part of a file: the rows that begin in bytes `start` to `stop`, or those Parquet row groups."""

    path: str
    start: int
    stop: int


def find_files(patterns: Sequence[str | os.PathLike[str]]) -> list[str]:
    """Expand files, folders and globs to absolute paths, sorted and without repeats.

    Within folders, names that begin with `.` or `_` are passed over, as are empty files.
    """
    found: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        pattern = os.path.expanduser(pattern)
        if "://" in pattern and not os.path.exists(pattern):
            raise InvalidArgumentError(f"{pattern} is a URL; download it or mount it, and give the path")
        if os.path.exists(pattern):
            matches = [pattern]
        else:
            matches = [m for m in glob.glob(pattern, recursive=True) if not _is_marker(m)]
        if not matches:
            raise InvalidArgumentError(f"no file matches {pattern} (the current folder is {os.getcwd()})")
        paths = [path for match in matches for path in (_walk(match) if os.path.isdir(match) else [match])]
        if not paths:
            raise InvalidArgumentError(f"the folder {pattern} holds no data files")
        for path in paths:
            if not os.path.isfile(path):
                raise InvalidArgumentError(
                    f"{path} is not a regular file, and data is read more than once; save it to a file first"
                )
            found.add(os.path.abspath(path))
    if not found:
        raise InvalidArgumentError("no data was given; name a file, a folder or a glob")
    return sorted(found)


def file_size(path: str) -> int:
    with reading(path):
        return os.path.getsize(path)


def _is_marker(path: str) -> bool:
    return os.path.basename(path).startswith("_") and (os.path.isdir(path) or os.path.getsize(path) == 0)


def _walk(folder: str) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise InvalidArgumentError(f"cannot list {error.filename}: {error.strerror}")

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith((".", "_"))]
        paths = (os.path.join(parent, name) for name in names if not name.startswith((".", "_")))
        yield from (path for path in paths if not os.path.isfile(path) or os.path.getsize(path))


@contextmanager
def reading(path: str) -> Iterator[None]:
    """Name the file in failures to open or decompress it."""
    try:
        yield
    except (OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        if getattr(error, "strerror", None):
            raise InvalidArgumentError(f"cannot read {path}: {getattr(error, 'strerror', '')}") from None
        raise InvalidArgumentError(f"{path} is damaged or cut short ({error}); copy it again") from None


def container(path: str) -> str | None:
    """Name the compression, or "parquet", from the first bytes. None means plain text."""
    with reading(path), open(path, "rb") as file:
        head = file.read(8)
    return next((kind for magic, kind in _MAGIC.items() if head.startswith(magic)), None)


def _decompressed(raw: IO[bytes], codec: str | None) -> IO[bytes]:
    if codec is None:
        return raw
    if codec == "xz":
        return lzma.open(raw)
    if codec == "zip":
        archive = zipfile.ZipFile(raw)
        members = [m for m in archive.infolist() if m.file_size and not m.filename.startswith("__MACOSX/")]
        if len(members) == 1:
            # Raised for a password, or an unknown method.
            with suppress(RuntimeError):
                return archive.open(members[0])
        raise InvalidArgumentError(
            f"{raw.name} is a workbook, or a zip archive that is locked or does not hold just one file; "
            "unpack it, or save it as CSV"
        )
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(raw, compression=codec))


@dataclass(frozen=True)
class Chunk:
    """Whole rows, and where they begin in the uncompressed file. `final` ones end it."""

    text: bytes
    offset: int
    final: bool = False


# Returns how many bytes at the front of a chunk are whole rows. The flag says that nothing follows.
Cut = Callable[[Chunk, bool], int]


def cut_at_newline(chunk: Chunk, last: bool) -> int:
    return len(chunk.text) if last else chunk.text.rfind(b"\n") + 1


class TextFile:
    """A text file, compressed or not.

    Attributes:
        head: Its first whole lines, with no byte-order mark.
        body: Where its rows begin. A reader that finds a header moves this past it.
        cut: Finds the ends of rows. A reader of quoted cells replaces it.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.codec = container(path)
        self.size = os.path.getsize(path)
        self.cut: Cut = cut_at_newline
        with self._open() as file:
            first = file.read(_WINDOW_BYTES)
        if b"\0" in first:
            raise InvalidArgumentError(
                f"{path} holds NUL bytes, as UTF-16 and archives do; save it as UTF-8 text, or unpack it"
            )
        self.body = len(_BOM) if first.startswith(_BOM) else 0
        self._old_mac = first.count(b"\r") > 2 * first.count(b"\n") and b"\r" in first[:-1]
        # Wide rows need a longer head to show enough of them.
        size = _WINDOW_BYTES if first.count(b"\n") > 20 else CHUNK_BYTES
        self.head = next(self.chunks(size=size), Chunk(b"", 0)).text

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with reading(self.path), open(self.path, "rb") as raw, _decompressed(raw, self.codec) as file:
            yield file

    def chunks(self, start: int = 0, stop: int | None = None, size: int = CHUNK_BYTES) -> Iterator[Chunk]:
        """Yield the rows that begin in this byte range."""
        if stop is not None and stop > self.size:
            raise InvalidArgumentError(f"{self.path} has shrunk since the job began; run it again")
        stop = None if stop == self.size else stop
        with self._open() as file:
            if start > self.body:
                file.seek(start - 1)
                offset = start - 1 + len(file.readline(MAX_ROW_BYTES))
            else:
                offset = len(file.read(self.body))
            rest, last = b"", stop is not None and offset >= stop
            while not last:
                want = max(size, len(rest))
                if stop is not None and offset + len(rest) + want >= stop:
                    new, last = file.read(stop - offset - len(rest)), True
                    new += b"" if new.endswith(b"\n") else file.readline(MAX_ROW_BYTES)
                else:
                    new = file.read(want)
                    last = len(new) < want
                text = rest + (new.replace(b"\r", b"\n") if self._old_mac else new)
                end = self.cut(Chunk(text, offset), last)
                if len(text) > MAX_ROW_BYTES and (end == 0 or not 0 <= text.find(b"\n") < MAX_ROW_BYTES):
                    raise InvalidArgumentError(
                        f"{self.locate(offset)}: the row is longer than {MAX_ROW_BYTES >> 20} MiB; "
                        "look for a quote that is never closed, or missing line breaks"
                    )
                if end:
                    yield Chunk(text[:end], offset, last and stop is None)
                rest, offset = text[end:], offset + end

    def can_cut(self, offsets: Sequence[int]) -> bool:
        """Tell whether the first line after each offset is sure to begin a row."""
        if self.codec or self._old_mac:
            return False
        if self.cut is cut_at_newline:
            return True
        with self._open() as file:
            for offset in offsets:
                file.seek(offset)
                window = file.read(_WINDOW_BYTES)
                if b'"' in window and any(line.count(b'"') & 1 for line in window.split(b"\n")[1:-1]):
                    return False
        return True

    def splits(self, target_bytes: int) -> list[Split]:
        count = max(1, min(round(self.size / target_bytes), self.size))
        starts = [self.size * i // count for i in range(count)]
        if count > 1 and not self.can_cut(starts):
            starts = [0]
        return [Split(self.path, *ends) for ends in zip(starts, [*starts[1:], self.size], strict=True)]

    def sample(self, budget_bytes: int) -> tuple[list[Chunk], float]:
        """Return chunks from across the file, and how many times larger the file is. 1 means all of it."""
        if self.codec is None and self.size <= 2 * budget_bytes:
            return list(self.chunks()), 1.0
        count = max(2, budget_bytes // _WINDOW_BYTES)
        window = budget_bytes // count
        starts = [(self.size - window) * i // (count - 1) for i in range(count)]
        if self.can_cut(starts):
            chunks = [chunk for start in starts for chunk in self.chunks(start, start + window)]
            if chunks:
                return chunks, self.size / sum(len(chunk.text) for chunk in chunks)
        chunks, stride, seen = [], 1, 0
        for number, chunk in enumerate(self.chunks(size=max(window, budget_bytes // 16))):
            seen += len(chunk.text)
            if number % stride == 0:
                chunks.append(chunk)
            if len(chunks) > 1 and sum(len(kept.text) for kept in chunks) > 2 * budget_bytes:
                chunks, stride = chunks[::2], 2 * stride
            if seen > _STREAM_REACH * budget_bytes:
                seen = max(seen + 1, self._estimate_text_bytes(seen))
                break
        return chunks, seen / max(1, sum(len(chunk.text) for chunk in chunks)) or 1.0

    def _estimate_text_bytes(self, at_least: int) -> int:
        if self.codec is None:
            return self.size
        with reading(self.path), open(self.path, "rb") as raw, _decompressed(raw, self.codec) as file:
            return len(file.read(min(at_least, 8 * CHUNK_BYTES))) * self.size // raw.tell()

    def locate(self, offset: int) -> str:
        """Name the line that holds this byte, by counting from the top."""
        line = 1
        with self._open() as file:
            while offset > 0 and (text := file.read(min(offset, CHUNK_BYTES))):
                line += text.count(b"\n") + (text.count(b"\r") if self._old_mac else 0)
                offset -= len(text)
        return f"{self.path}, line {line}"
