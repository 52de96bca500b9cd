"""All that a server knows of its shards. Only entries change it, in the order that their head gave them."""

from collections.abc import Callable

from psrpc.errors import Error
from psrpc.protocol.server.dedup import Dedup
from psrpc.protocol.server.table_replica import TableReplica
from psrpc.protocol.wire import failures
from psrpc.protocol.wire.operation import INSTALL, REFUSE, Operation
from psrpc.protocol.wire.outbox import Request
from psrpc.protocol.wire.shards import Shards, ShardValues
from psrpc.spec import TableSpec
from psrpc.v1 import common_pb2, server_pb2


class Entry(Request):
    """A change that a head has ordered. It is committed once the rest of the chain has acknowledged it."""

    on_commit: Callable[[], None] | None = None
    has_refusal = False

    def on_done(self, now_s: float) -> None:
        if self.on_commit:
            self.on_commit()


class Replica:
    def __init__(self) -> None:
        self.tables: dict[int, TableReplica] = {}
        self.dedup = Dedup()
        self.sessions: dict[int, common_pb2.Session] = {}
        self._stamps: ShardValues[tuple[int, int]] = ShardValues((0, 0))
        self._shard_count = 0

    @property
    def nbytes(self) -> int:
        return sum(table.store.nbytes for table in self.tables.values())

    def set_view(self, view: common_pb2.View) -> None:
        self._shard_count = view.shards
        self.sessions = {session.id: session for session in view.sessions}
        self.dedup.keep_only(self.sessions)
        self.tables = {
            table.id: self.tables.get(table.id) or TableReplica(TableSpec.from_proto(table.spec), view.shards)
            for table in view.tables
        }
        groups = {group.id: group for group in view.groups}
        for table in view.tables:
            self.tables[table.id].set_group(groups.get(table.group), table.claimed)

    def apply(self, entry: Entry, member: int) -> None:
        """Apply `entry` on those of its shards that have not seen it."""
        shards, operations = entry.shards, entry.operations
        if (stamp := entry.stamp) is not None:
            shards = self._stamps.raise_to(shards, (stamp.epoch, stamp.count))
            if not shards or stamp.target not in (0, member):
                return
            if shards != entry.shards:
                operations = [operation.within(shards, self._shard_count) for operation in operations]
        if is_live := entry.session in self.sessions:
            self.dedup.record(entry.session, entry.sequence, shards)
            self.dedup.settle(entry.session, entry.settled)
        for index, operation in enumerate(operations):
            header = operation.header
            if header.kind == INSTALL:
                self._install(shards, header.state)
            elif header.kind == REFUSE and is_live:
                self._refuse(entry, shards, header.refusal)
            if (
                (table := self.tables.get(header.table))
                and (fault := table.apply(operation, shards))
                and is_live
            ):
                error = Error(fault)
                error.applied = "some"
                self._refuse(entry, shards, failures.refusal(index, error))

    def forget(self, shards: Shards) -> None:
        self.dedup.forget(shards)
        for table in self.tables.values():
            table.forget(shards)

    def export(self, shards: Shards) -> Operation:
        header = server_pb2.Operation(kind=INSTALL)
        self.dedup.export(shards, header.state)
        for table_id, table in self.tables.items():
            table.export(shards, header.state.tables.add(table=table_id))
        return Operation(header)

    def _refuse(self, entry: Entry, shards: Shards, refusal: server_pb2.Result) -> None:
        """A kept refusal names its operation by its place in the entry, since replicas see no reads."""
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
