"""Checks that a checkpoint, with all that it inherits, holds what the heads' stores held while they saved it.

A witness reads the stores whole, and knows nothing of marks, baselines or chains. If a shard was at rest, it has
seen one state, and the checkpoint must equal that bit for bit.
"""

import types
from collections import defaultdict
from typing import NamedTuple

from psrpc.protocol.wire.shards import each_shard, every_shard, from_bitmap
from tests.simulator.contents import shard_of, stored


class _Sight(NamedTuple):
    shards: int
    times_ns: list[int]
    entries: list[dict]
    """By table."""


class Witness:
    """Of one SaveParts call."""

    def __init__(self, node, request):
        self.names, self.rates = [], defaultdict(set)
        self.shards = 0
        """Those that the scheduler heard were done."""
        self._node, self._request = node, request
        self._sights = []

    @types.coroutine
    def watch(self, call):
        """Look before each of the call's steps."""
        try:
            while True:
                self._look()
                yield call.send(None)
        except StopIteration as stop:
            return stop.value
        finally:
            call.close()

    def check(self, contents, shards, count, where):
        """Returns how many of the shards had keys, and were at rest."""
        saved, keys, at_rest = [contents[name].entries for name in self.names], defaultdict(set), 0
        for key in set().union(*saved, *(entries for sight in self._sights for entries in sight.entries)):
            keys[shard_of(key, count)].add(key)
        for shard in keys.keys() & each_shard(shards):
            sights = [sight for sight in self._sights if sight.shards >> shard & 1]
            # A shard's idle times are all as of one instant.
            for time_ns in {sight.times_ns[shard] for sight in sights}:
                states = {
                    key: {_state(s.entries, key, s.times_ns[shard] - time_ns) for s in sights}
                    for key in keys[shard]
                }
                if not (wrong := [key for key in states if _state(saved, key, 0) not in states[key]]):
                    break
            assert not wrong, f"key {min(wrong)} of {self.names[0]!r} is as its head never had it: {where}"
            at_rest += all(len(each) == 1 for each in states.values())
        return at_rest

    def _look(self):
        node, request = self._node, self._request
        tables = [node.replica.tables.get(each) for each in (request.table, *request.companions)]
        if (shards := from_bitmap(request.shards) & node.duties.headed) and all(tables):
            self.names, limited = [table.spec.name for table in tables], tables[0].limited
            times_ns = limited.times.state[0].tolist() if limited else [0] * node.view.shards
            sight = _Sight(shards, times_ns, [stored(table, shards) for table in tables])
            if sight not in self._sights[-1:]:
                self._sights.append(sight)
            for table in tables:
                self.rates[table.spec.name].update(table.store.rates[table.flags(shards)].tolist())


def check_witnesses(saved, counts):
    count, contents = saved.manifest.shards, saved.contents
    left, rates = dict.fromkeys(contents, every_shard(count)), defaultdict(set)
    for witness in reversed(saved.witnesses):  # A stage that begins again discards what it had.
        if witness.names[0] in contents and (shards := witness.shards & left[witness.names[0]]):
            counts["shards saved at rest"] += witness.check(contents, shards, count, saved.describe())
            for name in witness.names:
                left[name] &= ~shards
                rates[name] |= witness.rates[name]
    for name, content in contents.items():
        assert not left[name], f"no head saved some shards of {name!r}: {saved.describe()}"
        assert content.lr is None or content.lr in rates[name], f"no head had the rate: {saved.describe()}"


def _state(tables, key, earlier_ns):
    found = (entries.get(key) for entries in tables)
    return tuple(entry and entry._replace(idle_ns=max(entry.idle_ns - earlier_ns, 0)) for entry in found)
