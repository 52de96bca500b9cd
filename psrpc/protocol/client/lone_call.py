"""A shortcut for the commonest call: one push or pull of one chunk, by a session with nothing else to do.

It is sent as the session would send it, but without the records that resending and timing out need. If each
server just acknowledges it, only the counters move. Anything else makes it an ordinary call, as of when it left.
"""

import math
from typing import NamedTuple

from psrpc.kernels.keys import same, take_rows
from psrpc.protocol.client.call import OpenTable
from psrpc.protocol.client.chunks import Pull, Write
from psrpc.protocol.wire.operation import NO_KEYS, Array, Operation, append_padded
from psrpc.protocol.wire.outbox import Link, Outbox
from psrpc.protocol.wire.shards import Shards, to_bitmap
from psrpc.v1 import server_pb2 as pb


class Head(NamedTuple):
    """A server, and a message to it in which only a few numbers are left to set."""

    peer: int
    link: Link
    message: pb.ExchangeRequest
    batch: pb.Batch
    header: pb.Operation


Share = tuple[Head, Array, Array | None]
"""A head that has some of a call's keys, those keys, and their positions in the call (None: all)."""


class Heads:
    """Where a session's lone calls go, under one view."""

    def __init__(self, outbox: Outbox, session: int, shard_count: int) -> None:
        self.epoch = outbox.epoch
        self._heads = []
        self._groups: tuple[Shards, ...] = tuple(outbox.routes.values())
        self._shard_count = shard_count
        self._last: tuple[Array, list[Share]] = NO_KEYS, []
        for peer, shards in outbox.routes.items():
            batch = pb.Batch(session=session, version=outbox.version, shards=to_bitmap(shards))
            message = pb.ExchangeRequest(epoch=outbox.epoch, batch=batch)
            batch = message.batch
            self._heads.append(Head(peer, outbox.links[peer], message, batch, batch.operations.add()))

    def share_out(self, keys: Array) -> list[Share]:
        """A push usually has the keys of the pull before it, and comparing is cheaper than routing."""
        heads = self._heads
        if len(heads) == 1:
            return [(heads[0], keys, None)]
        if not same(self._last[0], keys):
            parts = zip(
                heads, Operation(heads[0].header, keys).split(self._groups, self._shard_count), strict=True
            )
            self._last = (
                keys.copy(),
                [(head, part.keys, positions) for head, (part, positions) in parts if len(positions)],
            )
        return self._last[1]


class LoneCall:
    started_s = 0.0
    patience_s = math.inf
    """How long from its start it may go unanswered before a probe or its deadline is due."""
    _epoch = 0

    def __init__(self, table: OpenTable, step: Write | Pull) -> None:
        self.table = table
        self.step = step
        self.unanswered: dict[int, tuple[Link, int, Array | None]] = {}
        """By server: its link, and the number and the positions of its keys."""
        self.answered: list[Link] = []

    def send(self, heads: Heads, sequence: int, now_s: float) -> bool:
        """Sends nothing unless every stream that it needs is open."""
        step = self.step
        all_keys, values = step.whole()
        shares = heads.share_out(all_keys)
        for share in shares:
            if share[0].link.send is None:
                return False
        self.started_s, self._epoch = now_s, heads.epoch
        for (peer, link, message, batch, header), keys, positions in shares:
            batch.index = index = link.last_index + 1
            batch.sequence, batch.settled = sequence, sequence - 1
            batch.keep_keys, batch.keys_of = is_kept, keys_of = link.reuse_keys(step.kind, keys)
            payload = [] if keys_of else [keys]
            header.kind, header.table, header.count = step.kind, step.table, len(keys)
            rows = values if values is None or positions is None else take_rows(values, positions)
            header.value_bytes = 0 if rows is None else append_padded(payload, rows)
            link.send(message.SerializeToString(), payload)  # type: ignore[misc]
            if is_kept:
                link.kept = index, keys.copy()
            self.unanswered[peer] = link, len(keys), positions
            self.patience_s = min(self.patience_s, link.timer.timeout_s)
        return True

    def receive(self, peer: int, response: pb.ExchangeResponse, payload: memoryview, now_s: float) -> bool:
        """Take the ack that is expected. Any other response changes nothing, and gives False."""
        if peer not in self.unanswered:
            return False
        (link, count, positions), ack, step = self.unanswered[peer], response.ack, self.step
        if ack.index != link.last_index + 1 or response.epoch != self._epoch:
            return False
        results = ack.results
        if isinstance(step, Pull):
            size = count * self.table.spec.row_bytes
            if len(results) != 1 or len(payload) != size + -size % 8:
                return False
            if (result := results[0]).value_bytes != size or result.operation or result.HasField("failure"):
                return False
            step.receive(slice(0, len(step.keys)), result, payload[:size], positions)
        elif results:
            return False
        link.last_number = max(response.number, link.last_number)
        link.timer.measured(now_s - self.started_s)
        del self.unanswered[peer]
        self.answered.append(link)
        return True
