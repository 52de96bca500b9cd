"""simulated://, storage that all processes share, and that can be slow, full or failing."""

import errno
import math
import os
from datetime import UTC, datetime

import fsspec

from psrpc.checkpoint import manifest

DISK, BUCKET = "simulated:///checkpoints", "simulated://bucket/checkpoints"


def url_of(path):
    return f"simulated://{path}"


class Storage:
    def __init__(self, world):
        self.files, self.folders = {}, {"bucket"}
        self.slow_until_s = self.full_until_s = self.failing_until_s = 0.0
        self.stops_removals = False
        self.interruption = None
        """After so many more steps, call this, as another process may act in the middle of any function."""
        self.changes = []
        """Each write or removal: the path, and the new content or None."""
        self.on_change = lambda: None
        self._world = world
        self._steps_left = self._removals_left = math.inf
        self._committed = {}
        self._problem = None
        _FileSystem.storage = self

    def delay_s(self):
        world = self._world
        return world.latency_s() * (world.rng.choice([3, 30]) if world.now_s < self.slow_until_s else 0.3)

    def run(self, function, *arguments):
        """Failing storage stops a function at any of its steps, as a crash would."""
        world = self._world
        if world.now_s < self.failing_until_s:
            self._steps_left = world.rng.choice([0, 1, 2, 3, 5, math.inf, math.inf])
            if self._steps_left == 5 and (world.plan.increments or world.plan.is_follower):
                self._steps_left = world.rng.randint(4, 30)
        if self.stops_removals:
            self._removals_left = world.rng.choice([0, 1, 1, 2, 3, math.inf])
        try:
            return function(*arguments)
        finally:
            self._steps_left = self._removals_left = math.inf
            while self._committed:
                world.scheduler.queue.on_commit(self._committed.popitem()[0])
            if self._problem:  # A `Folder` would have made it one of psrpc's errors.
                raise self._problem

    def checkpoints(self):
        return [url_of(os.path.dirname(path)) for path in self.files if path.endswith(manifest.FILE)]

    def change(self, path, content):
        if content is None:
            del self.files[path]
        else:
            self.files[path] = content
            if path.endswith(manifest.FILE):
                self._committed[url_of(os.path.dirname(path))] = None
        self.changes.append((path, content))
        if content is None or path.endswith(".json"):
            try:
                self.on_change()
            except AssertionError as error:
                self._problem = self._problem or error

    def step(self, is_removal=False):
        if self.interruption:
            steps, action = self.interruption
            self.interruption = (steps - 1, action) if steps else None
            if not steps:
                action()
        self._steps_left -= 1
        self._removals_left -= is_removal
        if min(self._steps_left, self._removals_left) < 0:
            raise OSError(errno.EIO, os.strerror(errno.EIO))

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
        files, folders, inside = self.storage.files, self.storage.folders, f"{path}/"
        if (
            path not in files
            and path not in folders
            and not any(e.startswith(inside) for e in (*folders, *files))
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
            storage.change(path, content[: len(content) // 2])
        storage.step()
        if storage.is_full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        storage.change(path, content)
        storage.step()  # The write took effect, and its answer is lost.

    def mv(self, source, target):
        self.info(source)
        self.storage.change(target, self.storage.files[source])
        self.storage.change(source, None)
        self.storage.step()

    def rm(self, path, recursive):
        storage = self.storage
        for each in [each for each in storage.files if f"{each}/".startswith(f"{path}/")]:
            storage.step(is_removal=True)
            storage.change(each, None)
        storage.folders -= {each for each in storage.folders if f"{each}/".startswith(f"{path}/")}

    def modified(self, path):
        return datetime.fromtimestamp(0, UTC)

    def _entry(self, path):
        if (content := self.storage.files.get(path)) is None:
            return {"name": path, "type": "directory", "size": 0}
        return {"name": path, "type": "file", "size": len(content), "ETag": hash(content)}


fsspec.register_implementation("simulated", _FileSystem, clobber=True)
