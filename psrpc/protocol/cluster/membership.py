"""The scheduler's decisions about servers: who is live, and how the shard map follows from that."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from psrpc.errors import InvalidArgumentError, ResourceExhaustedError, UnavailableError
from psrpc.protocol.cluster import placement
from psrpc.protocol.cluster.placement import Chain, Layout
from psrpc.protocol.cluster.zones import Zones, arrange, zone_of
from psrpc.protocol.wire.shard_map import describe
from psrpc.protocol.wire.shards import every_shard, from_bitmap
from psrpc.spec import check_name
from psrpc.v1 import common_pb2 as pb

LIVE, SILENT, GONE = pb.MEMBER_STATE_LIVE, pb.MEMBER_STATE_SILENT, pb.MEMBER_STATE_GONE
States = Mapping[int, pb.MemberState]
MAX_SERVERS = 1024
MAX_WARNINGS = 8
REATTACH_S = 0.3
"""A stream breaks only when a process or a connection has ended, so this wait can be short."""
RESTART_GRACE_S = 5.0
GATHER_S, LONGEST_GATHER_S = 0.3, 2.0
"""How long a planned change of the shard map waits for another one, and for all of them."""


def _standing(member: pb.Member) -> pb.MemberState:
    """A half-dead server stays live while it has the last copy of a shard, but chains treat it as silent."""
    return SILENT if member.fault and member.state == LIVE else member.state


class Membership:
    """Changes `view` in place, raising its version each time."""

    def __init__(self, view: pb.View, first_servers: int, timeout_s: float, now_s: float) -> None:
        self.view = view
        self.first_servers = first_servers
        self._timeout_s = timeout_s
        self._streams: dict[str, int] = {}  # Open streams, by incarnation.
        self.heard_s: dict[int, float] = {}
        self.suspicions = 0
        """How often it has given up a server that may be alive."""
        self._doubted_s = -math.inf
        self._deadlines_s = {member.id: now_s + timeout_s + RESTART_GRACE_S for member in view.servers}
        self._members = {member.incarnation: member for member in view.servers}
        self._planned_for: list[int] = []
        self._reunion_ends_s = self._epoch_s = self._settle_s = self._latest_settle_s = now_s
        self._set_layout(placement.layout_of(view))

    def find(self, incarnation: str) -> pb.Member | None:
        return self._members.get(incarnation)

    def attach(self, server: pb.Member, now_s: float) -> None:
        check_name(server.name, "server")
        check_name(server.zone or "none", "zone")
        if not server.incarnation or not server.address:
            raise InvalidArgumentError("a server needs an address and an incarnation")
        if self.find(server.incarnation) is None:
            self._admit(server)
            self._gather(now_s)
        self._streams[server.incarnation] = self._streams.get(server.incarnation, 0) + 1
        self.heartbeat(server.incarnation, [], now_s)

    def detach(self, incarnation: str, now_s: float) -> None:
        self._streams[incarnation] -= 1
        if not self._streams[incarnation]:
            del self._streams[incarnation]
            if member := self.find(incarnation):
                self._deadlines_s[member.id] = min(self._deadlines_s[member.id], now_s + REATTACH_S)

    def detached(self) -> list[pb.Member]:
        """Servers that may have ended, and are worth a knock."""
        return [m for m in self.view.servers if m.state != GONE and m.incarnation not in self._streams]

    def found_gone(self, incarnation: str, now_s: float) -> None:
        if (member := self.find(incarnation)) and incarnation not in self._streams:
            self._set_state(member, GONE)
            self.settle(now_s)

    def heartbeat(self, incarnation: str, finished: Iterable[pb.Chain], now_s: float) -> None:
        member = self.find(incarnation)
        if member is None or incarnation not in self._streams:
            return
        self.heard_s[member.id] = now_s
        self._deadlines_s[member.id] = now_s + self._timeout_s
        if member.state != LIVE and (not member.fault or self.holds_shards(member.id)):
            if member.state == SILENT and all(other.state != LIVE for other in self.view.servers):
                self._reunion_ends_s = now_s + RESTART_GRACE_S
            self._set_state(member, LIVE)
        for chain in finished:
            if move := self._moves.get(name := (member.id, chain.since, from_bitmap(chain.shards))):
                self._finished.add(move)
                del self._moves[name]
                self._gather(now_s)
                self._pauses -= move.paused
                if move.paused and not self._pauses:  # Writes wait for these.
                    self._latest_settle_s = now_s
        self._settle_if_due(now_s)

    def give_up(self, member: pb.Member, witness: int, since_s: float, now_s: float) -> None:
        """Fail a server over before its timeout, because `witness` could not reach it from `since_s` on."""
        if witness in self.heard_s:
            self.heard_s[witness] = now_s
        self._doubted_s = max(self._doubted_s, since_s)
        self._set_state(member, SILENT)
        self.settle(now_s)

    def set_fault(self, member: pb.Member, fault: str, now_s: float) -> None:
        """A half-dead server leaves every chain that has another copy. With no fault, it may take shards again."""
        member.fault = fault
        self.suspicions += bool(fault)
        self.view.version += 1
        self.settle(now_s)

    def drain(self, name: str, stopping: bool, now_s: float) -> pb.Member:
        member = next((m for m in self.view.servers if m.name == name and m.state == LIVE), None)
        if member is None:
            names = ", ".join(m.name for m in self.view.servers if m.state == LIVE) or "none"
            raise InvalidArgumentError(f"no live server is named {name!r}; the live ones are: {names}")
        if not member.draining:
            if not stopping and self.eligible() == [member.id]:
                raise InvalidArgumentError(f"no other server can take the shards of {name}; start one first")
            member.draining = True
            self.view.version += 1
            self._gather(now_s)
            self._settle_if_due(now_s)
        return member

    def tick(self, now_s: float) -> None:
        for member in self.view.servers:
            if member.state == LIVE and self._deadlines_s[member.id] <= now_s:
                self._set_state(member, SILENT)
        failed = (member for member in self.view.servers if _standing(member) != LIVE)
        if any(self.holds_shards(member.id) or member.incarnation not in self._streams for member in failed):
            # A late message from a server's predecessor revives it, and no knock tells the two apart.
            taken = {member.address for member in self.view.servers if member.state == LIVE}
            for member in self.detached():
                if member.state == SILENT and member.address in taken:
                    self._set_state(member, GONE)
            self.settle(now_s)
        self._settle_if_due(now_s)

    def forgive(self, pause_s: float) -> None:
        """The scheduler itself stood still, so the silence is not the servers'."""
        self._deadlines_s = {member: deadline_s + pause_s for member, deadline_s in self._deadlines_s.items()}

    def eligible(self) -> list[int]:
        return [
            member.id for member in self.view.servers if _standing(member) == LIVE and not member.draining
        ]

    def holds_shards(self, member: int) -> bool:
        return member in self._holders

    def problems(self) -> list[str]:
        view, members = self.view, {member.id: member for member in self.view.servers}
        if not view.epoch:
            return [f"{len(self.eligible())} of the first {self.first_servers} servers have joined"]
        counts: dict[str, int] = {}
        can_move = bool(self.eligible())
        for chain, shards in self._layout.items():
            head = members[chain.servers[0]]
            if head.state != LIVE:
                problem = f"{'are lost with' if head.state == GONE else 'wait for'} {describe(head)}"
            elif head.fault:
                problem = f"have no sound copy, since {describe(head)} {head.fault}"
            elif chain.since or (chain.servers != chain.target and can_move):
                problem = "are moving"
            elif sum(members[server].state == LIVE for server in chain.servers) < view.replicas:
                problem = f"have fewer than {view.replicas} replicas"
            else:
                continue
            counts[problem] = counts.get(problem, 0) + shards.bit_count()
        return [f"{count} shards {problem}" for problem, count in counts.items()]

    def warnings(self) -> list[str]:
        """What is no fault, but would make one worse."""
        zones, crowded = self._zones(), Counter[str]()
        for chain, shards in self._layout.items():
            if chain.servers == chain.target:
                counts = Counter(zones[server] for server in chain.servers)
                crowded.update({zone: shards.bit_count() for zone, count in counts.items() if count > 1})
        half_dead = [member for member in self.view.servers if member.fault and member.state != GONE]
        return [
            f"{describe(member)} takes no shards, since it {member.fault}; mend that, or replace it"
            for member in half_dead[:MAX_WARNINGS]
        ] + [
            f"{count} shards have more than one replica {'in' if zone.startswith('zone') else 'on'} {zone}; "
            "add servers elsewhere"
            for zone, count in crowded.most_common(MAX_WARNINGS)
        ]

    def view_without(self, leaving: int) -> pb.View:
        """Where the shards would come to lie if this server were drained too."""
        _, layout = self._plan(self._layout, [server for server in self.eligible() if server != leaving])
        chains = placement.to_protos(placement.each(layout, lambda chain: chain.at_rest(chain.target)))
        return pb.View(shards=self.view.shards, servers=self.view.servers, chains=chains)

    def settle(self, now_s: float) -> None:
        """Bring the shard map one step nearer to what the servers' states call for."""
        view, eligible = self.view, self.eligible()
        self._settle_s = self._latest_settle_s = math.inf
        if view.epoch or len(eligible) >= self.first_servers:
            layout = self._layout or {Chain(): every_shard(view.shards)}
            states = {member.id: _standing(member) for member in view.servers}
            waits, is_empty = self._waits_for_reunion(now_s), bool(eligible) and not view.tables
            zones = self._zones()
            layout = placement.each(
                layout, lambda c: placement.finish(c, zones) if c in self._finished else c
            )
            layout = placement.each(
                layout, lambda chain: self._without_failed(chain, states, waits, is_empty, now_s)
            )
            if eligible and (eligible != self._planned_for or any(not chain.target for chain in layout)):
                ring, layout = self._plan(layout, eligible)
                if ring != view.ring:
                    view.ring[:], view.version = ring, view.version + 1
            self._planned_for = eligible
            if not waits:
                layout = placement.each(layout, lambda chain: self._advanced(chain, states, eligible, zones))
            if layout != self._layout:
                del view.chains[:]
                view.chains.extend(placement.to_protos(layout))
                self._set_layout(layout)
                self._new_epoch()
                self._epoch_s = now_s
        for index, member in reversed(list(enumerate(view.servers))):
            if _standing(member) == LIVE or self.holds_shards(member.id):
                continue
            self._set_state(member, _standing(member))
            # A half-dead one is remembered over a restart, or it would join again as a sound one.
            may_return = member.fault and member.state != GONE and now_s < self._deadlines_s[member.id]
            if member.incarnation not in self._streams and not may_return:
                self.heard_s.pop(member.id, None)
                del self._members[member.incarnation], self._deadlines_s[member.id], view.servers[index]
                view.version += 1

    def _plan(self, layout: Layout, servers: list[int]) -> tuple[list[int], Layout]:
        view, chosen = self.view, set(servers)
        ring, zones = arrange(view.ring, [m for m in view.servers if m.id in chosen], view.replicas)
        return ring, placement.retarget(layout, ring, view.replicas, zones)

    def _zones(self) -> Zones:
        return {member.id: zone_of(member) for member in self.view.servers}

    def _gather(self, now_s: float) -> None:
        """Set the time for a planned change: a join, a drain, or the end of a move.

        Each epoch makes everyone send again what is unanswered. So while shards move, changes go together, and
        moves that took long are followed by a gap in which clients catch up.
        """
        waits = self._moves or (self._finished and now_s > self._epoch_s + GATHER_S)
        self._settle_s = now_s + GATHER_S if waits else now_s
        self._latest_settle_s = min(self._latest_settle_s, now_s + LONGEST_GATHER_S)

    def _settle_if_due(self, now_s: float) -> None:
        if min(self._settle_s, self._latest_settle_s) <= now_s:
            self.settle(now_s)

    def _set_layout(self, layout: Layout) -> None:
        self._layout = layout
        self._holders = {server for chain in layout for server in (*chain.servers, chain.joining)}
        # The moves that have yet to be reported as finished, keyed as their heads' heartbeats name them.
        self._moves = {(c.servers[0], c.since, shards): c for c, shards in layout.items() if c.since}
        self._pauses = sum(chain.paused for chain in layout)
        self._finished: set[Chain] = set()

    def _admit(self, server: pb.Member) -> None:
        if len(self.view.servers) >= MAX_SERVERS:
            raise ResourceExhaustedError(f"a cluster has at most {MAX_SERVERS} servers")
        for old in self.view.servers:
            if old.name == server.name and old.address != server.address and old.incarnation in self._streams:
                raise UnavailableError(f"{describe(old)} has that name; stop it, or choose another --name")
        for old in self.view.servers:
            if old.name == server.name or old.address == server.address:
                self._set_state(old, GONE)
        self.view.version += 1
        member = self.view.servers.add()
        member.CopyFrom(server)
        member.id, member.state, member.fault = self.view.version, LIVE, ""
        self._members[member.incarnation] = member

    def _set_state(self, member: pb.Member, state: pb.MemberState) -> None:
        if member.state != state:
            is_loss = GONE in (member.state, state) and any(c.servers[0] == member.id for c in self._layout)
            member.state = state
            self.suspicions += state == SILENT
            self._latest_settle_s = -math.inf  # Or a view would show shards as lost that have a replica.
            self.view.version += 1
            if is_loss:  # Routes leave out what is lost, so they have changed.
                self._new_epoch()

    def _new_epoch(self) -> None:
        self.view.version += 1
        self.view.epoch = self.view.version

    def _waits_for_reunion(self, now_s: float) -> bool:
        """If all were silent, it was likely the scheduler that was cut off, and they come back one by one."""
        if now_s >= self._reunion_ends_s or not self.view.tables:
            return False
        silent = {member.id for member in self.view.servers if member.state == SILENT}
        return any(silent.intersection(chain.servers) for chain in self._layout)

    def _without_failed(
        self, chain: Chain, states: States, waits: bool, is_empty: bool, now_s: float
    ) -> Chain:
        live = tuple(server for server in chain.servers if states[server] == LIVE)
        lately_s = max(now_s - self._timeout_s / 2, self._doubted_s)
        if is_empty:
            if not live:
                return Chain()  # There are no rows to lose.
        # A survivor must have been heard lately, or it may only be the slower of two to time out.
        elif waits or not any(self.heard_s.get(server, -math.inf) > lately_s for server in live):
            live = tuple(server for server in chain.servers if states[server] != GONE) or chain.servers
        # A move ends even if no server leaves, or a joining server could be tied to a dead head for good.
        is_whole = all(states[server] == LIVE for server in (*chain.servers, chain.joining) if server)
        return chain if is_whole else chain.at_rest(live)

    def _advanced(self, chain: Chain, states: States, eligible: list[int], zones: Zones) -> Chain:
        if not chain.servers:
            return replace(chain, servers=chain.target)
        if chain.since or not eligible or any(states[server] != LIVE for server in chain.servers):
            return chain
        return placement.step(chain, self.view.version + 1, zones)
