"""One seed's run, from an empty cluster to the checks on what it left."""

import random
import re
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np

from psrpc.errors import DataLostError, Error, InvalidArgumentError, ResourceExhaustedError
from psrpc.kernels.keys import mix64
from psrpc.protocol.cluster import archive, checkpoints, restoring
from psrpc.protocol.cluster.membership import GONE
from psrpc.protocol.server import eviction, migration, node, replica, saving
from psrpc.protocol.wire import link
from psrpc.protocol.wire.failures import SessionEndedError
from psrpc.protocol.wire.operation import PUSH
from psrpc.protocol.wire.shards import each_shard, every_shard, from_bitmap
from psrpc.store.index import index
from psrpc.v1 import server_pb2
from tests.simulator import memory, workload
from tests.simulator.checkpoints import check_storage
from tests.simulator.client import Client
from tests.simulator.faults import Operator
from tests.simulator.ledger import check_ledger
from tests.simulator.plan import DOOMED, MODEL, add_checkpoints, draw_plan, limit_tables
from tests.simulator.reference import check_model
from tests.simulator.snapshots import check_snapshot
from tests.simulator.world import World

PATIENCE_S = 150.0
LEAST_CANDIDATES = 5
HARMLESS = {"save", "restore", "join", "drain", "kill_worker", "slow_storage"}
"""With only these, a save or restore may fail for none but the following reasons."""
EXPECTED_REFUSALS = "there is no checkpoint|has no tables|a restore replaced|every table was dropped"


def simulate(seed, **overrides):
    """Raise if an invariant breaks, or else count what happened. `overrides` replace fields of the plan."""
    rng = random.Random(seed)
    plan = draw_plan(rng)
    if seed % 7 == 3 and not overrides:
        plan = memory.limit_memory(plan, rng)
    if seed % 5 == 4:
        plan = limit_tables(plan, rng)
    if overrides.get("checkpoint_dir") if overrides else seed % 3 == 1:
        plan = add_checkpoints(plan, rng)
    plan = replace(plan, **overrides)
    simulation = Simulation(World(plan, rng))
    try:
        with (
            patch.object(node, "HELD_BUDGET_BYTES", plan.held_budget_bytes),
            patch.multiple(
                saving, SLICE_KEYS=plan.slice_keys, PART_BYTES=plan.part_bytes, CALL_BYTES=plan.call_bytes
            ),
            patch.object(archive.log, "disabled", True),
            patch.object(checkpoints.log, "disabled", True),
            patch.object(node.log, "disabled", True),
            patch.object(restoring.log, "disabled", True),
            memory.without_allowance(plan),
            patch.object(replica, "STATE_BYTES", 60 if plan.piece_bytes == 500 else replica.STATE_BYTES),
            patch.object(link, "LEAST_KEPT_KEYS", 1),
            patch.object(migration, "PIECE_BYTES", plan.piece_bytes),
            patch.object(eviction, "LEAST_CANDIDATES", LEAST_CANDIDATES),
            # The index's salt decides between rows that are equally cold.
            patch.object(index.secrets, "randbits", random.Random(seed).getrandbits),
        ):
            return simulation.run()
    except Exception as error:
        error.add_note("\n".join([f"seed {seed}: {plan}", *simulation.world.log]))
        raise
    finally:
        for process in (simulation.world.scheduler, *simulation.world.servers.values()):
            process.is_alive = False
            process.shell.close()


