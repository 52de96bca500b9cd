"""A head's part in a save: report its rounds, and write the rows of its shards, or those that have changed."""

from collections.abc import Iterator
from functools import reduce
from itertools import count, pairwise
from operator import and_

import numpy as np

from psrpc.checkpoint import parts
from psrpc.checkpoint.folder import Folder
from psrpc.errors import DeadlineError, UnavailableError
from psrpc.kernels.keys import unique
from psrpc.protocol.server.node import Node
from psrpc.protocol.server.table_replica import TableReplica
from psrpc.protocol.shell import Shell
from psrpc.protocol.wire import clocks
from psrpc.protocol.wire.operation import NO_KEYS, Array
from psrpc.protocol.wire.refusals import dropped_error
from psrpc.protocol.wire.shards import Shards, from_bitmap, to_bitmap, to_flags
from psrpc.store.ages import AgedStore
from psrpc.store.table import Fetch, TableStore
from psrpc.v1 import checkpoint_pb2 as pb

PART_BYTES = 2**23
"""safetensors holds the GIL while it copies a part, so larger ones would delay requests."""
CALL_BYTES = 2**28
"""A call stops at the first shard's end past this, which limits what a move or failover wastes."""
SLICE_BYTES = 2**20
SLICE_KEYS = 2**14
"""Requests are served between slices."""
MARKS_PER_KEY = 16
"""So many keys' marks are read in the time that one row is copied."""
MOST_WAITS = 3
"""For one slice's rows to come from the disk. After that, the store reads them while requests wait."""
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


def table_of(node: Node, table_id: int) -> TableReplica:
    if (table := node.replica.tables.get(table_id)) is None:
        raise dropped_error(table_id)
    return table


def groups_of(sizes: Array, shards: Shards, enough: int) -> list[Shards]:
    """Cut `shards` into runs of about this size, since a table may have thousands of small ones."""
    sizes = sizes * to_flags(shards, len(sizes))
    starts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // enough, prepend=-1)).tolist()
    runs = (shards & (1 << end) - (1 << start) for start, end in pairwise([*starts, len(sizes)]))
    return [run for run in runs if run]


