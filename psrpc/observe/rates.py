"""What two readings of a cluster's status say about the time between them."""

import math
from collections.abc import Sequence
from typing import Any

from psrpc.v1.scheduler_pb2 import GetStatusResponse

Row = dict[str, Any]


def server_rates(before: GetStatusResponse, after: GetStatusResponse) -> dict[str, Row]:
    """By name, for the servers that answered both times and did not restart in between."""
    lives = {(member.name, member.incarnation) for member in before.view.servers}
    same = {member.name for member in after.view.servers if (member.name, member.incarnation) in lives}
    earlier = {server.name: server.load for server in before.servers if server.HasField("load")}
    rates = {}
    for server in after.servers:
        old, new = earlier.get(server.name), server.load
        if old is not None and server.name in same and (seconds := new.uptime_s - old.uptime_s) > 0:
            rates[server.name] = {
                "keys_pushed_per_s": (new.keys_pushed - old.keys_pushed) / seconds,
                "keys_pulled_per_s": (new.keys_pulled - old.keys_pulled) / seconds,
                "bytes_per_s": (new.bytes_moved - old.bytes_moved) / seconds,
                "busy": min((new.busy_s - old.busy_s) / seconds, 1.0),
            }
    return rates


def rank_rates(before: GetStatusResponse, after: GetStatusResponse, seconds: float) -> list[Row]:
    earlier = {rank.session: rank for rank in before.ranks}
    return [
        {
            "group": rank.group,
            "rank": rank.rank,
            # Totals fall when a server leaves.
            "pushes_per_s": max(rank.pushes - old.pushes, 0) / seconds,
            "waiting": min(max(rank.waited_s - old.waited_s, 0) / seconds, 1.0),
        }
        for rank in after.ranks
        if (old := earlier.get(rank.session)) is not None
    ]


def seconds_per_push(rank: Row) -> float:
    """Without its waits. In a sync job every rank pushes equally often, and the slowest is the one that never waits."""
    if rank["pushes_per_s"]:
        return float((1 - rank["waiting"]) / rank["pushes_per_s"])
    return 0.0 if rank["waiting"] else math.inf


def slowest_ranks(ranks: Sequence[Row]) -> list[Row]:
    """One for each group that has several ranks and is not idle."""
    groups: dict[str, list[Row]] = {}
    for rank in ranks:
        groups.setdefault(rank["group"], []).append(rank)
    return [
        max(members, key=seconds_per_push)
        for members in groups.values()
        if len(members) > 1 and any(rank["pushes_per_s"] or rank["waiting"] for rank in members)
    ]


def imbalance(amounts: Sequence[float]) -> float | None:
    """The largest over the mean: 1 is even."""
    return max(amounts) * len(amounts) / sum(amounts) if any(amounts) else None
