"""What a view's chains mean for routing."""

from dataclasses import dataclass

from psrpc.protocol.wire.shards import Shards, from_bitmap
from psrpc.v1 import common_pb2 as pb

Routes = dict[int, Shards]
"""The shards to send to each server, by member id."""


def describe(member: pb.Member) -> str:
    return f"server {member.name} ({member.address})"


def holders(chain: pb.Chain) -> list[int]:
    """The servers that a change passes through, in order."""
    return [*chain.servers, chain.joining] if chain.joining else list(chain.servers)


def head_routes(view: pb.View) -> Routes:
    """Where clients send. Shards that are lost have no route."""
    gone = {member.id for member in view.servers if member.state == pb.MEMBER_STATE_GONE}
    routes: Routes = {}
    for chain in view.chains:
        if (head := chain.servers[0]) not in gone:
            routes[head] = routes.get(head, 0) | from_bitmap(chain.shards)
    return routes


def last_holders(view: pb.View, shards: Shards) -> str:
    heads = {chain.servers[0] for chain in view.chains if from_bitmap(chain.shards) & shards}
    return " and ".join(describe(member) for member in view.servers if member.id in heads)


@dataclass
class Duties:
    """One server's part in a view."""

    member: int
    held: Shards
    headed: Shards
    paused: Shards
    forwarded: Shards
    successors: Routes

    @classmethod
    def of(cls, view: pb.View, incarnation: str) -> "Duties":
        me = next((member.id for member in view.servers if member.incarnation == incarnation), 0)
        duties = cls(me, 0, 0, 0, 0, {})
        for chain in view.chains:
            order, shards = holders(chain), from_bitmap(chain.shards)
            if me not in order:
                continue
            duties.held |= shards
            if order[0] == me:
                duties.headed |= shards
                duties.paused |= shards if chain.paused else 0
            if order[-1] != me:
                successor = order[order.index(me) + 1]
                duties.successors[successor] = duties.successors.get(successor, 0) | shards
                duties.forwarded |= shards
        return duties
