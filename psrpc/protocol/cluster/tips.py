"""What the scheduler remembers of each table's last save or restore, so that the next save can build on it.

It is kept in memory only. After a restart of the scheduler, every table's first save is a full one.
"""

from dataclasses import dataclass

from psrpc.checkpoint.chain import MAX_LINKS, Chain, size_of
from psrpc.v1 import checkpoint_pb2 as pb

LEAST_LINK_BYTES = 2**20
"""Reading a link takes about as long as this, however small it is."""
LEAST_BASE_BYTES = 2**26


@dataclass(frozen=True)
class Tip:
    """The newest link of a chain."""

    id: str
    baselines: list[pb.Baseline]
    links: int
    room_bytes: int
    """Increments may take as much as their base, so that a restore reads at most about twice as much."""
    name: str = ""
    """Where it lies now. It is looked up before each save."""

    @classmethod
    def of(cls, chain: Chain, baselines: list[pb.Baseline], parent: "Tip | None" = None) -> "Tip":
        links, room_bytes = (parent.links, parent.room_bytes) if parent else (0, 0)
        for link in reversed(chain):
            if link.tables[0].HasField("parent"):
                links, room_bytes = links + 1, room_bytes - max(size_of([link]), LEAST_LINK_BYTES)
            else:
                links, room_bytes = 1, max(size_of([link]), LEAST_BASE_BYTES)
        return cls(chain[0].id, baselines, links, room_bytes)

    @property
    def may_grow(self) -> bool:
        return self.links < MAX_LINKS and self.room_bytes > 0


Tips = dict[tuple[int, ...], Tip]
"""By the ids of a unit's tables."""
