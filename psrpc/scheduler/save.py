"""One save: have every table's shards written, then write the manifest."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Iterable

from psrpc.checkpoint import manifest
from psrpc.checkpoint.folder import Folder
from psrpc.errors import DataLostError, DeadlineError, Error, InvalidArgumentError, UnavailableError
from psrpc.protocol.wire import clocks
from psrpc.protocol.wire.clocks import Clock
from psrpc.protocol.wire.shard_map import head_routes, last_holders
from psrpc.protocol.wire.shards import Shards, every_shard, from_bitmap, to_bitmap
from psrpc.scheduler.server_calls import ServerCalls, share_out
from psrpc.scheduler.state import State
from psrpc.v1 import checkpoint_pb2 as pb
from psrpc.v1 import common_pb2

TABLES_AT_ONCE = 2
RETRY_S = 0.1


def lost_shards(view: common_pb2.View) -> Shards:
    return every_shard(view.shards) & ~sum(head_routes(view).values())


def set_ceilings(state: State, ceilings: dict[int, Clock]) -> None:
    state.cluster.set_ceilings(ceilings)
    state.publish()


class Save:
    def __init__(self, state: State, server_calls: ServerCalls, folder: Folder, patience_s: float) -> None:
        """`patience_s` is how long shards may go without a head that answers."""
        self._state, self._server_calls, self._folder, self._patience_s = (
            state,
            server_calls,
            folder,
            patience_s,
        )
        self._parts_folder = manifest.new_parts_folder()
        self._calls = itertools.count()
        self._tables = {table.id: pb.SavedTable(spec=table.spec) for table in state.view.tables}

    async def run(self) -> None:
        sync, plain, trained = list[int](), list[int](), list[int]()
        for table_id, table in self._tables.items():
            spec = table.spec
            stage = sync if spec.consistency == "sync" else trained if spec.HasField("optimizer") else plain
            stage.append(table_id)
        # Plain tables go first, so that a record of progress kept in one is never ahead of the weights.
        await self._save_tables(plain)
        if sync:
            try:
                await self._cut(sync)
                await self._save_tables(sync)
            finally:
                set_ceilings(self._state, {})
        await self._save_tables(trained)
        saved = pb.Manifest(tables=[table for id_, table in self._tables.items() if self._exists(id_)])
        if self._tables and not saved.tables:
            raise Error("every table was dropped meanwhile")
        saved.saved_at.GetCurrentTime()
        await asyncio.to_thread(self._commit, saved)

    async def _cut(self, table_ids: list[int]) -> None:
        """Stop rounds from closing, then let every shard catch up with the one that is furthest on."""
        ceilings = dict.fromkeys(table_ids, clocks.START)
        set_ceilings(self._state, ceilings)

        async def ask(head: common_pb2.Member, _: Shards) -> Shards:
            request = pb.GetRoundsRequest(version=self._state.view.version)
            response = await self._server_calls.ask(head, "GetRounds", request)
            for table_id, clock in response.rounds.items():
                ceilings[table_id] = max(ceilings[table_id], clocks.from_proto(clock))
            return from_bitmap(response.shards)

        await self._cover_shards(ask)
        set_ceilings(self._state, ceilings)

    async def _save_tables(self, table_ids: Iterable[int]) -> None:
        await share_out(table_ids, range(TABLES_AT_ONCE), lambda _, table_id: self._save_table(table_id))

    async def _save_table(self, table_id: int) -> None:
        saved = self._tables[table_id]

        async def ask(head: common_pb2.Member, shards: Shards) -> Shards:
            request = pb.SavePartsRequest(
                version=self._state.view.version,
                table=table_id,
                shards=to_bitmap(shards),
                path=self._folder.url,
                prefix=f"{self._parts_folder}/{next(self._calls)}",
            )
            response = await self._server_calls.ask(head, "SaveParts", request)
            saved.parts.extend(response.parts)
            if response.shards and saved.spec.HasField("optimizer"):
                saved.lr = response.lr
            return from_bitmap(response.shards)

        try:
            await self._cover_shards(ask)
        except InvalidArgumentError:
            if self._exists(table_id):
                raise

    async def _cover_shards(self, ask: Callable[[common_pb2.Member, Shards], Awaitable[Shards]]) -> None:
        """Call `ask` on heads, following moves and failovers, until it has returned every shard."""
        view = self._state.view
        left, give_up_s, trouble = every_shard(view.shards), time.monotonic() + self._patience_s, ""

        async def try_head(_: int, route: tuple[common_pb2.Member, Shards]) -> None:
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
            if time.monotonic() > give_up_s:
                raise DeadlineError(  # A caller would try again for ever after UnavailableError.
                    f"{last_holders(view, left)} could not be reached for {self._patience_s:g} s{trouble}; "
                    "see `psrpc status`"
                )
            reachable, heads = self._server_calls.reachable(), head_routes(view)
            routes = [(reachable[h], heads[h] & left) for h in heads if h in reachable and heads[h] & left]
            await share_out(routes, range(len(routes)), try_head)
            if left == before:
                await asyncio.sleep(RETRY_S)
            else:
                give_up_s = time.monotonic() + self._patience_s

    def _exists(self, table_id: int) -> bool:
        return any(table.id == table_id for table in self._state.view.tables)

    def _commit(self, saved: pb.Manifest) -> None:
        if fault := manifest.find_fault(self._folder, saved):
            raise Error(
                f"the scheduler cannot see what the servers wrote ({fault}); --checkpoint-dir must be a URL, "
                "or storage that all of them share at the same path"
            )
        manifest.write(self._folder, saved)
