"""A head's part in loading a chain of checkpoints: read the parts of its own shards, and order their rows.

A table that is being restored is emptied first, and nobody reads it meanwhile. A follower's table is changed in
place while it is read: the keys that have gone are removed, and then each other key gets its new value in one step.
"""

from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from psrpc.checkpoint.chain import inherits_all
from psrpc.checkpoint.folder import Folder
from psrpc.checkpoint.merge import Block, Merge
from psrpc.checkpoint.parts import KEYS
from psrpc.errors import InvalidArgumentError, UnavailableError
from psrpc.kernels.hashing import shards_of
from psrpc.limits import MAX_SHARDS
from psrpc.protocol.server import pieces
from psrpc.protocol.server.node import Node
from psrpc.protocol.server.replica import Entry
from psrpc.protocol.server.saving import SLICE_KEYS, WAIT_S, groups_of, table_of
from psrpc.protocol.server.table_replica import TableReplica
from psrpc.protocol.shell import Shell
from psrpc.protocol.wire import clocks
from psrpc.protocol.wire.capacity import MEASURES, both_sizes
from psrpc.protocol.wire.columns import Columns
from psrpc.protocol.wire.operation import DELETE, NO_KEYS, RESET, SET_LR, Array, Operation
from psrpc.protocol.wire.shards import Shards, from_bitmap, to_bitmap, to_flags
from psrpc.spec import TableSpec
from psrpc.store.layout import record_dtype
from psrpc.v1 import checkpoint_pb2 as pb
from psrpc.v1 import server_pb2

PIECE_BYTES, SERVING_PIECE_BYTES = 2**20, 2**16
SERVING_REST_S = 0.001
"""After each piece, while a follower is being read. So few pulls meet a piece, and fewer meet the reading of a part."""
PIECES_IN_FLIGHT = 4
GROUP_KEYS = 8 * SLICE_KEYS
_T = TypeVar("_T")


