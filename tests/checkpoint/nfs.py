"""Makes a process see one folder as an NFS client does: it caches "not found", and listings.

As a `--plugin`, it does so to the folder in VARIABLE, as if mounted with `nocto`.
"""

import builtins
import errno
import os
from contextlib import nullcontext

import pytest

VARIABLE = "CHECKPOINT_TEST_NFS"


class Client:
    """With `revalidates`, opening a folder drops what is cached about its entries, as default options do."""

    def __init__(self, mount, monkeypatch, revalidates):
        self._mount, self._revalidates = str(mount), revalidates
        self._missing, self._listings = set(), {}
        self._lstat = os.lstat
        for name in ("stat", "lstat", "open", "mkdir", "rename", "scandir"):
            monkeypatch.setattr(os, name, self._wrap(getattr(self, f"_on_{name}"), getattr(os, name)))
        monkeypatch.setattr(builtins, "open", self._wrap(self._on_file, builtins.open))

    def _wrap(self, handle, real):
        def call(path=".", *arguments, **options):
            if f"{path}/".startswith(f"{self._mount}/"):
                return handle(real, str(path), *arguments, **options)
            return real(path, *arguments, **options)

        return call

    def _look_up(self, path):
        if path == self._mount or not path.startswith(self._mount):
            return
        self._look_up(os.path.dirname(path))
        try:
            self._lstat(path)
        except FileNotFoundError:
            self._missing.add(path)
        if path in self._missing:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)

    def _create(self, path):
        self._look_up(parent := os.path.dirname(path))
        self._missing.discard(path)
        self._listings.pop(parent, None)

    def _revalidate(self, folder):
        if self._revalidates:
            self._missing = {path for path in self._missing if os.path.dirname(path) != folder}
            self._listings.pop(folder, None)

    def _on_stat(self, real, path, *arguments, **options):
        self._look_up(path)
        return real(path, *arguments, **options)

    _on_lstat = _on_stat

    def _on_open(self, real, path, *arguments, **options):
        self._look_up(path)
        self._revalidate(path)
        return real(path, *arguments, **options)

    def _on_file(self, real, path, mode="r", *arguments, **options):
        (self._create if "w" in mode else self._look_up)(path)
        return real(path, mode, *arguments, **options)

    def _on_mkdir(self, real, path, *arguments, **options):
        self._create(path)
        return real(path, *arguments, **options)

    def _on_rename(self, real, path, target):
        self._create(target)
        return real(path, target)

    def _on_scandir(self, real, path):
        self._look_up(path)
        self._revalidate(path)
        with real(path) as found:
            entries = list(found)
        known = self._listings.setdefault(path, {entry.name for entry in entries})
        return nullcontext([entry for entry in entries if entry.name in known])


if mount := os.environ.get(VARIABLE):
    Client(mount, pytest.MonkeyPatch(), revalidates=False)
