"""A server's decisions: order clients' batches as a head, and repeat other heads' entries as a replica."""

from psrpc.errors import Error, ResourceExhaustedError
from psrpc.protocol.server import checks
from psrpc.protocol.server.eviction import Eviction
from psrpc.protocol.server.migration import Migration
from psrpc.protocol.server.observer import Observer
from psrpc.protocol.server.reads import SCAN_KEYS, Reads, Wait, dropped_error
from psrpc.protocol.server.replica import Entry, Replica
from psrpc.protocol.server.shortcut import Shortcut
from psrpc.protocol.wire import clocks, failures
from psrpc.protocol.wire.failures import ProtocolError
from psrpc.protocol.wire.inbox import Inbox, Reply, Room
from psrpc.protocol.wire.operation import (
    ASSIGN,
    CLOSE,
    COUNT,
    LOAD,
    MAX_BATCH_BYTES,
    PULL,
    PUSH,
    READS,
    REFUSE,
    SCAN,
    Array,
    Operation,
    Send,
)
from psrpc.protocol.wire.outbox import Outbox
from psrpc.protocol.wire.resend import ResendPolicy
from psrpc.protocol.wire.shard_map import Duties
from psrpc.protocol.wire.shards import Shards, every_shard, from_bitmap, to_flags
from psrpc.v1 import common_pb2
from psrpc.v1 import server_pb2 as pb

HELD_BUDGET_BYTES = 2**26
"""Past this much held in a table, a push is acknowledged only once the round before its own has closed."""


