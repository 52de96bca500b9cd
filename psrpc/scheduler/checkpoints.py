"""When the scheduler saves and restores: on request, at its start, periodically and at a stop."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from psrpc.checkpoint import catalog, manifest
from psrpc.checkpoint.folder import NAME, Folder, absolute
from psrpc.errors import DataLostError, Error, InvalidArgumentError, ResourceExhaustedError, UnavailableError
from psrpc.protocol.cluster.membership import LIVE
from psrpc.protocol.wire.shard_map import head_routes
from psrpc.scheduler.restore import Restore, clear
from psrpc.scheduler.save import Save, lost_shards, set_ceilings
from psrpc.scheduler.server_calls import ServerCalls
from psrpc.scheduler.state import State
from psrpc.spec import check_count

MAX_WAITING = 64
PATIENCE_S = 20.0
LAST_PATIENCE_S = 3.0
"""At a stop, a server that does not answer is unlikely to come back."""
log = logging.getLogger(__name__)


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


class Checkpoints:
    def __init__(self, state: State, settings: CheckpointSettings) -> None:
        self.last_saved_at: float | None = None
        self._state, self._settings = state, settings
        self._server_calls = ServerCalls(state)
        self._directory = Folder.at(settings.directory) if settings.directory else None
        # A restore that a crash cut short comes first: the tables that it left are of no use.
        self._first = state.view.restoring or settings.restore
        self.roots = [self._directory.url] if self._directory else []
        if self._first and not self._is_name(self._first):
            self._first = absolute(self._first)
            self.roots.append(self._first)
        self._turn = asyncio.Lock()
        self._tasks: set[asyncio.Task[str]] = set()
        self._waiting: dict[str, asyncio.Task[str]] = {}
        self._last: asyncio.Task[str] | None = None
        self._leaving: set[int] = set()  # The servers that were draining when `_last` began.

    @property
    def is_restoring(self) -> bool:
        return bool(self._first or self._state.view.restoring)

    async def run(self) -> None:
        try:
            set_ceilings(self._state, {})  # A crash in a save leaves them in the stored view.
            if self._directory and self._directory.is_local:
                await asyncio.to_thread(self._directory.make)
            if self._first:
                await self._restore_first(self._first)
                self._first = None
                self._state.publish()
            while self._settings.every_s:
                await asyncio.sleep(self._settings.every_s)
                if self._last is None or self._last.done():  # Or the stop would cut this one short.
                    await asyncio.wait([self._start(lambda: self._save_automatic(PATIENCE_S))])
            await asyncio.Event().wait()
        except Error:
            if self._state.view.restoring:  # Or no later start could do anything else.
                clear(self._state)
            raise
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def save(self, name: str) -> str:
        catalog.check_name(name)
        self._need_directory("save a checkpoint")

        async def save() -> str:
            del self._waiting[name]
            return await self._save(name, PATIENCE_S)

        # A save that has not begun serves all who ask for its name, such as every worker of a job.
        if name not in self._waiting:
            self._check_queue()
            self._waiting[name] = self._start(save)
        return await asyncio.shield(self._waiting[name])

    async def save_last(self) -> None:
        if self._directory is None or not self._is_worth_saving():
            return
        # Servers that stop together each ask. Once they have the answer they exit, and it is too late.
        view = self._state.view
        if self._last is None or (self._last.done() and not self._leaving.issuperset(head_routes(view))):
            self._leaving = {member.id for member in view.servers if member.draining}
            self._last = self._start(lambda: self._save_automatic(LAST_PATIENCE_S))
        try:
            await asyncio.shield(self._last)
        except Error as error:
            raise DataLostError(f"all since the previous checkpoint is lost: {error}") from None

    async def restore(self, path: str) -> str:
        view = self._state.view
        under_way = view.restoring

        async def restore() -> str:
            if (folder := await asyncio.to_thread(self._locate, path)) is None:
                raise InvalidArgumentError(f"there is no checkpoint in {self.roots[0]}")
            if folder.url == under_way and view.tables and not view.restoring:
                return folder.url  # A retry must not end the sessions that waited for the first attempt.
            return await self._restore(folder)

        self._check_queue()
        return await asyncio.shield(self._start(restore))

    def _start(self, work: Callable[[], Awaitable[str]]) -> asyncio.Task[str]:
        """Work goes on if its caller leaves, so it also reports to the log."""

        async def in_turn() -> str:
            async with self._turn:
                return await work()

        def report(task: asyncio.Task[str]) -> None:
            self._tasks.remove(task)
            if not task.cancelled() and (error := task.exception()):
                log.error("%s", error, exc_info=None if isinstance(error, Error) else error)

        self._tasks.add(task := asyncio.create_task(in_turn()))
        task.add_done_callback(report)
        return task

    def _is_name(self, path: str) -> bool:
        is_inside = self._directory and NAME.fullmatch(path) and not os.path.exists(path)
        return path == catalog.LATEST or bool(is_inside)

    def _check_queue(self) -> None:
        if len(self._tasks) >= MAX_WAITING:
            raise ResourceExhaustedError(f"{MAX_WAITING} saves and restores are waiting; try again later")

    def _need_directory(self, purpose: str) -> Folder:
        if self._directory is None:
            raise InvalidArgumentError(
                f"to {purpose}, give the scheduler --checkpoint-dir, or LocalCluster checkpoint_dir"
            )
        return self._directory

    def _is_worth_saving(self) -> bool:
        """A useless checkpoint would become the latest, and push a good one out."""
        return bool(self._state.view.tables) and not self.is_restoring and not lost_shards(self._state.view)

    async def _save_automatic(self, patience_s: float) -> str:
        if self._directory is None or not self._is_worth_saving():
            return ""
        keep, name = self._settings.keep, catalog.automatic_name(time.time())
        await _tidy(catalog.prune, self._directory, keep)  # What a crash left may be filling the disk.
        path = await self._save(name, patience_s)
        await _tidy(catalog.prune, self._directory, keep, name)
        return path

    async def _save(self, name: str, patience_s: float) -> str:
        directory, started_s = self._need_directory("save a checkpoint"), time.monotonic()
        if self.is_restoring:
            raise UnavailableError(f"checkpoint {name} was not saved, as the cluster is yet to be restored")
        folder = await asyncio.to_thread(Folder.within, [directory.url], directory.child(name).url)
        await _tidy(catalog.sweep, folder)
        try:
            await Save(self._state, self._server_calls, folder, patience_s).run()
        except Error as error:
            await _tidy(catalog.sweep, folder)
            raise type(error)(f"checkpoint {folder.url} was not saved: {error}") from None
        self.last_saved_at = time.time()
        log.info("saved checkpoint %s in %.1f s", folder.url, time.monotonic() - started_s)
        await _tidy(catalog.sweep, folder)
        return folder.url

    def _locate(self, path: str) -> Folder | None:
        """None if the latest is asked for and there is none."""
        if path == catalog.LATEST:
            found = catalog.latest(self._need_directory("restore the latest checkpoint"))
            return found and Folder.within(self.roots, found.url)
        if path and "://" not in path and not os.path.isabs(path):
            path = self._need_directory("restore a checkpoint by name").child(path).url
        return Folder.within(self.roots, path)

    async def _restore(self, folder: Folder) -> str:
        started_s = time.monotonic()
        await Restore(self._state, self._server_calls, folder).run()
        log.info("restored checkpoint %s in %.1f s", folder.url, time.monotonic() - started_s)
        return folder.url

    async def _restore_first(self, path: str) -> None:
        """Restore, unless a server turns out to have rows of the stored tables."""
        view, servers = self._state.view, self._state.cluster.servers

        def holders() -> set[int]:
            chains = view.chains if view.tables and not view.restoring else []
            return {server for chain in chains for server in chain.servers}

        def has_live_shards() -> bool:
            return bool(holders() & self._server_calls.reachable().keys())

        def is_replaced() -> bool:
            may_return = holders() & {member.id for member in view.servers if member.state == LIVE}
            newcomers = self._server_calls.reachable().keys() & servers.eligible()
            return not may_return and len(newcomers) >= (1 if view.restoring else servers.first_servers)

        if not holders():  # Refuse a bad path at once, and do not keep clients waiting for nothing.
            if (folder := await asyncio.to_thread(self._locate, path)) is None:
                log.info("there is no checkpoint in %s yet, so the cluster starts empty", self.roots[0])
                return
            await asyncio.to_thread(manifest.read_complete, folder)
        await self._state.until(lambda: has_live_shards() or is_replaced())
        async with self._turn:
            if has_live_shards():
                log.info("--restore is not needed, as servers still hold the tables")
            elif folder := await asyncio.to_thread(self._locate, path):
                await self._restore(folder)
            else:
                log.error("the tables are lost, and there is no checkpoint in %s", self.roots[0])


async def _tidy(chore: Callable[..., None], *arguments: object) -> None:
    """Files that cannot be removed are no reason to fail a save."""
    try:
        await asyncio.to_thread(chore, *arguments)
    except Error as error:
        log.warning("%s", error)
