"""Text from a file or a stream, in bounded chunks of whole UTF-8 lines."""

import codecs
import select
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import IO, NamedTuple

from psrpc.data.cells import BadRows, Cells
from psrpc.data.files import CHUNK_BYTES, Split, container, decompressed, file_size, open_file, reading
from psrpc.data.table import Table
from psrpc.errors import InvalidArgumentError

MAX_ROW_BYTES = 8 << 20
_WINDOW_BYTES = 64 << 10
# A file that cannot be cut is sampled from this many times the sample's size.
_REACH = 8
_ENOUGH_LINES, _PATIENCE_S = 100, 2.0


class Stream:
    """A binary file that can be read only once. Its first bytes are kept while its layout is settled."""

    def __init__(self, file: IO[bytes], name: str = "standard input") -> None:
        # Unbuffered, so that a read gives what has arrived, and holds no lock while it waits.
        self._file, self.name = getattr(file, "raw", file), name
        self.kept, self.ended = b"", False

    def _read(self) -> bytes:
        with reading(self.name):
            piece: bytes = getattr(self._file, "read1", self._file.read)(CHUNK_BYTES)
        self.ended = not piece
        return piece

    def gather(self, size: int) -> None:
        """Keep about `size` bytes, or fewer if they come slowly and there are enough lines to judge by."""
        end_s, lines = time.monotonic() + _PATIENCE_S, self.kept.count(b"\n")
        while not self.ended and len(self.kept) < size:
            wait_s = end_s - time.monotonic()
            with suppress(OSError, TypeError):  # It has no descriptor to wait on.
                if lines >= _ENOUGH_LINES and (
                    wait_s < 0 or not select.select([self._file], [], [], wait_s)[0]
                ):
                    return
            self.kept += (piece := self._read())
            lines += piece.count(b"\n")

    def pieces(self, keep: bool) -> Iterator[tuple[bytes, bool]]:
        """Yield bytes as they arrive, and whether they are the last. With `keep`, they can be read again."""
        first, self.kept = self.kept, self.kept if keep else b""
        yield first, self.ended
        while not self.ended:
            piece = self._read()
            self.kept += piece if keep else b""
            if len(self.kept) > 4 * MAX_ROW_BYTES:
                raise InvalidArgumentError(f"{self.name} has no row in its first {len(self.kept) >> 20} MiB")
            yield piece, self.ended


class Chunk(NamedTuple):
    """Whole lines, of which the first is `line` lines below the one at byte `offset` of the file."""

    text: bytes
    offset: int = 0
    line: int = 0


