"""What the scheduler remembers of each table's last save or restore, so that the next save can build on it.

It is kept in memory only. After a restart of the scheduler, every table's first save is a full one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from psrpc.checkpoint.catalog import Entry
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
    base: str
    """The id of the link in which the table was last written whole."""
    base_bytes: int
    added_bytes: int
    name: str = ""
    """Where it lies now. It is looked up before each save."""

    @classmethod
    def of(cls, chain: Chain, baselines: list[pb.Baseline], parent: "Tip | None" = None) -> "Tip":
        tip = parent
        for link in reversed(chain):
            size = size_of([link])
            if tip and link.tables[0].HasField("parent"):
                added_bytes = tip.added_bytes + max(size, LEAST_LINK_BYTES)
                tip = cls(link.id, baselines, tip.links + 1, tip.base, tip.base_bytes, added_bytes)
            else:
                tip = cls(link.id, baselines, 1, link.id, size, 0)
        assert tip
        return tip


Tips = dict[tuple[int, ...], Tip]
"""By the ids of a unit's tables."""


def to_extend(tips: Tips, ancestors: Sequence[Entry]) -> Tips:
    """Those whose chains have room for another link. `ancestors` are the checkpoints that must be kept for them all.

    A checkpoint is kept whole, with all its tables' parents. So chains that end at different saves would keep every
    earlier checkpoint for ever, and now and then all must end together.
    """
    bases = {tip.base for tip in tips.values()}
    added_bytes = sum(max(entry.size_bytes, LEAST_LINK_BYTES) for entry in ancestors if entry.id not in bases)
    if not _has_room(len(ancestors), sum(tip.base_bytes for tip in tips.values()), added_bytes):
        return {}
    return {ids: tip for ids, tip in tips.items() if _has_room(tip.links, tip.base_bytes, tip.added_bytes)}


def _has_room(links: int, base_bytes: int, added_bytes: int) -> bool:
    """Increments may take as much as their base, so that a restore reads at most about twice as much."""
    return links < MAX_LINKS and added_bytes < max(base_bytes, LEAST_BASE_BYTES)
