"""One save: have every table's shards written, then write the manifest."""

import itertools
import math
import string
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import NamedTuple

from psrpc.checkpoint import manifest
from psrpc.checkpoint.folder import Folder
from psrpc.errors import DataLostError, DeadlineError, Error, InvalidArgumentError, UnavailableError
from psrpc.protocol.cluster.shell import SchedulerShell, reachable
from psrpc.protocol.shell import for_each, share_out
from psrpc.protocol.wire import clocks
from psrpc.protocol.wire.clocks import Clock
from psrpc.protocol.wire.files import Files
from psrpc.protocol.wire.shard_map import head_routes, last_holders
from psrpc.protocol.wire.shards import Shards, every_shard, from_bitmap, to_bitmap
from psrpc.spec import segment_name
from psrpc.v1 import checkpoint_pb2 as pb
from psrpc.v1 import common_pb2

ATTEMPTS = 3
UNITS_AT_ONCE = 2
RETRY_S = 0.1
MAX_MOVES = 20
"""How often shards may change heads under a save that gets none of them written."""
Unit = list[common_pb2.Table]
"""Tables whose rows are saved at the same instants: one table, or a ragged table's lengths and segments."""
Ask = Callable[[common_pb2.Member, Shards], Awaitable[Shards]]


class Wanted(NamedTuple):
    """What a save is to hold."""

    incremental: bool = False
    tables: tuple[str, ...] | None = None
    files: Files = {}  # noqa: RUF012


EVERYTHING = Wanted()


class _OutdatedError(Error):
    """What a stage has written does not fit together, and the stage may begin again."""


def lost_shards(view: common_pb2.View) -> Shards:
    return every_shard(view.shards) & ~sum(head_routes(view).values())


def units_of(view: common_pb2.View) -> dict[int, Unit]:
    """By the id of the first table."""
    ragged = {segment_name(table.spec.name, ""): table for table in view.tables if table.spec.max_length}
    units: dict[int, Unit] = {}
    for table in view.tables:
        units.setdefault(ragged.get(table.spec.name.rstrip(string.digits), table).id, []).append(table)
    return units


def _stage_of(unit: Unit) -> int:
    """Plain tables go first, so that a record of progress kept in one is never ahead of the weights."""
    if any(table.spec.consistency == "sync" for table in unit):
        return 1
    return 2 if any(table.spec.HasField("optimizer") for table in unit) else 0


class Save:
    def __init__(self, shell: SchedulerShell, folder: Folder, patience_s: float) -> None:
        """`patience_s` is how long shards may go without a head that answers."""
        self._shell, self._folder, self._patience_s = shell, folder, patience_s
        self.is_committing = False
        self._view = shell.cluster.view
        self._parts_folder = manifest.new_parts_folder()
        self._calls = itertools.count()
        self._saved: dict[int, pb.SavedTable] = {}

    async def run(self) -> None:
        # First, since NFS would remember a folder that the scheduler once failed to find.
        await self._shell.blocking(self._folder.child(self._parts_folder).make)
        stages: list[set[int]] = [set(), set(), set()]
        for first, unit in units_of(self._view).items():
            stages[_stage_of(unit)].add(first)
        for stage in filter(None, stages):
            for attempt in range(1, ATTEMPTS + 1):
                try:
                    await self._save_stage(stage)
                    break
                except _OutdatedError as error:
                    if attempt == ATTEMPTS:
                        raise Error(f"{error}, {ATTEMPTS} times; try again") from None
        saved = pb.Manifest(tables=[self._saved[t.id] for t in self._view.tables if t.id in self._saved])
        if any(stages) and not saved.tables:
            raise Error("every table was dropped meanwhile")
        saved.saved_at.FromMicroseconds(round(self._shell.unix_time() * 1e6))
        await self._shell.blocking(self._commit, saved)

    async def _save_stage(self, firsts: set[int]) -> None:
        def find_units() -> list[Unit]:
            return [unit for first, unit in units_of(self._view).items() if first in firsts]

        units = find_units()
        for table in itertools.chain(*units):
            self._saved[table.id] = pb.SavedTable(spec=table.spec)
        try:
            await self._cut([t.id for t in itertools.chain(*units) if t.spec.consistency == "sync"])
            await share_out(self._shell, units, range(UNITS_AT_ONCE), lambda _, unit: self._save_unit(unit))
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
        first, *others = ids = [table.id for table in unit]
        left_out = 0

        async def ask(
            table_id: int, companions: list[int], head: common_pb2.Member, shards: Shards
        ) -> Shards:
            nonlocal left_out
            request = pb.SavePartsRequest(
                version=self._view.version,
                table=table_id,
                companions=companions,
                shards=to_bitmap(shards),
                path=self._folder.url,
                prefix=f"{self._parts_folder}/{next(self._calls)}",
            )
            response = await self._shell.ask(head, "SaveParts", request)
            if response.passed_ceiling:
                raise _OutdatedError("rounds went on while the scheduler was out of the servers' reach")
            if done := from_bitmap(response.shards):
                for each, written in [(table_id, response), *response.companions.items()]:
                    self._saved[each].parts.extend(written.parts)
                    if self._saved[each].spec.HasField("optimizer"):
                        self._saved[each].lr = written.lr
            if companions and not response.companions:  # A server of the first release knows none.
                left_out |= done
            return done

        try:
            await self._cover(every_shard(self._view.shards), partial(ask, first, others))
            for other in others:
                await self._cover(left_out, partial(ask, other, []))
        except InvalidArgumentError:
            if (kept := len({table.id for table in self._view.tables}.intersection(ids))) == len(ids):
                raise
            if kept:
                raise _OutdatedError("a part of a ragged table was dropped") from None

    async def _cover(self, left: Shards, ask: Ask) -> None:
        """Call `ask` on heads, following moves and failovers, until it has returned all of these shards."""
        shell, view = self._shell, self._view
        give_up_s, moves, trouble = math.inf, 0, ""

        async def try_head(route: tuple[common_pb2.Member, Shards]) -> None:
            nonlocal left, trouble
            try:
                done = await ask(*route)
                left &= ~done
            except UnavailableError as error:
                trouble = f" ({error})"

        while before := left:
            if lost := left & lost_shards(view):
                raise DataLostError(
                    f"{last_holders(view, lost)} has gone, and with it the last copy of some shards; "
                    "restore a checkpoint or drop every table"
                )
            if shell.now_s() > give_up_s:
                raise DeadlineError(  # A caller would try again for ever after UnavailableError.
                    f"{last_holders(view, left)} could not be reached for {self._patience_s:g} s{trouble}; "
                    "see `psrpc status`"
                )
            live, heads = reachable(shell.cluster), head_routes(view)
            routes = [
                (live[head], heads[head] & left) for head in heads if head in live and heads[head] & left
            ]
            await for_each(shell, routes, try_head)
            if left != before:
                give_up_s, moves = math.inf, 0
                continue
            # A head may have written for long before it lost its shards. Their next head gets time of its own.
            has_moved = any(left & shards & ~heads.get(head, 0) for head, shards in head_routes(view).items())
            if give_up_s == math.inf or (has_moved and (moves := moves + 1) < MAX_MOVES):
                give_up_s = shell.now_s() + self._patience_s
            await shell.sleep(RETRY_S)

    def _commit(self, saved: pb.Manifest) -> None:
        if fault := manifest.find_fault(self._folder, saved):
            raise Error(
                f"the scheduler cannot see what the servers wrote ({fault}); --checkpoint-dir must be a URL, "
                "or storage that all of them share at the same path"
            )
        self.is_committing = True
        manifest.write(self._folder, saved)
