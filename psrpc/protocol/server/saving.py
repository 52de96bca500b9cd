"""A head's part in a save: report its rounds, and write the rows of its shards."""

from collections.abc import Iterator

import numpy as np

from psrpc.checkpoint import parts
from psrpc.checkpoint.folder import Folder
from psrpc.errors import DeadlineError, UnavailableError
from psrpc.protocol.server.node import Node
from psrpc.protocol.server.table_replica import TableReplica
from psrpc.protocol.shell import Shell
from psrpc.protocol.wire import clocks
from psrpc.protocol.wire.operation import NO_KEYS, Array
from psrpc.protocol.wire.refusals import dropped_error
from psrpc.protocol.wire.shards import Shards, from_bitmap, to_bitmap
from psrpc.store.table import TableStore
from psrpc.v1 import checkpoint_pb2 as pb

PART_BYTES = 2**23
"""safetensors holds the GIL while it copies a part, so larger ones would delay requests."""
CALL_BYTES = 2**28
"""A call stops at the first shard's end past this, which bounds what a move or failover wastes."""
SLICE_BYTES = 2**20
SLICE_KEYS = 2**14
"""Requests are served between slices."""
WAIT_S = 20.0
"""For a view or a round. Well below a client's timeout, as workers wait meanwhile."""


def report_rounds(node: Node, now_s: float) -> pb.GetRoundsResponse:
    node.heed_ceilings(True, now_s)  # The scheduler is back, even if no heartbeat has shown that yet.
    headed = node.duties.headed
    response = pb.GetRoundsResponse(shards=to_bitmap(headed))
    for table_id in node.ceilings:
        known = node.replica.tables[table_id].clocks
        reached = max([known.closed.highest(headed), *(clock for _, clock in known.closable(headed))])
        response.rounds[table_id].CopyFrom(clocks.to_proto(reached))
    return response


