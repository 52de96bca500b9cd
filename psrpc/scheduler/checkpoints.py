"""The scheduler's checkpoint flags, and the queue of saves and restores that they set up."""

import math
import os
from dataclasses import dataclass

from psrpc.checkpoint import catalog, cleanup
from psrpc.checkpoint.folder import NAME, Folder, absolute
from psrpc.errors import InvalidArgumentError
from psrpc.protocol.cluster.checkpoints import CheckpointQueue
from psrpc.protocol.cluster.following import Follower
from psrpc.scheduler.shell import StateShell
from psrpc.scheduler.state import State
from psrpc.spec import check_count
from psrpc.v1.scheduler_pb2 import FollowerStatus


@dataclass(frozen=True)
class CheckpointSettings:
    directory: str | None = None
    every_s: float | None = None
    keep: int = 3
    restore: str | None = None
    incremental: bool = False
    follow: str | None = None

    def __post_init__(self) -> None:
        check_count("--checkpoint-keep", self.keep, 1, 10**6)
        if self.every_s is not None and not 0 < self.every_s < math.inf:
            raise InvalidArgumentError(f"--checkpoint-every must be above 0 seconds, not {self.every_s}")
        needing = {
            "--checkpoint-every": self.every_s,
            "--checkpoint-incremental": self.incremental,
            "--restore latest": self.restore == catalog.LATEST,
        }
        if self.follow and (self.directory or self.restore or any(needing.values())):
            raise InvalidArgumentError(
                "a follower neither saves nor restores; with --follow, leave out --restore and the --checkpoint flags"
            )
        for flag, is_given in needing.items():
            if is_given and not self.directory:
                raise InvalidArgumentError(f"{flag} needs --checkpoint-dir")


class Checkpoints(CheckpointQueue):
    def __init__(self, state: State, settings: CheckpointSettings) -> None:
        view, shell = state.view, StateShell(state)
        followed = Folder.at(settings.follow) if settings.follow else None
        if view.tables and bool(view.following) != bool(followed):
            kind = (
                "a follower; give --follow" if view.following else "a cluster that trains; leave out --follow"
            )
            raise InvalidArgumentError(f"{state.flag} holds the state of {kind}, or use another {state.flag}")
        if view.following != (url := followed.url if followed else ""):
            view.following, view.version = url, view.version + 1
        self._follower = Follower(shell, followed) if followed else None
        directory = Folder.at(settings.directory) if settings.directory else None
        # Storage that is away must not keep a scheduler from servers that still hold its tables.
        if directory and not view.tables and not view.restoring:
            cleanup.prepare(directory)
        roots = [each.url for each in (directory, followed) if each]
        # A restore that a crash cut short comes first: the tables that it left are of no use.
        if (first := view.restoring or settings.restore) and first != catalog.LATEST:
            is_name = directory and NAME.fullmatch(first) and not os.path.exists(first)
            if not is_name:
                roots.append(first := absolute(first))
        super().__init__(
            shell,
            directory,
            roots,
            first=first,
            every_s=settings.every_s,
            keep=settings.keep,
            incremental=settings.incremental,
            comes_back=settings.restore == catalog.LATEST,
            is_takeover=bool(state.term),
        )

    @property
    def is_restoring(self) -> bool:
        return self._follower.is_empty if self._follower else super().is_restoring

    async def run(self) -> None:
        await (self._follower.run() if self._follower else super().run())

    def follower_status(self) -> FollowerStatus | None:
        return self._follower.status() if self._follower else None
