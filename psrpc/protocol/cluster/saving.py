"""One save: have every table's shards written, then write the manifest."""

import itertools
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from psrpc.checkpoint import manifest
from psrpc.checkpoint.folder import Folder
from psrpc.errors import Error, InvalidArgumentError
from psrpc.protocol.cluster.heads import UNITS_AT_ONCE, Ask, cover
from psrpc.protocol.cluster.shell import SchedulerShell, new_call
from psrpc.protocol.cluster.tips import Tip, Tips
from psrpc.protocol.shell import share_out
from psrpc.protocol.wire import clocks
from psrpc.protocol.wire.clocks import Clock
from psrpc.protocol.wire.shards import Shards, every_shard, from_bitmap, to_bitmap
from psrpc.spec import units
from psrpc.v1 import checkpoint_pb2 as pb
from psrpc.v1 import common_pb2

ATTEMPTS = 3
Unit = list[common_pb2.Table]
"""Tables whose rows are saved at the same instants: one table, or a ragged table's lengths and segments."""


class Wanted(NamedTuple):
    """What a save is to hold."""

    incremental: bool = False
    tables: tuple[str, ...] | None = None
    files: Mapping[str, bytes] = {}


EVERYTHING = Wanted()


class _OutdatedError(Error):
    """What a stage has written does not fit together, and the stage may begin again."""


def _stage_of(unit: Unit) -> int:
    """Plain tables go first, so that a record of progress kept in one is never ahead of the weights."""
    if any(table.spec.consistency == "sync" for table in unit):
        return 1
    return 2 if any(table.spec.HasField("optimizer") for table in unit) else 0


def _add(saved: pb.SavedTable, written: pb.SavedTable | pb.SavePartsResponse, parent: Tip | None) -> None:
    saved.parts.extend(written.parts)
    if saved.spec.HasField("optimizer"):
        saved.lr = written.lr
    if parent and written.parent.shards:
        inherited = from_bitmap(saved.parent.shards) | from_bitmap(written.parent.shards)
        saved.parent.MergeFrom(written.parent)
        saved.parent.id, saved.parent.name, saved.parent.shards = parent.id, parent.name, to_bitmap(inherited)


