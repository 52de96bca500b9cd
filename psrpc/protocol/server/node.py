"""A server's decisions: order clients' batches as a head, and repeat other heads' entries as a replica."""

import logging
import math
from collections import deque
from collections.abc import Iterator, Sequence

from psrpc.errors import UnavailableError
from psrpc.kernels.columns import CLOCKED, PARTIAL
from psrpc.protocol.server.budget import Budget
from psrpc.protocol.server.eviction import Eviction
from psrpc.protocol.server.move import RETRY_S, Move
from psrpc.protocol.server.observer import Observer
from psrpc.protocol.server.reads import AwaitedRounds, Reads, Wait, refuse_all
from psrpc.protocol.server.replica import Entry, Replica, Warnings
from psrpc.protocol.server.validation import ANY_READ, ANY_WRITE, DOUBTFUL, DROPPED, Validator, stand_in
from psrpc.protocol.wire import clocks, failures, refusals
from psrpc.protocol.wire.columns import Columns
from psrpc.protocol.wire.failures import ProtocolError
from psrpc.protocol.wire.inbox import Inbox, Reply, Stream
from psrpc.protocol.wire.operation import (
    CLOSE,
    ENTER,
    PULL,
    PUSH,
    READS,
    REFUSE,
    SET_LR,
    WRITES,
    Array,
    Operation,
    Reserve,
    Send,
)
from psrpc.protocol.wire.outbox import Outbox
from psrpc.protocol.wire.resend import ResendPolicy
from psrpc.protocol.wire.shard_map import Duties, holders
from psrpc.protocol.wire.shards import Shards, from_bitmap
from psrpc.store.tables import Tables
from psrpc.v1 import common_pb2
from psrpc.v1 import server_pb2 as pb
from psrpc.v1.scheduler_pb2 import ViewChange

_NEEDS_RESULT = DROPPED | ANY_READ & ~(1 << PULL)
_NOT_FOR_READERS = ANY_WRITE | 1 << ENTER
_NO_CLOCKS: tuple[AwaitedRounds, list[int]] = [], []
HELD_BUDGET_BYTES = 2**26
"""Past this much held in a table, a push is acknowledged only once the round before its own has closed.

Near --max-memory it is less, so that a worker that runs ahead waits before it is refused.
"""

log = logging.getLogger(__name__)


