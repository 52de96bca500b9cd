"""The checkpoints in one folder: what they may be called, which is the latest, and what to clear away."""

import re
import sys
from datetime import UTC, datetime

from psrpc.checkpoint import manifest
from psrpc.checkpoint.folder import NAME, Folder
from psrpc.errors import DataLostError, InvalidArgumentError, ResourceExhaustedError

LATEST = "latest"
_AUTOMATIC = re.compile(r"auto-\d{8}T\d{6}\.\d{3}Z")


def check_name(name: object) -> None:
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise InvalidArgumentError(
            f"{name!r:.80} is not a checkpoint name; use 1 to 200 letters, digits and _ . - : = "
            "that start with a letter, digit or _"
        )
    if _AUTOMATIC.fullmatch(name):
        raise InvalidArgumentError(f"names such as {name} are kept for automatic checkpoints; choose another")


def automatic_name(unix_time: float) -> str:
    return f"auto-{datetime.fromtimestamp(unix_time, UTC):%Y%m%dT%H%M%S.%f}"[:-3] + "Z"


def prepare(directory: Folder) -> None:
    """Create `directory`, and refuse it if it cannot be written. No save may be running."""
    try:
        directory.check_writable()
    except ResourceExhaustedError:  # Perhaps by what a crash left.
        prune(directory, keep=sys.maxsize)
        directory.check_writable()


def latest(directory: Folder) -> Folder | None:
    """The checkpoint that was finished last. A damaged one counts, so that it is refused by name."""
    finished = [folder for folder in _folders(directory) if manifest.FILE in folder.list()]
    return max(finished, key=_saved_at, default=None)


def sweep(folder: Folder) -> None:
    """Remove what saves left in `folder` that its manifest does not list. None may be running."""
    if not folder.exists():
        return
    names = folder.list()
    listed = set()
    # A listing that lags must not condemn a finished checkpoint.
    if is_finished := manifest.FILE in names or folder.size(manifest.FILE) is not None:
        try:
            listed = {part.file for part in manifest.parts_of(manifest.read(folder))}
        except (DataLostError, InvalidArgumentError):
            return  # Any of the files may belong to it.
    in_use = {file.partition("/")[0] for file in listed}
    ours = {name for name in names if manifest.PARTS_FOLDER.fullmatch(name) or name == f"{manifest.FILE}.tmp"}
    if not is_finished and ours == names.keys():
        folder.remove()
        return
    for name in ours - in_use:
        folder.remove(name)
    for inner in in_use:
        for name in folder.child(inner).list():
            if f"{inner}/{name}" not in listed:
                folder.remove(inner, name)


def prune(directory: Folder, keep: int, newest: str | None = None) -> None:
    """Keep the last `keep` whole automatic checkpoints. No save may be running.

    `newest` is among them even if the clock has been set back.
    """
    kept = 1 if newest else 0
    for folder in sorted(_folders(directory), key=lambda folder: folder.name, reverse=True):
        if not _AUTOMATIC.fullmatch(folder.name) or folder.name == newest:
            continue
        if manifest.FILE in folder.list():
            if kept < keep:
                kept += 1
                continue
            folder.remove(manifest.FILE)  # First, so that a crash leaves nothing that looks whole.
        sweep(folder)


def _folders(directory: Folder) -> list[Folder]:
    names = directory.list()
    return [directory.child(name) for name in names if names[name] is None and NAME.fullmatch(name)]


def _saved_at(folder: Folder) -> float:
    try:
        return manifest.read(folder).saved_at.ToMicroseconds() / 1e6
    except (DataLostError, InvalidArgumentError):
        return folder.modified_at(manifest.FILE)
