"""A server's part in checkpoints: write the shards that it heads, and load parts into the cluster."""

import asyncio
from collections.abc import Callable

import numpy as np

from psrpc.checkpoint import parts
from psrpc.checkpoint.folder import Folder
from psrpc.errors import DeadlineError, UnavailableError
from psrpc.protocol.client.call import Call
from psrpc.protocol.client.steps import Step, Write
from psrpc.protocol.server.table_replica import TableReplica
from psrpc.protocol.wire import clocks
from psrpc.protocol.wire.clocks import describe_ranks
from psrpc.protocol.wire.operation import LOAD, SET_LR, Array
from psrpc.protocol.wire.refusals import dropped_error
from psrpc.protocol.wire.shards import Shards, each_shard, from_bitmap, to_bitmap
from psrpc.server.host import Host
from psrpc.spec import TableSpec
from psrpc.store.table import TableStore
from psrpc.v1 import checkpoint_pb2 as pb
from psrpc.v1 import server_pb2

PART_BYTES = 2**23
"""safetensors holds the GIL while it copies a part, so larger ones would delay requests."""
CALL_BYTES = 2**28
"""A call stops at the first shard's end past this, which bounds what a move or failover wastes."""
SLICE_BYTES = 2**20
SLICE_KEYS = 2**14
"""Requests are served between slices."""
WAIT_S = 20.0
"""For a view or a round. Well below a client's timeout, as workers wait meanwhile."""


class Checkpoints:
    def __init__(self, host: Host) -> None:
        self._host = host

    async def get_rounds(self, request: pb.GetRoundsRequest) -> pb.GetRoundsResponse:
        await self._await_view(request.version)
        node = self._host.node
        headed = node.duties.headed
        response = pb.GetRoundsResponse(shards=to_bitmap(headed))
        for table in node.view.tables:
            if table.HasField("ceiling"):
                known = node.replica.tables[table.id].clocks
                reached = max([known.closed.highest(headed), *(clock for _, clock in known.closable(headed))])
                response.rounds[table.id].CopyFrom(clocks.to_proto(reached))
        return response

    async def save_parts(self, request: pb.SavePartsRequest) -> pb.SavePartsResponse:
        await self._await_view(request.version)
        folder = await asyncio.to_thread(Folder.within, self._host.checkpoint_roots, request.path)
        node = self._host.node
        shards = from_bitmap(request.shards) & node.duties.headed
        await self._await_ceiling(request.table, shards)
        table = self._table(request.table)
        writers = [
            _PartWriter(
                folder, f"{request.prefix}-{number}", store, table.flags(shards), store is not table.store
            )
            for number, store in enumerate(table.stores())
        ]
        saved, lr = 0, 0.0
        for shard in each_shard(shards):
            if sum(writer.nbytes for writer in writers) >= CALL_BYTES:
                break
            if node.duties.headed >> shard & 1:
                lr = float(table.store.rates[shard])
                for writer in writers:
                    await self._save_shard(request.table, shard, writer)
                saved |= 1 << shard
        for writer in writers:
            await writer.flush()
        written = [part for writer in writers for part in writer.written]
        return pb.SavePartsResponse(shards=to_bitmap(saved), parts=written, lr=lr)

    async def load_parts(self, request: pb.LoadPartsRequest) -> pb.LoadPartsResponse:
        await self._await_view(request.version)
        folder = await asyncio.to_thread(Folder.within, self._host.checkpoint_roots, request.path)
        spec = TableSpec.from_proto(request.table.spec)
        if request.check_only:
            for part in request.parts:
                await asyncio.to_thread(parts.read, folder, part, parts.spec_of(part, spec))
            return pb.LoadPartsResponse()
        driver = await self._host.client()
        table = driver.adopt(request.table)
        if request.HasField("lr"):
            await driver.perform(Call([table], [Step(table.id, SET_LR, lr=request.lr)]))
        for part in request.parts:
            keys, records = await asyncio.to_thread(_read_records, folder, part, parts.spec_of(part, spec))
            load = Write(table.id, LOAD, keys, records, records.dtype)
            load.detail = server_pb2.Operation(candidates=part.candidates)
            await driver.perform(Call([table], [load]))
        return pb.LoadPartsResponse()

    async def _save_shard(self, table_id: int, shard: int, writer: "_PartWriter") -> None:
        self._check_head(table_id, shard)
        keys = writer.store.shard_keys(shard)
        while len(keys):
            self._check_head(table_id, shard)
            batch, keys = np.split(keys, [writer.room])
            await writer.add(*writer.store.export(batch))

    def _check_head(self, table_id: int, shard: int) -> None:
        # A head has every row of its shard. Once it is not the head, it may have dropped them.
        if not self._host.node.duties.headed >> shard & 1:
            raise UnavailableError(f"shard {shard} moved to another server while it was being saved")
        self._table(table_id)

    def _table(self, table_id: int) -> TableReplica:
        if (table := self._host.node.replica.tables.get(table_id)) is None:
            raise dropped_error(table_id)
        return table

    async def _await_view(self, version: int) -> None:
        if not await self._comes_true(lambda: self._host.node.view.version >= version):
            raise UnavailableError(f"no word from the scheduler came for {WAIT_S:g} s")

    async def _await_ceiling(self, table_id: int, shards: Shards) -> None:
        node, table = self._host.node, self._table(table_id)
        definition = next(known for known in node.view.tables if known.id == table_id)
        if not definition.HasField("ceiling"):
            return
        ceiling = clocks.from_proto(definition.ceiling)

        def behind() -> Shards:
            is_dropped = table_id not in node.replica.tables
            return 0 if is_dropped else table.clocks.closed.below(shards & node.duties.headed, ceiling)

        def laggards() -> list[int]:
            return table.clocks.laggards(behind(), ceiling)

        # A shard stays behind for good if its last workers died halfway through a push.
        if await self._comes_true(lambda: not laggards() and not behind() & node.duties.paused):
            return
        if not laggards():
            raise UnavailableError(f"shards of table {table.spec.name!r} have been moving for {WAIT_S:g} s")
        raise DeadlineError(
            f"waited {WAIT_S:g} s for {describe_ranks(laggards())} to finish a push to {table.spec.name!r}"
        )

    async def _comes_true(self, condition: Callable[[], bool]) -> bool:
        try:
            async with asyncio.timeout(WAIT_S):
                await self._host.until(condition)
        except TimeoutError:
            return False
        return True


