"""One seed's run, from an empty cluster to the checks on what it left."""

import random
import re
from dataclasses import replace
from functools import partial

import numpy as np

from psrpc.errors import DataLostError, Error, InvalidArgumentError, ResourceExhaustedError, UnavailableError
from psrpc.protocol.cluster.membership import GONE
from psrpc.protocol.server import eviction
from psrpc.protocol.wire.failures import SessionEndedError
from psrpc.protocol.wire.operation import PUSH, SET_LR
from psrpc.protocol.wire.shards import every_shard, from_bitmap
from psrpc.v1 import server_pb2
from tests.simulator import memory, pruning, workload, zones
from tests.simulator.client import Client
from tests.simulator.contents import check_servers, shard_of, stored
from tests.simulator.faults import Operator
from tests.simulator.ledger import check_ledger
from tests.simulator.plan import (
    DOOMED,
    HARMLESS,
    MODEL,
    add_checkpoints,
    add_etcd,
    add_half_dead,
    add_increments,
    add_outage,
    add_zones,
    draw_plan,
    follower_plan,
    limit_tables,
)
from tests.simulator.reference import check_model
from tests.simulator.scale import scaled_down
from tests.simulator.serving import FollowerOperator
from tests.simulator.snapshots import check_snapshot
from tests.simulator.witness import check_witnesses
from tests.simulator.world import World

PATIENCE_S = 150.0
EXPECTED_REFUSALS = (
    "there is no checkpoint|has no table|a restore replaced|table(s)? was dropped|drop the table first"
)
"""With only harmless faults, a save or restore may fail for none but these reasons."""


def simulate(seed, follower=None, **overrides):
    """Raise if an invariant breaks, or else count what happened.

    `overrides` replace fields of the plan, and `follower` those of a follower's.
    """
    rng = random.Random(seed)
    plan = draw_plan(rng)
    if seed % 7 == 3 and not overrides:
        plan = memory.limit_memory(plan, rng)
    if seed % 5 == 4:
        plan = limit_tables(plan, rng)
    if overrides.get("checkpoint_dir") if overrides else seed % 3 == 1:
        plan = add_checkpoints(plan, rng)
    if overrides.get("increments") if overrides else seed % 12 == 4:
        plan = replace(add_increments(plan, rng), is_followed=seed % 24 == 4 and not overrides)
    if seed % 11 < 2 and not overrides:
        plan = add_etcd(plan, rng)
    if seed % 17 < 2 and not overrides:
        plan = add_zones(plan, rng)
    if seed % 13 < 2 and not overrides:
        plan = add_half_dead(plan, rng)
    if seed % 15 == 7 and not overrides:
        plan = add_outage(plan, rng)
    if seed % 19 == 5 and not overrides:
        plan = replace(plan, spills=True)
    world = World(replace(plan, **overrides), rng)
    counts = _run(seed, Simulation(world))
    if world.plan.is_followed and world.saved and not world.saved[-1].manifest.partial:
        followers = World(replace(follower_plan(world.plan, rng), **follower or {}), rng)
        followers.saved = world.saved
        counts += _run(seed, FollowerSimulation(followers, world.storage.changes))
    return counts


def _run(seed, simulation):
    world = simulation.world
    try:
        with scaled_down(world.plan, seed):
            return simulation.run()
    except Exception as error:
        error.add_note("\n".join([f"seed {seed}: {world.plan}", *world.log]))
        raise
    finally:
        for process in (*world.schedulers, *world.servers.values()):
            process.is_alive = False
            process.shell.close()