class ShardSave:
    """One SaveParts call. Each key is read at one instant from all of its tables, and from their candidates."""

    def __init__(self, node: Node, shell: Shell, folder: Folder, request: pb.SavePartsRequest) -> None:
        self._node, self._shell, self._folder, self._request = node, shell, folder, request
        self._tables = {at: table_of(node, at) for at in (request.table, *request.companions)}
        self._saved = {table_id: pb.SavedTable() for table_id in self._tables}
        self._buffers = [
            _Buffer(self._saved[table_id], store, store is not table.store)
            for table_id, table in self._tables.items()
            for store in table.stores()
        ]
        self._buffered: Shards = 0
        self._inherited: Shards = 0
        self._batches = self._nbytes = 0

    async def run(self) -> pb.SavePartsResponse:
        shards = await self._await_ceilings(from_bitmap(self._request.shards))
        if not shards or self._has_passed_ceiling(shards):
            return pb.SavePartsResponse(passed_ceiling=bool(shards))
        for table_id, table in self._tables.items():
            self._saved[table_id].lr = table.store.rates[shards.bit_length() - 1]
        for group in self._groups(shards):
            if self._nbytes >= CALL_BYTES or group & ~self._node.duties.headed:
                shards &= ~group
            elif not await self._save_group(group):
                return pb.SavePartsResponse(passed_ceiling=True)
        await self._flush()
        for saved in self._saved.values() if self._inherited else ():
            saved.parent.shards = to_bitmap(self._inherited)
        first = self._saved.pop(self._request.table)
        return pb.SavePartsResponse(
            shards=to_bitmap(shards),
            parts=first.parts,
            lr=first.lr,
            parent=first.parent,
            companions=self._saved,
        )

    def _groups(self, shards: Shards) -> list[Shards]:
        sizes = np.sum([table.sizes() for table in self._tables.values()], axis=0)
        enough = min(SLICE_KEYS, SLICE_BYTES // max(buffer.entry_bytes for buffer in self._buffers)) or 1
        known = shards & self._known()
        return groups_of(sizes, known, MARKS_PER_KEY * SLICE_KEYS) + groups_of(sizes, shards & ~known, enough)

    def _known(self) -> Shards:
        """The shards whose changes since the parent are known, in every one of the tables."""
        return reduce(and_, (table.changes.since(self._request.since) for table in self._tables.values()))

    async def _save_group(self, shards: Shards) -> bool:
        """False if a round closed that must not be in the checkpoint."""
        is_increment = not shards & ~self._known()
        keys, waits = self._restart(shards, is_increment), 0
        while True:
            self._check_head(shards)
            if self._has_passed_ceiling(shards):
                return False
            if len(keys):
                some, stored = self._next_slice(keys[:SLICE_KEYS])
                if waits < MOST_WAITS and (
                    fetches := [f for b in self._buffers if (f := b.store.fetch(some))]
                ):
                    await self._await_disk(fetches)
                    waits += 1
                    continue
                self._read_slice(some, stored, is_increment)
                keys, waits = keys[len(some) :], 0
                self._buffered |= shards
            if any(buffer.nbytes + SLICE_BYTES > PART_BYTES for buffer in self._buffers):
                await self._flush()
            await self._shell.sleep(0)
            if not len(keys):
                return True

    def _restart(self, shards: Shards, is_increment: bool) -> Array:
        """List the keys to save. One that is written from now on is marked for the next save."""
        first = self._tables[self._request.table]
        chosen, before_ns, found = first.flags(shards), first.changes.times_ns, [NO_KEYS]
        if self._request.HasField("call"):
            call = clocks.from_proto(self._request.call)
            found = [table.restart_changes(shards, call) for table in self._tables.values()]
        # Every idle time of a shard is as of this instant, so that a later link can say how much to add to them.
        times_ns = first.limited.times.state[0].copy() if first.limited else None
        for buffer in self._buffers:
            buffer.times_ns = times_ns
        if not is_increment:
            found = [NO_KEYS, *(run for b in self._buffers for run in b.store.key_runs(chosen, SLICE_KEYS))]
        elif times_ns is not None and before_ns is not None:
            aged = enumerate(((times_ns - before_ns) * chosen).tolist())
            self._saved[self._request.table].parent.aged_ns.update({at: ns for at, ns in aged if ns})
        self._inherited |= shards * is_increment
        keys = np.concatenate(found)
        return unique(keys)[0] if is_increment or len(self._buffers) > 1 else keys

    def _check_head(self, shards: Shards) -> None:
        """A head has every row of its shards. Once it is not the head, it may have dropped them."""
        if shards & ~self._node.duties.headed:
            raise UnavailableError("shards moved to another server while they were being saved")
        for table_id in self._tables:
            table_of(self._node, table_id)

    def _next_slice(self, keys: Array) -> tuple[Array, list[Array]]:
        """The first keys, and for each store which of them it has."""
        stored = [buffer.store.stored(keys) for buffer in self._buffers]
        ends = np.cumsum(sum(flags * b.entry_bytes for flags, b in zip(stored, self._buffers, strict=True)))
        end = max(int(np.searchsorted(ends, SLICE_BYTES, "right")), 1)
        return keys[:end], [flags[:end] for flags in stored]

    async def _await_disk(self, fetches: list[Fetch]) -> None:
        await self._shell.until(lambda: all(fetch.is_done for fetch in fetches))

    def _read_slice(self, keys: Array, stored: list[Array], is_increment: bool) -> None:
        for flags, buffer in zip(stored, self._buffers, strict=True):
            buffer.add(kept := keys[flags])
            self._nbytes += len(kept) * buffer.entry_bytes
            if is_increment and not buffer.has_candidates:
                buffer.remove(keys[~flags])

    async def _flush(self) -> None:
        """All at once, so that a reader finds a key's parts in one batch of files."""
        batch, shards = f"{self._request.prefix}-{self._batches}", to_bitmap(self._buffered)
        self._batches, self._buffered = self._batches + 1, 0
        files = (f"{batch}-{number}.safetensors" for number in count())
        for buffer in self._buffers:
            if buffer.nbytes:
                await self._shell.blocking(buffer.write, self._folder, files, shards)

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
    """What waits to be written of one store: records, and the keys that no longer have one."""

    def __init__(self, saved: pb.SavedTable, store: TableStore, has_candidates: bool) -> None:
        self.store, self.has_candidates = store, has_candidates
        self.entry_bytes = 8 + store.record_bytes
        self.nbytes = 0
        self.times_ns: Array | None = None
        self._saved = saved
        self._slices: list[tuple[Array, Array]] = []
        self._removed: list[Array] = []

    def add(self, keys: Array) -> None:
        if len(keys):
            self._slices.append(self.store.export(keys))
            self.nbytes += len(keys) * self.entry_bytes
            if self.times_ns is not None and isinstance(self.store, AgedStore):
                self.store.backdate(*self._slices[-1], self.times_ns)

    def remove(self, keys: Array) -> None:
        if len(keys):
            self._removed.append(keys)
            self.nbytes += keys.nbytes

    def write(self, folder: Folder, files: Iterator[str], shards: bytes) -> None:
        slices, removed, spec = self._slices, self._removed, self.store.spec
        self._slices, self._removed, self.nbytes = [], [], 0
        if slices:
            part = parts.write(folder, next(files), spec, parts.to_columns(spec, slices))
            self._saved.parts.add(candidates=self.has_candidates, shards=shards).MergeFrom(part)
        if removed:
            part = parts.write(folder, next(files), spec, {parts.KEYS: np.concatenate(removed)})
            self._saved.parts.add(removed=True, shards=shards).MergeFrom(part)
