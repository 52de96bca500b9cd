"""What a chain says of each key: the newest link that names a key decides it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from psrpc.checkpoint import parts
from psrpc.checkpoint.chain import inherits_all
from psrpc.checkpoint.folder import Folder
from psrpc.checkpoint.parts import KEYS, Array, Columns
from psrpc.spec import TableSpec
from psrpc.store.layout import IDLE
from psrpc.v1 import checkpoint_pb2 as pb

_NO_KEYS = np.empty(0, np.uint64)


class Block(NamedTuple):
    """All that the chain holds for some keys, in every one of its tables."""

    keys: Array
    """Those that have a row in any of the tables."""
    rows: list[Columns]
    """By table."""
    candidates: Columns | None
    removed: Array


class Merge:
    def __init__(
        self, chain: Sequence[pb.Link], folders: Sequence[Folder], wanted: Array | None = None
    ) -> None:
        """`folders` are those of the links. `wanted` flags the shards to read, of any number of them."""
        self._links = list(zip(chain, folders, strict=True))
        self._specs = [TableSpec.from_proto(table.spec) for table in chain[0].tables]
        self._wanted = {} if wanted is None else {len(wanted): wanted}

    def inherited(self, keys: Array) -> Array:
        """Whether each key, if no link names it, is as in the last link's parent."""
        kept = np.ones(len(keys), np.bool_)
        for count, bitmap in {(link.shards or 1, link.tables[0].parent.shards) for link, _ in self._links}:
            kept &= _flags(bitmap, count)[_shards_of(keys, count)]
        return kept

    def __iter__(self) -> Iterator[Block]:
        """Each step reads and checks a few parts. It remembers the keys of every link but the last."""
        # Links may come from clusters with different numbers of shards, so these two are by that number.
        wanted, aged_ns = dict(self._wanted), dict[int, Array]()
        seen = _Seen()
        for position, (link, folder) in enumerate(self._links, 1):
            named = []
            if position == len(self._links):
                seen.compact()
            for batch in _batches(link, wanted.get(link.shards)):
                found = [
                    (at, part, self._read(folder, at, part, wanted, aged_ns, seen)) for at, part in batch
                ]
                named += [columns[KEYS] for _, _, columns in found if position < len(self._links)]
                yield self._block(found)
            seen.add(named)
            parent = link.tables[0].parent
            if link.shards and not inherits_all(link):
                wanted[link.shards] = wanted.get(link.shards, True) & _flags(parent.shards, link.shards)
            if parent.aged_ns:
                total = aged_ns.setdefault(link.shards, np.zeros(link.shards, np.int64))
                total[list(parent.aged_ns)] += list(parent.aged_ns.values())

    def _read(
        self,
        folder: Folder,
        table: int,
        part: pb.Part,
        wanted: dict[int, Array],
        aged_ns: dict[int, Array],
        seen: "_Seen",
    ) -> Columns:
        columns = parts.read(folder, part, self._specs[table])
        kept = ~seen.has(keys := columns[KEYS])
        for count, flags in wanted.items():
            kept &= flags[_shards_of(keys, count)]
        for count, by_shard in aged_ns.items() if IDLE in columns else ():
            columns[IDLE] = columns[IDLE] + by_shard[_shards_of(keys, count)]
        return columns if kept.all() else {name: column[kept] for name, column in columns.items()}

    def _block(self, found: list[tuple[int, pb.Part, Columns]]) -> Block:
        rows = [
            _joined(
                spec, [c for at, part, c in found if at == table and not part.removed and not part.candidates]
            )
            for table, spec in enumerate(self._specs)
        ]
        keys = _union(columns[KEYS] for columns in rows)
        removed = _union(columns[KEYS] for _, part, columns in found if part.removed)
        candidates = next((columns for _, part, columns in found if part.candidates), None)
        return Block(keys, rows, candidates, np.setdiff1d(removed, keys, True) if len(keys) else removed)


class _Seen:
    """A growing set of keys, as sorted runs that at least halve in size, so that adding is cheap."""

    def __init__(self) -> None:
        self._runs: list[Array] = []

    def add(self, arrays: list[Array]) -> None:
        size = sum(map(len, arrays))
        while size and self._runs and len(self._runs[-1]) <= 2 * size:
            arrays = [*arrays, self._runs.pop()]
            size += len(arrays[-1])
        if size:
            (run := np.concatenate(arrays)).sort()
            self._runs.append(run)

    def compact(self) -> None:
        runs, self._runs = self._runs, []
        self.add(runs)

    def has(self, keys: Array) -> Array:
        found = np.zeros(len(keys), np.bool_)
        if self._runs:
            ascending = keys[order := np.argsort(keys)]  # Searches in order miss the cache far less.
            for run in self._runs:
                found[order] |= run.take(np.searchsorted(run, ascending), mode="clip") == ascending
        return found


def _shards_of(keys: Array, count: int) -> Array:
    from psrpc.kernels.hashing import shards_of  # Reading a full checkpoint needs no Numba.

    return shards_of(keys, count)


def _flags(bitmap: bytes, count: int) -> Array:
    padded = np.frombuffer(bitmap.ljust(-(-count // 8), b"\0"), np.uint8)
    return np.unpackbits(padded, count=count, bitorder="little").view(np.bool_)


def _batches(link: pb.Link, wanted: Array | None) -> Iterable[list[tuple[int, pb.Part]]]:
    """Parts that are read together, each with its table's position. No key is in two batches.

    A ragged table's parts that share keys share the start of their names. The first release wrote each of its
    segments apart, and named no shards, so all such parts are one batch.
    """
    batches: dict[str, list[tuple[int, pb.Part]]] = {}
    for position, table in enumerate(link.tables):
        for part in table.parts:
            if wanted is None or not part.shards or (wanted & _flags(part.shards, len(wanted))).any():
                start = part.file.rpartition("-")[0] if part.shards else ""
                batch = start if len(link.tables) > 1 else part.file
                batches.setdefault(batch, []).append((position, part))
    return batches.values()


def _joined(spec: TableSpec, pieces: list[Columns]) -> Columns:
    if len(pieces) == 1:
        return pieces[0]
    return {
        name: np.concatenate([empty, *(piece[name] for piece in pieces)])
        for name, empty in parts.empty_columns(spec, 0).items()
    }


def _union(arrays: Iterable[Array]) -> Array:
    found = [array for array in arrays if len(array)]
    return found[0] if len(found) == 1 else np.unique(np.concatenate([_NO_KEYS, *found]))
