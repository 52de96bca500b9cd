"""When the scheduler saves and restores: on request, periodically, and as the cluster starts and stops."""

import itertools
import logging
import math
import os
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from psrpc.checkpoint import catalog, manifest
from psrpc.checkpoint.folder import Folder
from psrpc.errors import (
    DataLostError,
    Error,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnavailableError,
)
from psrpc.protocol.cluster.archive import Archive
from psrpc.protocol.cluster.heads import PATIENCE_S, lost_shards
from psrpc.protocol.cluster.membership import LIVE
from psrpc.protocol.cluster.restoring import Restore, Restored, TableRestore, clear, drop_unfinished, retrying
from psrpc.protocol.cluster.saving import EVERYTHING, Wanted
from psrpc.protocol.cluster.shell import SchedulerShell, reachable, ready_count
from psrpc.protocol.wire import features
from psrpc.protocol.wire.shard_map import head_routes
from psrpc.v1 import checkpoint_pb2 as pb

MAX_WAITING = 64
LAST_PATIENCE_S = 3.0
"""At a stop, a server that does not answer is unlikely to come back."""
SILENCE_S = 60.0
"""How long servers that may all wake with their rows are waited for, before others get the latest checkpoint."""
RETRY_S, LONGEST_RETRY_S = 1.0, 60.0
_RESTORE = object()
"""The name of every restore. A save that was asked for after one must not share a job before it."""
log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Job:
    work: Callable[[], Awaitable[Any]]
    name: object = None
    """Callers who ask for a job of the same name share it, until it begins."""
    outcome: Any = None
    """What it returned or raised."""

    def has_ended(self) -> bool:
        return self.outcome is not None