class ShardLoad:
    """One LoadShards call. It stops if one of its shards moves, or if a later call takes it."""

    def __init__(
        self,
        node: Node,
        shell: Shell,
        wake: Callable[[], None],
        folders: Sequence[Folder],
        request: pb.LoadShardsRequest,
    ) -> None:
        """`folders` are those of the links. `wake` must soon tick the node, and have `until` look again."""
        self._node, self._shell, self._wake = node, shell, wake
        self._folders, self._request = folders, request
        self._targets = [(table.id, TableSpec.from_proto(table.spec)) for table in request.tables]
        self._shards, self._count = from_bitmap(request.shards), node.view.shards
        _check(request, self._count)
        self._call = clocks.from_proto(request.call)
        first = request.tables[0]
        self._is_serving = bool(node.view.following and first.id and not first.restoring)
        self._piece_bytes = SERVING_PIECE_BYTES if self._is_serving else PIECE_BYTES
        self._tables: list[TableReplica] = []
        self._needed = np.zeros((self._count, len(MEASURES)), np.int64)
        self._in_flight, self._pulls = 0, node.replica.pulls

    async def run(self) -> pb.LoadShardsResponse:
        if self._request.check_only and not self._is_serving:
            async for _ in self._each(map(self._count_rows, self._merge())):
                pass
        elif self._claim():
            await (self._update() if self._is_serving else self._restore())
        whole, resident = (
            {at: n for at, n in enumerate(sizes) if n > 0} for sizes in self._needed.T.tolist()
        )
        return pb.LoadShardsResponse(
            shards=to_bitmap(self._shards), needed_bytes=whole, resident_bytes=resident
        )

    def _claim(self) -> Shards:
        node = self._node
        if node.epoch > self._request.version:  # Another head may have run a later call meanwhile.
            raise UnavailableError("the shards have moved")
        self._tables = [table_of(node, table_id) for table_id, _ in self._targets]
        if [table.spec for table in self._tables] != [spec for _, spec in self._targets]:
            raise InvalidArgumentError("a load must give its tables' own definitions")
        self._check_restoring()
        changes = self._tables[0].changes
        changes.claim(self._shards & node.duties.headed & ~node.duties.paused, self._call)
        self._shards &= changes.at(self._call)
        return self._shards

    def _check_restoring(self) -> None:
        for table in self._request.tables:
            since = table_of(self._node, table.id).restoring
            if since != table.restoring or not (since or self._is_serving):
                raise UnavailableError("that restore has ended")

    async def _rest(self) -> None:
        """Let requests be served, and then make sure that this call may go on."""
        pulls, self._pulls = self._pulls, self._node.replica.pulls
        await self._shell.sleep(SERVING_REST_S if self._is_serving and pulls != self._pulls else 0)
        self._check_restoring()
        duties = self._node.duties
        if self._shards & ~(duties.headed & ~duties.paused & self._tables[0].changes.at(self._call)):
            raise UnavailableError("shards moved to another server while they were being loaded")

    async def _restore(self) -> None:
        if self._request.links:
            for (table_id, spec), table, saved in zip(
                self._targets, self._tables, self._request.links[0].tables, strict=True
            ):
                for group in groups_of(table.sizes(), self._shards, GROUP_KEYS):
                    await self._order(Columns.of([Operation(table_id, RESET)]), group)
                if spec.optimizer and saved.HasField("lr"):
                    (rate := Operation(table_id, SET_LR)).detail = server_pb2.Operation(lr=saved.lr)
                    await self._order(Columns.of([rate]), self._shards)
            await self._load()
        for table in () if self._node.view.following else self._tables:
            for group in groups_of(table.sizes(), self._shards, GROUP_KEYS):
                await self._rest()
                table.restart_changes(group, self._call)

    async def _update(self) -> None:
        """A check leaves its survey for the load, which need not read the parts a third time."""
        links = hash(tuple(link.SerializeToString(deterministic=True) for link in self._request.links))
        subject, surveys = (links, self._node.epoch), self._tables[0].surveys
        known, gone = surveys.get(self._shards, (None, NO_KEYS))
        for shards in [shards for shards in surveys if shards & self._shards]:
            del surveys[shards]
        if known != subject or self._request.check_only:
            gone = await self._survey()
        if self._request.check_only:
            surveys[self._shards] = subject, gone
            return
        for keys in pieces.slices(gone, self._piece_bytes // len(self._tables)):
            await self._order(
                Columns.of([Operation(at, DELETE, keys) for at, _ in self._targets]), self._shards
            )
        await self._load()

    async def _survey(self) -> Array:
        """Read the chain, and find the keys that must go."""
        merge, gone = self._merge(), [NO_KEYS]
        # If some shard was written whole, a key has also gone if no link names it.
        if sweeps := not all(map(inherits_all, links := self._request.links)):
            await self._take_unmarked()
        # Under a memory limit, the rows that are to stay as they are count too.
        is_limited = any(member.max_memory_bytes for member in self._node.view.servers)
        counts = is_limited and self._request.check_only and bool(links[-1].tables[0].parent.shards)
        async for block in self._each(map(self._count_rows, merge)):
            gone.append(block.removed)
            if counts:
                await self._discount(block.keys)
            if sweeps:
                for keys in pieces.slices(block.keys, 4 * self._piece_bytes // len(self._tables)):
                    await self._rest()
                    for table in self._tables:
                        table.store.mark(keys)
        unmarked = await self._take_unmarked() if sweeps else []
        found = await self._shell.blocking(
            lambda: np.unique(np.concatenate([*gone, *(keys[~merge.inherited(keys)] for keys in unmarked)]))
        )
        if counts:
            await self._discount(found)
            for table in self._tables:
                self._needed += np.outer(
                    table.store.sizes * table.flags(self._shards), both_sizes(table.spec, 1)
                )
        await self._rest()
        return found

    async def _discount(self, keys: Array) -> None:
        """Subtract the stored rows of these keys from the memory needed, since the load replaces or removes them."""
        for some in pieces.slices(keys, self._piece_bytes // len(self._tables)):
            await self._rest()
            for store in (table.store for table in self._tables):
                np.subtract.at(
                    self._needed, shards_of(some[store.stored(some)], self._count), both_sizes(store.spec, 1)
                )

    async def _take_unmarked(self) -> list[Array]:
        found = []
        for table in self._tables:
            for group in groups_of(table.sizes(), self._shards, SLICE_KEYS):
                await self._rest()
                found.append(table.store.take_marks(table.flags(group), is_marked=False))
        return found

    def _count_rows(self, block: Block) -> Block:
        kinds = [
            (columns, both_sizes(spec, 1))
            for columns, (_, spec) in zip(block.rows, self._targets, strict=True)
        ]
        if block.candidates and (spec := self._targets[0][1]).admit_after > 1:
            kinds.append((block.candidates, both_sizes(spec, 0, 1)))
        for columns, size in kinds:
            self._needed += np.outer(
                np.bincount(shards_of(columns[KEYS], self._count), minlength=self._count), size
            )
        return block

    async def _load(self) -> None:
        by_block = (pieces.loads(block, self._targets, self._piece_bytes) for block in self._merge())
        async for loads in self._each(by_block):
            for columns in loads:
                await self._order(columns, self._shards)
        await self._await_commits(0)

    def _merge(self) -> Merge:
        if not self._request.links:
            raise InvalidArgumentError("only a table that is being restored can be loaded with no link")
        return Merge(self._request.links, self._folders, to_flags(self._shards, self._count))

    async def _each(self, items: Iterable[_T]) -> AsyncIterator[_T]:
        """Make each item in another thread, so that requests are served meanwhile."""
        making = iter(items)
        while (item := await self._shell.blocking(next, making, None)) is not None:
            yield item

    async def _order(self, columns: Columns, shards: Shards) -> None:
        if not (stores := self._node.replica.stores).is_ready(columns):
            await self._shell.until(lambda: stores.is_ready(columns))
        await self._await_commits(PIECES_IN_FLIGHT - 1)
        entry = Entry(shards, columns)
        self._node.order_load(entry, self._shell.now_s())
        if entry.stamp:
            entry.on_commit = self._committed
            self._in_flight += 1
            self._wake()

    def _committed(self) -> None:
        self._in_flight -= 1
        self._wake()

    async def _await_commits(self, most: int) -> None:
        if self._in_flight > most and not await self._shell.until(lambda: self._in_flight <= most, WAIT_S):
            raise UnavailableError(f"a replica took no rows for {WAIT_S:g} s")
        await self._rest()


def _check(request: pb.LoadShardsRequest, shard_count: int) -> None:
    """Refuse what no correct scheduler sends."""
    if not request.tables or from_bitmap(request.shards) >> shard_count:
        raise InvalidArgumentError(
            f"a load must name one or more tables, and some of the {shard_count} shards"
        )
    for link in request.links:
        aged = max((shard + 1 for table in link.tables for shard in table.parent.aged_ns), default=0)
        if len(link.tables) != len(request.tables) or not aged <= link.shards <= MAX_SHARDS:
            raise InvalidArgumentError("each link must have the load's tables, and its own number of shards")
    for table, saved in zip(request.tables, request.links[0].tables if request.links else (), strict=False):
        columns, target = (record_dtype(TableSpec.from_proto(each.spec)) for each in (saved, table))
        if not set(target.descr) <= set(columns.descr):
            raise InvalidArgumentError(f"the links lack columns of table {table.spec.name!r}")
