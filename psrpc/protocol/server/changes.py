"""Which of a table's keys have been written or removed since their shard's baseline, which is a save or a restore.

Only the head that took part in that save knows it. So after a failover or a move, a shard has no baseline.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from psrpc.kernels.hashing import shards_of
from psrpc.protocol.wire import clocks
from psrpc.protocol.wire.clocks import Clock
from psrpc.protocol.wire.operation import NO_KEYS, Array
from psrpc.protocol.wire.shards import Shards, each_shard, from_bitmap, to_flags
from psrpc.store.table import TableStore
from psrpc.v1 import checkpoint_pb2 as pb

ROWS_PER_REMOVAL, LEAST_REMOVALS = 5, 1024
"""A removed key takes 8 bytes. Past this many, all baselines are given up, so a row costs under 2 bytes."""


class Changes:
    def __init__(self, stores: Sequence[TableStore], shard_count: int) -> None:
        self.times_ns: Array | None = None
        """In a table with limits, each shard's time at its baseline."""
        self._stores, self._shard_count = stores, shard_count
        self._baselines: dict[Clock, Shards] = {}
        self._is_tracking = False
        self._unsorted = bytearray()
        self._removed: dict[int, bytearray] = {}
        self._removals = self._most_removals = 0

    def at(self, call: Clock) -> Shards:
        """The shards whose baseline this call set."""
        return self._baselines.get(call, 0)

    def since(self, baselines: Iterable[pb.Baseline]) -> Shards:
        """The shards whose changes since one of these are known."""
        known = 0
        for baseline in baselines if self._is_tracking else ():
            known |= self.at(clocks.from_proto(baseline.call)) & from_bitmap(baseline.shards)
        return known

    def claim(self, shards: Shards, call: Clock) -> None:
        """Give this call those of the shards that no later one has, so that an earlier one that still runs stops."""
        for other, taken in self._baselines.items():
            if other > call:
                shards &= ~taken
        self.forget(shards)
        self._baselines[call] = self.at(call) | shards

    def restart(self, shards: Shards, call: Clock, times_ns: Array | None) -> Array:
        """Make this instant the shards' baseline. Returns the keys that changed since the last, with repeats."""
        if not self._is_tracking:
            self._is_tracking = True
            for store in self._stores:
                store.track()
        self._sort_removals()
        chosen = to_flags(shards, self._shard_count)
        changed = [store.take_marks(chosen) for store in self._stores]
        changed += [np.frombuffer(self._removed[at], np.uint64) for at in self._removed if chosen[at]]
        self.forget(shards)
        self._baselines[call] = self.at(call) | shards
        if times_ns is not None:
            self.times_ns = np.where(chosen, times_ns, 0 if self.times_ns is None else self.times_ns)
        return np.concatenate([NO_KEYS, *changed])

    def note_removal(self, keys: Array) -> None:
        if not self._is_tracking or not len(keys):
            return
        self._removals += len(keys)
        if self._removals > self._most_removals:
            rows = sum(store.size() for store in self._stores)
            self._most_removals = max(rows // ROWS_PER_REMOVAL, LEAST_REMOVALS)
        if self._removals <= self._most_removals:
            self._unsorted += keys.data
        else:
            self._is_tracking, self._baselines = False, {}
            self._unsorted, self._removed, self._removals = bytearray(), {}, 0

    def forget(self, shards: Shards) -> None:
        self._baselines = {call: rest for call, held in self._baselines.items() if (rest := held & ~shards)}
        for shard in each_shard(shards) if self._removed else ():
            self._removals -= len(self._removed.pop(shard, b"")) // 8

    def _sort_removals(self) -> None:
        """Only now, so that an eviction pays for no more than a copy of its keys."""
        if not self._unsorted:
            return
        keys, self._unsorted = np.frombuffer(self._unsorted, np.uint64), bytearray()
        shards = shards_of(keys, self._shard_count).astype(np.uint16)
        runs = np.split(keys[np.argsort(shards, kind="stable")], np.cumsum(np.bincount(shards)))
        tracked = sum(self._baselines.values())
        for shard, run in enumerate(runs):
            if len(run) and tracked >> shard & 1:
                self._removed.setdefault(shard, bytearray()).extend(run.tobytes())
            else:
                self._removals -= len(run)
        self._most_removals = 0
