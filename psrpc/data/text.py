"""Text from a file or a stream, in chunks of whole UTF-8 lines."""

import codecs
import select
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import IO, NamedTuple

import numpy as np

from psrpc.data.cells import Cells
from psrpc.data.files import (
    CHUNK_BYTES,
    Split,
    container,
    decompressed,
    file_size,
    naming_failures,
    open_file,
)
from psrpc.data.table import Table
from psrpc.errors import InvalidArgumentError

MAX_ROW_BYTES = 8 << 20
_WINDOW_BYTES = 64 << 10
# A file that cannot be cut is sampled from this many times the sample's size.
_REACH = 8
_ENOUGH_LINES, _PATIENCE_S = 100, 2.0


class Stream:
    """A binary file that can be read only once. Its first bytes are kept, to settle its layout."""

    def __init__(self, file: IO[bytes], name: str = "standard input") -> None:
        # Unbuffered, so that a read gives what has arrived, and holds no lock while it waits.
        self._file, self._name = getattr(file, "raw", file), name
        self.kept, self.ended = b"", False

    def __str__(self) -> str:
        return self._name

    def gather(self, size: int) -> None:
        """Keep about `size` bytes, or fewer if they come slowly and there are enough lines to judge by."""
        end_s, lines = time.monotonic() + _PATIENCE_S, 0
        for piece, _ in self.pieces(keep=True):
            lines, wait_s = lines + piece.count(b"\n"), end_s - time.monotonic()
            if len(self.kept) >= size or (lines >= _ENOUGH_LINES and wait_s < 0):
                return
            with suppress(OSError, TypeError):  # It has no descriptor to wait on.
                if lines >= _ENOUGH_LINES and not select.select([self._file], [], [], wait_s)[0]:
                    return

    def pieces(self, keep: bool) -> Iterator[tuple[bytes, bool]]:
        """Yield what is kept, then bytes as they arrive; and whether they are the last."""
        yield self.kept, self.ended
        while not self.ended:
            with naming_failures(self._name):
                piece: bytes = getattr(self._file, "read1", self._file.read)(CHUNK_BYTES)
            self.kept, self.ended = self.kept + piece if keep else self.kept, not piece
            yield piece, self.ended


Source = str | Stream


class Chunk(NamedTuple):
    """Whole lines. `locate` names one by its number, and the first is number `line`."""

    text: bytes
    line: int
    locate: Callable[[int], str]


