"""A server's running totals. They are always kept, since `psrpc status` reads them too."""

import time
from dataclasses import dataclass, field

from psrpc.observe import trace
from psrpc.observe.metrics import Histogram, Stopwatch
from psrpc.protocol.server.observer import Observer
from psrpc.protocol.wire.operation import PULL, PUSH, READS, WRITES, Operation
from psrpc.spec import TableSpec
from psrpc.v1 import common_pb2, load_pb2, server_pb2

_STALENESS = (0, *(2**power for power in range(11)))


@dataclass(slots=True)
class TableLoad:
    name: str
    row_bytes: int
    is_sync: bool
    keys_pushed: int = 0
    bytes_pushed: int = 0
    keys_pulled: int = 0
    pushes: int = 0
    staleness: Histogram = field(default_factory=lambda: Histogram(_STALENESS))

    @property
    def bytes_pulled(self) -> int:
        return self.keys_pulled * (8 + self.row_bytes)

    def add_to(self, load: load_pb2.ServerLoad) -> None:
        load.keys_pushed += self.keys_pushed
        load.keys_pulled += self.keys_pulled
        load.bytes_moved += self.bytes_pushed + self.bytes_pulled


@dataclass(slots=True)
class SessionLoad:
    group: str
    rank: int
    pushes: int = 0
    waited: Stopwatch = field(default_factory=Stopwatch)
    seen: dict[int, int] = field(default_factory=dict)
    """By table: its pushes when this session last pulled, and this session's own since."""


class Meter(Observer):
    def __init__(self) -> None:
        self.tables: dict[int, TableLoad] = {}
        self.sessions: dict[int, SessionLoad] = {}
        self.seconds = Histogram()
        self._dropped = load_pb2.ServerLoad()
        self._started_s = time.monotonic()
        self._version = 0
        self._uncounted: list[tuple[int, list[Operation]]] = []

    def set_view(self, view: common_pb2.View) -> None:
        """Call before the node hears of it."""
        if view.version <= self._version:
            return
        self._version = view.version
        tables, groups = self.tables, {group.id: group.name for group in view.groups}
        self.tables = {table.id: tables.get(table.id) or _new_table(table) for table in view.tables}
        self.sessions = {
            session.id: self.sessions.get(session.id)
            or SessionLoad(groups.get(session.group, ""), session.rank)
            for session in view.sessions
        }
        for table_id in tables.keys() - self.tables.keys():
            tables[table_id].add_to(self._dropped)
            for session in self.sessions.values():
                session.seen.pop(table_id, None)

    def served(self, request: server_pb2.ExchangeRequest, started_s: float) -> None:
        now_s = time.monotonic()
        self.seconds.add(now_s - started_s)
        self.catch_up()
        if trace.is_on and (operations := request.batch.operations):
            name = "lookup" if all(header.kind in READS for header in operations) else "apply"
            keys = sum(header.count for header in operations)
            trace.add(name, started_s, now_s, keys=keys, replica=request.batch.HasField("stamp"))

    def count(self, session: int, operations: list[Operation]) -> None:
        self._uncounted.append((session, operations))  # The answer should not wait for the sums.

    def catch_up(self) -> None:
        while self._uncounted:
            self._count(*self._uncounted.pop(0))

    def _count(self, session: int, operations: list[Operation]) -> None:
        if (client := self.sessions.get(session)) is None:
            return
        has_push = False
        for operation in operations:
            header = operation.header
            kind, table_id, keys = header.kind, header.table, len(operation.keys)
            if (table := self.tables.get(table_id)) is None:
                continue
            if kind == PULL:
                table.keys_pulled += keys
                client.seen[table_id] = table.pushes
            elif kind in WRITES:
                table.keys_pushed += keys
                table.bytes_pushed += operation.nbytes
                if kind == PUSH:
                    has_push = True
                    if keys and not table.is_sync:
                        if (seen := client.seen.get(table_id)) is not None:
                            table.staleness.add(table.pushes - seen)
                            client.seen[table_id] = seen + 1
                        table.pushes += 1
        client.pushes += has_push

    def hold(self, session: int) -> None:
        if client := self.sessions.get(session):
            client.waited.start(time.monotonic())

    def release(self, session: int) -> None:
        now_s = time.monotonic()
        if (client := self.sessions.get(session)) and (since_s := client.waited.stop(now_s)):
            trace.add("wait", since_s, now_s, overlaps=True, cause="round", rank=client.rank)

    def load(self) -> load_pb2.ServerLoad:
        load = load_pb2.ServerLoad(
            uptime_s=time.monotonic() - self._started_s, busy_s=self.seconds.read().total
        )
        load.MergeFrom(self._dropped)
        for table in self.tables.values():
            table.add_to(load)
        return load

    def ranks(self) -> list[load_pb2.RankLoad]:
        return [
            load_pb2.RankLoad(
                session=number, group=s.group, rank=s.rank, pushes=s.pushes, waited_s=s.waited.read()
            )
            for number, s in self.sessions.items()
            if s.group
        ]


def _new_table(table: common_pb2.Table) -> TableLoad:
    spec = TableSpec.from_proto(table.spec)
    return TableLoad(spec.name, spec.row_bytes, spec.consistency == "sync")
