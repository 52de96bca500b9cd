"""Answering reads, at once or when the rounds that they wait for have closed."""

from typing import NamedTuple

import numpy as np

from psrpc.errors import InvalidArgumentError
from psrpc.protocol.server.observer import Observer
from psrpc.protocol.server.replica import Replica
from psrpc.protocol.server.table_replica import TableReplica
from psrpc.protocol.wire import clocks, failures
from psrpc.protocol.wire.inbox import Inbox, Reply
from psrpc.protocol.wire.operation import COUNT, PULL, SCAN, Array, Operation, append_padded
from psrpc.protocol.wire.shards import Shards

SCAN_KEYS = 2**20


class Wait(NamedTuple):
    """A reply that is held until each table in `rounds` has closed that round on `shards`."""

    reply: Reply
    shards: Shards
    rounds: list[tuple[int, clocks.Clock]]
    reads: list[tuple[int, Operation]]
    session: int


def dropped_error(table: int) -> InvalidArgumentError:
    return InvalidArgumentError(f"the table (id {table}) has been dropped; open it again")


def _room_for_rows(wait: Wait, table: TableReplica, count: int) -> Array | None:
    """Only a reply that leaves at once, with nothing else in it, can be made where it is sent from."""
    reply = wait.reply
    if reply.holds > 1 or len(wait.reads) > 1 or not reply.inbox.room:
        return None
    return reply.inbox.room((count, table.spec.dim), table.dtype)


class Reads:
    def __init__(self, replica: Replica, observer: Observer) -> None:
        self._observer = observer
        self._replica = replica
        self._waits: list[Wait] = []

    def submit(self, wait: Wait) -> None:
        if not wait.rounds or self._is_due(wait):
            self._answer(wait)
            return
        wait.reply.holds += 1
        for _, operation in wait.reads:
            operation.detach()
        self._observer.hold(wait.session)
        self._waits.append(wait)

    def wake(self) -> None:
        """Rounds have closed, or streams have ended."""
        waits, self._waits = self._waits, []
        for wait in waits:
            if wait.reply.is_wanted and not self._is_due(wait):
                self._waits.append(wait)
                continue
            self._observer.release(wait.session)
            if wait.reply.is_wanted:
                self._answer(wait)
                wait.reply.release()

    def awaited_ranks(self, inbox: Inbox) -> list[int]:
        oldest = next((wait for wait in self._waits if wait.reply.inbox is inbox), None)
        ranks: set[int] = set()
        for table_id, clock in oldest.rounds if oldest else []:
            if oldest and (table := self._replica.tables.get(table_id)):
                ranks.update(table.clocks.laggards(oldest.shards, clock))
        return sorted(ranks)

    def _is_due(self, wait: Wait) -> bool:
        tables = self._replica.tables
        return not any(
            table in tables and tables[table].clocks.closed.below(wait.shards, clock)
            for table, clock in wait.rounds
        )

    def _answer(self, wait: Wait) -> None:
        reply, shards = wait.reply, wait.shards
        for position, operation in wait.reads:
            header, results = operation.header, reply.message.ack.results
            if (table := self._replica.tables.get(header.table)) is None:
                results.append(failures.refusal(position, dropped_error(header.table)))
                continue
            result = results.add()
            result.operation = position
            if header.kind == PULL:
                out = _room_for_rows(wait, table, len(operation.keys))
                result.value_bytes = append_padded(reply.payload, table.store.pull(operation.keys, out))
            elif header.kind == COUNT:
                result.count = table.store.size(table.flags(shards))
            elif header.kind == SCAN:
                keys = table.store.shard_keys(shards.bit_length() - 1)
                keys = np.sort(keys[keys >= np.uint64(header.first_key)])
                result.value_bytes = append_padded(reply.payload, keys[:SCAN_KEYS])
                result.count = max(len(keys) - SCAN_KEYS, 0)
            else:
                reached = max(
                    table.clocks.closed.highest(shards), table.clocks.worker(header.rank).highest(shards)
                )
                result.clock.CopyFrom(clocks.to_proto(reached))