class Node:
    def __init__(self, me: common_pb2.Member, policy: ResendPolicy, observer: Observer | None = None) -> None:
        self.view = common_pb2.View()
        self.epoch = 0
        self.duties = Duties.of(self.view, me.incarnation)
        self.replica = Replica()
        self.outbox = Outbox(policy)
        self.inboxes: dict[Inbox, None] = {}
        self.duplicates = 0
        self._me = me
        self._observer = observer or Observer()
        self._reads = Reads(self.replica, self._observer)
        self._tables: dict[int, common_pb2.Table] = {}
        self._group_sizes: dict[int, int] = {}
        self._moves: dict[tuple[int, bytes], Migration] = {}
        self._stamps = 0
        self._refusals: list[Entry] = []  # Those that may not have reached every replica.
        self._eviction = Eviction(self.replica, self._order)
        self._shortcut = Shortcut(self.replica, self.view, self.duties, me)

    def open_inbox(self, send: Send, room: Room | None = None) -> Inbox:
        inbox = Inbox(self, send, room)
        self.inboxes[inbox] = None
        return inbox

    def close_inbox(self, inbox: Inbox) -> None:
        del self.inboxes[inbox]
        inbox.restart(self.epoch)
        self._reads.wake()

    def set_view(self, view: common_pb2.View, now_s: float) -> None:
        if view.version <= self.view.version:
            return
        held, self.view, self.epoch = self.duties.held, view, view.epoch
        self.duties = Duties.of(view, self._me.incarnation)
        self._tables = {table.id: table for table in view.tables}
        self._group_sizes = {group.id: len(group.ranks) for group in view.groups}
        self.replica.set_view(view)
        if released := held & ~self.duties.held:
            self.replica.forget(released)
        self._eviction.set_duties(self.duties)
        self._shortcut = Shortcut(self.replica, view, self.duties, self._me)
        self.outbox.version = view.version
        if view.epoch != self.outbox.epoch:
            # First, since entries that now have nowhere to go must not be acknowledged in the old epoch.
            for inbox in self.inboxes:
                inbox.drop_older_than(view.epoch)
            self.outbox.reroute(view.epoch, self.duties.successors, view.shards, now_s)
            self._start_moves(now_s)
        for table_id, table in self.replica.tables.items():
            if table.spec.clocked:
                self._close_rounds(table_id, now_s)
        self._reads.wake()
        for inbox in self.inboxes:
            inbox.resume(now_s)
        self.advance_moves(now_s)

    def tick(self, now_s: float) -> float:
        """Do what is due, and return when to call again. Call after a view or an ack, too."""
        return min(self._eviction.tick(now_s), self.outbox.tick(now_s))

    def advance_moves(self, now_s: float) -> None:
        """Call after the outbox has taken an ack."""
        for move in self._moves.values():
            move.advance(now_s)

    def finished_moves(self) -> list[common_pb2.Chain]:
        return [move.chain for move in self._moves.values() if move.is_finished]

    def awaited_ranks(self, inbox: Inbox) -> list[int]:
        return self._reads.awaited_ranks(inbox)

    def is_ready_for(self, batch: pb.Batch) -> bool:
        # A session's id is the version that opened it.
        if max(batch.version, batch.session) > self.view.version:
            return False
        paused = self.duties.paused
        return not paused or batch.HasField("stamp") or not paused & self._shards_of(batch)

    def answer_at_once(self, batch: pb.Batch, operation: Operation, room: Room | None) -> Array | bool:
        if self._refusals and self._open_refusals():
            return False
        if (answer := self._shortcut.answer(batch, operation, room)) is not False:
            self._observer.count(batch.session, [operation])
        return answer

    def handle(self, reply: Reply, batch: pb.Batch, operations: list[Operation], now_s: float) -> None:
        if batch.HasField("stamp"):
            self._repeat(reply, batch, operations, now_s)
            return
        shards = self._shards_of(batch)
        self._check_batch(reply, batch, operations, shards)
        if (session := self.replica.sessions.get(batch.session)) is None:
            ended = failures.session_ended(batch.session)
            reply.message.ack.results.extend(failures.refusal(at, ended) for at in range(len(operations)))
            return
        self._observer.count(batch.session, operations)
        wait = Wait(reply, shards, [], [], batch.session)
        writes: list[tuple[int, Operation]] = []
        for position, operation in enumerate(operations):
            (wait.reads if operation.header.kind in READS else writes).append((position, operation))
            if operation.header.HasField("clock"):
                self._identify(operation.header, session, wait)
        if writes:
            self._write(reply, batch, shards, writes, now_s)
        if wait.reads and self._refusals and self._open_refusals():
            # A new head may accept what this one refused, and then this read would have missed that write.
            self._order_for(reply, Entry(shards, []), now_s)
        if wait.reads or wait.rounds:
            self._reads.submit(wait)

    def _shards_of(self, batch: pb.Batch) -> Shards:
        return from_bitmap(batch.shards) or self.duties.headed

    def _check_batch(
        self, reply: Reply, batch: pb.Batch, operations: list[Operation], shards: Shards
    ) -> None:
        if not shards or shards & ~self.duties.headed:
            raise ProtocolError(
                f"server {self._me.name} does not head the batch's shards in epoch {self.epoch}"
            )
        if not batch.sequence:
            raise ProtocolError("a batch's sequence starts at 1")
        count = self.view.shards
        checks.check_framing(
            operations, shards, None if shards == every_shard(count) else to_flags(shards, count)
        )
        received = asked = 0
        for operation in operations:
            header = operation.header
            received += operation.nbytes
            if header.kind == PULL and (table := self.replica.tables.get(header.table)):
                asked += len(operation.keys) * table.spec.row_bytes
            elif header.encoded and (table := self.replica.tables.get(header.table)):
                received += max(len(operation.keys) * table.spec.row_bytes - header.value_bytes, 0)
            if header.kind == SCAN:
                asked += 8 * SCAN_KEYS
        if max(received, asked) > MAX_BATCH_BYTES:
            raise ProtocolError(
                f"a batch carries or asks for over {MAX_BATCH_BYTES} bytes; send it in chunks"
            )
        reply.reserve(received + asked)

    def _identify(self, header: pb.Operation, session: common_pb2.Session, wait: Wait) -> None:
        """Keep only a clock from the table's own group, and note the round that it waits for."""
        table = self._tables.get(header.table)
        if table is None or not table.group or table.group != session.group:
            header.ClearField("clock")
            return
        header.rank, header.workers = session.rank, self._group_sizes[session.group]
        replica, clock = self.replica.tables[table.id], clocks.from_proto(header.clock)
        if header.kind == PUSH:
            if replica.held_bytes > HELD_BUDGET_BYTES:
                wait.rounds.append((table.id, clocks.behind(clock, 1)))
        elif header.kind in (PULL, COUNT, SCAN):
            wait.rounds.append((table.id, clocks.behind(clock, replica.spec.max_staleness)))

    def _write(
        self, reply: Reply, batch: pb.Batch, shards: Shards, writes: list[tuple[int, Operation]], now_s: float
    ) -> None:
        fresh = self.replica.dedup.unseen(batch.session, batch.sequence, shards)
        refused = False
        if fresh:
            if fresh != shards:
                writes = [(position, write.within(fresh, self.view.shards)) for position, write in writes]
            entry = Entry(fresh, self._decide(writes))
            entry.session, entry.sequence, entry.settled = batch.session, batch.sequence, batch.settled
            self._order_for(reply, entry, now_s)
            if refused := entry.has_refusal:
                self._open_refusals().append(entry)
            for operation in entry.operations:
                header = operation.header
                if header.HasField("clock") and not header.partial:
                    self._close_rounds(header.table, now_s)
        if fresh != shards:
            # An empty entry follows the original down the chain, so its ack vouches for both.
            self.duplicates += 1
            self._order_for(reply, Entry(shards & ~fresh, []), now_s)
        if refused or fresh != shards:
            self._report_refusals(reply, batch, shards, [position for position, _ in writes])

    def _open_refusals(self) -> list[Entry]:
        self._refusals = [entry for entry in self._refusals if entry in self.outbox.requests]
        return self._refusals

    def _decide(self, writes: list[tuple[int, Operation]]) -> list[Operation]:
        """Replace each write that must be refused by a record of that. `Shortcut` must decline those too."""
        decided, growth_bytes = [], 0
        for index, (_, operation) in enumerate(writes):
            header = operation.header
            try:
                if (table := self.replica.tables.get(header.table)) is None:
                    raise dropped_error(header.table)
                is_owned = header.kind == PUSH or self._tables[header.table].group
                if table.spec.clocked and is_owned and not header.HasField("clock"):
                    raise checks.outsider_error(table.spec.name, table.spec.consistency)
                if header.encoded:
                    operation = checks.decoded(operation, table)
                checks.check_write(operation, table)
                if self._me.max_memory_bytes and header.kind in (PUSH, ASSIGN, LOAD):
                    growth_bytes += self._check_memory(table.store.growth_bytes(operation.keys), growth_bytes)
            except Error as error:
                # A refused push still ticks its worker's clock.
                header.partial |= header.kind != PUSH
                header.kind = REFUSE
                header.refusal.CopyFrom(failures.refusal(index, error))
                operation = Operation(header)
            decided.append(operation)
        return decided

    def _check_memory(self, growth_bytes: int, promised_bytes: int) -> int:
        if growth_bytes and self.replica.nbytes + promised_bytes + growth_bytes > self._me.max_memory_bytes:
            raise ResourceExhaustedError(
                f"server {self._me.name} would pass its --max-memory of {self._me.max_memory_bytes} "
                "bytes, so it takes no new rows; delete rows, add a server or raise the limit"
            )
        return growth_bytes

    def _report_refusals(self, reply: Reply, batch: pb.Batch, shards: Shards, positions: list[int]) -> None:
        refused: dict[int, tuple[Shards, pb.Result]] = {}
        for part, refusal in self.replica.dedup.refusals(batch.session, batch.sequence, shards):
            refused[refusal.operation] = part | refused.get(refusal.operation, (0, refusal))[0], refusal
        for index, position in enumerate(positions):
            if index in refused:
                part, refusal = refused[index]
                result = reply.message.ack.results.add(operation=position, failure=refusal.failure)
                result.failure.maybe_applied |= part != shards

    def _close_rounds(self, table_id: int, now_s: float) -> None:
        table, definition = self.replica.tables[table_id], self._tables[table_id]
        closable = table.clocks.closable(self.duties.headed & ~self.duties.paused)
        for shards, clock in closable:
            if definition.HasField("ceiling"):
                clock = min(clock, clocks.from_proto(definition.ceiling))
            if shards := table.clocks.closed.below(shards, clock):
                close = pb.Operation(kind=CLOSE, table=table_id, clock=clocks.to_proto(clock))
                self._order(Entry(shards, [Operation(close)]), now_s)
        if closable:
            self._reads.wake()

    def _order_for(self, reply: Reply, entry: Entry, now_s: float) -> None:
        reply.holds += 1
        entry.on_commit = reply.release
        self._order(entry, now_s)

    def _order(self, entry: Entry, now_s: float, target: int = 0) -> None:
        """Give an entry its place, as the head of its shards."""
        growing = self._eviction.date(entry, now_s) if self._eviction.tables and not target else ()
        if entry.shards & self.duties.forwarded:
            self._stamps += 1
            entry.stamp = pb.Stamp(epoch=self.epoch, count=self._stamps, target=target)
        self._pass_on(entry, now_s)
        for table_id in growing:
            self._eviction.evict(table_id, now_s)

    def _repeat(self, reply: Reply, batch: pb.Batch, operations: list[Operation], now_s: float) -> None:
        entry = Entry(from_bitmap(batch.shards), operations)
        if entry.shards & ~(self.duties.held & ~self.duties.headed):
            raise ProtocolError(
                f"server {self._me.name} does not follow the batch's shards in epoch {self.epoch}"
            )
        entry.session, entry.sequence, entry.settled = batch.session, batch.sequence, batch.settled
        entry.stamp = batch.stamp
        checks.check_entry(operations, self.replica.tables, self.view.shards)
        reply.holds += 1
        entry.on_commit = reply.release
        self._pass_on(entry, now_s)

    def _pass_on(self, entry: Entry, now_s: float) -> None:
        if not entry.shards & self.duties.forwarded:
            self.replica.apply(entry, self.duties.member)
            entry.on_done(now_s)
            return
        for operation in entry.operations:
            operation.detach()
        # Forward first, so that the successor works while this server does. No ack can come in between.
        self.outbox.submit(entry, now_s)
        self.replica.apply(entry, self.duties.member)

    def _start_moves(self, now_s: float) -> None:
        moves = {}
        for chain in self.view.chains:
            if chain.since and chain.servers[0] == self.duties.member:
                name = chain.since, chain.shards
                moves[name] = self._moves.get(name) or Migration(chain, self.replica, self._order, now_s)
        self._moves = moves
