"""The sending half of exactly once: keep each request, and resend it in order, until it is acknowledged.

A client sends to heads through an outbox, and a server forwards to its successors through another.
"""

import contextlib
import math
from collections.abc import Iterator

from psrpc.kernels.keys import same
from psrpc.protocol.wire.operation import MAX_KEPT_KEYS, NO_KEYS, PULL, PUSH, Array, Operation, Send, encode
from psrpc.protocol.wire.resend import ProbeTimer, ResendPolicy
from psrpc.protocol.wire.shard_map import Routes
from psrpc.protocol.wire.shards import Shards, to_bitmap
from psrpc.v1 import server_pb2 as pb

LEAST_KEPT_KEYS = 1024
"""A push usually has the keys of the pull before it. From this many, they cross the wire only once."""


class Request:
    """Operations on a set of shards. Subclasses hear how it goes."""

    session = 0
    sequence = 0
    settled = 0
    stamp: pb.Stamp | None = None
    everywhere = True
    """Whether servers that hold none of its keys must get it too."""

    def __init__(self, shards: Shards, operations: list[Operation]) -> None:
        self.shards = shards
        self.operations = operations
        self.remaining = shards
        self.was_sent = False

    def on_ack(self, part: "Part", ack: pb.Ack, payload: memoryview) -> None:
        """One server has answered. `payload` is only lent."""

    def on_unrouted(self, shards: Shards) -> None:
        """These shards have no server to send to, and are given up."""

    def on_done(self, now_s: float) -> None:
        """No shard remains."""


class Part:
    """What one server gets of a request."""

    __slots__ = ("operations", "positions", "probes_before", "request", "sent_s", "shards")

    def __init__(
        self, request: Request, shards: Shards, operations: list[Operation], positions: list[Array] | None
    ) -> None:
        self.request = request
        self.shards = shards
        self.operations = operations
        self.positions = positions  # Of each operation's keys in the request's. None: all of them.
        self.sent_s = 0.0
        self.probes_before = 0


class Link:
    """The parts that one server has not answered, by index."""

    def __init__(self, policy: ResendPolicy) -> None:
        self.send: Send | None = None
        self.timer = ProbeTimer(policy)
        self.parts: dict[int, Part] = {}
        self.last_index = 0
        self.last_number = 0
        self.probes = 0
        self.probed_s = 0.0
        self.awaited_ranks: list[int] = []
        self.kept = 0, NO_KEYS  # The last pull whose keys the server was asked to keep: its index, and those.
        self._may_resend = policy.enabled

    def reuse_keys(self, kind: int, keys: Array) -> tuple[bool, int]:
        """`keep_keys` and `keys_of`, for a new batch that starts with such an operation."""
        if not (LEAST_KEPT_KEYS <= len(keys) <= MAX_KEPT_KEYS and self._may_resend):
            return False, 0
        kept_index, kept_keys = self.kept
        is_known = kind == PUSH and kept_index not in self.parts and same(kept_keys, keys)
        return kind == PULL, kept_index if is_known else 0

    def restart(self) -> list[Part]:
        """Begin the counters again, and give back the unanswered parts."""
        parts, self.parts = list(self.parts.values()), {}
        self.last_index = self.last_number = 0
        self.kept = 0, NO_KEYS
        self.timer.due_s = math.inf
        return parts


