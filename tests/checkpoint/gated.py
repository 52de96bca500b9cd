"""gated://, a local disk that a test can fill, or stop at a chosen step, in every process of a cluster."""

import errno
import os
import time
import traceback
from contextlib import contextmanager
from pathlib import Path

from fsspec.implementations.local import LocalFileSystem

VARIABLE = "CHECKPOINT_TEST_GATES"


def wait_until(condition, timeout_s=60):
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline_s, "it never happened"
        time.sleep(0.01)
    return result


class GatedFileSystem(LocalFileSystem):
    protocol = "gated"

    @classmethod
    def _strip_protocol(cls, path):
        return str(path).removeprefix("gated://")

    def pipe_file(self, path, value, **options):
        step = "part" if path.endswith(".safetensors") else "manifest"
        self._pass(step)
        if Path(os.environ[VARIABLE], f"full-{step}").exists():
            super().pipe_file(path, value[: len(value) // 2])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        super().pipe_file(path, value)

    def info(self, path, **options):
        entry = super().info(path, **options)
        if entry["name"].endswith(".safetensors") and Path(os.environ[VARIABLE], "unshared-part").exists():
            raise FileNotFoundError(entry["name"])
        return entry

    def cat_file(self, path, **options):  # Backends disagree on the order of the other arguments.
        if any(
            frame.name == "_read_records" for frame in traceback.extract_stack()
        ):  # Not when it is checked.
            self._pass("load")
        return super().cat_file(path, **options)

    def _pass(self, step):
        if (gate := Path(os.environ[VARIABLE], f"hold-{step}")).exists():
            gate.with_name(f"held-{os.getpid()}").touch()
            wait_until(lambda: not gate.exists())


class Gates:
    def __init__(self, folder, monkeypatch):
        self._folder = folder
        (package := folder / "gated-0.dist-info").mkdir()
        (package / "METADATA").write_text("Name: gated\nVersion: 0\n")
        (package / "entry_points.txt").write_text(f"[fsspec.specs]\ngated = {__name__}:GatedFileSystem\n")
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv(VARIABLE, str(folder))

    @contextmanager
    def set(self, gate):
        for mark in self._folder.glob("held-*"):
            mark.unlink()
        (self._folder / gate).touch()
        try:
            yield
        finally:
            (self._folder / gate).unlink()

    def wait_for(self, *processes):
        """Until one of the processes is held. Returns it."""
        return wait_until(lambda: [p for p in processes if (self._folder / f"held-{p.pid}").exists()])[0]
