"""Chooses and mixes the rows of a task, in a fixed amount of memory."""

import itertools
import tempfile
from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import numpy as np

from psrpc.data import Examples, Schema
from psrpc.data.files import container
from psrpc.errors import ResourceExhaustedError
from psrpc.kernels.hashing import GOLDEN
from psrpc.kernels.jit import Array
from psrpc.training.parsed import ParsedSplits
from psrpc.training.tasks import BUFFER_ENTRIES, Piece

Rows = Literal["all", "kept", "held"]
read = ParsedSplits().read


def select(piece: Piece, schema: Schema, rows: Rows, part: int, parts: int, seed: int) -> Iterator[Examples]:
    """The rows of a split that fall to one task. Which are held out depends on `seed` alone."""
    if rows == "all" and parts == 1:
        yield from read(piece.split, schema)
        return
    first = 0
    for block in read(piece.split, schema):
        places = np.arange(first, first + len(block), dtype=np.uint64)
        first += len(block)
        lots = _uniform(places, piece.number, seed)
        # By lot, since taking turns would give one worker all the positives of a file that alternates.
        wanted = (lots * 2**40).astype(np.int64) % parts == part
        if rows != "all":
            held = (lots < piece.held_share) & (places < piece.held_within)
            wanted &= held if rows == "held" else ~held
        if wanted.any():
            yield block.where(wanted)
        if rows == "held" and first >= piece.held_within:
            return


def most_open(pieces: Sequence[Piece]) -> int:
    """An open row group holds a page and a dictionary of every column, and xz up to 64 MiB of history."""
    return 1 if any(container(piece.path) in ("parquet", "xz") for piece in pieces[:1]) else 4


def interleave(streams: Sequence[Iterator[Examples]], at_once: int) -> Iterator[Examples]:
    """A block from each in turn, with only some open at once."""
    waiting = iter(streams)
    turns = deque(itertools.islice(waiting, at_once))
    while turns:
        stream = turns.popleft()
        if (block := next(stream, None)) is None:
            turns.extend(itertools.islice(waiting, 1))
        else:
            turns.append(stream)
            yield block


def slices(block: Examples, size: int) -> Iterator[Examples]:
    """Views of at most `size` rows."""
    for start in range(0, len(block), size):
        yield block.slice(start, start + size)


class Buffers:
    """Joins blocks into bufferfuls, in memory that is used again: fresh pages cost more than the copy.

    A bufferful is overwritten once `count` later ones have been begun.
    """

    def __init__(self, count: int) -> None:
        self._spaces = deque((np.empty(0, np.uint64), np.empty(0, np.float32)) for _ in range(count))

    def fill(self, blocks: Iterator[Examples]) -> Examples:
        """Takes only as many blocks as it needs, and there must be one."""
        keys, values = self._spaces.popleft()
        labels, weights, offsets = [], [], [np.zeros(1, np.int64)]
        start = rows = 0
        for block in blocks:
            stop = start + len(block.keys)
            if stop > len(keys):
                room = 2 * stop if stop < BUFFER_ENTRIES // 8 else max(stop, BUFFER_ENTRIES) * 9 // 8
                keys, values = _grown(keys[:start], room), _grown(values[:start], room)
            keys[start:stop], values[start:stop] = block.keys, block.values
            labels.append(block.labels)
            weights += [] if block.weights is None else [block.weights]
            offsets.append(block.offsets[1:] + start)
            start, rows = stop, rows + len(block)
            if stop + rows >= BUFFER_ENTRIES:
                break
        self._spaces.append((keys, values))
        columns = np.concatenate(labels), np.concatenate(offsets), keys[:start], values[:start]
        return Examples(*columns, np.concatenate(weights) if weights else None)


def spilled(blocks: Iterable[Examples], random: np.random.Generator) -> Iterator[Examples]:
    """The same rows by way of a temporary file, in chunks of which any bufferful is a fair sample."""
    starts, rows = array("q", [0]), array("q")
    try:
        with tempfile.TemporaryFile() as file:
            for block in blocks:
                size = max(len(block) * (BUFFER_ENTRIES // 512) // (len(block.keys) + len(block)), 1)
                for chunk in slices(block, size):
                    parts = chunk.offsets, chunk.keys, chunk.values, chunk.labels, chunk.weights
                    written = sum(file.write(part.data) for part in parts if part is not None)
                    starts.append(starts[-1] + written)
                    rows.append(len(chunk))
            for index in spread(len(rows), random):
                file.seek(starts[index])
                yield _unpack(bytearray(file.read(starts[index + 1] - starts[index])), rows[index])
    except OSError as error:
        raise ResourceExhaustedError(
            f"cannot shuffle the sorted data in {tempfile.gettempdir()}: {error.strerror}; set TMPDIR to a "
            "larger disk, or decompress or shuffle the files first"
        ) from None


def spread(count: int, random: np.random.Generator) -> Array:
    """A permutation in which every run of neighbours covers the whole range about evenly."""
    golden = (np.sqrt(5) - 1) / 2
    return np.argsort(np.argsort((random.random() + golden * np.arange(count)) % 1))


def _unpack(data: bytearray, rows: int) -> Examples:
    offsets = np.frombuffer(data, np.int64, rows + 1)
    keys = np.frombuffer(data, np.uint64, offsets[-1], offsets.nbytes)
    numbers = np.frombuffer(data, np.float32, offset=offsets.nbytes + keys.nbytes)
    values, labels, weights = np.split(numbers, [len(keys), len(keys) + rows])
    return Examples(labels, offsets, keys, values, weights if len(weights) else None)


def _grown(used: Array, room: int) -> Array:
    grown = np.empty(room, used.dtype)
    grown[: len(used)] = used
    return grown


def _uniform(places: Array, number: int, seed: int) -> Array:
    """In [0, 1). It lacks the last step of `mix64`, and must stay so: workers of all releases must draw alike."""
    salt = np.random.SeedSequence([seed, number]).generate_state(1, np.uint64)
    mixed = places * np.uint64(GOLDEN) + salt
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (mixed >> np.uint64(11)) / 2.0**53  # type: ignore[no-any-return]