class Outbox:
    def __init__(self, policy: ResendPolicy) -> None:
        self.epoch = 0
        self.version = 0
        self.links: dict[int, Link] = {}
        self.requests: dict[Request, float] = {}  # Oldest first, with when each came.
        self.resends = 0
        self.routes: Routes = {}
        self._policy = policy
        self._shard_count = 0

    def submit(self, request: Request, now_s: float) -> None:
        self.requests[request] = now_s
        self._dispatch(request, now_s)
        self._finish(request, now_s)

    def reroute(self, epoch: int, routes: Routes, shard_count: int, now_s: float) -> None:
        """Split all that is unanswered by a new map, and send it again in order."""
        self.epoch, self.routes, self._shard_count = epoch, routes, shard_count
        self.links = {peer: self.links.get(peer) or Link(self._policy) for peer in routes}
        for link in self.links.values():
            link.restart()
        requests = list(self.requests)
        for request in requests:
            self._dispatch(request, now_s)
        # Only now, since a finished request may cause a new one, which must not overtake these.
        for request in requests:
            self._finish(request, now_s)

    def connect(self, peer: int, send: Send | None, now_s: float) -> None:
        """A new stream to `peer` is open or, with no `send`, the old one has broken."""
        if link := self.links.get(peer):
            link.send = send
            for part in link.restart():
                self._append(link, part, now_s)

    def receive(self, peer: int, response: pb.ExchangeResponse, payload: memoryview, now_s: float) -> None:
        link = self.links.get(peer)
        if link is None or response.epoch != self.epoch or not (number := response.number):
            return
        skipped = number > link.last_number + 1
        link.last_number = max(number, link.last_number)
        if response.HasField("ack"):
            self._take_ack(link, response.ack, payload, now_s)
        elif self._policy.enabled:
            self._take_report(link, response.report, now_s)
        if skipped and link.parts and self._policy.enabled:
            link.timer.saw_loss()
            self._probe(link, now_s)

    def tick(self, now_s: float) -> float:
        """Probe links that are overdue, and return when to call again."""
        next_s = math.inf
        for link in self.links.values():
            timer = link.timer
            if timer.due_s <= now_s:
                timer.due_s = min(part.sent_s for part in link.parts.values()) + timer.timeout_s
                if timer.due_s <= now_s:
                    self._probe(link, now_s)
            if timer.due_s < next_s:
                next_s = timer.due_s
        return next_s

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """What is submitted meanwhile has been sent already."""
        sends = {link: link.send for link in self.links.values() if link.send}
        for link in sends:
            link.send = lambda header, payload: None
        try:
            yield
        finally:
            for link, send in sends.items():
                link.send = send

    def acknowledge(self, link: Link, index: int, now_s: float) -> None:
        """A part's ack has come, and its request has taken what that says."""
        part = link.parts.pop(index)
        if not link.parts:
            link.timer.due_s = math.inf
            link.awaited_ranks = []
        part.request.remaining &= ~part.shards
        self._finish(part.request, now_s)

    def parts(self) -> Iterator[tuple[int, Part]]:
        return ((peer, part) for peer, link in self.links.items() for part in link.parts.values())

    def clear(self) -> None:
        self.requests.clear()
        for link in self.links.values():
            link.restart()
            link.send = None

    def _dispatch(self, request: Request, now_s: float) -> None:
        wanted = request.remaining
        shares = [(peer, shards & wanted) for peer, shards in self.routes.items() if shards & wanted]
        if len(shares) == 1 and shares[0][1] == request.shards:
            self._append(self.links[shares[0][0]], Part(request, wanted, request.operations, None), now_s)
            return
        groups = tuple(shards for _, shards in shares)
        pieces = (
            [operation.split(groups, self._shard_count) for operation in request.operations] if groups else []
        )
        if unrouted := wanted & ~sum(groups):
            request.on_unrouted(unrouted)
        request.remaining = 0
        for share, (peer, shards) in enumerate(shares):
            operations = [piece[share][0] for piece in pieces]
            if request.everywhere or any(len(operation.keys) for operation in operations):
                request.remaining |= shards
                positions = [piece[share][1] for piece in pieces]
                self._append(self.links[peer], Part(request, shards, operations, positions), now_s)

    def _append(self, link: Link, part: Part, now_s: float) -> None:
        link.last_index += 1
        link.parts[link.last_index] = part
        self._transmit(link, link.last_index, part, now_s, is_new=True)

    def _transmit(self, link: Link, index: int, part: Part, now_s: float, is_new: bool = False) -> None:
        if link.send is None:
            return
        request = part.request
        message = pb.ExchangeRequest()
        message.epoch = self.epoch
        batch = message.batch
        batch.index, batch.version, batch.shards = index, self.version, to_bitmap(part.shards)
        batch.session, batch.sequence, batch.settled = request.session, request.sequence, request.settled
        if request.stamp is not None:
            batch.stamp.CopyFrom(request.stamp)
        is_kept = False
        if is_new and part.operations:
            first = part.operations[0]
            batch.keep_keys, batch.keys_of = is_kept, _ = link.reuse_keys(first.header.kind, first.keys)
        payload = encode(part.operations, batch)
        link.send(message.SerializeToString(), payload)
        if is_kept:
            link.kept = index, first.keys.copy()
        request.was_sent = True
        part.sent_s, part.probes_before = now_s, link.probes
        link.timer.sent(now_s)

    def _probe(self, link: Link, now_s: float) -> None:
        assert link.send is not None
        link.probes += 1
        link.probed_s = now_s
        link.timer.probed(now_s)
        probe = pb.Probe(number=link.probes, unanswered=list(link.parts))
        link.send(pb.ExchangeRequest(epoch=self.epoch, probe=probe).SerializeToString(), [])

    def _take_ack(self, link: Link, ack: pb.Ack, payload: memoryview, now_s: float) -> None:
        if (part := link.parts.get(ack.index)) is None:
            return
        part.request.on_ack(part, ack, payload)
        if part.probes_before == link.probes:  # Else the time includes a repair.
            link.timer.measured(now_s - part.sent_s)
        self.acknowledge(link, ack.index, now_s)

    def _take_report(self, link: Link, report: pb.Report, now_s: float) -> None:
        if report.probe:
            link.awaited_ranks = list(report.awaited_ranks)
            if report.probe == link.probes:
                link.timer.measured(now_s - link.probed_s)
        for index in report.missing:
            part = link.parts.get(index)
            # A part sent again since that probe left is still on its way.
            if part and (not report.probe or part.probes_before < report.probe):
                link.timer.saw_loss()
                self.resends += 1
                link.kept = 0, NO_KEYS  # The server may lack them, and a resend does not ask it again.
                self._transmit(link, index, part, now_s)

    def _finish(self, request: Request, now_s: float) -> None:
        if not request.remaining and request in self.requests:
            del self.requests[request]
            request.on_done(now_s)
