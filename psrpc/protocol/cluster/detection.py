"""Failures that a heartbeat's timeout finds late or never: frozen servers, cut links and stuck loops.

A late heartbeat or a server's complaint is only a reason to ask. The evidence is a *knock*, in which one server
tries to reach others. Clients are never asked, so their own bad links evict nobody.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from psrpc.protocol.cluster.membership import GONE, LIVE, REATTACH_S, Membership
from psrpc.protocol.cluster.zones import zone_of
from psrpc.protocol.wire import features
from psrpc.protocol.wire.shard_map import describe, holders
from psrpc.v1.common_pb2 import Member
from psrpc.v1.scheduler_pb2 import Stalls
from psrpc.v1.server_pb2 import KnockRequest, KnockResponse

WITNESSES, REFEREES = 3, 8
"""How many servers of its chains knock at a silent server, and how many others help to judge a link."""
MAX_INQUIRIES = 64
KNOCKS_PER_TICK = 32
LONGEST_TICK_S = 0.25
"""These two keep a busy scheduler, to which many servers seem late, from making itself busier."""
KNOCK_S = 1.0
ANSWER_S = 5.0
"""For a knock's answer, on top of its patience."""
BLOCKED, COMPUTING, MUTE = 3, 10, 12
"""In units of `Timing.half_dead_s`, how long a loop may be blocked, how long it may compute without a break, and
how long a link may stay mute although knocks pass."""
LONGEST_PROBATION_S = 600.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Timing:
    interval_s: float = 0.5
    timeout_s: float = 3.0
    frozen_s: float = 1.1
    """The silence that is enough if the server's chain cannot reach it either."""

    @property
    def knock_s(self) -> float:
        return min(self.frozen_s / 2, 0.5)

    @property
    def late_s(self) -> float:
        return self.frozen_s - self.knock_s

    @property
    def half_dead_s(self) -> float:
        return max(self.timeout_s, 3.0)


class Knock(NamedTuple):
    """A call to make. `on_answer` takes the response, or None if the call fails, and the time."""

    server: Member
    request: KnockRequest
    on_answer: Callable[[KnockResponse | None, float], None]


@dataclass(eq=False)
class _Inquiry:
    """Knocks between some servers and referees. Only the first party's answer is waited for at length."""

    parties: tuple[int, ...]
    began_s: float
    conclude: Callable[["_Inquiry", float], None]
    awaited: set[int] = field(default_factory=set)
    answers: dict[int, KnockResponse] = field(default_factory=dict)

    def note(self, server: int, answer: KnockResponse | None, _: float) -> None:
        self.awaited.discard(server)
        if answer is not None:
            self.answers[server] = answer

    def is_over(self, now_s: float) -> bool:
        extra_s = ANSWER_S if self.parties[0] in self.awaited else KNOCK_S / 2
        return not self.awaited or now_s >= self.began_s + KNOCK_S + extra_s

    def broken(self) -> list[set[int]]:
        return [{server, other} for server, answer in self.answers.items() for other in answer.missed]


@dataclass
class _Probation:
    """A half-dead server comes back after its knocks have passed for `length_s`, which doubles with each relapse."""

    length_s: float
    other_end: int = 0
    well_since_s: float = math.inf


