"""How the servers' --max-memory is divided among the heads.

Each server sets aside what the tables take when empty, and divides the rest evenly among the shards that it holds.
A head keeps its shards within the smallest such share along their chain. So a replica stays within its limit
without being asked, and the scheduler can tell beforehand whether a checkpoint fits.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from psrpc.protocol.wire.shard_map import holders
from psrpc.protocol.wire.shards import from_bitmap
from psrpc.spec import TableSpec, empty_bytes
from psrpc.v1 import common_pb2 as pb


class Share(NamedTuple):
    """What the shards that one server heads may take, and the server whose limit says so."""

    nbytes: float
    server: pb.Member


def shares(
    view: pb.View, specs: Iterable[TableSpec], known: Mapping[int, pb.Member] | None = None
) -> dict[int, Share]:
    """By the member id of each head, for a cluster with these tables. `known` members replace the view's."""
    members = {member.id: member for member in view.servers} | dict(known or {})
    fixed_bytes = sum(empty_bytes(spec, view.shards) for spec in specs)
    held, headed, along = Counter[int](), Counter[int](), dict[int, set[int]]()
    for chain in view.chains:
        count = from_bitmap(chain.shards).bit_count()
        headed[chain.servers[0]] += count
        along.setdefault(chain.servers[0], set()).update(holders(chain))
        for server in holders(chain):
            held[server] += count

    def per_shard(server: int) -> float:
        return max((members[server].max_memory_bytes or math.inf) - fixed_bytes, 0) / held[server]

    tightest = {head: min(sorted(servers), key=per_shard) for head, servers in along.items()}
    return {
        head: Share(per_shard(server) * headed[head], members[server]) for head, server in tightest.items()
    }
