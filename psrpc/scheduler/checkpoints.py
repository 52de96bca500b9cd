"""The scheduler's checkpoint flags, and the queue of saves and restores that they set up."""

import math
import os
from dataclasses import dataclass

from psrpc.checkpoint import catalog
from psrpc.checkpoint.folder import NAME, Folder, absolute
from psrpc.errors import InvalidArgumentError
from psrpc.protocol.cluster.checkpoints import CheckpointQueue
from psrpc.scheduler.shell import StateShell
from psrpc.scheduler.state import State
from psrpc.spec import check_count


@dataclass(frozen=True)
class CheckpointSettings:
    directory: str | None = None
    every_s: float | None = None
    keep: int = 3
    restore: str | None = None

    def __post_init__(self) -> None:
        check_count("--checkpoint-keep", self.keep, 1, 10**6)
        if self.every_s is not None and not 0 < self.every_s < math.inf:
            raise InvalidArgumentError(f"--checkpoint-every must be above 0 seconds, not {self.every_s}")
        if not self.directory and (self.every_s or self.restore == catalog.LATEST):
            flag = "--checkpoint-every" if self.every_s else "--restore latest"
            raise InvalidArgumentError(f"{flag} needs --checkpoint-dir")


class Checkpoints(CheckpointQueue):
    def __init__(self, state: State, settings: CheckpointSettings) -> None:
        directory = Folder.at(settings.directory) if settings.directory else None
        # Storage that is away must not keep a scheduler from servers that still hold its tables.
        if directory and not state.view.tables and not state.view.restoring:
            catalog.prepare(directory)
        roots = [directory.url] if directory else []
        # A restore that a crash cut short comes first: the tables that it left are of no use.
        if (first := state.view.restoring or settings.restore) and first != catalog.LATEST:
            is_name = directory and NAME.fullmatch(first) and not os.path.exists(first)
            if not is_name:
                roots.append(first := absolute(first))
        super().__init__(
            StateShell(state), directory, roots, first=first, every_s=settings.every_s, keep=settings.keep
        )