class Text:
    """
    Attributes:
        head: The first lines, with no byte-order mark.
        body: Where the rows begin. A reader that finds a header moves this past it.
    """

    def __init__(self, source: str | Stream, encoding: str | None) -> None:
        self.stream = None if isinstance(source, str) else source
        self.name = source if isinstance(source, str) else source.name
        self.codec, self.size = (None, 0) if self.stream else (container(self.name), file_size(self.name))
        self._encoding, self._old_mac, self.body = encoding or "utf-8", False, 0
        first = next((piece for piece, _ in self._pieces(0, None, _WINDOW_BYTES, True) if piece), b"")
        if self.stream and (kind := container(first)):
            raise InvalidArgumentError(f"{self.name} is a {kind} file; pipe in plain text, or give its path")
        if b"\0" in first:
            raise InvalidArgumentError(
                f"{self.name} holds NUL bytes, as UTF-16 and archives do; give --encoding utf-16, unpack it, "
                "or remove them"
            )
        self.body = len(codecs.BOM_UTF8) if first.startswith(codecs.BOM_UTF8) else 0
        self._old_mac = first.count(b"\r") > 2 * first.count(b"\n") and b"\r" in first[:-1]
        self.head = b""
        # Wide rows need a longer head to show enough of them.
        for chunk in self.chunks(size=_WINDOW_BYTES if first.count(b"\n") > 20 else CHUNK_BYTES, keep=True):
            self.head += chunk.text
            if chunk.text.strip() or len(self.head) > MAX_ROW_BYTES:
                break

    @property
    def _seekable(self) -> bool:
        return not (self.stream or self.codec or self._old_mac) and self._encoding == "utf-8"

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
                file.seek(start)
            while stop is None or start + size < stop:
                yield (piece := file.read(size)), len(piece) < size
                start += size
                if len(piece) < size:
                    return
            piece = file.read(stop - start)
            yield piece if piece.endswith(b"\n") else piece + file.readline(MAX_ROW_BYTES + 1), True

    def chunks(
        self, start: int = 0, stop: int | None = None, size: int = CHUNK_BYTES, keep: bool = False
    ) -> Iterator[Chunk]:
        """Yield the lines that begin in this byte range."""
        if stop is not None and stop > self.size:
            raise InvalidArgumentError(f"{self.name} has shrunk since the job began; run it again")
        offset = start - 1 if start > self.body else 0
        rest, line, midway = b"", 0, start > self.body
        for piece, last in self._pieces(offset, None if stop == self.size else stop, size, keep):
            text = rest + piece
            if len(text) > MAX_ROW_BYTES and not 0 <= text.find(b"\n") <= MAX_ROW_BYTES:
                raise InvalidArgumentError(
                    f"{self.locate(Chunk(text, offset, line))}: the row is longer than {MAX_ROW_BYTES >> 20} MiB; "
                    "look for missing line breaks"
                )
            text += b"\n" if last and text and not text.endswith(b"\n") else b""
            end = text.rfind(b"\n") + 1
            skip = text.find(b"\n") + 1 if midway else max(0, self.body - offset)
            if end > skip:
                yield self._checked(
                    Chunk(
                        text[skip:end],
                        offset + skip,
                        line + text.count(b"\n", 0, skip) * (not self._seekable),
                    )
                )
            line += 0 if self._seekable else text.count(b"\n")
            rest, offset, midway = text[end:], offset + end, midway and not end

    def _checked(self, chunk: Chunk) -> Chunk:
        try:
            chunk.text.decode()
        except UnicodeDecodeError as error:
            where = self.locate(chunk, chunk.text.count(b"\n", 0, error.start))
            raise InvalidArgumentError(
                f"{where}: the text is not UTF-8; name its encoding, as in --encoding cp1252"
            ) from None
        return chunk

    def locate(self, chunk: Chunk, line: int = 0) -> str:
        """Name one of a chunk's lines. Counting from the top is slow, so it waits until an error needs it."""
        if self._seekable and chunk.offset:
            with open_file(self.name) as file:
                for start in range(0, chunk.offset, CHUNK_BYTES):
                    line += file.read(min(CHUNK_BYTES, chunk.offset - start)).count(b"\n")
        return f"{self.name}, line {1 + chunk.line + line}"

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
        self.text, self.name = text, text.name

    def parse(self, chunks: Iterable[Chunk], bad: BadRows) -> Iterator[Cells]:
        raise NotImplementedError

    def read(self, split: Split | None, bad: BadRows) -> Iterator[Cells]:
        return self.parse(self.text.chunks(split.start, split.stop) if split else self.text.chunks(), bad)

    def first_rows(self, bad: BadRows) -> list[Cells]:
        return list(islice(self.parse(self.text.chunks(size=16 << 10, keep=True), bad), 1))

    def splits(self, target_bytes: int) -> list[Split]:
        size = self.text.size
        count = max(1, min(round(size / target_bytes), size))
        starts = [size * i // count for i in range(count)]
        starts = starts if count == 1 or self.text.can_cut(starts, self.quote) else [0]
        return [Split(self.name, *ends) for ends in zip(starts, [*starts[1:], size], strict=True)]

    def sample(self, budget_bytes: int, bad: BadRows) -> tuple[list[Cells], float]:
        text = self.text
        if text.stream:
            return self.first_rows(bad), 1.0 if text.stream.ended else 1.001
        size = text.unpacked_size(max(2 * budget_bytes, CHUNK_BYTES)) if text.codec else text.size
        if size <= 2 * budget_bytes:
            return list(self.read(None, bad)), 1.0
        count = max(2, budget_bytes // _WINDOW_BYTES)
        window = budget_bytes // count
        starts = [(size - window) * i // (count - 1) for i in range(count)]
        if text.can_cut(starts, self.quote):
            chunks = [chunk for start in starts for chunk in text.chunks(start, start + window)]
            if chunks:
                return list(self.parse(chunks, bad)), size / sum(len(chunk.text) for chunk in chunks)
        window, reach = max(window, budget_bytes // 16), min(size, _REACH * budget_bytes)
        blocks = self.parse(text.chunks(size=window), bad)
        kept = list(islice(blocks, 0, reach // window, reach // budget_bytes))
        return kept, size / max(1, len(kept)) / window