class Simulation:
    def __init__(self, world):
        self.world = world
        self.plan = world.plan
        self.history = {}  # By table id: its spec, and its records in the order submitted.
        self.operator = Operator(world, self.history)
        self.counts = world.counts

    @property
    def view(self):
        return self.world.scheduler.view

    def run(self):
        self._run_until(lambda: self.operator.is_calm, "faults stop")
        self._run_until(lambda: self.operator.is_work_done, "the work ends")
        self.world.is_work_done = True
        self._run_until(self._is_settled, "the cluster is healthy")
        lost, audits = self._lost_shards(), {}
        is_lost = lambda key: bool(lost >> int(mix64(np.array([key], np.uint64))[0] % self.plan.shards) & 1)  # noqa: E731
        auditor = Client(self.world, "auditor", partial(workload.auditor, self.history, is_lost, audits))
        self._run_until(lambda: not auditor.is_alive and self._is_settled(), "the audit ends")
        for (_, of_lost_keys), audit in audits.items():
            if of_lost_keys:
                assert isinstance(audit.error, DataLostError), f"lost rows gave {audit.error!r}"
            else:
                assert audit.succeeded, f"kept rows gave {audit.error!r}"
        for table_id, (spec, records) in self.history.items():
            self._check_errors(spec, records)
            if spec.name != MODEL:
                check_ledger(spec, records, audits.get((table_id, False)))
            elif check_model(spec, self.plan.workers, records, audits.get((table_id, False))):
                self.counts["models matched"] += 1
        self._check_checkpoints()
        self._check_loss(lost)
        self._check_replicas(lost)
        self._check_limits()
        self._check_nothing_is_left()
        self.counts["duplicates"] = sum(server.node.duplicates for server in self.world.servers.values())
        self.counts.update(self.plan.faults)
        return self.counts

    def _run_until(self, is_reached, goal):
        deadline_s = self.world.now_s + PATIENCE_S
        while not is_reached():
            assert self.world.now_s < deadline_s, f"stuck before {goal}: {self._describe_waits()}"
            self.world.run_for(5 * self.plan.latency_s + 0.03)

    def _describe_waits(self):
        calls = [
            (record.client.host, spec.name, server_pb2.OperationKind.Name(record.kind), record.clock)
            for spec, records in self.history.values()
            for record in records
            if record.finished_s == np.inf and record.client.is_alive
        ]
        return f"{self.world.scheduler.cluster.servers.problems()} {calls}"

    def _nodes(self):
        return [server.node for server in self.world.servers.values() if server.is_alive]

    def _is_settled(self):
        view, membership = self.view, self.world.scheduler.cluster.servers
        nodes, eligible = self._nodes(), membership.eligible()
        return (
            self.operator.is_work_done
            and not view.sessions
            and not view.groups
            and not any(table.HasField("ceiling") for table in view.tables)
            and len(nodes) == len(eligible)
            and all(node.view.version == view.version and not node.outbox.requests for node in nodes)
            and all(node.duties.member in eligible for node in nodes)
            and all("are lost with" in problem for problem in membership.problems())
        )

    def _lost_shards(self):
        gone = {member.id for member in self.view.servers if member.state == GONE}
        return sum(from_bitmap(chain.shards) for chain in self.view.chains if chain.servers[0] in gone)

    def _check_errors(self, spec, records):
        for record in records:
            is_outsiders = spec.clocked and record.kind == PUSH and record.clock is None
            assert not (is_outsiders and record.succeeded), "an outsider pushed to a group's table"
            if record.error is not None:
                has_doomed = any(table.name == DOOMED for table in self.plan.tables)
                has_cause = {
                    DataLostError: self.world.had_lost_shards or (has_doomed and len(self.plan.tables) == 1),
                    ResourceExhaustedError: memory.may_refuse(self.plan),
                    SessionEndedError: not record.client.was_never_expelled,
                    InvalidArgumentError: is_outsiders or has_doomed,
                    Error: has_doomed,
                }
                assert has_cause.get(type(record.error)), f"nothing explains {record.error!r}"
                self.counts[type(record.error).__name__] += 1

    def _check_checkpoints(self):
        world = self.world
        for saved in world.saved:
            check_snapshot(saved, self.history, world.ragged_ids, self.plan.workers)
        check_storage(world)
        for error in world.checkpoint_errors:
            is_harmless = HARMLESS.issuperset(self.plan.faults) and not self.plan.room_bytes
            assert not is_harmless or re.search(EXPECTED_REFUSALS, str(error)), f"nothing explains {error!r}"
            self.counts["saves and restores failed"] += 1

    def _check_loss(self, lost):
        """Losing rows takes trouble with as many servers as hold a copy."""
        copies = min(self.plan.replicas, self.plan.servers - self.operator.drains)
        assert not lost or len(self.operator.troubled) >= max(copies, 1), "rows were lost needlessly"
        for member in self.view.servers:
            assert member.state != GONE or not self.world.servers[member.incarnation].is_alive

    def _check_replicas(self, lost):
        nodes = {node.duties.member: node for node in self._nodes()}
        assert sum(from_bitmap(chain.shards) for chain in self.view.chains) == every_shard(self.plan.shards)
        for chain in self.view.chains:
            if not (shards := from_bitmap(chain.shards)) & lost:
                assert len(set(chain.servers)) == self.plan.replicas
                for table in self.view.tables:
                    keys = {key for record in self.history.get(table.id, ((), ()))[1] for key in record.keys}
                    keys = np.array(sorted(keys), np.uint64)
                    keys = keys[np.isin(mix64(keys) % self.plan.shards, list(each_shard(shards)))]
                    copies = {
                        _contents(nodes[server].replica.tables[table.id], shards, keys)
                        for server in chain.servers
                    }
                    assert len(copies) == 1, f"replicas {chain.servers} disagree on {table.spec.name!r}"

    def _check_limits(self):
        for server in self.world.servers.values():
            for table in server.node.replica.tables.values():
                if store := table.limited:
                    self.counts.update(evicted=store.evicted, expired=store.expired)
                    self.counts["candidates"] += table.stores()[0].size() if store.candidates else 0
        for each in self._nodes():
            each.tick(self.world.now_s)  # For a head that took over when the timers had stopped.
            for table in each.replica.tables.values():
                if limit := table.spec.max_rows:
                    share = eviction.share(limit, each.duties.headed, self.plan.shards)
                    assert table.store.size(table.flags(each.duties.headed)) <= share, "too many rows"

    def _check_nothing_is_left(self):
        for each in self._nodes():
            assert not len(each.replica.dedup), "marks outlived their session"
            assert not each.finished_moves()
            for table in each.replica.tables.values():
                assert not table.rounds.nbytes, "writes are held for a round that will never close"
                assert table.store.size() == table.store.size(table.flags(each.duties.held)), "stray rows"


def _contents(table, shards, keys):
    flags = table.flags(shards)
    arrays = [table.store.rates[flags], *[array for store in table.stores() for array in store.export(keys)]]
    if table.limited:
        arrays.append(table.limited.times.state[:, flags])
    closed = frozenset(table.clocks.closed.split(shards))
    return table.store.size(flags), closed, *[array.tobytes() for array in arrays]