class _PartWriter:
    """Gathers records in one buffer of bounded size, and writes it out whenever it is full."""

    def __init__(
        self, folder: Folder, prefix: str, store: TableStore, chosen: Array, candidates: bool
    ) -> None:
        spec, expected_rows = store.spec, store.size(chosen)
        self.store = store
        self._candidates = candidates
        self.written: list[pb.Part] = []
        self.nbytes = 0
        self._folder, self._prefix, self._spec = folder, prefix, spec
        self._entry_bytes = parts.entry_dtype(spec).itemsize
        self._slice_rows = min(SLICE_KEYS, max(SLICE_BYTES // self._entry_bytes, 1))
        self._capacity = min(max(PART_BYTES // self._entry_bytes, 1), expected_rows + self._slice_rows)
        self._columns = parts.empty_columns(spec, self._capacity)
        self._rows = self._rows_in_slice = 0

    @property
    def room(self) -> int:
        """The most rows for the next `add`."""
        return min(self._capacity - self._rows, self._slice_rows - self._rows_in_slice)

    async def add(self, keys: Array, records: Array) -> None:
        parts.put_records(self._columns, self._rows, self._spec, keys, records)
        self._rows += len(keys)
        self._rows_in_slice += len(keys)
        self.nbytes += len(keys) * self._entry_bytes
        if self._rows == self._capacity:
            await self.flush()
        if self._rows_in_slice == self._slice_rows:
            self._rows_in_slice = 0
            await asyncio.sleep(0)

    async def flush(self) -> None:
        if self._rows:
            file = f"{self._prefix}-{len(self.written)}.safetensors"
            filled = {name: column[: self._rows] for name, column in self._columns.items()}
            part = await asyncio.to_thread(parts.write, self._folder, file, self._spec, filled)
            part.candidates = self._candidates
            self.written.append(part)
            self._rows = 0


def _read_records(folder: Folder, part: pb.Part, spec: TableSpec) -> tuple[Array, Array]:
    columns = parts.read(folder, part, spec)
    return columns[parts.KEYS], parts.to_records(columns, spec)
