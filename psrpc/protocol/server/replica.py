"""All that a server knows of its shards. Only entries change it, in the order that their head gave them."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from psrpc.errors import Error
from psrpc.kernels.columns import CLOCKED, PARTIAL
from psrpc.protocol.server.dedup import Dedup
from psrpc.protocol.server.table_replica import Group, TableReplica
from psrpc.protocol.wire import clocks, failures
from psrpc.protocol.wire.columns import Columns
from psrpc.protocol.wire.link import Link, Part, Request
from psrpc.protocol.wire.operation import INSTALL, MAX_BATCH_BYTES, PUSH, REFUSE, Operation
from psrpc.protocol.wire.shards import Shards, ShardValues
from psrpc.spec import TableSpec
from psrpc.store.tables import Tables
from psrpc.v1 import common_pb2, server_pb2
from psrpc.v1.scheduler_pb2 import ViewChange

STATE_BYTES = MAX_BATCH_BYTES
"""The most in one message of a shard's state. It cannot be less, since older servers cannot join several."""


class Warnings(list[server_pb2.Result]):
    """What acks say of the chain's memory. A head may have several successors, and only `source` takes it back."""

    source: Link | None = None


class Entry(Request):
    """A change that a head has ordered. It is committed once the rest of the chain has acknowledged it."""

    on_commit: Callable[[], None] | None = None
    has_refusal = False
    only_vouches = False
    """It is empty, and its ack tells one stream that all before it is committed."""
    warnings: Warnings

    def on_ack(self, part: Part, ack: server_pb2.Ack, payload: memoryview) -> None:
        if ack.results or (self.warnings and self.warnings.source is part.route.link):
            self.warnings.source = part.route.link
            self.warnings[:] = [server_pb2.Result(failure=result.failure) for result in ack.results[:1]]

    def on_done(self, now_s: float) -> None:
        if self.on_commit:
            self.on_commit()


class Session(NamedTuple):
    group: int
    rank: int
    read_only: bool