class CheckpointQueue:
    """Does one save or restore at a time, in `run`. Each goes on if its caller leaves."""

    def __init__(
        self,
        shell: SchedulerShell,
        directory: Folder | None,
        roots: list[str],
        *,
        first: str | None,
        every_s: float | None,
        keep: int,
        incremental: bool = False,
        comes_back: bool = False,
        is_takeover: bool = False,
    ) -> None:
        """`roots` are where checkpoints may lie, and `first` is the one to restore at the start.

        With `comes_back`, the latest is restored whenever every server that held rows has been replaced.
        Nobody has asked for a takeover, so unlike a restart it is no sign that silent servers have ended.
        """
        self.roots = list(roots)
        """Those that servers may use. A restore may add one, to which callers get no access."""
        self._open_roots = roots
        self.last_saved_at: float | None = None
        self.has_job_failed: Callable[[bool], bool] = lambda is_last: False
        """Asked before each automatic save, with whether it is the last one."""
        self._shell, self._view, self._directory = shell, shell.cluster.view, directory
        self._first, self._every_s, self._keep = first, every_s or math.inf, keep
        if is_takeover and not self._view.tables and self._view.emptied > self._view.cleared:
            self._first = None  # It would bring back tables that were dropped.
        self._incremental = incremental
        self._archive = Archive(shell, directory) if directory else None
        self._due_s = math.inf
        self._earliest_comeback_s = shell.now_s() if comes_back else math.inf
        self._may_wake_until_s = shell.now_s() + SILENCE_S * is_takeover
        self._jobs: deque[_Job] = deque()
        self._last: _Job | None = None
        self._leaving: set[int] = set()  # The servers that were draining when `_last` was asked for.

    @property
    def is_restoring(self) -> bool:
        return bool(self._first or self._view.restoring)

    async def run(self) -> None:
        """It raises if the first restore fails, and never returns."""
        shell = self._shell
        shell.cluster.set_ceilings({})  # A crash in a save leaves them in the stored view.
        shell.publish()
        if self._first:
            try:
                await self._restore_first(self._first)
            except Error:
                if self._view.restoring:  # Or no later start could do anything else.
                    clear(shell)
                raise
            self._first = None
            shell.publish()
        if unfinished := [table for table in self._view.tables if table.restoring]:
            await self._resume(unfinished[0].source, [table.spec.name for table in unfinished])
        self._due_s = shell.now_s() + self._every_s
        while True:
            await self._await_work()
            if self._jobs:
                await self._do(self._jobs.popleft())
            elif shell.now_s() >= self._comeback_s():
                await self._come_back()
            if shell.now_s() >= self._due_s and self._last not in self._jobs:
                await self._do(_Job(lambda: self._save_automatic(is_last=False)))

    async def save(self, name: str, wanted: Wanted = EVERYTHING) -> str:
        catalog.check_name(name)
        self._need_directory("save a checkpoint")
        cleared = self._view.cleared

        async def save() -> str:
            if self._view.cleared != cleared:
                raise Error(
                    f"checkpoint {name} was not saved, as a restore replaced the tables while it waited"
                )
            if wanted.incremental:
                features.require(self._view, features.INCREMENTS, "an incremental checkpoint")
            return await self._save(name, PATIENCE_S, wanted)

        # Every worker of a job may ask for the same save.
        same = itertools.takewhile(lambda job: job.name is not _RESTORE, reversed(self._jobs))
        job = next((job for job in same if job.name == (name, cleared, wanted)), None)
        return str(await self._outcome(job or self._submit(_Job(save, (name, cleared, wanted)))))

    async def save_last(self) -> None:
        if self._directory is None or self.is_restoring:
            return
        # Servers that stop together each ask. Once they have the answer they exit, and it is too late.
        last = self._last
        if last is None or (last.has_ended() and not self._leaving.issuperset(head_routes(self._view))):
            self._leaving = {member.id for member in self._view.servers if member.draining}
            self._last = last = self._submit(_Job(lambda: self._save_automatic(is_last=True)), math.inf)
        try:
            await self._outcome(last)
        except Error as error:
            raise DataLostError(f"all since the previous checkpoint is lost: {error}") from None

    async def restore(
        self,
        path: str,
        tables: Sequence[str] | None = None,
        *,
        missing_ok: bool = False,
        with_files: bool = False,
    ) -> Restored:
        shell, view = self._shell, self._view
        under_way, cleared = view.restoring, view.cleared

        async def restore() -> Restored:
            folder = await shell.blocking(self._locate, path)
            if missing_ok and not (folder and await shell.blocking(folder.size, manifest.FILE) is not None):
                return Restored("")
            if folder is None:
                raise InvalidArgumentError(f"there is no checkpoint in {self.roots[0]}")
            # A retry must not end the sessions that waited for the first attempt.
            is_done = (
                tables is None and folder.url == view.restored and bool(under_way or view.cleared != cleared)
            )
            if is_done and not with_files:
                return Restored(folder.url, cleared=True)
            saved = await shell.blocking(manifest.read_complete, folder)
            files = await shell.blocking(manifest.read_files, folder, saved) if with_files else {}
            if is_whole := tables is None and not saved.partial:
                if not is_done:
                    await self._restore(folder, saved)
            elif self.is_restoring and tables != ():
                raise UnavailableError("chosen tables cannot be restored before the cluster has been")
            else:
                await self._restore_tables(folder, saved, tables)
            return Restored(folder.url, files, is_whole)

        restored: Restored = await self._outcome(self._submit(_Job(restore, _RESTORE)))
        return restored

    async def _await_work(self) -> None:
        comeback_s = self._comeback_s()
        timeout_s = min(self._due_s, comeback_s) - self._shell.now_s()
        await self._shell.until(lambda: self._jobs or self._comeback_s() < comeback_s, timeout_s)

    def _submit(self, job: _Job, limit: float = MAX_WAITING) -> _Job:
        if len(self._jobs) >= limit:
            raise ResourceExhaustedError(f"{MAX_WAITING} saves and restores are waiting; try again later")
        self._jobs.append(job)
        self._shell.publish()
        return job

    async def _outcome(self, job: _Job) -> Any:
        await self._shell.until(job.has_ended)
        if isinstance(job.outcome, Exception):
            raise job.outcome
        return job.outcome

    async def _do(self, job: _Job) -> None:
        try:
            job.outcome = await job.work()
        except Exception as error:  # Its caller may have left.
            log.error("%s", error, exc_info=None if isinstance(error, Error) else error)
            job.outcome = error
        self._shell.publish()

    def _need_directory(self, purpose: str) -> Folder:
        if self._directory is None:
            raise InvalidArgumentError(
                f"to {purpose}, give the scheduler --checkpoint-dir, or LocalCluster checkpoint_dir"
            )
        return self._directory

    async def _save_automatic(self, is_last: bool) -> str:
        try:
            if self._directory is None or not self._is_worth_saving(is_last):
                return ""
            name = catalog.automatic_name(self._shell.unix_time())
            patience_s = LAST_PATIENCE_S if is_last else PATIENCE_S
            return await self._save(name, patience_s, Wanted(self._incremental))
        finally:
            self._due_s = self._shell.now_s() + self._every_s

    def _is_worth_saving(self, is_last: bool) -> bool:
        """A useless checkpoint would become the latest, and push a good one out."""
        if not self._view.tables or self.is_restoring:
            return False
        if self.has_job_failed(is_last):
            log.warning("no automatic checkpoint is saved, as a worker has failed")
            return False
        if (lost := lost_shards(self._view)) and head_routes(self._view):
            level = logging.ERROR if is_last else logging.WARNING
            log.log(level, "no automatic checkpoint is saved, as %d shards are lost", lost.bit_count())
        return not lost

    async def _save(self, name: str, patience_s: float, wanted: Wanted) -> str:
        assert self._archive
        if self.is_restoring:
            raise UnavailableError(f"checkpoint {name} was not saved, as the cluster is yet to be restored")
        path = await self._archive.save(name, patience_s, wanted, self._keep)
        if wanted.tables is None:
            self.last_saved_at = self._shell.unix_time()
        return path

    def _locate(self, path: str) -> Folder | None:
        """None if the latest is asked for and there is none."""
        if path == catalog.LATEST:
            found = catalog.latest(self._need_directory("restore the latest checkpoint"))
            return found and Folder.within(self._open_roots, found.url)
        if path and "://" not in path and not os.path.isabs(path):
            path = self._need_directory("restore a checkpoint by name").child(path).url
        return Folder.within(self._open_roots, path)

    async def _restore(self, folder: Folder, saved: pb.Manifest) -> None:
        await self._run_restore(Restore, folder, saved, None)

    async def _restore_tables(self, folder: Folder, saved: pb.Manifest, names: Sequence[str] | None) -> None:
        await self._run_restore(TableRestore, folder, saved, names)

    async def _run_restore(
        self,
        kind: type[Restore | TableRestore],
        folder: Folder,
        saved: pb.Manifest,
        names: Sequence[str] | None,
    ) -> None:
        started_s = self._shell.now_s()
        restore = kind(self._shell, folder, saved, names, is_tracked=bool(self._archive))
        # The checkpoint of --restore may lie outside the checkpoint folder, and then so do those that it builds on.
        is_increment = any(table.HasField("parent") for table in saved.tables)
        if is_increment and folder.url in self._open_roots and folder.parent.url not in self.roots:
            self.roots.append(folder.parent.url)
            self._view.version += 1  # Servers get the roots with a view.
            self._shell.publish()
        await restore.run()
        if self._archive:
            self._archive.remember(restore.tips)
        log.info("restored checkpoint %s in %.1f s", folder.url, self._shell.now_s() - started_s)

    async def _resume(self, path: str, names: list[str]) -> None:
        """A crash has cut short a restore of these tables. Other jobs go on, whatever comes of it."""
        shell = self._shell

        async def resume() -> None:
            folder = await shell.blocking(Folder.within, self._open_roots, path)
            await self._restore_tables(folder, await shell.blocking(manifest.read_complete, folder), names)

        try:
            await retrying(shell, path, resume, Error)
        except Error as error:
            drop_unfinished(self._shell)
            log.error("dropped %s, as a restore that was cut short cannot go on: %s", ", ".join(names), error)

    def _comeback_s(self) -> float:
        """When to give up the rows for lost. Never, while a live server has any."""
        view, servers, earliest_s = self._view, self._shell.cluster.servers, self._earliest_comeback_s
        if earliest_s == math.inf or not view.tables:
            return math.inf
        if any(member.state == LIVE and servers.holds_shards(member.id) for member in view.servers):
            return math.inf
        heard_s = [servers.heard_s.get(m.id, earliest_s) for m in view.servers if servers.holds_shards(m.id)]
        return (
            earliest_s if lost_shards(view) else max(earliest_s, max(heard_s, default=math.inf) + SILENCE_S)
        )

    async def _come_back(self) -> None:
        """As at the start, but a scheduler that cannot restore stays up and tries again."""
        shell, cluster, pause_s = self._shell, self._shell.cluster, RETRY_S
        self._first, count = catalog.LATEST, cluster.servers.first_servers
        with suppress(Error):  # The storage may be away, and is tried again below.
            if await shell.blocking(self._locate, catalog.LATEST) is None:
                log.error("no server has the tables, and there is no checkpoint in %s", self.roots[0])
                self._first, self._earliest_comeback_s = None, shell.now_s() + LONGEST_RETRY_S
                shell.publish()
                return
        cluster.awaited_restore = f"the latest checkpoint is restored once {count} servers are there"
        log.warning("no server has the tables, so %s", cluster.awaited_restore)
        while self._first:
            try:
                await self._restore_first(self._first)
                self._first, cluster.awaited_restore = None, ""
            except Error as error:
                cluster.awaited_restore = f"the latest checkpoint cannot be restored: {error}"
                log.error("%s", cluster.awaited_restore)
                await shell.until(lambda: self._jobs, pause_s)
                while self._jobs:  # One may restore another checkpoint.
                    await self._do(self._jobs.popleft())
                pause_s = min(2 * pause_s, LONGEST_RETRY_S)
        self._due_s = shell.now_s() + self._every_s
        shell.publish()

    async def _restore_first(self, path: str) -> None:
        """Restore, unless a server turns out to have rows of the stored tables."""
        shell, view, servers = self._shell, self._view, self._shell.cluster.servers
        least = 1  # Servers for a restore that was cut short, since the cluster may have shrunk before it.

        def holders() -> set[int]:
            chains = view.chains if view.tables and not view.restoring else []
            return {server for chain in chains for server in chain.servers}

        def has_live_shards() -> bool:
            return bool(holders() & reachable(shell.cluster).keys())

        def is_replaced() -> bool:
            may_wake = shell.now_s() < self._may_wake_until_s and not lost_shards(view)
            may_return = holders() & {
                member.id for member in view.servers if member.state == LIVE or may_wake
            }
            needed = least if view.restoring else servers.first_servers
            return not may_return and ready_count(shell.cluster) >= needed

        if not holders():  # Refuse a bad path at once, and do not keep clients waiting for nothing.
            if (folder := await shell.blocking(self._locate, path)) is None:
                log.info("there is no checkpoint in %s yet, so the cluster starts empty", self.roots[0])
                return
            await shell.blocking(manifest.read_complete, folder)
        while True:
            wait_s = max(self._may_wake_until_s - shell.now_s(), 0) or math.inf
            if not await shell.until(lambda: self._jobs or has_live_shards() or is_replaced(), wait_s):
                continue
            if self._jobs:
                await self._do(self._jobs.popleft())
                continue
            try:
                if has_live_shards():
                    log.info("--restore is not needed, as servers still hold the tables")
                elif folder := await shell.blocking(self._locate, path):
                    await self._restore(folder, await shell.blocking(manifest.read_complete, folder))
                else:
                    log.error("the tables are lost, and there is no checkpoint in %s", self.roots[0])
                return
            except ResourceExhaustedError as error:
                if (least := ready_count(shell.cluster) + 1) > servers.first_servers:
                    raise
                log.warning("waiting for more servers: %s", error)
