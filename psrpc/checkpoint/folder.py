"""A folder on a disk, on NFS or at an fsspec URL. Every method blocks, and raises only psrpc's errors.

NFS caches "not found". So a process should `make` a folder before it asks other hosts to write there, and
look for a file only after it has heard that the file is written.
"""

import errno
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from psrpc.errors import Error, InvalidArgumentError, PermissionDeniedError, ResourceExhaustedError

NAME = re.compile(r"\w[\w.\-:=]{0,199}", re.ASCII)
"""One step of a path. It holds nothing that a URL, a glob or a file system gives a meaning to."""
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_STALE = (errno.ENOENT, errno.EEXIST, errno.ESTALE)
"""What NFS may answer from its cache after another host has changed a folder."""
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP)
"""SMB and many FUSE file systems do not sync folders."""
_PROBE = ".write-test"

_CHANGES = ("create", "write", "remove")
_guard: ContextVar[Callable[[], None]] = ContextVar("guard", default=lambda: None)

_T = TypeVar("_T")


@contextmanager
def guarded(check: Callable[[], None]) -> Iterator[None]:
    """In this context, `check` is called before each change to any folder, and raises to forbid it."""
    token = _guard.set(check)
    try:
        yield
    finally:
        _guard.reset(token)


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
    def parent(self) -> "Folder":
        """Of a symbolic link, that of its target."""
        if self._is_mounted and os.path.islink(self.path):
            return Folder.at(os.path.dirname(os.path.realpath(self.path)))
        return Folder(self.url.rpartition("/")[0] or "/", self.fs, self.path.rpartition("/")[0])

    def child(self, *names: str) -> "Folder":
        return Folder("/".join([self.url, *names]), self.fs, "/".join([self.path, *names]))

    def make(self) -> None:
        """Create this folder and those above it, but never a bucket."""
        self._attempt("create", lambda: self._make(self.path))

    def check_writable(self) -> None:
        """Create this folder, and raise unless a file can be written in it."""
        try:
            self.write(_PROBE, b"psrpc")
        except Error as error:
            raise type(error)(
                f"checkpoints cannot be saved in {self.url} ({error}); correct --checkpoint-dir, or to only "
                "read a checkpoint, leave that flag out and give --restore the checkpoint's path"
            ) from None
        finally:
            with suppress(Error):  # Saves work without the right to delete.
                self.remove(_PROBE)
        with suppress(OSError):  # Any of these may be new. Those that are not may be closed to us.
            self._sync(*map(str, PurePosixPath(self.path).parents))

    def exists(self) -> bool:
        return self._attempt("read", lambda: bool(self.fs.info(self.path)), if_missing=lambda: False)

    def list(self) -> dict[str, int | None]:
        """The size of each file by name, and None for each folder. Empty if this folder is missing.

        A listing may lag behind other hosts' writes. To be sure that a file is missing, ask for its `size`.
        """

        def work() -> dict[str, int | None]:
            return {
                path.rpartition("/")[2]: None if entry["type"] == "directory" else entry["size"]
                for entry in self.fs.ls(self.path, detail=True)
                if (path := entry["name"].rstrip("/")) != self.path
            }

        return self._attempt("list", work, if_missing=dict)

    def size(self, name: str) -> int | None:
        """None if the file is missing, as for the next three methods."""

        def work(path: str) -> int | None:
            entry = self.fs.info(path)
            return None if entry["type"] == "directory" else int(entry["size"])

        return self._look(name, work)

    def read(self, name: str, limit_bytes: int) -> bytes | None:
        """The file's first `limit_bytes`."""

        def work(path: str) -> bytes:
            span = {"start": 0, "end": limit_bytes} if self.fs.size(path) > limit_bytes else {}
            return bytes(self.fs.cat_file(path, **span))

        return self._look(name, work)

    def modified_at(self, name: str) -> float | None:
        return self._look(name, lambda path: float(self.fs.modified(path).timestamp()))

    def version(self, name: str) -> str | None:
        """Changes when the file is replaced."""
        return self._look(name, lambda path: str(self.fs.ukey(path)))

    def write(self, name: str, content: bytes) -> None:
        """Write a file that survives a power cut once this returns."""
        path = f"{self.path}/{name}"

        def work() -> None:
            self._make(parent := path.rpartition("/")[0])
            self.fs.pipe_file(path, content)
            self._sync(path, parent)

        self._attempt("write", work, name)

    def replace(self, name: str, content: bytes) -> None:
        """Write a file so that a reader sees the old one or the new one, whole."""
        if self._bucket:  # An object appears whole, and cannot be renamed.
            return self.write(name, content)
        self.write(draft := f"{name}.tmp", content)

        def work() -> None:
            try:
                self.fs.mv(f"{self.path}/{draft}", f"{self.path}/{name}")
            except FileNotFoundError:  # NFS says so when it has resent a rename that worked.
                if self.read(name, len(content) + 1) != content:
                    raise
            self._sync(self.path, os.path.dirname(self.path))

        self._attempt("write", work, name)

    def remove(self, *names: str) -> None:
        """Remove this folder, or the file or folder at `names` in it, with all that it holds."""
        path = self.child(*names).path
        self._attempt("remove", lambda: self.fs.rm(path, recursive=True), *names, if_missing=lambda: None)

    @property
    def _bucket(self) -> str:
        """An object store's paths start with a bucket. Those of a file system start with a slash."""
        return self.path.partition("/")[0]

    @property
    def _is_mounted(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    def _make(self, path: str) -> None:
        # s3fs and others would create a missing bucket. A few stores do have folders inside one.
        if not self._bucket or (path != self._bucket and self.fs.exists(self._bucket)):
            self.fs.makedirs(path, exist_ok=True)

    def _sync(self, *paths: str) -> None:
        for path in paths if self._is_mounted else ():
            try:
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
            except OSError as error:
                if error.errno not in _CANNOT_SYNC or not os.path.isdir(path):
                    raise

    def _look(self, name: str, work: Callable[[str], _T | None]) -> _T | None:
        return self._attempt("read", lambda: work(f"{self.path}/{name}"), name, if_missing=lambda: None)

    def _attempt(
        self, verb: str, work: Callable[[], _T], *names: str, if_missing: Callable[[], _T] | None = None
    ) -> _T:
        """Run `work` on the path at `names`, past the caches of fsspec and NFS."""
        target = self.child(*names)
        if verb in _CHANGES:
            _guard.get()()
        try:
            self.fs.invalidate_cache()
            try:
                return work()
            except OSError as error:
                if not self._is_mounted or error.errno not in _STALE:
                    raise
            _revalidate(target.path)
            return work()
        except Error:
            raise
        except Exception as error:  # Each fsspec backend has errors of its own.
            if if_missing and isinstance(error, FileNotFoundError | NotADirectoryError):
                return if_missing()
            raise _explain(f"cannot {verb} {target.url}", error) from error


def _revalidate(path: str) -> None:
    """Opening a folder makes NFS ask its server about it, and forget what it had cached if it has changed."""
    for folder in reversed(PurePosixPath(path).parents):
        with suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


def _explain(failure: str, error: Exception) -> Error:
    cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
    message = f"{failure}: {cause}"
    if getattr(error, "errno", None) in _FULL:
        return ResourceExhaustedError(f"{message}; free space, or keep fewer checkpoints")
    return (PermissionDeniedError if isinstance(error, PermissionError) else Error)(message)