class Detector:
    def __init__(self, servers: Membership, timing: Timing, now_s: float) -> None:
        self._servers, self._view, self._timing = servers, servers.view, timing
        self._ticked_s = now_s
        # Servers that run find a new scheduler quickly, so the others are late sooner.
        self._started_s = now_s - REATTACH_S * (timing.frozen_s < timing.timeout_s)
        self._members: dict[int, Member] = {}
        self._mates: dict[int, set[int]] = {}
        self._epoch = -1
        self._has_heard_most = False
        self._stalls: dict[int, Stalls] = {}
        self._knocked_s: dict[int, float] = {}  # At a silent server.
        self._reached_s: dict[int, float] = {}
        self._inquired_s: dict[int, float] = {}
        self._inquiries: list[_Inquiry] = []
        self._probations: dict[int, _Probation] = {}

    def hear(self, incarnation: str, stalls: Stalls) -> None:
        if member := self._servers.find(incarnation):
            self._stalls.pop(member.id, None)
            if stalls.loop_s or stalls.links_s:
                self._stalls[member.id] = stalls

    def tick(self, now_s: float) -> list[Knock]:
        """Call many times a second."""
        has_paused, self._ticked_s = now_s - self._ticked_s > LONGEST_TICK_S, now_s
        if has_paused:  # Heartbeats and answers are waiting to be read.
            return []
        self._follow_view()
        self._has_heard_most = self._has_heard_most or self._hears_most(now_s)
        for inquiry in [inquiry for inquiry in self._inquiries if inquiry.is_over(now_s)]:
            self._inquiries.remove(inquiry)
            self._inquired_s.update(dict.fromkeys(inquiry.parties, now_s))
            if all(party in self._members for party in inquiry.parties):
                inquiry.conclude(inquiry, now_s)
        knocks: list[Knock] = []
        for member in self._members.values():
            if len(knocks) >= KNOCKS_PER_TICK:
                break
            if self._is_late(member.id, now_s):
                knocks += self._knock_at_silent(member, now_s)
            elif member.fault:
                knocks += self._try_out(member, now_s)
            elif member.id in self._stalls:
                knocks += self._look_into(member, self._stalls[member.id], now_s)
        return knocks

    def has_lost_most(self, now_s: float) -> bool:
        """A scheduler that never heard most servers is likely the successor of one that lost them. They have failed."""
        return self._has_heard_most and not self._hears_most(now_s)

    def _hears_most(self, now_s: float) -> bool:
        """Half of the zones, since the one that has failed may have had most of the servers."""
        present = [member for member in self._members.values() if member.state != GONE]
        heard = {
            zone_of(m) for m in present if m.id in self._servers.heard_s and not self._is_late(m.id, now_s)
        }
        return bool(heard) and 2 * len(heard) >= len(set(map(zone_of, present)))

    def _follow_view(self) -> None:
        members = {member.id: member for member in self._view.servers}
        for gone in self._members.keys() - members.keys():
            for record in (
                self._stalls,
                self._knocked_s,
                self._reached_s,
                self._inquired_s,
                self._probations,
            ):
                record.pop(gone, None)
        self._members = members
        if self._epoch != self._view.epoch:
            self._epoch, self._mates = self._view.epoch, defaultdict(set)
            for servers in map(holders, self._view.chains):
                for server in servers:
                    self._mates[server].update(other for other in servers if other != server)

    def _heard_s(self, server: int) -> float:
        return self._servers.heard_s.get(server, self._started_s)

    def _is_late(self, server: int, now_s: float) -> bool:
        return now_s - self._heard_s(server) >= self._timing.late_s

    def _is_sound(self, server: int, now_s: float) -> bool:
        member = self._members.get(server)
        is_heard = server in self._servers.heard_s and not self._is_late(server, now_s)
        return member is not None and member.state == LIVE and not member.fault and is_heard

    def _can_knock(self, servers: Iterable[int]) -> list[int]:
        return [server for server in servers if features.KNOCKS in self._members[server].features]

    def _knock_at_silent(self, member: Member, now_s: float) -> list[Knock]:
        suspect, timing = member.id, self._timing
        if member.state != LIVE or now_s < self._knocked_s.get(suspect, -math.inf) + timing.late_s:
            return []
        if member.may_miss_knocks and now_s < self._heard_s(suspect) + timing.timeout_s - timing.knock_s:
            return []
        witnesses = self._can_knock(mate for mate in self._mates[suspect] if self._is_sound(mate, now_s))
        if witnesses:
            self._knocked_s[suspect] = now_s
        request = KnockRequest(members=[suspect], patience_s=timing.knock_s)
        return [
            Knock(self._members[witness], request, partial(self._hear_witness, suspect, witness, now_s))
            for witness in sorted(witnesses, key=self._heard_s)[-WITNESSES:]
        ]

    def _hear_witness(
        self, suspect: int, witness: int, asked_s: float, answer: KnockResponse | None, now_s: float
    ) -> None:
        """A miss takes all of the knock's patience, so any witness that got through has said so by then."""
        self._follow_view()
        if answer is None or (member := self._members.get(suspect)) is None:
            return
        if answer.reached:
            self._reached_s[suspect] = now_s
        has_stirred = max(self._heard_s(suspect), self._reached_s.get(suspect, -math.inf)) >= asked_s
        if answer.missed and member.state == LIVE and not has_stirred:
            self._servers.give_up(member, witness, asked_s, now_s)

    def _look_into(self, member: Member, stalls: Stalls, now_s: float) -> list[Knock]:
        unit_s, mates = self._timing.half_dead_s, self._mates[member.id]
        if stalls.blocked_s >= BLOCKED * unit_s or stalls.loop_s >= COMPUTING * unit_s:
            # If its whole chain stands still, that is the work's doing, and a failover would not help.
            if not mates or any(self._stalls.get(mate, Stalls()).loop_s < unit_s for mate in mates):
                self._evict(member, f"has served nothing for {stalls.loop_s:.0f} s", 0, now_s)
        elif not stalls.loop_s:  # Otherwise its word on its links is old.
            for successor, mute_s in sorted(stalls.links_s.items()):
                parties = member.id, successor
                is_sound = all(self._is_sound(party, now_s) for party in parties)
                if (
                    mute_s >= unit_s - KNOCK_S
                    and successor in mates
                    and is_sound
                    and self._are_free(parties, now_s)
                ):
                    return self._inquire(parties, self._referees(parties, now_s), self._judge_link, now_s)
        return []

    def _are_free(self, parties: tuple[int, ...], now_s: float) -> bool:
        busy = {party for inquiry in self._inquiries for party in inquiry.parties}
        is_rested = all(now_s >= self._inquired_s.get(party, -math.inf) + KNOCK_S / 2 for party in parties)
        return is_rested and busy.isdisjoint(parties) and len(self._inquiries) < MAX_INQUIRIES

    def _referees(self, parties: tuple[int, ...], now_s: float) -> list[int]:
        """A zone may be cut off as a whole, so those in other zones come first."""
        zones = {zone_of(self._members[party]) for party in parties}
        others = [
            server for server in self._members if server not in parties and self._is_sound(server, now_s)
        ]
        others.sort(key=lambda server: (zone_of(self._members[server]) in zones, server < parties[0]))
        return others[:REFEREES]

    def _inquire(
        self,
        parties: tuple[int, ...],
        referees: list[int],
        conclude: Callable[[_Inquiry, float], None],
        now_s: float,
    ) -> list[Knock]:
        """Both ways, since a firewall may stop only one side's connections."""
        inquiry = _Inquiry(parties, now_s, conclude, set(self._can_knock([*parties, *referees])))
        self._inquiries.append(inquiry)
        knocks = []
        for server in sorted(inquiry.awaited):
            others = [party for party in parties if party != server] + (referees if server in parties else [])
            request = KnockRequest(members=others, patience_s=KNOCK_S)
            knocks.append(Knock(self._members[server], request, partial(inquiry.note, server)))
        return knocks

    def _judge_link(self, inquiry: _Inquiry, now_s: float) -> None:
        sender, successor = parties = inquiry.parties
        mute_s = self._stalls.get(sender, Stalls()).links_s.get(successor, 0)
        is_cut = sender in inquiry.answers and successor in inquiry.answers[sender].missed
        is_mute = mute_s >= MUTE * self._timing.half_dead_s
        if not (mute_s and (is_cut or is_mute) and all(self._is_sound(party, now_s) for party in parties)):
            return
        blamed, other = max(parties, parties[::-1], key=lambda pair: self._blame(inquiry, *pair))
        fault = "cannot reach" if blamed == sender else "cannot be reached by"
        self._evict(self._members[blamed], f"{fault} {describe(self._members[other])}", other, now_s)
        if not is_cut:  # Knocks cannot tell when this is mended.
            self._probations[blamed].length_s = LONGEST_PROBATION_S

    def _blame(self, inquiry: _Inquiry, server: int, other: int) -> tuple[object, ...]:
        """One end of a broken link has to go, and it is the one for which this is greater.

        In order: it is cut off from more other zones, or from more servers; it hears under half as many streams; it
        has no shard's last copy; its zone's name sorts last; it joined later.
        """
        zones = {each: zone_of(member) for each, member in self._members.items()}
        mute = [{sender, peer} for sender, stalls in self._stalls.items() for peer in stalls.links_s]
        ends = [end for link in inquiry.broken() or mute if server in link for end in link - {server, other}]
        streams, others = (
            inquiry.answers.get(each, KnockResponse()).active_streams for each in (server, other)
        )
        return (
            len({zones.get(end) for end in ends} - {zones[server], zones[other]}),
            len(ends) + (server not in inquiry.answers),
            2 * streams < others,  # Clients do not get through to it either.
            not any(list(chain.servers) == [server] for chain in self._view.chains),
            zones[server],  # If two zones are split, the same one loses every time.
            server,
        )

    def _evict(self, member: Member, fault: str, other_end: int, now_s: float) -> None:
        log.warning("%s is half-dead: it %s", describe(member), fault)
        last, length_s = self._probations.get(member.id), self._timing.half_dead_s
        if last and now_s < last.well_since_s + last.length_s + LONGEST_PROBATION_S:
            length_s = min(2 * last.length_s, LONGEST_PROBATION_S)
        self._probations[member.id] = _Probation(length_s, other_end)
        self._servers.set_fault(member, fault, now_s)

    def _try_out(self, member: Member, now_s: float) -> list[Knock]:
        probation = self._probations.setdefault(member.id, _Probation(self._timing.half_dead_s))
        if self._stalls.get(member.id, Stalls()).loop_s:
            probation.well_since_s = math.inf
        elif member.id in self._servers.heard_s and self._are_free((member.id,), now_s):
            referees = self._referees((member.id,), now_s)
            if probation.other_end not in referees and self._is_sound(probation.other_end, now_s):
                referees.append(probation.other_end)
            return self._inquire((member.id,), referees, self._judge_trial, now_s)
        return []

    def _judge_trial(self, inquiry: _Inquiry, now_s: float) -> None:
        member = self._members[inquiry.parties[0]]
        probation = self._probations[member.id]
        if inquiry.broken() or not inquiry.answers.keys() >= set(self._can_knock([member.id])):
            probation.well_since_s = math.inf
            return
        probation.well_since_s = min(probation.well_since_s, now_s)
        if now_s >= probation.well_since_s + probation.length_s:
            log.warning("%s works again", describe(member))
            self._servers.set_fault(member, "", now_s)
