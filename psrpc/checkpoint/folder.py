"""A folder on a local disk or at an fsspec URL. Every method blocks, and raises only psrpc's errors."""

import errno
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import fsspec

from psrpc.errors import Error, InvalidArgumentError, PermissionDeniedError, ResourceExhaustedError

NAME = re.compile(r"\w[\w.\-:=]{0,199}", re.ASCII)
"""One step of a path. It holds nothing that a URL, a glob or a file system gives a meaning to."""
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def absolute(location: str | os.PathLike[str]) -> str:
    """One spelling of a path or URL, which means the same in every process."""
    if not isinstance(location, str | os.PathLike):
        raise InvalidArgumentError(f"{location!r:.80} is not a path or URL")
    location = os.fspath(location).removeprefix("file://")
    if not location or "\0" in location:
        raise InvalidArgumentError(f"{location!r:.80} is not a path or URL")
    return location.rstrip("/") if "://" in location else os.path.abspath(os.path.expanduser(location))


@dataclass(frozen=True)
class Folder:
    url: str
    """What users and other processes call it."""
    fs: Any
    path: str
    """What `fs` calls it."""

    @classmethod
    def at(cls, location: str | os.PathLike[str]) -> "Folder":
        """Only for a location that the process's own user gave. For one from a request, use `within`."""
        url = absolute(location)
        if "://" not in url:
            return cls(url, fsspec.filesystem("file"), url)
        try:
            return cls(url, *fsspec.url_to_fs(url))
        except Exception as error:
            raise InvalidArgumentError(f"cannot open {url}: {error}") from error

    @classmethod
    def within(cls, roots: Sequence[str], location: str) -> "Folder":
        """Refuse a location that is not one of `roots` or under one."""
        url = absolute(location)
        for root in roots:
            if "://" not in url and "://" not in root:
                real_root = os.path.realpath(root)
                if os.path.commonpath([real_root, os.path.realpath(url)]) == real_root:
                    return cls.at(url)
            elif f"{url}/".startswith(f"{root}/"):
                names = url[len(root) :].split("/")[1:]
                if all(NAME.fullmatch(name) for name in names):
                    return cls.at(root).child(*names)
        raise PermissionDeniedError(
            f"{location!r:.300} is outside the scheduler's --checkpoint-dir "
            f"({', '.join(roots) or 'not set'}); move it there, or start a scheduler with --restore"
        )

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    def child(self, *names: str) -> "Folder":
        return Folder("/".join([self.url, *names]), self.fs, "/".join([self.path, *names]))

    def make(self) -> None:
        with self._failing_to("create"):
            self.fs.makedirs(self.path, exist_ok=True)

    def list(self) -> dict[str, int | None]:
        """The size of each file by name, and None for each folder. Empty if this folder is missing."""
        with self._failing_to("list"), suppress(FileNotFoundError, NotADirectoryError):
            self.fs.invalidate_cache()  # Other processes write here.
            return {
                path.rpartition("/")[2]: None if entry["type"] == "directory" else entry["size"]
                for entry in self.fs.ls(self.path, detail=True)
                if (path := entry["name"].rstrip("/")) != self.path
            }
        return {}

    def read(self, name: str, limit_bytes: int) -> bytes | None:
        """The file's first `limit_bytes`, or None if it is missing."""
        path = f"{self.path}/{name}"
        with self._failing_to("read", name), suppress(FileNotFoundError, NotADirectoryError):
            self.fs.invalidate_cache()
            span = {"start": 0, "end": limit_bytes} if self.fs.size(path) > limit_bytes else {}
            return bytes(self.fs.cat_file(path, **span))
        return None

    def modified_at(self, name: str) -> float:
        with self._failing_to("read", name):
            return float(self.fs.modified(f"{self.path}/{name}").timestamp())

    def write(self, name: str, content: bytes) -> None:
        """Write a file that survives a power cut once this returns."""
        path = f"{self.path}/{name}"
        with self._failing_to("write", name):
            self.fs.makedirs(parent := path.rpartition("/")[0], exist_ok=True)
            self.fs.pipe_file(path, content)
            self._sync(path, parent)

    def replace(self, name: str, content: bytes) -> None:
        """Write a file so that a reader sees the old one or the new one, whole."""
        self.write(draft := f"{name}.tmp", content)
        with self._failing_to("write", name):
            self._sync(self.path)
            self.fs.mv(f"{self.path}/{draft}", f"{self.path}/{name}")
            self._sync(self.path, os.path.dirname(self.path))

    def remove(self, *names: str) -> None:
        """Remove this folder, or the file or folder at `names` in it, with all that it holds."""
        with self._failing_to("remove", *names), suppress(FileNotFoundError):
            self.fs.rm(self.child(*names).path, recursive=True)

    def _sync(self, *paths: str) -> None:
        for path in paths if self.is_local else ():
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    @contextmanager
    def _failing_to(self, verb: str, *names: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each fsspec backend has errors of its own.
            cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
            message = f"cannot {verb} {self.child(*names).url}: {cause}"
            if getattr(error, "errno", None) in _FULL:
                raise ResourceExhaustedError(f"{message}; free space, or keep fewer checkpoints") from error
            raise (PermissionDeniedError if isinstance(error, PermissionError) else Error)(message) from error
