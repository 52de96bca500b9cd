"""What servers announce in `Member.features`. An older server would ignore such a request in silence."""

from psrpc.errors import InvalidArgumentError
from psrpc.protocol.wire.shard_map import describe
from psrpc.v1 import common_pb2 as pb

INCREMENTS = "increments"
"""Tracks changes, loads chains of checkpoints, and replaces a live table's rows."""
READERS = "readers"
"""Refuses the writes of a read-only session."""
ALL = (INCREMENTS, READERS)


def lacking(view: pb.View, feature: str) -> list[pb.Member]:
    return [m for m in view.servers if m.state != pb.MEMBER_STATE_GONE and feature not in m.features]


def require(view: pb.View, feature: str, purpose: str) -> None:
    if old := lacking(view, feature):
        raise InvalidArgumentError(f"{describe(old[0])} is too old for {purpose}; upgrade every server")
