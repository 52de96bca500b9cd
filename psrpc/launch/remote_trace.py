"""Bringing spans home from hosts that cannot see the launcher's trace folder."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from psrpc.observe.trace import FOLDER_VARIABLE

_BATCH_BYTES = 2**18
_PIDS = 10**7  # More than a host has.


class Folder:
    """A host's own, made if a process is to be traced."""

    def __init__(self) -> None:
        self._path = ""

    def adopt(self, environment: dict[str, str]) -> None:
        if FOLDER_VARIABLE in environment:
            self._path = environment[FOLDER_VARIABLE] = self._path or tempfile.mkdtemp(prefix="psrpc-trace-")

    def drain(self) -> Iterator[str]:
        if not self._path:
            return
        for part in Path(self._path).iterdir():
            with part.open(encoding="utf-8") as file:
                while lines := file.readlines(_BATCH_BYTES):
                    yield "".join(lines)
        shutil.rmtree(self._path, ignore_errors=True)


def store(text: str, host_number: int) -> None:
    """Add what `drain` gave to this process's trace, with process ids that no other host uses."""
    if not (folder := os.environ.get(FOLDER_VARIABLE)):
        return
    with contextlib.suppress(OSError), open(f"{folder}/host-{host_number}", "a", encoding="utf-8") as file:
        for line in text.splitlines():
            with contextlib.suppress(ValueError):  # A full disk may have cut it short.
                events = [event | {"pid": event["pid"] + host_number * _PIDS} for event in json.loads(line)]
                file.write(json.dumps(events) + "\n")