class ShardSave:
    """One SaveParts call. Each key is read at one instant from all of its tables, and from their candidates."""

    def __init__(self, node: Node, shell: Shell, folder: Folder, request: pb.SavePartsRequest) -> None:
        self._node, self._shell, self._folder, self._request = node, shell, folder, request
        self._tables = {table_id: self._table(table_id) for table_id in (request.table, *request.companions)}
        self._buffers = [
            _Buffer(table_id, store, store is not table.store)
            for table_id, table in self._tables.items()
            for store in table.stores()
        ]
        self._saved = {table_id: pb.SavedTable() for table_id in self._tables}
        self._files = self._nbytes = 0

    async def run(self) -> pb.SavePartsResponse:
        shards = await self._await_ceilings(from_bitmap(self._request.shards))
        if not shards or self._has_passed_ceiling(shards):
            return pb.SavePartsResponse(passed_ceiling=bool(shards))
        for table_id, table in self._tables.items():
            self._saved[table_id].lr = table.store.rates[shards.bit_length() - 1]
        for group in list(self._groups(shards)):
            if self._nbytes >= CALL_BYTES or group & ~self._node.duties.headed:
                shards &= ~group
            elif not await self._save_group(group):
                return pb.SavePartsResponse(passed_ceiling=True)
        for buffer in self._buffers:
            await self._flush(buffer)
        first = self._saved.pop(self._request.table)
        return pb.SavePartsResponse(
            shards=to_bitmap(shards), parts=first.parts, lr=first.lr, companions=self._saved
        )

    def _groups(self, shards: Shards) -> Iterator[Shards]:
        """The shards that have keys, a slice's worth at a time, since a table may have thousands of small ones."""
        sizes = sum(buffer.store.sizes for buffer in self._buffers) * self._tables[self._request.table].flags(
            shards
        )
        enough = min(SLICE_KEYS, SLICE_BYTES // max(buffer.entry_bytes for buffer in self._buffers))
        group = keys = 0
        for shard in np.flatnonzero(sizes).tolist():
            group |= 1 << shard
            if (keys := keys + sizes[shard]) >= enough:
                yield group
                group = keys = 0
        if group:
            yield group

    async def _save_group(self, shards: Shards) -> bool:
        """False if a round closed that must not be in the checkpoint."""
        chosen = self._tables[self._request.table].flags(shards)
        keys = np.concatenate(
            [NO_KEYS, *(run for b in self._buffers for run in b.store.key_runs(chosen, SLICE_KEYS))]
        )
        if len(self._buffers) > 1:
            keys = np.unique(keys)
        while len(keys):
            self._check_head(shards)
            if self._has_passed_ceiling(shards):
                return False
            keys = keys[self._read_slice(keys[:SLICE_KEYS]) :]
            for buffer in self._buffers:
                if buffer.nbytes + SLICE_BYTES > PART_BYTES:
                    await self._flush(buffer)
            await self._shell.sleep(0)
        return True

    def _check_head(self, shards: Shards) -> None:
        """A head has every row of its shards. Once it is not the head, it may have dropped them."""
        if shards & ~self._node.duties.headed:
            raise UnavailableError("shards moved to another server while they were being saved")
        for table_id in self._tables:
            self._table(table_id)

    def _read_slice(self, keys: Array) -> int:
        """Copy the records of the first keys, and return how many keys that was."""
        stored = [buffer.store.stored(keys) for buffer in self._buffers]
        ends = np.cumsum(sum(flags * b.entry_bytes for flags, b in zip(stored, self._buffers, strict=True)))
        count = max(int(np.searchsorted(ends, SLICE_BYTES, "right")), 1)
        for flags, buffer in zip(stored, self._buffers, strict=True):
            buffer.add(keys[:count][flags[:count]])
        self._nbytes += int(ends[count - 1])
        return count

    async def _flush(self, buffer: "_Buffer") -> None:
        if slices := buffer.take():
            file = f"{self._request.prefix}-{self._files}.safetensors"
            self._files += 1
            spec = buffer.store.spec
            part = await self._shell.blocking(
                lambda: parts.write(self._folder, file, spec, parts.to_columns(spec, slices))
            )
            part.candidates = buffer.has_candidates
            self._saved[buffer.table_id].parts.append(part)

    def _table(self, table_id: int) -> TableReplica:
        if (table := self._node.replica.tables.get(table_id)) is None:
            raise dropped_error(table_id)
        return table

    def _with_ceilings(self) -> list[tuple[TableReplica, clocks.Clock]]:
        ceilings = self._node.ceilings
        return [(table, ceilings[each]) for each, table in self._tables.items() if each in ceilings]

    def _has_passed_ceiling(self, shards: Shards) -> bool:
        return any(table.clocks.closed.highest(shards) > ceiling for table, ceiling in self._with_ceilings())

    async def _await_ceilings(self, shards: Shards) -> Shards:
        """Those of the shards that this server heads, once they have reached their tables' ceilings."""

        def delay() -> Exception | None:
            duties = self._node.duties
            for table, ceiling in self._with_ceilings():
                behind, name = table.clocks.closed.below(shards & duties.headed, ceiling), table.spec.name
                # With no laggard, a shard stays behind for good: its last workers died halfway through a push.
                if ranks := table.clocks.laggards(behind, ceiling):
                    return DeadlineError(
                        f"waited {WAIT_S:g} s for {clocks.describe_ranks(ranks)} to finish a push to {name!r}"
                    )
                if behind & duties.paused:
                    return UnavailableError(f"shards of table {name!r} have been moving for {WAIT_S:g} s")
            return None

        await self._shell.until(lambda: not delay(), WAIT_S)
        if error := delay():
            raise error
        return shards & self._node.duties.headed


class _Buffer:
    """Records of one store that wait to be written."""

    def __init__(self, table_id: int, store: TableStore, has_candidates: bool) -> None:
        self.table_id, self.store, self.has_candidates = table_id, store, has_candidates
        self.entry_bytes = 8 + store.record_bytes
        self.nbytes = 0
        self._slices: list[tuple[Array, Array]] = []

    def add(self, keys: Array) -> None:
        if len(keys):
            self._slices.append(self.store.export(keys))
            self.nbytes += len(keys) * self.entry_bytes

    def take(self) -> list[tuple[Array, Array]]:
        slices, self._slices, self.nbytes = self._slices, [], 0
        return slices