class Replica:
    def __init__(self, stores: Tables | None = None) -> None:
        self.tables: dict[int, TableReplica] = {}
        self.stores = stores or Tables()
        self.dedup = Dedup()
        self.sessions: dict[int, Session] = {}
        self.groups: dict[int, Group] = {}
        self.ceilings: dict[int, clocks.Clock] = {}
        """While sync tables are saved: the last round that each may close."""
        self.restoring: set[int] = set()
        """The tables whose rows are being replaced while clients use them."""
        self.reloaded = self.pulls = 0
        self._stamps: ShardValues[tuple[int, int]] = ShardValues((0, 0))
        self._shard_count = 0

    def set_view(self, view: common_pb2.View, changes: Sequence[ViewChange]) -> tuple[set[int], set[int]]:
        """Returns the tables that were made, dropped or changed, and the groups that have changed.

        A view comes for every session and barrier. So if `changes` led to it, only they are read.
        """
        self._shard_count, groups, changed = view.shards, self.groups, set[int]()
        self.reloaded = view.reloaded
        listed: Sequence[ViewChange | common_pb2.View] = changes or [view]
        removed = {item for change in changes for item in change.removed}
        if not changes:
            removed = self.tables.keys() - {table.id for table in view.tables}
            removed |= self.sessions.keys() - {session.id for session in view.sessions}
        for session in (session for change in listed for session in change.sessions):
            self.sessions[session.id] = Session(session.group, session.rank, session.read_only)
        for item in removed:
            self.sessions.pop(item, None)
            self.ceilings.pop(item, None)
            if self.tables.pop(item, None):
                changed.add(item)
        if removed:
            self.dedup.keep_only(self.sessions)
        for table in (table for change in listed for table in change.tables if table.id not in removed):
            if table.id not in self.tables:
                self.tables[table.id] = TableReplica(TableSpec.from_proto(table.spec), view.shards)
            known, ceiling = self.tables[table.id], self.ceilings.pop(table.id, None)
            if table.HasField("ceiling"):
                self.ceilings[table.id] = clocks.from_proto(table.ceiling)
            given = table.group, table.claimed, table.restoring
            has_new_ceiling = ceiling != self.ceilings.get(table.id)
            if has_new_ceiling or (known.group, known.claimed, known.restoring) != given:
                known.group, known.claimed, known.restoring = given
                changed.add(table.id)
        if changed:
            # When every table is restored there are no clients, and the rows may come as writes.
            self.restoring = {
                at for at, table in self.tables.items() if table.restoring and not view.restoring
            }
            self.stores.set_stores({table_id: table.store for table_id, table in self.tables.items()})
        self.groups = {g.id: Group(g.generation, len(g.ranks), clocks.awaited_ranks(g)) for g in view.groups}
        return changed, {at for at in groups | self.groups if groups.get(at) != self.groups.get(at)}

    def drop_tables(self) -> None:
        self.tables.clear()
        self.stores.set_stores({})

    def has_seen(self, entry: Entry) -> bool:
        return entry.stamp is not None and not self._stamps.below(entry.shards, entry.stamp[:2])

    def apply(self, entry: Entry, member: int) -> None:
        """Apply `entry` on those of its shards that have not seen it. Every write comes through here."""
        shards, columns = entry.shards, entry.columns
        if stamp := entry.stamp:
            shards = self._stamps.raise_to(shards, stamp[:2])
            if not shards or stamp[2] not in (0, member):
                return
            if shards != entry.shards:
                columns = columns.within(shards, self._shard_count)
        if entry.session in self.sessions:
            self.dedup.record(entry.session, entry.sequence, shards)
            self.dedup.settle(entry.session, entry.settled)
        if (position := self.stores.write(columns, 0)) >= 0:
            operations = columns.operations()
            while position >= 0:
                self._apply_one(entry, shards, position, operations[position])
                position = self.stores.write(columns, position + 1) if position + 1 < len(operations) else -1
        if columns.flags & CLOCKED:
            for table, kind, flags, _, _, generation, step in columns.each_header():
                if flags & (CLOCKED | PARTIAL) == CLOCKED and kind in (PUSH, REFUSE) and table in self.tables:
                    self.tables[table].clocks.worker(columns.rank).raise_to(shards, (generation, step))

    def forget(self, shards: Shards) -> None:
        self.dedup.forget(shards)
        for table in self.tables.values():
            table.forget(shards)

    def export(self, shards: Shards, is_brief: bool = False) -> Iterator[Columns]:
        """All but rows and held writes, in as few messages as it fits."""
        self.dedup.export(shards, whole := server_pb2.ShardState())
        for table_id, table in self.tables.items():
            if table.export(shards, state := server_pb2.TableState(table=table_id), is_brief):
                whole.tables.append(state)
        details, size = [server_pb2.Operation(state={})], 0
        for field, items in whole.ListFields():
            for item in items:
                if (size := size + item.ByteSize() + 8) > STATE_BYTES:
                    details.append(server_pb2.Operation(state={"continued": True}))
                    size = item.ByteSize()
                getattr(details[-1].state, field.name).append(item)
        for detail in details:
            install = Operation(0, INSTALL)
            install.detail = detail
            yield Columns.of([install])

    def _apply_one(self, entry: Entry, shards: Shards, position: int, operation: Operation) -> None:
        """An operation that the batch's kernel has left."""
        if operation.kind == INSTALL:
            self._install(shards, operation.detail.state)
        elif operation.kind == REFUSE:
            self._refuse(entry, shards, operation.detail.refusal)
        table, columns = self.tables.get(operation.table), entry.columns
        if table and (fault := table.apply(operation, shards, columns.rank, columns.workers)):
            error = Error(fault)
            error.applied = "some"
            self._refuse(entry, shards, failures.refusal(position, error))

    def _refuse(self, entry: Entry, shards: Shards, refusal: server_pb2.Result) -> None:
        """A kept refusal names its operation by its place in the entry, since replicas see no reads."""
        if entry.session in self.sessions:
            entry.has_refusal = True
            self.dedup.record_refusal(entry.session, entry.sequence, shards, refusal)

    def _install(self, shards: Shards, state: server_pb2.ShardState) -> None:
        if not state.continued:
            self.forget(shards)
            for held in self.tables.values():
                held.store.drop(held.flags(shards))  # Now, since the copy follows.
        self.dedup.install(shards, state)
        self.dedup.keep_only(self.sessions)
        for table_state in state.tables:
            if table := self.tables.get(table_state.table):
                table.install(shards, table_state)