class Save:
    def __init__(
        self,
        shell: SchedulerShell,
        folder: Folder,
        patience_s: float,
        wanted: Wanted = EVERYTHING,
        parents: Tips | None = None,
    ) -> None:
        """`patience_s` is as for `cover`. A unit that has an entry in `parents` builds on that."""
        self._shell, self._folder, self._patience_s = shell, folder, patience_s
        self._wanted, self._parents = wanted, parents or {}
        self.before_commit: Callable[[pb.Manifest], None] = lambda _: None
        self.is_committing = False
        self.tips: Tips = {}
        """What later saves can build on, once this one has succeeded."""
        self._view = shell.cluster.view
        self._id = manifest.new_id()
        self._calls = itertools.count()
        self._saved: dict[int, pb.SavedTable] = {}

    async def run(self) -> None:
        stages: list[set[int]] = [set(), set(), set()]
        for unit in units(self._view.tables, self._wanted.tables, "the cluster"):
            stages[_stage_of(unit)].add(unit[0].id)
        # First, since NFS would remember a folder that the scheduler once failed to find.
        await self._shell.blocking(self._folder.child(manifest.parts_folder(self._id)).make)
        for stage in filter(None, stages):
            for attempt in range(1, ATTEMPTS + 1):
                try:
                    await self._save_stage(stage)
                    break
                except _OutdatedError as error:
                    if attempt == ATTEMPTS:
                        raise Error(f"{error}, {ATTEMPTS} times; try again") from None
        tables = [self._saved[table.id] for table in self._view.tables if table.id in self._saved]
        is_partial = self._wanted.tables is not None
        if is_partial and len(tables) < len(self._saved):
            raise Error("one of its tables was dropped meanwhile")
        if any(stages) and not tables:
            raise Error("every table was dropped meanwhile")
        saved = pb.Manifest(id=self._id, shards=self._view.shards, partial=is_partial, tables=tables)
        await self._shell.blocking(self._commit, saved)

    async def _save_stage(self, firsts: set[int]) -> None:
        def find_units() -> list[Unit]:
            return [unit for unit in units(self._view.tables) if unit[0].id in firsts]

        found = find_units()
        for table in itertools.chain(*found):
            self._saved[table.id] = pb.SavedTable(spec=table.spec)
        try:
            await self._cut([t.id for t in itertools.chain(*found) if t.spec.consistency == "sync"])
            await share_out(self._shell, found, range(UNITS_AT_ONCE), lambda _, unit: self._save_unit(unit))
        finally:
            self._set_ceilings({})
        if any(table.id not in self._saved for table in itertools.chain(*find_units())):
            raise _OutdatedError("a ragged table was being created")

    async def _cut(self, table_ids: list[int]) -> None:
        """Stop rounds from closing, then let every shard catch up with the one that is furthest on.

        A ragged table's parts come to rest at the same push, since their clocks tick in one request.
        """
        if not (reached := dict.fromkeys(table_ids, clocks.START)):
            return
        self._set_ceilings(reached)

        async def ask(head: common_pb2.Member, _: Shards) -> Shards:
            request = pb.GetRoundsRequest(version=self._view.version)
            response = await self._shell.ask(head, "GetRounds", request)
            for table_id in reached.keys() & response.rounds.keys():
                reached[table_id] = max(reached[table_id], clocks.from_proto(response.rounds[table_id]))
            return from_bitmap(response.shards)

        await self._cover(every_shard(self._view.shards), ask)
        self._set_ceilings(reached)

    def _set_ceilings(self, ceilings: Mapping[int, Clock]) -> None:
        self._shell.cluster.set_ceilings(ceilings)
        self._shell.publish()

    async def _save_unit(self, unit: Unit) -> None:
        first, *others = ids = tuple(table.id for table in unit)
        parent, baselines, left_out = self._parents.get(ids), list[pb.Baseline](), 0

        async def ask(
            table_id: int, companions: list[int], head: common_pb2.Member, shards: Shards
        ) -> Shards:
            nonlocal left_out
            since = parent.baselines if parent else []
            request = pb.SavePartsRequest(
                version=self._view.version,
                table=table_id,
                companions=companions,
                shards=to_bitmap(shards),
                path=self._folder.url,
                prefix=f"{manifest.parts_folder(self._id)}/{next(self._calls)}",
                call=new_call(self._shell),
                since=[each for each in since if from_bitmap(each.shards) & shards],
            )
            response = await self._shell.ask(head, "SaveParts", request)
            if response.passed_ceiling:
                raise _OutdatedError("rounds went on while the scheduler was out of the servers' reach")
            if done := from_bitmap(response.shards):
                for each, written in [(table_id, response), *response.companions.items()]:
                    _add(self._saved[each], written, parent)
                baselines.append(pb.Baseline(shards=response.shards, call=request.call))
            if companions and not response.companions:  # A server of the first release knows none.
                left_out |= done
            return done

        try:
            await self._cover(every_shard(self._view.shards), partial(ask, first, others))
            for other in others:
                await self._cover(left_out, partial(ask, other, []))
            link = pb.Link(id=self._id, tables=[self._saved[each] for each in ids])
            self.tips[ids] = Tip.of([link], baselines, parent)
        except InvalidArgumentError:
            if (kept := len({table.id for table in self._view.tables}.intersection(ids))) == len(ids):
                raise
            if kept:
                raise _OutdatedError("a part of a ragged table was dropped") from None

    async def _cover(self, left: Shards, ask: Ask) -> None:
        await cover(self._shell, left, ask, self._patience_s)

    def _commit(self, saved: pb.Manifest) -> None:
        if fault := manifest.find_fault(self._folder, saved):
            raise Error(
                f"the scheduler cannot see what the servers wrote ({fault}); --checkpoint-dir must be a URL, "
                "or storage that all of them share at the same path"
            )
        for name, content in self._wanted.files.items():
            manifest.write_file(self._folder, saved, name, content)
        saved.saved_at.FromMicroseconds(round(self._shell.unix_time() * 1e6))
        self.before_commit(saved)
        self.is_committing = True
        manifest.write(self._folder, saved)
