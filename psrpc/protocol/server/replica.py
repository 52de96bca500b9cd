"""All that a server knows of its shards. Only entries change it, in the order that their head gave them."""

from collections.abc import Callable

from psrpc.errors import Error
from psrpc.kernels.columns import CLOCKED, PARTIAL
from psrpc.protocol.server.dedup import Dedup
from psrpc.protocol.server.table_replica import TableReplica
from psrpc.protocol.wire import failures
from psrpc.protocol.wire.columns import Columns
from psrpc.protocol.wire.link import Part, Request
from psrpc.protocol.wire.operation import INSTALL, PUSH, REFUSE, Operation
from psrpc.protocol.wire.shards import Shards, ShardValues
from psrpc.spec import TableSpec
from psrpc.store.tables import Tables
from psrpc.v1 import common_pb2, server_pb2


class Entry(Request):
    """A change that a head has ordered. It is committed once the rest of the chain has acknowledged it."""

    on_commit: Callable[[], None] | None = None
    has_refusal = False
    warnings: list[server_pb2.Result]
    """Is given what the ack says of the chain's memory."""

    def on_ack(self, part: Part, ack: server_pb2.Ack, payload: memoryview) -> None:
        if ack.results or self.warnings:
            self.warnings[:] = [server_pb2.Result(failure=result.failure) for result in ack.results[:1]]

    def on_done(self, now_s: float) -> None:
        if self.on_commit:
            self.on_commit()


class Replica:
    def __init__(self) -> None:
        self.tables: dict[int, TableReplica] = {}
        self.stores = Tables({})
        self.dedup = Dedup()
        self.sessions: dict[int, common_pb2.Session] = {}
        self._stamps: ShardValues[tuple[int, int]] = ShardValues((0, 0))
        self._shard_count = 0

    def set_view(self, view: common_pb2.View) -> None:
        self._shard_count = view.shards
        self.sessions = {session.id: session for session in view.sessions}
        self.dedup.keep_only(self.sessions)
        self.tables = {
            table.id: self.tables.get(table.id) or TableReplica(TableSpec.from_proto(table.spec), view.shards)
            for table in view.tables
        }
        self.stores = Tables({table_id: table.store for table_id, table in self.tables.items()})
        groups = {group.id: group for group in view.groups}
        for table in view.tables:
            self.tables[table.id].set_group(groups.get(table.group), table.claimed)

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

    def export(self, shards: Shards) -> Columns:
        install = Operation(0, INSTALL)
        install.detail = server_pb2.Operation()
        self.dedup.export(shards, state := install.detail.state)
        for table_id, table in self.tables.items():
            table.export(shards, state.tables.add(table=table_id))
        return Columns.of([install])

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
        self.forget(shards)
        for held in self.tables.values():
            held.store.drop(held.flags(shards))  # Now, since the copy follows.
        self.dedup.install(shards, state)
        self.dedup.keep_only(self.sessions)
        for table_state in state.tables:
            if table := self.tables.get(table_state.table):
                table.install(shards, table_state)