class Text:
    """A file or a stream, decompressed and decoded.

    Attributes:
        head: The first lines of the rows: all that a stream has kept, or enough of a file to judge it by.
    """

    def __init__(self, source: Source, encoding: str | None) -> None:
        self.stream, self.name = None if isinstance(source, str) else source, str(source)
        self.codec, self.size = (None, 0) if self.stream else (container(self.name), file_size(self.name))
        self._encoding, self._old_mac = encoding or "utf-8", False
        first = next((piece for piece, _ in self._pieces(0, None, _WINDOW_BYTES, True) if piece), b"")
        if self.stream and (kind := container(first)):
            raise InvalidArgumentError(f"{self.name} is a {kind} file; pipe in plain text, or give its path")
        if b"\0" in first:
            raise InvalidArgumentError(
                f"{self.name} holds NUL bytes, as UTF-16 and archives do; give --encoding utf-16, unpack it, "
                "or remove them"
            )
        self._body = len(codecs.BOM_UTF8) if first.startswith(codecs.BOM_UTF8) else 0
        self._old_mac = first.count(b"\r") > 2 * first.count(b"\n") and b"\r" in first[:-1]
        self._seekable = not (self.stream or self.codec or self._old_mac) and self._encoding == "utf-8"
        self.head = Chunk(b"", 0, partial(self._locate, 0))
        # Wide rows need a longer head to show enough of them.
        for chunk in self.chunks(size=_WINDOW_BYTES if first.count(b"\n") > 20 else CHUNK_BYTES, keep=True):
            self.head = self.head._replace(text=self.head.text + chunk.text)
            if chunk.text.strip() or len(self.head.text) > MAX_ROW_BYTES:
                break

    def first_lines(self) -> list[bytes]:
        return self.head.text.split(b"\n", 200)[:-1]

    def skip(self, lines: int) -> None:
        """Pass over the titles and the header, from now on."""
        rows = self.head.text.split(b"\n", lines)[-1]
        self._body += len(self.head.text) - len(rows)
        self.head = self.head._replace(text=rows, line=lines)

    def _pieces(self, start: int, stop: int | None, size: int, keep: bool) -> Iterator[tuple[bytes, bool]]:
        decoder = codecs.getincrementaldecoder(self._encoding)()
        for piece, last in self.stream.pieces(keep) if self.stream else self._read(start, stop, size):
            try:
                piece = piece if self._encoding == "utf-8" else decoder.decode(piece, last).encode()
            except UnicodeError as error:
                raise InvalidArgumentError(
                    f"{self.name} is not {self._encoding} text ({error}); name its encoding with --encoding"
                ) from None
            yield piece.replace(b"\r", b"\n") if self._old_mac else piece, last

    def _read(self, start: int, stop: int | None, size: int) -> Iterator[tuple[bytes, bool]]:
        with open_file(self.name) as raw, decompressed(self.name, raw, self.codec) as file:
            if start:
                start = file.seek(start - 1) + len(file.readline(MAX_ROW_BYTES + 1))
            while stop is None or start + size < stop:
                yield (piece := file.read(size)), len(piece) < size
                start += size
                if len(piece) < size:
                    return
            if start < stop:
                piece = file.read(stop - start)
                yield piece if piece.endswith(b"\n") else piece + file.readline(MAX_ROW_BYTES + 1), True

    def chunks(
        self, start: int = 0, stop: int | None = None, size: int = CHUNK_BYTES, keep: bool = False
    ) -> Iterator[Chunk]:
        """Yield the lines that begin in this byte range."""
        if stop is not None and stop > self.size:
            raise InvalidArgumentError(f"{self.name} has shrunk since the job began; run it again")
        start, skip = (start, 0) if start > self._body else (0, self._body)
        rest, line, locate = b"", 0, partial(self._locate, start)
        for piece, last in self._pieces(start, None if stop == self.size else stop, size, keep):
            text = rest + piece
            if len(text) > MAX_ROW_BYTES and not 0 <= text.find(b"\n") <= MAX_ROW_BYTES:
                fault = f"the row is longer than {MAX_ROW_BYTES >> 20} MiB; look for missing line breaks"
                raise InvalidArgumentError(f"{locate(line)}: {fault}")
            text += b"\n" if last and text and not text.endswith(b"\n") else b""
            end = text.rfind(b"\n") + 1
            try:
                if not text.isascii():
                    text[:end].decode()
            except UnicodeDecodeError as error:
                where = locate(line + text.count(b"\n", 0, error.start))
                raise InvalidArgumentError(
                    f"{where}: the text is not UTF-8; name its encoding, as in --encoding cp1252"
                ) from None
            if end > skip:
                yield Chunk(text[skip:end], line + text.count(b"\n", 0, skip), locate)
            rest, skip = text[end:], max(0, skip - end)
            line += int(np.count_nonzero(np.frombuffer(text, np.uint8) == 10))  # bytes.count is slow.

    def _locate(self, start: int, line: int) -> str:
        """Counting from the top is slow, so it waits until an error needs it."""
        above = sum(piece.count(b"\n") for piece, _ in self._read(0, start, CHUNK_BYTES)) if start else 0
        return f"{self.name}, line {1 + above + line}"

    def can_cut(self, offsets: Sequence[int], quote: bytes) -> bool:
        """Tell whether the first line after each offset begins a row, rather than lying within quotes."""
        if not (self._seekable and quote):
            return self._seekable
        with open_file(self.name) as file:
            for offset in offsets:
                file.seek(offset)
                window = file.read(_WINDOW_BYTES)
                if quote in window and any(line.count(quote) & 1 for line in window.split(b"\n")[1:-1]):
                    return False
        return True

    def unpacked_size(self, exact_up_to: int) -> int:
        with open_file(self.name) as raw, decompressed(self.name, raw, self.codec) as file:
            size = len(file.read(exact_up_to + 1))
            return size if size <= exact_up_to else max(size, size * self.size // raw.tell())


class TextTable(Table):
    """A format with a row to a line, unless `quote` encloses a line break."""

    quote = b""

    def __init__(self, text: Text) -> None:
        self.text, self.name, self.is_stream = text, text.name, bool(text.stream)

    def parse(self, chunks: Iterable[Chunk]) -> Iterator[Cells]:
        raise NotImplementedError

    def read(self, split: Split | None = None) -> Iterator[Cells]:
        return self.parse(self.text.chunks(split.start, split.stop) if split else self.text.chunks())

    def first_rows(self) -> list[Cells]:
        return list(islice(self.parse([self.text.head]), 1))

    def splits(self, target_bytes: int) -> list[Split]:
        size = self.text.size
        count = max(1, min(round(size / target_bytes), size))
        starts = [size * i // count for i in range(count)]
        starts = starts if count == 1 or self.text.can_cut(starts, self.quote) else [0]
        return [Split(self.name, *ends) for ends in zip(starts, [*starts[1:], size], strict=True)]

    def sample(self, budget_bytes: int) -> tuple[list[Cells], float]:
        text = self.text
        if text.stream:
            return self.first_rows(), 1.0 if text.stream.ended else 1.001
        size = text.unpacked_size(max(2 * budget_bytes, CHUNK_BYTES)) if text.codec else text.size
        if size <= 2 * budget_bytes:
            return list(self.read()), 1.0
        count = max(2, budget_bytes // _WINDOW_BYTES)
        window = budget_bytes // count
        starts = [(size - window) * i // (count - 1) for i in range(count)]
        if text.can_cut(starts, self.quote):
            chunks = [chunk for start in starts for chunk in text.chunks(start, start + window)]
            if chunks:
                return list(self.parse(chunks)), size / sum(len(chunk.text) for chunk in chunks)
        window, reach = max(window, budget_bytes // 16), min(size, _REACH * budget_bytes)
        kept = list(islice(self.parse(text.chunks(size=window)), 0, reach // window, reach // budget_bytes))
        return kept, size / max(1, len(kept)) / window
