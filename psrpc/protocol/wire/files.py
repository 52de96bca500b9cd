"""The caller's own files in a checkpoint: their limits, and the pieces in which they travel."""

import io
from collections.abc import Iterator, Mapping

from psrpc.errors import InvalidArgumentError, ResourceExhaustedError
from psrpc.spec import check_name
from psrpc.v1.checkpoint_pb2 import FilePiece

MAX_FILES = 4096
MAX_BYTES = 2**30
PIECE_BYTES = 2**20
Files = Mapping[str, bytes | bytearray]


def check(files: object) -> None:
    if not isinstance(files, Mapping):
        raise InvalidArgumentError(f"files must be a dict of names to bytes, not {type(files).__name__}")
    for name, content in files.items():
        check_name(name, "file")
        if not isinstance(content, bytes | bytearray):
            raise InvalidArgumentError(f"file {name!r} must be bytes, not {type(content).__name__}")
    _check_size(len(files), sum(map(len, files.values())))


def pieces(files: Files) -> Iterator[FilePiece]:
    for name, content in files.items():
        for start in range(0, len(content) or 1, PIECE_BYTES):
            yield FilePiece(name=name, content=bytes(content[start : start + PIECE_BYTES]))


class Assembly:
    """Files whose pieces are arriving."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._files: dict[str, io.BytesIO] = {}

    def add(self, piece: FilePiece) -> None:
        check_name(piece.name, "file")
        file, self.nbytes = self._files.setdefault(piece.name, io.BytesIO()), self.nbytes + len(piece.content)
        _check_size(len(self._files), self.nbytes)
        file.write(piece.content)

    def files(self) -> dict[str, bytes]:
        """This copies nothing."""
        return {name: file.getvalue() for name, file in self._files.items()}


def _check_size(count: int, nbytes: int) -> None:
    if count > MAX_FILES or nbytes > MAX_BYTES:
        raise ResourceExhaustedError(
            f"a checkpoint takes at most {MAX_FILES} files of {MAX_BYTES // 2**30} GiB in all; "
            "keep larger ones elsewhere, and save their paths"
        )