class Node:
    def __init__(
        self,
        me: common_pb2.Member,
        policy: ResendPolicy,
        observer: Observer | None = None,
        stores: Tables | None = None,
    ) -> None:
        self.view = common_pb2.View()
        self.epoch = 0
        self.duties = Duties.of(self.view, me.incarnation)
        self.replica = Replica(stores)
        self._spills = self.replica.stores.spills
        self.replica.stores.waiting_keys = self._waiting_keys
        self.replica.stores.waiting_bytes = self._waiting_bytes
        self.outbox = Outbox(policy)
        self.inboxes: dict[Inbox, None] = {}
        self.duplicates = 0
        self._me = me
        self._observer = observer or Observer()
        self._reads = Reads(self.replica, self._observer)
        self._version = 0
        self._is_follower = False
        self.ceilings = self.replica.ceilings
        self._heeds_ceilings = True
        self.moves: dict[tuple[int, bytes], Move] = {}
        self._stamps = 0
        self._refusals: list[Entry] = []  # Those that may not have reached every replica.
        self._stalled: deque[tuple[Reply, Entry]] = deque()  # Other heads' entries that wait for memory.
        self.budget = Budget(me, self.replica, self._queued_bytes)
        self._eviction = Eviction(self.replica, self._order)
        self._validator = Validator(self.replica, me)

    def open_inbox(self, send: Send, reserve: Reserve | None = None, read_only: bool = False) -> Inbox:
        inbox = Inbox(self, send, reserve, read_only)
        self.inboxes[inbox] = None
        return inbox

    def close_inbox(self, inbox: Inbox) -> None:
        del self.inboxes[inbox]
        inbox.restart(self.epoch)
        self._reads.wake()

    def set_view(self, view: common_pb2.View, now_s: float, changes: Sequence[ViewChange] = ()) -> None:
        """`changes`, if given, lead from the last view to this one."""
        if view.version <= self._version:
            return
        held, replica, is_new_epoch = self.duties.held, self.replica, view.epoch != self.epoch
        self.view, self.epoch, self._version = view, view.epoch, view.version
        self._is_follower = bool(view.following)
        was_restoring = replica.restoring
        tables, groups = replica.set_view(view, changes)
        may_have_freed = is_new_epoch or not tables <= replica.tables.keys()
        if is_new_epoch or tables or not held:
            headed, self.duties = self.duties.headed, Duties.of(view, self._me.incarnation)
            if handed_over := headed & ~self.duties.headed:  # The next head may restore them.
                for table in replica.tables.values():
                    table.changes.forget(handed_over)
            if released := held & ~self.duties.held:
                replica.forget(released)
            self.budget.set_view(view, self.duties, tables, may_have_freed)
            self._eviction.set_duties(self.duties)
            self._validator.set_view(view, self.duties.headed, tables)
        if is_new_epoch or groups:
            tables |= {at for at, table in replica.tables.items() if is_new_epoch or table.group in groups}
        clocked = sorted(at for at in tables if at in replica.tables and replica.tables[at].spec.clocked)
        for table in map(replica.tables.__getitem__, clocked):
            table.follow(replica.groups.get(table.group))
        self.outbox.set_version(view.version)
        if is_new_epoch:
            # First, since entries that now have nowhere to go must not be acknowledged in the old epoch.
            for inbox in self.inboxes:
                inbox.drop_older_than(view.epoch)
            for entry in list(self.outbox.requests):
                if isinstance(entry, Entry) and entry.only_vouches:
                    del self.outbox.requests[entry]  # Its stream has ended.
            self.outbox.reroute(view.epoch, self.duties.successors, view.shards, now_s)
            self._start_moves(now_s)
        self._close_rounds(clocked, now_s)
        if may_have_freed or was_restoring:
            self._reads.wake()
        for inbox in self.inboxes:
            inbox.resume(now_s)
        self.advance_moves(now_s)

    def heed_ceilings(self, is_heeded: bool, now_s: float) -> None:
        """Rounds must not wait for a scheduler that is away. Its save sees that they went on, and begins again."""
        self._heeds_ceilings = is_heeded
        self._close_rounds(list(self.ceilings), now_s)

    def tick(self, now_s: float) -> float:
        """Do what is due, and return when to call again. Call after a view, an ack or word from the disk, too."""
        due_s = self._eviction.tick(now_s) if self._eviction.has_work else math.inf
        if self._spills and self.replica.stores.finish():
            for inbox in self.inboxes:
                inbox.resume(now_s)
        if self._stalled or self.moves:
            self._repeat_stalled(now_s)
            self.advance_moves(now_s)
            due_s = min(due_s, now_s + RETRY_S)
        if self._spills:  # Last, so that rows that have just been read are used before any is evicted.
            due_s = min(due_s, self.replica.stores.tend(now_s))
        return min(due_s, self.outbox.tick(now_s))

    def advance_moves(self, now_s: float) -> None:
        """Call after the outbox has taken an ack."""
        for move in self.moves.values():
            move.advance(now_s)

    def order_load(self, entry: Entry, now_s: float) -> None:
        """Order what this head has read from a checkpoint, or raise ResourceExhaustedError."""
        if not self.budget.surely_fits(entry.columns):
            self.budget.recount()
            for write in entry.columns.operations():
                self.budget.take(write)
        self._order(entry, now_s)

    def finished_moves(self) -> list[common_pb2.Chain]:
        return [move.chain for move in self.moves.values() if move.is_finished]

    def awaited_ranks(self, stream: Stream) -> list[int]:
        return self._reads.awaited_ranks(stream)

    def is_ready_for(self, epoch: int, batch: pb.Batch, columns: Columns) -> bool:
        # A session's id is the version that opened it.
        if epoch > self.epoch or batch.version > self._version or batch.session > self._version:
            return False
        paused = self.duties.paused
        if paused and not batch.HasField("stamp") and paused & (from_bitmap(batch.shards) or paused):
            return False
        return not self._spills or self._reads.are_rows_ready(batch, columns)

    def handle(self, reply: Reply, batch: pb.Batch, columns: Columns, now_s: float) -> None:
        if batch.HasField("stamp"):
            if reply.stream.read_only:
                raise ProtocolError("the read token does not admit a batch with a stamp")
            self._repeat(reply, batch, columns, now_s)
            return
        if not batch.sequence:
            raise ProtocolError("a batch's sequence starts at 1")
        session = self.replica.sessions.get(session_id := batch.session)
        columns, shards, found, held_bytes, asked_bytes = self._validator.check_batch(batch, columns, session)
        reply.nbytes = held_bytes + asked_bytes
        if session is None:
            refuse_all(reply, columns, failures.session_ended(session_id))
            reply.release()
            return
        if (session.read_only or reply.stream.read_only or self._is_follower) and (
            found & _NOT_FOR_READERS or columns.flags & CLOCKED
        ):
            refuse_all(reply, columns, refusals.read_only_error(self._is_follower))
            reply.release()
            return
        rounds, ticked = self._read_clocks(columns) if columns.flags & CLOCKED else _NO_CLOCKS
        if found & ANY_WRITE:
            self._write(reply, batch, columns, shards, found, now_s)
        if found & ANY_READ or rounds:
            if ticked:
                self._close_rounds(ticked, now_s)
            if found & ANY_READ and self._refusals and self._open_refusals():
                # A new head may accept what this one refused, and then this read would have missed that write.
                self._order_for(reply, _voucher(shards), now_s)
            if (rounds or self.replica.restoring) and not self._reads.is_due(shards, rounds, columns):
                self._reads.hold(
                    Wait(reply, shards, rounds, columns if found & ANY_READ else None, session_id)
                )
            elif found & _NEEDS_RESULT or columns.was_listed:
                self._reads.answer(reply, columns, shards)
            elif found & ANY_READ:
                self._reads.pull(reply, columns, asked_bytes)
            reply.release()
        else:
            reply.release()
            if ticked:  # A push is acknowledged once it is held, so its sender need not wait for this.
                self._close_rounds(ticked, now_s)
        self._observer.count(session_id, columns)

    def _read_clocks(self, columns: Columns) -> tuple[AwaitedRounds, list[int]]:
        """The rounds that a batch's answer waits for, and the tables whose clocks it advances."""
        rounds, ticked = [], []
        for table_id, kind, flags, _, _, generation, step in columns.each_header():
            if flags & CLOCKED:
                table = self.replica.tables[table_id]
                if kind == PUSH:
                    if table.rounds.nbytes > min(HELD_BUDGET_BYTES, self.budget.queue_room / 8):
                        rounds.append((table_id, clocks.behind((generation, step), 1)))
                    if not flags & PARTIAL:
                        ticked.append(table_id)
                elif kind in READS and kind != ENTER:
                    rounds.append((table_id, clocks.behind((generation, step), table.spec.max_staleness)))
        return rounds, ticked

    def _write(
        self, reply: Reply, batch: pb.Batch, columns: Columns, shards: Shards, found: int, now_s: float
    ) -> None:
        session, sequence, replica = batch.session, batch.sequence, self.replica
        fresh, is_refused = replica.dedup.unseen(session, sequence, shards), False
        if fresh:
            writes = columns
            if found & ANY_READ:
                writes = columns.replaced([each for each in columns.operations() if each.kind in WRITES])
            if fresh != shards:
                writes = writes.within(fresh, self.view.shards)
            if found & DOUBTFUL:
                writes = self._validator.decide(writes, replica.sessions[session].group)
            if replica.restoring:
                writes = self._validator.screen(writes, self._unless_restoring)
            if not self.budget.surely_fits(writes):
                self.budget.recount()
                writes = self._validator.screen(writes, self.budget.take)
            entry = Entry(fresh, writes)
            entry.session, entry.sequence, entry.settled = session, sequence, batch.settled
            self._order_for(reply, entry, now_s)
            if is_refused := entry.has_refusal:
                self._open_refusals().append(entry)
        if fresh != shards:
            # An empty entry follows the original down the chain, so its ack vouches for both.
            self.duplicates += 1
            self._order_for(reply, _voucher(shards & ~fresh), now_s)
        if is_refused or fresh != shards:
            self._report_refusals(reply, batch, columns, shards)

    def _unless_restoring(self, write: Operation) -> Operation:
        """A write counts as made just before its table's restore, which undoes it."""
        if write.table not in self.replica.restoring or write.kind == REFUSE:
            return write
        if write.kind == SET_LR:
            # Heads that have seen the restore end apply it, so dropping it here would leave two rates unnoticed.
            name = self.replica.tables[write.table].spec.name
            error = UnavailableError(f"table {name!r} is being restored; call set_lr again after the restore")
            error.applied = "unknown"
            raise error
        return stand_in(write, PUSH)

    def _open_refusals(self) -> list[Entry]:
        self._refusals = [entry for entry in self._refusals if entry in self.outbox.requests]
        return self._refusals

    def _report_refusals(self, reply: Reply, batch: pb.Batch, columns: Columns, shards: Shards) -> None:
        refused: dict[int, tuple[Shards, pb.Result]] = {}
        for part, refusal in self.replica.dedup.refusals(batch.session, batch.sequence, shards):
            refused[refusal.operation] = part | refused.get(refusal.operation, (0, refusal))[0], refusal
        writes = (position for position, header in enumerate(columns.each_header()) if header[1] in WRITES)
        results = []
        for index, position in enumerate(writes):
            if index in refused:
                part, refusal = refused[index]
                results.append(result := pb.Result(operation=position, failure=refusal.failure))
                result.failure.maybe_applied |= part != shards
        reply.results = results

    def _close_rounds(self, tables: list[int], now_s: float) -> None:
        closes: dict[Shards, list[Operation]] = {}
        for table_id in tables:
            known = self.replica.tables[table_id].clocks
            for shards, clock in known.closable(self.duties.headed & ~self.duties.paused):
                if table_id in self.ceilings and self._heeds_ceilings:
                    clock = min(clock, self.ceilings[table_id])
                    shards = known.closed.below(shards, clock)
                if shards:
                    close = Operation(table_id, CLOSE)
                    close.clock = clock
                    closes.setdefault(shards, []).append(close)
        for shards, operations in closes.items():
            self._order(Entry(shards, Columns.of(operations)), now_s)
        if closes:
            self._reads.wake()

    def _order_for(self, reply: Reply, entry: Entry, now_s: float) -> None:
        self._order(entry, now_s)
        if entry.stamp:
            reply.holds += 1
            entry.on_commit = reply.release

    def _order(self, entry: Entry, now_s: float, target: int = 0) -> None:
        """Give an entry its place, as the head of its shards."""
        growing = self._eviction.date(entry, now_s) if self._eviction.tables and not target else ()
        if entry.shards & self.duties.forwarded:
            self._stamps += 1
            entry.stamp = self.epoch, self._stamps, target
            if not target:
                entry.warnings = self.budget.warnings
        self._pass_on(entry, now_s)
        for table_id in growing:
            self._eviction.evict(table_id, now_s)

    def _repeat(self, reply: Reply, batch: pb.Batch, columns: Columns, now_s: float) -> None:
        entry = Entry(from_bitmap(batch.shards), columns)
        if entry.shards & ~(self.duties.held & ~self.duties.headed):
            raise ProtocolError(
                f"server {self._me.name} does not follow the batch's shards in epoch {self.epoch}"
            )
        entry.session, entry.sequence, entry.settled = batch.session, batch.sequence, batch.settled
        entry.stamp = (stamp := batch.stamp).epoch, stamp.count, stamp.target
        self._validator.check_entry(columns)
        if not columns or self.replica.has_seen(entry):
            # The original is on its way down the chain. Copies of it would multiply at each server and each epoch.
            entry.columns, entry.session, entry.only_vouches = Columns.of([]), 0, True
        entry.on_commit = reply.release
        if self._stalled or not self._try_to_repeat(reply, entry, now_s):
            if not self._stalled:
                log.error(
                    "out of memory, so writes to its replicas wait; drop a table, or replace this server"
                )
            entry.columns.detach()
            self._stalled.append((reply, entry))

    def _try_to_repeat(self, reply: Reply, entry: Entry, now_s: float) -> bool:
        """With no memory for an entry, a replica waits. If it stopped, one push could end every copy."""
        reply.results = entry.warnings = Warnings()
        if entry.stamp and entry.stamp[2] in (0, self.duties.member):
            if not self.budget.make_room(entry.columns):
                return False
            reply.results = self.budget.shortage or reply.results
        self._pass_on(entry, now_s)
        return True

    def _repeat_stalled(self, now_s: float) -> None:
        stalled = self._stalled
        # What came on a stream that has ended, or in an earlier epoch, is sent again.
        while stalled and (not stalled[0][0].stream.is_open or self._try_to_repeat(*stalled[0], now_s)):
            stalled.popleft()

    def _queued_bytes(self) -> tuple[int, int]:
        entries = (entry for entry in self.outbox.requests if entry.shards & self.duties.headed)
        return sum(entry.columns.nbytes for entry in entries), sum(inbox.nbytes for inbox in self.inboxes)

    def _waiting_keys(self) -> Iterator[tuple[int, Array]]:
        yield from self._reads.held_keys()
        for table_id, table in self.replica.tables.items():
            yield from ((table_id, keys) for keys in table.rounds.held_keys())

    def _waiting_bytes(self) -> int:
        return max(self._queued_bytes()) + sum(table.rounds.nbytes for table in self.replica.tables.values())

    def _pass_on(self, entry: Entry, now_s: float) -> None:
        if is_forwarded := entry.shards & self.duties.forwarded:
            # First, so that the successor works while this server does. No ack can come in between.
            entry.columns.detach()
            self.outbox.submit(entry, now_s)
        self.replica.apply(entry, self.duties.member)
        if not is_forwarded and entry.on_commit:
            entry.on_commit()

    def _start_moves(self, now_s: float) -> None:
        moves, brief = {}, {member.id for member in self.view.servers if member.takes_brief_states}
        for chain in self.view.chains:
            if chain.since and chain.servers[0] == self.duties.member:
                name = chain.since, chain.shards
                is_brief = brief.issuperset(holders(chain))
                moves[name] = self.moves.get(name) or Move(chain, self.replica, self._order, is_brief, now_s)
        self.moves = moves


def _voucher(shards: Shards) -> Entry:
    """An empty entry. Its ack shows that every earlier entry has reached every replica."""
    entry = Entry(shards, Columns.of([]))
    entry.only_vouches = True
    return entry