class Simulation:
    def __init__(self, world, operator=Operator):
        self.world = world
        self.plan = world.plan
        self.history = {}  # By table id: its spec, and its records in the order submitted.
        self.operator = operator(world, self.history)
        world.storage.on_change = partial(pruning.check_nothing_needed_is_gone, world)
        self.counts = world.counts

    @property
    def view(self):
        return self.world.scheduler.view

    def run(self):
        self._run_until_at_rest()
        lost, audits = self._lost_shards(), {}
        is_lost = lambda key: bool(lost >> shard_of(key, self.view.shards) & 1)  # noqa: E731
        auditor = Client(self.world, "auditor", partial(workload.auditor, self.history, is_lost, audits))
        self._run_until(lambda: not auditor.is_alive and self._is_settled(), "the audit ends")
        for (_, of_lost_keys), audit in audits.items():
            if of_lost_keys:
                assert isinstance(audit.error, DataLostError), f"lost rows gave {audit.error!r}"
            else:
                assert audit.succeeded, f"kept rows gave {audit.error!r}"
        for table_id, (spec, records) in self.history.items():
            self._check_errors(spec, records)
            audit, eras = audits.get((table_id, False)), self.world.eras[table_id]
            if spec.name != MODEL:
                check_ledger(spec, records, audit, eras, self.counts)
            for era in eras if spec.name == MODEL else ():
                is_matched = check_model(spec, self.plan.workers, records, audit, eras, era)
                self.counts["restored models matched" if era.content else "models matched"] += is_matched
        self._check_loss(lost)
        self._check_replicas(lost)
        if self.plan.zones:
            zones.check_at_rest(self.view, lost)
        self._check_limits()
        self._check_nothing_is_left()
        self._check_checkpoints()
        if self.plan.increments and self.view.tables and not lost:
            self._compare_with_a_full_save()
        pruning.check_storage(self.world)
        self.counts["duplicates"] = sum(server.node.duplicates for server in self.world.servers.values())
        self.counts.update(self.plan.faults)
        return self.counts

    def _run_until_at_rest(self):
        self._run_until(lambda: self.operator.is_calm, "faults stop")
        self._run_until(lambda: self.operator.is_work_done, "the work ends")
        self.world.is_work_done = True
        self._run_until(self._is_settled, "the cluster is healthy")

    def _compare_with_a_full_save(self):
        """At rest, an increment equals a full save. Every restore is checked against the stores as it ends."""
        world, errors = self.world, len(self.world.checkpoint_errors)
        self._command("save_automatic")
        pruning.check_nothing_else_stays(world)
        self._command("save", "full")
        assert world.checkpoint_errors[errors:] == [], "a save failed with no fault"
        increment, full = world.saved[-2:]
        assert increment.contents.keys() == full.contents.keys()
        for name, content in increment.contents.items():
            # A set_lr that meets a restore or a crash may reach only some shards. A save has the rate of one.
            has_one_rate = len(set().union(*(witness.rates[name] for witness in full.witnesses))) == 1
            wanted = full.contents[name] if has_one_rate else replace(full.contents[name], lr=content.lr)
            assert content == wanted, f"{name!r} in {increment.url} differs from a full save"
        check_witnesses(increment, self.counts)
        self.counts["chains equal to a full save"] += increment.links > 1
        self._command("restore", increment.url)
        assert world.checkpoint_errors[errors:] == [] or self.plan.room_bytes, (
            "a restore failed with no fault"
        )

    def _command(self, *arguments):
        self.world.scheduler.command(*arguments)
        self._run_until(lambda: not self.world.scheduler.busy, f"{arguments[0]} ends")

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
        scheduler = self.world.scheduler
        following = scheduler.queue.status().problem if self.plan.is_follower else ""
        return f"{scheduler.cluster.servers.problems()} {calls} {following}"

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
                has_doomed = any(
                    t.name == DOOMED or t.name in self.world.dropped_tables for t in self.plan.tables
                )
                was_expelled = not record.client.was_never_expelled
                has_cause = {
                    DataLostError: self.world.had_lost_shards or (has_doomed and len(self.plan.tables) == 1),
                    ResourceExhaustedError: memory.may_refuse(self.plan),
                    SessionEndedError: was_expelled,
                    UnavailableError: record.kind == SET_LR and "restore_tables" in self.plan.faults,
                    InvalidArgumentError: is_outsiders or has_doomed,
                    # A refusal is no promise that nothing changed, if another part's server or the session ended.
                    Error: has_doomed or (is_outsiders and (self.world.had_lost_shards or was_expelled)),
                }
                assert has_cause.get(type(record.error)), f"nothing explains {record.error!r}"
                self.counts[type(record.error).__name__] += 1

    def _check_checkpoints(self):
        world = self.world
        for saved in world.saved:
            check_snapshot(saved, self.history, world)
            check_witnesses(saved, self.counts)
        for error in world.checkpoint_errors:
            is_harmless = HARMLESS.issuperset(self.plan.faults) and not self.plan.room_bytes
            assert not is_harmless or re.search(EXPECTED_REFUSALS, str(error)), f"nothing explains {error!r}"
            self.counts["saves and restores failed"] += 1

    def _check_loss(self, lost):
        """Losing rows takes trouble with as many servers as hold a copy."""
        copies = min(self.plan.replicas, self.plan.servers - self.operator.drains)
        assert not lost or len(self.operator.troubled) >= max(copies, 1), "rows were lost needlessly"
        is_spread = min(self.plan.zones, self.plan.replicas) > 1 and self.plan.faults == ["crash_zone"]
        assert not (lost and is_spread), "rows were lost with one zone"
        queue = self.world.scheduler.queue
        if lost == every_shard(self.view.shards) and queue and queue.comes_back:
            whole = [
                url
                for url in self.world.storage.checkpoints()
                if not self.world.saved_at(url).manifest.partial
            ]
            assert not whole, "the cluster did not come back"
        for member in self.view.servers:
            assert member.state != GONE or not self.world.servers[member.incarnation].is_alive

    def _check_replicas(self, lost):
        nodes = {node.duties.member: node for node in self._nodes()}
        assert sum(from_bitmap(chain.shards) for chain in self.view.chains) == every_shard(self.view.shards)
        for chain in self.view.chains:
            if not (shards := from_bitmap(chain.shards)) & lost:
                assert len(set(chain.servers)) == self.plan.replicas
                for table in self.view.tables:
                    copies = {
                        _contents(nodes[server].replica.tables[table.id], shards) for server in chain.servers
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
                    share = eviction.share(limit, each.duties.headed, self.view.shards)
                    assert table.store.size(table.flags(each.duties.headed)) <= share, "too many rows"

    def _check_nothing_is_left(self):
        for each in self._nodes():
            assert not len(each.replica.dedup), "dedup records outlived their session"
            assert not each.finished_moves()
            for table in each.replica.tables.values():
                assert not table.rounds.nbytes, "writes are held for a round that will never close"
                assert table.store.size() == table.store.size(table.flags(each.duties.held)), "stray rows"


class FollowerSimulation(Simulation):
    def __init__(self, world, changes):
        super().__init__(world, partial(FollowerOperator, changes=changes))

    def run(self):
        self._run_until_at_rest()
        assert not self._lost_shards(), "a follower did not load its lost shards again"
        newest = self.world.saved[-1].contents
        assert {table.spec.name for table in self.view.tables} == newest.keys()
        for table in self.view.tables:
            check_servers(self.world, table, newest[table.spec.name].served())
        self._check_replicas(0)
        self._check_nothing_is_left()
        self.counts.update(["followers", *(f"{fault} of a follower" for fault in self.plan.faults)])
        return self.counts


def _contents(table, shards):
    flags = table.flags(shards)
    arrays = [table.store.rates[flags]]
    if table.limited:
        arrays.append(table.limited.times.state[:, flags])
    closed = frozenset(table.clocks.closed.split(shards))
    return frozenset(stored(table, shards).items()), closed, *[array.tobytes() for array in arrays]
