"""The checkpoint folder as saves see it: what each may build on, and what to clear away before and after."""

import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from psrpc.checkpoint import catalog, cleanup, manifest
from psrpc.checkpoint.catalog import UNREADABLE, Catalog, Entry
from psrpc.checkpoint.folder import Folder
from psrpc.errors import Error, InvalidArgumentError, PermissionDeniedError, ResourceExhaustedError
from psrpc.protocol.cluster.saving import Save, Wanted
from psrpc.protocol.cluster.shell import SchedulerShell
from psrpc.protocol.cluster.tips import Tips, to_extend
from psrpc.v1 import checkpoint_pb2 as pb

log = logging.getLogger(__name__)


class Archive:
    """For one save at a time."""

    def __init__(self, shell: SchedulerShell, directory: Folder) -> None:
        self._shell, self._view, self._directory = shell, shell.cluster.view, directory
        self._catalog = Catalog(directory)
        self._tips: Tips = {}

    def remember(self, tips: Tips) -> None:
        live, renewed = {table.id for table in self._view.tables}, {ids[0] for ids in tips}
        self._tips = {
            ids: tip for ids, tip in self._tips.items() if ids[0] in live and ids[0] not in renewed
        } | tips

    async def save(self, name: str, patience_s: float, wanted: Wanted, keep: int) -> str:
        """`keep` is how many automatic checkpoints an automatic one leaves."""
        shell, directory, started_s = self._shell, self._directory, self._shell.now_s()
        keep = keep if catalog.is_automatic(name) else sys.maxsize
        folder = await shell.blocking(Folder.within, [directory.url], directory.child(name).url)
        self._catalog.note_change(name)
        if is_known := await self._tidy(self._catalog.scan):
            await self._tidy(cleanup.prune, self._catalog, keep)  # What a crash left may be filling the disk.
        await self._tidy(cleanup.sweep, folder)
        tips = self._tips_of(wanted.tables) if wanted.incremental and is_known else {}
        parents = await shell.blocking(self._find_parents, tips) if tips else {}
        save = Save(shell, folder, patience_s, wanted, parents)
        save.before_commit = lambda saved: self._before_commit(folder, saved, is_known)
        try:
            if not self._view.tables and wanted.tables is None:
                await self._check_empty_save(folder)
            elif wanted.tables == () and await shell.blocking(_has_tables, folder):
                raise InvalidArgumentError(
                    "`tables` is empty, and that name holds some; choose tables, or another name"
                )
            await save.run()
        except Error as error:
            # A write of the manifest that went unanswered may yet land, and would need its parts.
            if not save.is_committing or isinstance(error, ResourceExhaustedError | PermissionDeniedError):
                await self._tidy(cleanup.sweep, folder)
            raise type(error)(f"checkpoint {folder.url} was not saved: {error}") from None
        finally:
            self._catalog.note_change(name)
        self.remember(save.tips)
        log.info("saved checkpoint %s in %.1f s", folder.url, shell.now_s() - started_s)
        await self._tidy(cleanup.sweep, folder)
        await self._tidy(lambda: cleanup.prune(self._catalog.scan(), keep, name))
        return folder.url

    def _find_parents(self, tips: Tips) -> Tips:
        """A save must not build on a checkpoint that has been removed, or that lies in another folder."""
        is_intact, wanted, found = self._catalog.intact(), {tip.id for tip in tips.values()}, {}
        for entry in self._catalog.entries:
            if entry.id in wanted and is_intact(entry):
                with suppress(Error):
                    if (saved := entry.read()).id == entry.id and not manifest.find_fault(
                        entry.folder, saved
                    ):
                        found[entry.id] = entry
        tips = {
            ids: replace(tip, name=found[tip.id].folder.name) for ids, tip in tips.items() if tip.id in found
        }
        needed = self._catalog.needed_by(found.values()).union(found)
        return to_extend(tips, [entry for entry in self._catalog.entries if entry.id in needed])

    def _tips_of(self, names: tuple[str, ...] | None) -> Tips:
        chosen = {t.id for t in self._view.tables if names is None or t.spec.name in names}
        return {ids: tip for ids, tip in self._tips.items() if chosen.intersection(ids)}

    def _before_commit(self, folder: Folder, saved: pb.Manifest, is_known: bool) -> None:
        """Followers and `latest` go by the time, so it must rise even if the clock has been set back."""
        self._retire(folder, saved, is_known)
        last = max((entry.saved_at for entry in self._catalog.entries if not entry.problem), default=0)
        saved.saved_at.FromMicroseconds(max(saved.saved_at.ToMicroseconds(), round(last * 1e6) + 2))

    def _retire(self, folder: Folder, saved: pb.Manifest, is_known: bool) -> None:
        """Keep the checkpoint that is about to be replaced, if any other may build on it."""
        entries = [*self._catalog.entries, Entry.of(folder, saved)]
        parents = {parent for entry in entries for parent, _ in entry.parents}
        if parents or not is_known:
            with suppress(*UNREADABLE):
                if (old := manifest.read(folder)).id in parents or (old.id and not is_known):
                    manifest.retire(folder, old)

    async def _check_empty_save(self, folder: Folder) -> None:
        """A client of the first release repeats its call to a scheduler that has restarted with nothing."""
        is_stray = not self._shell.cluster.clients.client_count
        rivals = [folder, await self._shell.blocking(catalog.latest, self._directory) if is_stray else None]
        if (is_stray and not self._view.epoch) or await self._shell.blocking(any, map(_has_tables, rivals)):
            raise InvalidArgumentError(
                "the cluster has no tables, and an empty checkpoint must not take the place of a good one; "
                "if its scheduler has restarted, restore a checkpoint"
            )

    async def _tidy(self, chore: Callable[..., object], *arguments: object) -> bool:
        """Files that cannot be removed are no reason to fail a save."""
        try:
            await self._shell.blocking(chore, *arguments)
        except Error as error:
            log.warning("%s", error)
            return False
        return True


def _has_tables(folder: Folder | None) -> bool:
    try:
        return bool(folder and manifest.read(folder).tables)
    except UNREADABLE:
        return False
