"""simulated://, storage that all processes share, and that can be slow, full or failing."""

import errno
import math
import os
from datetime import UTC, datetime

import fsspec

from psrpc.checkpoint import manifest

DISK, BUCKET = "simulated:///checkpoints", "simulated://bucket/checkpoints"


class Storage:
    def __init__(self, world):
        self.files, self.folders = {}, {"bucket"}
        self.slow_until_s = self.full_until_s = self.failing_until_s = 0.0
        self._world = world
        self._steps_left = math.inf
        self._manifests = {}
        _FileSystem.storage = self

    def delay_s(self):
        world = self._world
        return world.latency_s() * (world.rng.choice([3, 30]) if world.now_s < self.slow_until_s else 0.3)

    def run(self, function, *arguments):
        """Failing storage stops a function at any of its steps, as a crash would."""
        world = self._world
        if world.now_s < self.failing_until_s:
            self._steps_left = world.rng.choice([0, 1, 2, 3, 5, math.inf, math.inf])
        try:
            return function(*arguments)
        finally:
            self._steps_left = math.inf
            found = {path: content for path, content in self.files.items() if path.endswith(manifest.FILE)}
            for path, content in found.items():
                if self._manifests.get(path) != content:
                    world.scheduler.queue.on_commit(f"simulated://{os.path.dirname(path)}")
            self._manifests = found

    def checkpoints(self):
        return [f"simulated://{os.path.dirname(path)}" for path in self._manifests]

    def step(self):
        if (left := self._steps_left) < 1:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        self._steps_left = left - 1

    @property
    def is_full(self):
        return self._world.now_s < self.full_until_s


class _FileSystem(fsspec.AbstractFileSystem):
    """A disk if a path starts with a slash, and otherwise an object store."""

    protocol = "simulated"
    storage = None

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("simulated://")

    def ls(self, path, detail=True):
        self.info(path)
        inside = (
            each
            for each in (*self.storage.files, *sorted(self.storage.folders))
            if each.startswith(f"{path}/")
        )
        names = dict.fromkeys(each[len(path) + 1 :].partition("/")[0] for each in inside)
        return [self._entry(f"{path}/{name}") for name in names]

    def info(self, path):
        self.storage.step()
        if not any(
            f"{each}/".startswith(f"{path}/") for each in (*self.storage.files, *self.storage.folders)
        ):
            raise FileNotFoundError(path)
        return self._entry(path)

    def makedirs(self, path, exist_ok):
        if path.startswith("/"):
            self.storage.folders.add(path)

    def cat_file(self, path, start=None, end=None):
        self.info(path)
        return self.storage.files[path][start:end]

    def pipe_file(self, path, content):
        storage = self.storage
        if path.startswith("/"):
            storage.files[path] = content[: len(content) // 2]
        storage.step()
        if storage.is_full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        storage.files[path] = content
        storage.step()  # The write took effect, and its answer is lost.

    def mv(self, source, target):
        self.info(source)
        self.storage.files[target] = self.storage.files.pop(source)
        self.storage.step()

    def rm(self, path, recursive):
        storage = self.storage
        for each in [each for each in storage.files if f"{each}/".startswith(f"{path}/")]:
            storage.step()
            del storage.files[each]
        storage.folders -= {each for each in storage.folders if f"{each}/".startswith(f"{path}/")}

    def modified(self, path):
        return datetime.fromtimestamp(0, UTC)

    def _entry(self, path):
        if (content := self.storage.files.get(path)) is None:
            return {"name": path, "type": "directory", "size": 0}
        return {"name": path, "type": "file", "size": len(content), "ETag": hash(content)}


fsspec.register_implementation("simulated", _FileSystem, clobber=True)
