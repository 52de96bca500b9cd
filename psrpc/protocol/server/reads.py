"""Answering reads, at once or when the rounds or the restore that they wait for have ended."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from psrpc.errors import Error
from psrpc.kernels.columns import padded
from psrpc.protocol.server.observer import Observer
from psrpc.protocol.server.replica import Replica
from psrpc.protocol.server.table_replica import TableReplica
from psrpc.protocol.server.validation import SCAN_KEYS
from psrpc.protocol.wire import clocks, failures
from psrpc.protocol.wire.columns import Columns
from psrpc.protocol.wire.inbox import Reply, Stream
from psrpc.protocol.wire.operation import COUNT, PULL, READS, SCAN, Array, Operation
from psrpc.protocol.wire.refusals import dropped_error
from psrpc.protocol.wire.shards import Shards, from_bitmap
from psrpc.v1 import server_pb2 as pb

AwaitedRounds = list[tuple[int, clocks.Clock]]
"""Tables, each with a round that it must have closed."""


class Wait(NamedTuple):
    """A reply that is held until `rounds` have closed on `shards`."""

    reply: Reply
    shards: Shards
    rounds: AwaitedRounds
    reads: Columns | None
    session: int


class Reads:
    def __init__(self, replica: Replica, observer: Observer) -> None:
        self._observer = observer
        self._replica = replica
        self._waits: list[Wait] = []

    def are_rows_ready(self, batch: pb.Batch, columns: Columns) -> bool:
        """Whether the batch would not wait for the disk. If it would, its rows are sent for."""
        if not self._replica.stores.is_ready(columns):
            return False
        if not any(detail.with_state for detail in columns.details.values()):
            return True
        shards = from_bitmap(batch.shards)
        for read in columns.operations():  # A scan with state reads whole rows, and names no keys.
            table = self._replica.tables.get(read.table)
            is_scan = read.kind == SCAN and read.detail.with_state
            if table and is_scan and 0 < shards.bit_length() <= len(table.store.rates):
                columns.fetch = table.store.fetch(_scan(table, read, shards, table.store.record_bytes)[0])
                if columns.fetch:
                    return False
        return True

    def held_keys(self) -> Iterator[tuple[int, Array]]:
        reads = (read for wait in self._waits if wait.reads for read in wait.reads.operations())
        return ((read.table, read.keys) for read in reads if read.kind == PULL)

    def is_due(self, shards: Shards, rounds: AwaitedRounds, reads: Columns | None) -> bool:
        tables, restoring = self._replica.tables, self._replica.restoring
        if restoring and reads and any(h[0] in restoring and h[1] in READS for h in reads.each_header()):
            return False
        for table, clock in rounds:
            if table in tables and tables[table].clocks.closed.below(shards, clock):
                return False
        return True

    def hold(self, wait: Wait) -> None:
        wait.reply.holds += 1
        if wait.reads:
            wait.reads.detach()
            self._replica.stores.keep(wait.reads)
        self._observer.hold(wait.session)
        self._waits.append(wait)

    def wake(self) -> None:
        """Rounds have closed, or a restore or a stream has ended."""
        if not self._waits:
            return
        waits, self._waits = self._waits, []
        for wait in waits:
            if wait.reply.stream.is_open and not self.is_due(wait.shards, wait.rounds, wait.reads):
                self._waits.append(wait)
                continue
            self._observer.release(wait.session)
            if wait.reply.stream.is_open:
                if wait.reads and wait.session not in self._replica.sessions:  # As after a restore.
                    refuse_all(wait.reply, wait.reads, failures.session_ended(wait.session))
                elif wait.reads:
                    self.answer(wait.reply, wait.reads, wait.shards)
                wait.reply.release()

    def awaited_ranks(self, stream: Stream) -> list[int]:
        for wait in self._waits:
            if wait.reply.stream is stream:
                tables = self._replica.tables
                late = [
                    tables[table].clocks.laggards(wait.shards, at)
                    for table, at in wait.rounds
                    if table in tables
                ]
                return sorted(set().union(*late))
        return []

    def pull(self, reply: Reply, columns: Columns, size: int) -> None:
        """Give the reply the rows of the pulls, which take `size` bytes."""
        # Only a reply that leaves at once can be made where it is sent from.
        reserve = reply.stream.reserve if reply.holds == 1 and not reply.payload else None
        rows = (reserve and reserve(size)) or np.empty(size, np.uint8)
        self._replica.stores.read(columns, rows)
        reply.reloaded = self._replica.reloaded
        self._replica.pulls += 1
        reply.payload, reply.payload_bytes = [rows, *reply.payload], size + reply.payload_bytes

    def answer(self, reply: Reply, columns: Columns, shards: Shards) -> None:
        """Like `pull`, with a result for each read that needs one."""
        size, results, scans = 0, list(reply.results), list[pb.Result]()
        for position, read in enumerate(columns.operations()):
            if read.kind not in READS:
                continue
            if (table := self._replica.tables.get(read.table)) is None:
                results.append(failures.refusal(position, dropped_error(read.table)))
            elif read.kind != PULL:
                (scans if read.kind == SCAN else results).append(result := pb.Result(operation=position))
                _read(table, read, shards, columns.rank, result, reply)
            else:
                size += padded(value_bytes := len(read.keys) * table.spec.row_bytes)
                if columns.was_listed:
                    results.append(pb.Result(operation=position, value_bytes=value_bytes))
        reply.results = results + scans  # Their keys follow the rows.
        self.pull(reply, columns, size)


def refuse_all(reply: Reply, columns: Columns, error: Error) -> None:
    reply.results = [failures.refusal(position, error) for position in range(len(columns))]


def _scan(table: TableReplica, read: Operation, shards: Shards, record_bytes: int) -> tuple[Array, int]:
    """The keys that fit one answer, and how many follow them."""
    keys = table.store.shard_keys(shards.bit_length() - 1)
    keys = np.sort(keys[keys >= np.uint64(read.detail.first_key)])
    sent = keys[: max(8 * SCAN_KEYS // (8 + record_bytes), 1)]
    return sent, len(keys) - len(sent)


def _read(
    table: TableReplica, read: Operation, shards: Shards, rank: int, result: pb.Result, reply: Reply
) -> None:
    if read.kind == COUNT:
        result.count = table.store.size(table.flags(shards))
    elif read.kind == SCAN:
        if read.detail.with_state and not reply.stream.read_only:
            result.record_bytes = table.store.record_bytes
        sent, result.count = _scan(table, read, shards, result.record_bytes)
        records = np.zeros(padded(len(sent) * result.record_bytes), np.uint8)
        if len(records):
            records[: len(sent) * result.record_bytes] = table.store.export(sent)[1].reshape(-1)
        result.value_bytes = sent.nbytes + len(records)
        reply.payload = [*reply.payload, sent, records]
        reply.payload_bytes += result.value_bytes
    else:
        reached = max(table.clocks.closed.highest(shards), table.clocks.worker(rank).highest(shards))
        result.clock.CopyFrom(clocks.to_proto(reached))
