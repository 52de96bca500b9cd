"""The sending half of exactly once: keep each request, and resend it in order, until it is acknowledged.

A client sends to heads through an outbox, and a server forwards to its successors through another.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from psrpc.protocol.wire.columns import ALL_KEYS
from psrpc.protocol.wire.link import Link, Part, Request, Route, Routing
from psrpc.protocol.wire.operation import Array, Reserve, Send
from psrpc.protocol.wire.resend import ResendPolicy
from psrpc.protocol.wire.shard_map import Routes
from psrpc.protocol.wire.shards import Shards, to_owners
from psrpc.v1 import server_pb2 as pb

_MAX_FANOUTS = 256


class _Fanout(NamedTuple):
    """Where a set of shards goes, under one view."""

    routes: list[Route]
    owners: Array
    unrouted: Shards


class Outbox:
    def __init__(self, policy: ResendPolicy) -> None:
        self.epoch = 0
        self.links: dict[int, Link] = {}
        self.requests: dict[Request, float] = {}  # Oldest first, with when each came.
        self.resends = 0
        self.has_repeated = False
        """A part has been sent twice, or given up, since the owner cleared this."""
        self.due_s = math.inf
        """No link needs a probe before this."""
        self._policy = policy
        self._version = self._shard_count = 0
        self._routes: Routes = {}
        self._fanouts: dict[Shards, _Fanout] = {}

    def submit(self, request: Request, now_s: float) -> None:
        """If that leaves no shard `remaining`, the caller must `finish` the request."""
        routes, owners, unrouted = self._fanouts.get(request.remaining) or self._fan_out(request.remaining)
        if len(routes) == 1 and routes[0].shards == request.shards:
            self._append(Part(request, routes[0], ALL_KEYS), now_s)
        else:
            if unrouted:
                request.on_unrouted(unrouted)
            columns, routing = request.columns, request.routing or Routing()
            if routing.owners is not owners:
                routing.owners, routing.selections = owners, columns.route(owners, len(routes))
            request.remaining, no_keys = 0, -1 if request.everywhere else 4 * len(columns)
            for route, selection in zip(routes, routing.selections, strict=True):
                if len(selection) != no_keys:
                    request.remaining |= route.shards
                    self._append(Part(request, route, selection), now_s)
        self.requests.setdefault(request, now_s)

    def finish(self, request: Request, now_s: float) -> None:
        del self.requests[request]
        request.on_done(now_s)

    def set_version(self, version: int) -> None:
        self._version, self._fanouts = version, {}

    def reroute(self, epoch: int, routes: Routes, shard_count: int, now_s: float) -> None:
        """Split all that is unanswered by a new map, and send it again in order."""
        for peer, part in self.parts():
            if part.request.was_sent and part.route.shards & ~routes.get(peer, 0):
                part.request.was_redirected = True
        self.epoch, self._routes, self._shard_count, self._fanouts = epoch, routes, shard_count, {}
        self.links = {peer: self.links.get(peer) or Link(self._policy) for peer in routes}
        for link in self.links.values():
            link.restart()
        requests, self.has_repeated = list(self.requests), True
        for request in requests:
            self.submit(request, now_s)
        # Only now, since a finished request may cause a new one, which must not overtake these.
        for request in requests:
            if not request.remaining and request in self.requests:
                self.finish(request, now_s)

    def connect(self, peer: int, send: Send | None, now_s: float, reserve: Reserve | None = None) -> None:
        """A new stream to `peer` is open or, with no `send`, the old one has broken."""
        if link := self.links.get(peer):
            link.send, link.reserve = send, reserve
            link.takes_columns, link.timer.shortest_trip_s = False, math.inf
            parts, self.has_repeated = link.restart(), True
            if send:  # Its answer gives the bare round trip, and says whether the server takes columns.
                self.probe(link, now_s)
            for part in parts:
                self._append(part, now_s)

    def receive(self, peer: int, response: pb.ExchangeResponse, payload: memoryview, now_s: float) -> None:
        link = self.links.get(peer)
        if link is None or response.epoch != self.epoch or not (number := response.number):
            return
        if (advance := number - link.last_number) > 0:
            link.last_number = number
        if not link.takes_columns:
            link.takes_columns = response.takes_columns
        ack = response.ack
        if not (index := ack.index):
            self._take_report(link, response.report, now_s)
        elif part := link.parts.get(index):
            request = part.request
            request.on_ack(part, ack, payload)
            del link.parts[index]
            if part.probes_before == link.probes:  # Else the time includes a repair.
                link.timer.measured(now_s - part.sent_s)
            request.remaining &= ~part.route.shards
            if not request.remaining:
                self.finish(request, now_s)
        if advance > 1 and link.parts and self._policy.enabled:
            link.timer.saw_loss()
            self.probe(link, now_s)

    def tick(self, now_s: float) -> float:
        """Probe links that are overdue, and return when to call again."""
        if self.due_s <= now_s:
            for link in self.links.values():
                timer = link.timer
                if timer.due_s <= now_s and not link.parts:
                    timer.stop()
                elif timer.due_s <= now_s:
                    timer.due_s = min(part.sent_s for part in link.parts.values()) + timer.timeout_s
                    if timer.due_s <= now_s:
                        self.probe(link, now_s)
            self.due_s = min((link.timer.due_s for link in self.links.values()), default=math.inf)
        return self.due_s

    def probe(self, link: Link, now_s: float) -> None:
        assert link.send is not None
        link.probes += 1
        link.probed_s = now_s
        if link.parts:
            self.due_s = min(self.due_s, link.timer.probed(now_s))
        probe = pb.Probe(number=link.probes, unanswered=list(link.parts))
        link.send(pb.ExchangeRequest(epoch=self.epoch, probe=probe).SerializeToString(), [], 0)

    def round_trip_s(self) -> float:
        """To the farthest server that has answered, with nothing in the way."""
        trips_s = [link.timer.shortest_trip_s for link in self.links.values()]
        return max([trip_s for trip_s in trips_s if trip_s < math.inf], default=0.0)

    def parts(self) -> Iterator[tuple[int, Part]]:
        return ((peer, part) for peer, link in self.links.items() for part in link.parts.values())

    def clear(self) -> None:
        self.requests.clear()
        self.has_repeated = True
        for link in self.links.values():
            link.restart()
            link.send = link.reserve = None

    def _fan_out(self, wanted: Shards) -> _Fanout:
        if len(self._fanouts) == _MAX_FANOUTS:
            self._fanouts.clear()
        routes = [
            Route(self.links[peer], shards & wanted, self.epoch, self._version)
            for peer, shards in self._routes.items()
            if shards & wanted
        ]
        groups = tuple(route.shards for route in routes)
        fanout = _Fanout(routes, to_owners(groups, self._shard_count), wanted & ~sum(groups))
        return self._fanouts.setdefault(wanted, fanout)

    def _append(self, part: Part, now_s: float) -> None:
        link = part.route.link
        link.last_index = index = link.last_index + 1
        link.parts[index] = part
        link.transmit(index, part, self._policy.enabled, now_s)
        if not link.timer.is_running and link.send:
            self.due_s = min(self.due_s, link.timer.start(now_s))

    def _take_report(self, link: Link, report: pb.Report, now_s: float) -> None:
        if report.probe:
            link.awaited = link.last_index, list(report.awaited_ranks)
            if report.probe == link.probes:
                link.timer.measured(now_s - link.probed_s)
        for index in report.missing if self._policy.enabled else ():
            part = link.parts.get(index)
            # A part sent again since that probe left is still on its way.
            if part and (not report.probe or part.probes_before < report.probe):
                link.timer.saw_loss()
                self.resends, self.has_repeated = self.resends + 1, True
                link.forget_keys()  # The server may lack them, and a resend does not ask it again.
                link.transmit(index, part, False, now_s)
                self.due_s = min(self.due_s, link.timer.start(now_s))
