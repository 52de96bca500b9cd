"""A released cluster is upgraded one process at a time, under load from clients of both versions."""

import numpy as np
import pytest

import psrpc
from psrpc.protocol.wire.shards import each_shard, from_bitmap
from tests.failure.tools import eventually, status
from tests.upgrade import load
from tests.upgrade.cluster import SCHEDULER, Cluster
from tests.upgrade.load import FEW, KEYS, WEIGHTS, WORKERS
from tests.upgrade.remote import Remote
from tests.upgrade.rows import make_rows, same, stored
from tests.upgrade.versions import PRESENT, RELEASED

BOTH_WAYS = {(RELEASED, PRESENT), (PRESENT, RELEASED)}


class Upgrade:
    """Replaces processes, and notes which versions sent to which."""

    def __init__(self, cluster, clients):
        self.replicated, self.copied = set(), set()
        self._cluster, self._clients = cluster, clients
        self._chains = {}
        self.settle()

    def replace(self, name, version, end):
        end(name)
        if name == SCHEDULER:
            self.wait_for_steps()  # They go on without it.
        else:
            self.settle()
        self._cluster.start(name, version)
        self.settle()

    def wait_for_steps(self):
        return min(client.run(load.wait_for_steps, 5) for client in self._clients)

    def settle(self):
        view = self._cluster.wait_until_healthy().view
        versions = {member.id: self._cluster.versions[member.name] for member in view.servers}
        for chain in view.chains:
            self.replicated.add(tuple(versions[server] for server in chain.servers))
            for shard in each_shard(from_bitmap(chain.shards)):
                before = set(self._chains.get(shard, ()))
                for kept in before.intersection(chain.servers):
                    self.copied.update((versions[kept], versions[new]) for new in set(chain.servers) - before)
                self._chains[shard] = list(chain.servers)
        self.wait_for_steps()


@pytest.mark.parametrize("scheduler_first", [True, False], ids=["scheduler first", "scheduler last"])
def test_no_push_is_lost_or_doubled(scheduler_first, tmp_path, run_psrpc):
    with (
        Remote(RELEASED) as released,
        Remote(PRESENT) as present,
        Cluster(tmp_path, RELEASED, [RELEASED] * 3, replicas=2) as cluster,
    ):
        released.run(load.start, cluster.address, 0)
        present.run(load.start, cluster.address, len(load.LANES))
        upgrade = Upgrade(cluster, [released, present])
        if scheduler_first:
            upgrade.replace(SCHEDULER, PRESENT, cluster.stop)
        upgrade.replace("server-0", PRESENT, cluster.stop)
        upgrade.replace("server-1", PRESENT, cluster.stop)

        least_steps = upgrade.wait_for_steps()
        with psrpc.connect(cluster.address) as ps:
            checkpoint = ps.checkpoint("midway")
        most_steps = upgrade.wait_for_steps()

        # A kill makes replicas answer for heads of the other version. This one is also a rollback.
        upgrade.replace("server-1", RELEASED, cluster.kill)
        upgrade.replace("server-2", PRESENT, cluster.kill)
        upgrade.replace("server-1", PRESENT, cluster.stop)
        if not scheduler_first:
            upgrade.replace(SCHEDULER, PRESENT, cluster.stop)
        assert set(cluster.versions.values()) == {PRESENT}
        assert upgrade.replicated >= BOTH_WAYS and upgrade.copied >= BOTH_WAYS

        [steps] = {*released.run(load.stop), *present.run(load.stop)}
        print(f"{steps} steps")
        check_sums(cluster, steps)
        restored = run_psrpc("restore", "midway", f"--scheduler={cluster.address}")
        assert restored.returncode == 0, restored.stderr
        check_restored(cluster, psrpc.read_checkpoint(checkpoint), least_steps, most_steps)


def check_sums(cluster, steps):
    with psrpc.connect(cluster.address) as ps:
        tables, sums = load.open_tables(ps), np.tile(steps * WEIGHTS, WORKERS)
        same(tables["blocking"].pull(KEYS), sums)
        same(tables["pipelined"].pull(KEYS[:FEW]), sums[:FEW])
        same(tables["sync"].pull(KEYS[:FEW]), sums[:FEW])
        keys = np.array([[load.own_keys(rank, 1 + at) for rank in range(WORKERS)] for at in range(steps)])
        values = np.repeat([load.admitted(1 + at) for at in range(steps)], keys[0].size)
        same(tables["admitting"].pull(keys.ravel())[:, 0], values)
        kept_keys, kept_rows = stored(tables["evicting"])
        assert load.MAX_ROWS // 2 < len(kept_keys) <= load.MAX_ROWS
        same(kept_rows, make_rows(kept_keys, 1, "int64"))
        rows = sum(table.size() for table in tables.values())
    eventually(lambda: sum(server.rows for server in status(cluster, skip_rows=False).servers) == 2 * rows)


def check_restored(cluster, saved, least_steps, most_steps):
    with psrpc.connect(cluster.address) as ps:
        for name, table in load.open_tables(ps).items():
            keys, rows = stored(table)
            # A full table may lose the few rows by which a server's part exceeds its new share.
            is_kept = np.isin(saved[name].keys, keys) | (name != "evicting")
            same(keys, saved[name].keys[is_kept])
            same(rows, saved[name].values[is_kept])
        for name, count in (("blocking", len(KEYS)), ("pipelined", FEW), ("sync", FEW)):
            steps, rest = np.divmod(ps.table(name).pull(KEYS[:count]), WEIGHTS[:count])
            assert not rest.any() and least_steps <= steps.min() <= steps.max() <= most_steps, name
            assert name != "sync" or steps.min() == steps.max()
