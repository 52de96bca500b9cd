"""A follower's surroundings: its readers, its faults, and a folder in which a finished run's saves happen again.

A follower shares nothing else with the trainers, so a record of their changes to files stands for them.
"""

import math
from collections import deque

import numpy as np

from psrpc.checkpoint import manifest
from psrpc.errors import DataLostError, InvalidArgumentError
from psrpc.protocol.client.call import Call
from psrpc.protocol.client.steps import Pull
from psrpc.protocol.cluster.changes import find
from psrpc.protocol.wire.failures import SessionEndedError
from psrpc.spec import TableSpec, units
from tests.simulator.client import Client
from tests.simulator.faults import Operator
from tests.simulator.following import check_pull
from tests.simulator.storage import url_of

MOST_KEYS = 24


class FollowerOperator(Operator):
    def __init__(self, world, history, changes):
        self._changes, self._commits = deque(changes), deque(world.saved)
        self._damaged = {}  # What each such file should hold.
        super().__init__(world, history)
        self._reader = None
        self._keep_reading()
        self.after(0, self._replay)

    @property
    def is_work_done(self):
        return self._has_caught_up() and not self._reader.is_alive

    def damage_file(self):
        """Most likely one of the newest. It is missing, short or wrong, for a while or until the end."""
        files = self.world.storage.files
        if paths := [path for path in files if files[path] and path not in self._damaged]:
            path = self.rng.choice(paths[-self.rng.choice([2, 6, 100]) :])
            self._damaged[path] = content = files.pop(path)
            if spoiled := self.rng.choice(
                [None, content[:-9], content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]]
            ):
                files[path] = spoiled
            self.world.note(f"  {path}")
            if self.rng.random() < 0.5:
                self.after(self._outage_s(), self._mend, path)

    def _mend(self, path):
        if path in self._damaged:
            self.world.storage.files[path] = self._damaged.pop(path)

    def _mend_the_newest(self):
        """If it is a full save, as it is unless the trainers lost shards, other damage must not matter."""
        newest = self.world.saved[-1]
        for path in list(self._damaged):
            if newest.links > 1 or url_of(path).startswith(f"{newest.url}/"):
                self._mend(path)

    def _next_fault(self, faults):
        """Most faults come during a load."""
        strike = super()._next_fault
        if self.rng.random() < 0.3:
            self.after(self.rng.random() * 30 * self.plan.latency_s, strike, faults)
        else:
            self._when(lambda: self.world.scheduler.queue.loading or not self._changes, 3, strike, faults)

    def _replay(self):
        """Go on to the next commit, or by a few steps of a save or of pruning."""
        world, saved = self.world, None
        for _ in range(self.rng.choice([1, 3, 100, 100])):
            if self._changes and not saved:
                path, content = self._changes.popleft()
                self._damaged.pop(path, None)
                world.storage.files.pop(path, None)
                if content is not None:
                    world.storage.files[path] = content
                    if path.endswith(manifest.FILE):
                        world.note(f"{url_of(path)} appears")
                        saved = self._commits.popleft()
        if not self._changes:
            self._when(lambda: self.is_calm, math.inf, self._mend_the_newest)
        elif self.rng.random() < 0.3:
            world.storage.interruption = self.rng.randint(0, 25), self._replay
        elif saved and self.rng.random() < 0.8:
            limit_s = math.inf if self.is_calm and not self._damaged else 1 + 100 * self.plan.latency_s
            self._when(lambda: world.scheduler.queue.serves(saved), limit_s, self._replay)
        else:
            self.after(3 * world.latency_s(), self._replay)

    def _has_caught_up(self):
        scheduler = self.world.scheduler
        is_served = scheduler.is_alive and scheduler.queue.serves(self.world.saved[-1])
        return self.is_calm and not self._changes and is_served

    def _keep_reading(self):
        if not (self._reader and self._reader.is_alive) and not self._has_caught_up():
            self._reader = Client(self.world, "reader", self._read)
        self.after(0.5, self._keep_reading)

    def _read(self, client):
        world = self.world
        opened = yield from client.open_session(read_only=True)
        while not self._has_caught_up():
            found = units((yield from client.ask("find_tables", opened.session)))
            for _ in range(4 if found else 0):
                yield from self._pull(client, self.rng.choice(found))
            if not world.scheduler.queue.loading:
                yield from client.doze(1 + 30 * self.plan.latency_s)
        yield from client.close_session()

    def _pull(self, client, unit):
        world, specs, outcome = self.world, [TableSpec.from_proto(table.spec) for table in unit], []
        tables, name = [client.adopt(table) for table in unit], specs[0].name
        keys = sorted({key for load in world.loads[name] for key in load.saved.contents[name].entries})
        keys = self.rng.sample(keys, min(len(keys), MOST_KEYS))
        pulls = [Pull(table.id, table.spec, np.array(keys, np.uint64)) for table in tables]
        (call := Call(tables, pulls)).is_one_request = True
        # A client with an old shard map may reach a head that does not know that it has been replaced.
        outdated_s = min(
            (at_s for epoch, at_s in world.epochs if epoch > client.session.view.epoch), default=math.inf
        )
        since_s = min(world.now_s, outdated_s)
        client.submit(call, outcome.append)
        yield from client.flush()
        if outcome[0] is None:
            check_pull(world, specs, keys, [pull.finish() for pull in pulls], since_s)
        else:
            has_cause = {
                DataLostError: world.had_lost_shards,
                InvalidArgumentError: not find(world.scheduler.view.tables, unit[0].id),
                SessionEndedError: True,  # The client checks that.
            }
            assert has_cause.get(type(outcome[0])), f"nothing explains {outcome[0]!r}"
