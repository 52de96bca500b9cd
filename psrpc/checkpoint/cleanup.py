"""Clearing away what no checkpoint needs. No save may be running meanwhile."""

import sys

from psrpc.checkpoint import manifest
from psrpc.checkpoint.catalog import UNREADABLE, Catalog, Entry, is_automatic
from psrpc.checkpoint.folder import Folder
from psrpc.errors import ResourceExhaustedError

REMOVALS_AT_ONCE = 32
"""A whole chain falls due at once, and the next save waits for its removal."""


def prepare(directory: Folder) -> None:
    """Create `directory`, and refuse it if it cannot be written."""
    try:
        directory.check_writable()
    except ResourceExhaustedError:  # Perhaps by what a crash left.
        prune(Catalog(directory).scan(), keep=sys.maxsize)
        directory.check_writable()


def sweep(folder: Folder) -> None:
    """Remove what saves left in `folder` that no manifest lists."""
    if not folder.exists():
        return
    names = folder.list()
    listed = set()
    # A listing that lags must not condemn a finished checkpoint.
    if is_finished := manifest.FILE in names or folder.size(manifest.FILE) is not None:
        try:
            listed = {each.file for each in manifest.files_of(manifest.read(folder))}
        except UNREADABLE:
            return  # Any of the files may belong to it.
    in_use = {file.partition("/")[0] for file in listed}
    ours = {name for name in names if manifest.PARTS_FOLDER.fullmatch(name) or name == f"{manifest.FILE}.tmp"}
    unused = {name for name in ours - in_use if folder.size(f"{name}/{manifest.RETIRED}") is None}
    if not is_finished and unused == names.keys():
        folder.remove()
        return
    for name in sorted(unused):
        folder.remove(name)
    for inner in in_use:
        for name in folder.child(inner).list():
            if f"{inner}/{name}" not in listed:
                folder.remove(inner, name)


def prune(catalog: Catalog, keep: int, newest: str | None = None) -> None:
    """Keep the last `keep` intact automatic checkpoints, every named one, and all that these build on.

    `newest` is among them even if the clock has been set back.
    """
    named, is_intact = catalog.named(), catalog.intact()
    automatic = [entry for entry in named if is_automatic(entry.folder.name)]
    kept = [entry for entry in named if not is_automatic(entry.folder.name)]
    for entry in sorted(
        automatic,
        key=lambda e: (e.folder.name == newest, 0 if e.problem else e.saved_at, e.folder.name),
        reverse=True,
    ):
        if keep > 0:
            kept.append(entry)
            keep -= is_intact(entry)
    needed, names = catalog.needed_by(kept), {entry.folder.name for entry in kept}
    # The newest first, so that none outlasts its parent.
    due = [
        entry
        for entry in reversed(catalog.entries)
        if entry.id not in needed and (entry.is_retired or entry.folder.name not in names)
    ]
    for entry in due[:REMOVALS_AT_ONCE]:
        catalog.note_change(entry.folder.name)
        _remove(entry)
    for folder in catalog.unfinished:
        if is_automatic(folder.name):
            sweep(folder)


def _remove(entry: Entry) -> None:
    """Its manifest goes first, so that a crash leaves nothing that looks whole.

    A retired one's goes last, since nothing else would lead a later call to its parts.
    """
    folder = entry.folder
    if entry.is_retired:
        inner = manifest.parts_folder(entry.id)
        for name in sorted(folder.child(inner).list().keys() - {manifest.RETIRED}):
            folder.remove(inner, name)
        folder.remove(inner)
    else:
        folder.remove(manifest.FILE)
    if folder.size(manifest.FILE) is None:
        sweep(folder)
