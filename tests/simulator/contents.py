"""A table's whole content in one form, whether it is read from a server's store or from a checkpoint."""

from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np

from psrpc.checkpoint import chain, manifest, parts
from psrpc.checkpoint.folder import Folder
from psrpc.checkpoint.merge import Merge
from psrpc.kernels.keys import mix64
from psrpc.spec import IDLE_BYTES, TableSpec, units
from psrpc.store.layout import candidates_spec


class Entry(NamedTuple):
    is_candidate: bool
    record: bytes
    """The row with its optimizer's state, or a candidate's count."""
    idle_ns: int = 0


@dataclass
class Content:
    spec: TableSpec
    lr: float | None
    entries: dict[int, Entry]

    def rows(self):
        """The values that a pull would see, by key."""
        return {
            key: np.frombuffer(entry.record, self.spec.dtype, self.spec.dim)
            for key, entry in self.entries.items()
            if not entry.is_candidate
        }

    def served(self):
        """What a follower keeps of it."""
        return {key: Entry(False, row.tobytes()) for key, row in self.rows().items()}


@dataclass
class Resolved:
    """A checkpoint, as a restore would find it."""

    manifest: object
    contents: dict[str, Content] = field(default_factory=dict)
    links: int = 0
    """In its longest chain."""
    needed_ids: set[str] = field(default_factory=set)
    needed_files: set[str] = field(default_factory=set)
    """These two are its own, and those of its ancestors."""


def resolve(url):
    folder = Folder.at(url)
    found = Resolved(saved := manifest.read_complete(folder), needed_ids={saved.id})
    names = [[table.spec.name for table in unit] for unit in units(saved.tables)]
    for links in chain.trace(folder, saved, names):
        contents = [
            Content(TableSpec.from_proto(table.spec), table.lr if table.HasField("lr") else None, {})
            for table in links[0].tables
        ]
        for block in Merge(links, [Folder.at(link.path) for link in links]):
            for content, columns in zip(contents, block.rows, strict=True):
                _add_columns(content.entries, content.spec, columns, False)
            if block.candidates:
                _add_columns(contents[0].entries, candidates_spec(contents[0].spec), block.candidates, True)
        found.contents |= {content.spec.name: content for content in contents}
        found.links = max(found.links, len(links))
        found.needed_ids.update(link.id for link in links)
        found.needed_files.update(
            f"{link.path}/{part.file}" for link in links for table in link.tables for part in table.parts
        )
    return found


def stored(table, shards):
    """The entries that a server has in these shards of a table."""
    entries = {}
    for store in table.stores():
        for keys in store.key_runs(table.flags(shards), 2**14):
            _add(entries, store.spec, *store.export(keys), store is not table.store)
    return entries


@cache
def _mixed(key):
    return int(mix64(np.array([key], np.uint64))[0])


def shard_of(key, count):
    return _mixed(key) % count


def within(entries, shards, count):
    return {key: entry for key, entry in entries.items() if shards >> shard_of(key, count) & 1}


def check_servers(world, table, entries, lr=None):
    """Every live replica has exactly these entries."""
    view = world.scheduler.view
    members = {member.id: world.servers[member.incarnation] for member in view.servers}
    for each in view.chains:
        shards = int.from_bytes(each.shards, "little")
        wanted = within(entries, shards, view.shards)
        for server in (members[member] for member in each.servers if members[member].is_alive):
            # A server need not have heard of a table that has no rows.
            held = server.node.replica.tables.get(table.id)
            found = stored(held, shards) if held else {}
            problem = f"{server.host} does not have the checkpoint's"
            for key in sorted(found.keys() | wanted.keys()):
                assert found.get(key) == wanted.get(key), f"{problem} key {key} of {table.spec.name!r}"
            if lr is not None:
                assert (held.store.rates[held.flags(shards)] == lr).all(), f"{problem} rate"


def _add_columns(entries, spec, columns, is_candidate):
    _add(entries, spec, columns[parts.KEYS], parts.to_records(columns, spec), is_candidate)


def _add(entries, spec, keys, records, is_candidate):
    end = records.shape[1] - IDLE_BYTES * spec.has_limits
    for key, record in zip(keys.tolist(), map(bytes, records), strict=True):
        assert key not in entries, f"key {key} is twice in {spec.name!r}"
        entries[key] = Entry(is_candidate, record[:end], int.from_bytes(record[end:], "little", signed=True))
