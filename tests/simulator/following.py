"""A follower's scheduler, and the checks on what its cluster serves."""

import math
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

from psrpc.checkpoint.folder import Folder
from psrpc.protocol.cluster.following import Follower
from tests.simulator.contents import check_servers


class Load(NamedTuple):
    saved: object
    finished_s: float
    """Infinite when it begins. It is noted again if it ends."""


class WatchedFollower(Follower):
    def __init__(self, scheduler):
        super().__init__(scheduler.shell, Folder.at(scheduler.view.following))
        self.loading = 0
        self._world = scheduler.world
        self._by_id = {saved.manifest.id: saved for saved in self._world.saved}

    @property
    def is_restoring(self):
        return self.is_empty

    def serves(self, saved):
        return bool(self._served) and self._served.id == saved.manifest.id

    async def _load(self, source):
        world, table, saved = self._world, source.tables[0], self._by_id[source.chain[0].id]
        world.loads[table.spec.name].append(Load(saved, math.inf))
        world.note(f"loading {table.spec.name!r} from {len(source.chain)} links of {saved.url}")
        is_increment = source.chain[-1].tables[0].HasField("parent")
        kind = "anew" if table.restoring else "by increments" if is_increment else "in place from a base"
        world.counts[f"tables followed {kind}"] += 1
        self.loading += 1
        world.stir()
        try:
            await super()._load(source)
        finally:
            self.loading -= 1

    async def _serve(self, entries):
        world, before, wanted, found = self._world, self._served, {}, []

        def read(entry):
            """A later save may have taken its name since the scan, and is then served in its place."""
            found.append(self._by_id[(saved := entry.read()).id])
            return saved

        listed = [SimpleNamespace(**vars(entry), read=partial(read, entry)) for entry in entries]
        await super()._serve(listed)
        assert not before or before.saved_at < self._served.saved_at, "a follower went back"
        for entry in entries:
            saved = next((each for each in found if each.url == entry.folder.url), self._by_id[entry.id])
            wanted = (wanted if entry.is_partial else {}) | dict.fromkeys(saved.contents, saved)
        live = {table.spec.name: table for table in self._view.tables}
        assert wanted.keys() <= live.keys(), "a follower lacks a table"
        assert wanted.keys() == live.keys() or all(e.is_partial for e in entries), "a follower kept a table"
        for name, saved in wanted.items():
            check_servers(world, live[name], saved.contents[name].served())
            world.loads[name].append(Load(saved, world.now_s))
        world.counts["checkpoints served"] += 1
        world.note(f"serving {self._served.folder.url}")


def check_pull(world, specs, keys, rows, since_s):
    """Each key, in all of a unit's tables, is as in what was served at `since_s`, or in what has been loaded since."""
    loads, allowed = world.loads[specs[0].name], []
    for load in reversed(loads):
        if all(spec.name in load.saved.contents for spec in specs):
            allowed.append([load.saved.contents[spec.name].rows() for spec in specs])
        if load.finished_s < since_s:
            break
    for at, key in enumerate(keys):
        seen = [table[at].tobytes() for table in rows]
        states = [
            [
                table[key].tobytes() if key in table else bytes(len(row))
                for table, row in zip(each, seen, strict=True)
            ]
            for each in allowed
        ]
        assert seen in states, f"a follower served key {key} of {specs[0].name!r} as no checkpoint has it"
    world.counts["follower pulls"] += 1
    world.counts["follower pulls during a load"] += loads[-1].finished_s == math.inf
