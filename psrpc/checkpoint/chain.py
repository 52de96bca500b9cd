"""A table's chain: the checkpoint that was asked for, its parent, and so on back to a full save."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from psrpc.checkpoint import manifest
from psrpc.checkpoint.catalog import UNREADABLE, Catalog
from psrpc.checkpoint.folder import Folder
from psrpc.errors import DataLostError
from psrpc.v1 import checkpoint_pb2 as pb

MAX_LINKS = 1024
Chain = list[pb.Link]
"""The newest first."""


def trace(
    folder: Folder, saved: pb.Manifest, units: Sequence[Sequence[str]], held: Mapping[str, str] | None = None
) -> list[Chain]:
    """The chain of each unit: one table, or some parts of a ragged table, by name. No part is looked at.

    `held` gives, by a unit's first name, the id of a checkpoint before which its chain may stop.
    """
    chains: list[Chain] = [[] for _ in units]
    waiting: dict[tuple[str, str], list[int]] = {}
    catalog = Catalog(folder.parent)

    def extend(place: Folder, link: pb.Manifest, positions: Sequence[int]) -> None:
        by_name = {table.spec.name: table for table in link.tables}
        for position in positions:
            names, chain = units[position], chains[position]
            tables = [by_name.get(name, pb.SavedTable()) for name in names]
            if chain and [table.spec for table in tables] != [table.spec for table in chain[0].tables]:
                raise manifest.damaged(folder, f"its ancestor {place.url} has another table {names[0]!r}")
            if len(chain) == MAX_LINKS or len({table.parent.id for table in tables}) > 1:
                raise manifest.damaged(folder, f"the chain of table {names[0]!r} has no end")
            chain.append(pb.Link(path=place.url, id=link.id, shards=link.shards, tables=tables))
            if (parent := tables[0].parent).id not in ("", (held or {}).get(names[0])):
                waiting.setdefault((parent.id, parent.name), []).append(position)

    extend(folder, saved, range(len(units)))
    while waiting:
        positions = waiting.pop(parent := next(iter(waiting)))
        extend(*_find(folder, catalog, *parent), positions)
    return chains


def _find(child: Folder, catalog: Catalog, saved_id: str, name: str) -> tuple[Folder, pb.Manifest]:
    """In this order, since a checkpoint is retired before another takes its name."""
    place, problem = catalog.directory.child(name), "another checkpoint has its name"
    try:
        if (saved := manifest.read(place)).id == saved_id:
            return place, saved
    except UNREADABLE as error:
        problem = str(error).partition(";")[0]
    with suppress(*UNREADABLE):
        return place, manifest.read_retired(place, saved_id)
    for entry in catalog.entries or catalog.scan().entries:  # It may have been renamed.
        if entry.id == saved_id:
            return entry.folder, entry.read()
    raise DataLostError(
        f"checkpoint {child.url} builds on checkpoint {name} (id {saved_id}), which cannot be read: {problem}. "
        "Put that one back in the same folder, or use a full checkpoint"
    )


def size_of(chain: Chain) -> int:
    return sum(part.size_bytes for link in chain for table in link.tables for part in table.parts)


def inherits_all(link: pb.Link) -> bool:
    """Whether no shard was written whole."""
    return 0 < int.from_bytes(link.tables[0].parent.shards, "little") == (1 << link.shards) - 1
