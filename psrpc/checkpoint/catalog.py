"""The checkpoints in one folder: what they may be called, which is the latest, and which builds on which."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from psrpc.checkpoint import manifest
from psrpc.checkpoint.folder import NAME, Folder
from psrpc.errors import DataLostError, InvalidArgumentError
from psrpc.v1 import checkpoint_pb2 as pb

LATEST = "latest"
_AUTOMATIC = re.compile(r"auto-\d{8}T\d{6}\.\d{3}Z")
RECHECKS = 3
UNREADABLE = (DataLostError, InvalidArgumentError)
"""What `manifest.read` raises for a checkpoint that is absent, damaged or newer."""


def check_name(name: object) -> None:
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise InvalidArgumentError(
            f"{name!r:.80} is not a checkpoint name; use 1 to 200 letters, digits and _ . - : = "
            "that start with a letter, digit or _"
        )
    if is_automatic(name):
        raise InvalidArgumentError(f"names such as {name} are kept for automatic checkpoints; choose another")


def automatic_name(unix_time: float) -> str:
    return f"auto-{datetime.fromtimestamp(unix_time, UTC):%Y%m%dT%H%M%S.%f}"[:-3] + "Z"


def is_automatic(name: str) -> bool:
    return bool(_AUTOMATIC.fullmatch(name))


def latest(directory: Folder) -> Folder | None:
    return Catalog(directory).scan().latest()


@dataclass(frozen=True)
class Entry:
    """A summary of one finished checkpoint."""

    folder: Folder
    saved_at: float
    id: str = ""
    parents: tuple[tuple[str, str], ...] = ()
    """The id of each, and its name at the time."""
    is_partial: bool = False
    tables: int = 0
    rows: int = 0
    size_bytes: int = 0
    problem: str = ""
    """Why its manifest cannot be read. `saved_at` is then that file's time."""
    is_retired: bool = False
    """Another has taken its name. It is kept in that one's folder while any checkpoint builds on it."""

    @classmethod
    def of(cls, folder: Folder, saved: pb.Manifest, is_retired: bool = False) -> "Entry":
        parts = manifest.parts_of(saved)
        return cls(
            folder,
            saved.saved_at.ToMicroseconds() / 1e6,
            saved.id,
            tuple(sorted({(t.parent.id, t.parent.name) for t in saved.tables if t.HasField("parent")})),
            saved.partial,
            len(saved.tables),
            sum(part.rows for part in parts if not part.candidates and not part.removed),
            sum(part.size_bytes for part in parts) + sum(file.size_bytes for file in saved.files),
            is_retired=is_retired,
        )

    def read(self) -> pb.Manifest:
        return manifest.read_retired(self.folder, self.id) if self.is_retired else manifest.read(self.folder)


class _Content(NamedTuple):
    """Of one checkpoint's folder."""

    version: str | None
    current: Entry | None
    retired: list[Entry]


_NOTHING = _Content(None, None, [])


class Catalog:
    """A long chain has many checkpoints, so a scan reads only the folders that are new to it, and a few others.

    Attributes:
        entries: As of the last scan, the oldest first.
        unfinished: The folders that had no manifest then.
    """

    def __init__(self, directory: Folder) -> None:
        self.directory = directory
        self.entries: list[Entry] = []
        self.unfinished: list[Folder] = []
        self._read: dict[str, _Content] = {}
        """By folder, those read longest ago first."""

    def scan(self) -> "Catalog":
        names = {
            name for name, size in self.directory.list().items() if size is None and NAME.fullmatch(name)
        }
        known = self._read = {name: content for name, content in self._read.items() if name in names}
        # Only a named checkpoint is replaced, and most likely a recent one. But any may be spoiled by hand.
        named = [name for name in known if not is_automatic(name)]
        recent = [entry.folder.name for entry in self.named() if not is_automatic(entry.folder.name)]
        settled = {name for name, (_, current, _) in known.items() if current and not current.problem}
        settled -= {*named[:RECHECKS], *recent[-RECHECKS:], *list(known)[:1]}
        for name in sorted(names - settled):
            content = _read_folder(self.directory.child(name), known.get(name, _NOTHING))
            known.pop(name, None)
            known[name] = content
        found = [entry for _, current, retired in known.values() for entry in (current, *retired) if entry]
        self.entries = sorted(found, key=lambda entry: (entry.saved_at, entry.folder.name))
        self.unfinished = [self.directory.child(name) for name in known if not known[name].current]
        return self

    def note_change(self, name: str) -> None:
        """Have the next scan look at this folder."""
        if name in self._read:
            self._read[name] = self._read[name]._replace(current=None)

    def named(self) -> list[Entry]:
        """Those that still have their name, whether it is automatic or not."""
        return [entry for entry in self.entries if not entry.is_retired]

    def latest(self) -> Folder | None:
        """The last to finish of those with every table. A damaged one counts, so that it is refused by name."""
        return next((entry.folder for entry in reversed(self.named()) if not entry.is_partial), None)

    def needed_by(self, entries: Iterable[Entry]) -> set[str]:
        """The ids of all their ancestors."""
        by_id, needed = {entry.id: entry for entry in self.entries}, set[str]()
        waiting = list(entries)
        while waiting:
            for parent, _ in waiting.pop().parents:
                if parent not in needed:
                    needed.add(parent)
                    waiting += [by_id[parent]] if parent in by_id else []
        return needed

    def intact(self) -> Callable[[Entry], bool]:
        """Tells whether a checkpoint and all its ancestors have manifests that can be read."""
        children: dict[str, list[Entry]] = {}
        for entry in self.entries:
            for parent, _ in entry.parents:
                children.setdefault(parent, []).append(entry)
        waiting = list(children.keys() - {entry.id for entry in self.entries})
        broken = set(waiting)
        while waiting:
            found = {child.id for child in children.get(waiting.pop(), ())} - broken
            broken |= found
            waiting += found
        return lambda entry: not entry.problem and entry.id not in broken


def _read_folder(folder: Folder, before: _Content) -> _Content:
    names, version, current = folder.list(), folder.version(manifest.FILE), before.current
    if version != before.version or not current or current.problem:
        try:
            current = Entry.of(folder, manifest.read(folder)) if version else None
        except UNREADABLE as error:
            modified_at = folder.modified_at(manifest.FILE)
            current = None if modified_at is None else Entry(folder, modified_at, problem=str(error))
    known, retired = {entry.id: entry for entry in before.retired}, []
    for saved_id in map(manifest.id_of, filter(manifest.PARTS_FOLDER.fullmatch, names)):
        if saved_id != (current and current.id):
            with suppress(*UNREADABLE):
                retired.append(
                    known.get(saved_id) or Entry.of(folder, manifest.read_retired(folder, saved_id), True)
                )
    return _Content(version, current, retired)
