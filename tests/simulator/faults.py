"""Starts a cluster's processes, and does them harm on the plan's schedule."""

from functools import partial

from psrpc.errors import InvalidArgumentError
from psrpc.protocol.cluster.saving import Wanted
from psrpc.v1 import common_pb2
from tests.simulator import memory, workload
from tests.simulator.client import Client
from tests.simulator.etcd import Etcd
from tests.simulator.half_dead import HalfDeadFaults
from tests.simulator.plan import DOOMED, INCREMENT_EVENTS
from tests.simulator.scheduler import TIMEOUT_S, Scheduler
from tests.simulator.server import Server
from tests.simulator.world import Process


class Operator(HalfDeadFaults, Process):
    def __init__(self, world, history):
        super().__init__(world, "operator")
        self.plan, self.rng = plan, rng = world.plan, world.rng
        self.is_calm = False
        self.troubled = world.troubled
        self.drains = 0
        self._history = history
        self._calm_s = 0.0
        self._retired_ranks = []
        self._returns_left = 3
        self._failed_starts = 0
        self._is_striking = True
        if plan.schedulers > 1:
            world.etcd = Etcd(world, self._retired_ranks)
            world.etcd.start("latest", self._empty_state(0))
        else:
            Scheduler(world, self._empty_state(0), self._retired_ranks)
        for _ in range(plan.servers):
            self.join()
        self._workers = {rank: self._start_worker(rank, plan.phases) for rank in range(plan.workers)}
        self._others = []
        if plan.has_outsider:
            self._others.append(Client(world, "outsider", partial(workload.outsider, history)))
        if any(spec.name == DOOMED for spec in plan.tables):
            self._others.append(Client(world, "dropper", workload.dropper))
        if plan.has_ragged:
            self._others.append(Client(world, "ragged", workload.ragged_writer))
        if plan.churned:
            self._keep_churning()
        if plan.checkpoint_dir:
            self._watch_scheduler()
        self.after(plan.latency_s * rng.uniform(0, 15), self._next_fault, list(plan.faults))
        self._watch_workers()

    @property
    def is_work_done(self):
        scheduler = self.world.scheduler
        is_idle = scheduler.is_alive and not scheduler.busy and not scheduler.is_restoring
        is_idle = is_idle and not self._is_loading() and (not self.world.etcd or self.world.etcd.is_led)
        return is_idle and not self._workers and not any(client.is_alive for client in self._others)

    def break_stream(self):
        processes = [*self._servers(), *self._workers.values(), self.world.scheduler]
        if ends := [end for process in processes for end in process.ends]:
            for end in self.rng.sample(ends, min(len(ends), 3)):
                pair = {end.process, end.peer.process}
                if self.world.scheduler in pair:
                    self.troubled.update(process for process in pair if isinstance(process, Server))
                end.process.after(0, _break, end)

    def crash_server(self):
        if server := self._victim():
            server.crash()
            if self.rng.random() < 0.6:
                self.after(self._outage_s(), Server, self.world, server.host)

    def crash_zone(self):
        if victim := self._victim():
            self._crash([server for server in self._servers() if server.me.zone == victim.me.zone])

    def crash_servers(self):
        self._crash(self._servers())

    def stop_servers(self):
        self.world.scheduler.command("save_last", then=partial(self.after, 0, self.crash_servers))

    def _crash(self, servers):
        """They come back in their own time, under their names or under new ones."""
        self.troubled.update(servers)
        for server in servers:
            server.crash()
            self.after(self._outage_s(), self._replace, server.host, self.rng.random() < 0.5)

    def _replace(self, name, is_renamed):
        if is_renamed or any(server.host == name for server in self._servers()):
            self.join()
        else:
            Server(self.world, name)

    def pause_server(self):
        if server := self._victim():
            self._pause(server)

    def partition_server(self):
        if server := self._victim():
            others = [process.host for process in (*self._servers(), *self._workers.values())]
            some = self.rng.sample(others, self.rng.randint(1, len(others)))
            self._cut(server, self.rng.choice([["scheduler"], ["scheduler", *others], some]))

    def join(self):
        Server(self.world, f"s{len(self.world.servers)}")

    def drain(self):
        if servers := self._servers():
            self.world.scheduler.after(0, self._ask_to_drain, self.rng.choice(servers))

    def crash_scheduler(self):
        if (scheduler := self.world.scheduler).is_alive:
            scheduler.crash()
            self.after(self._outage_s(), self._start_scheduler)

    def pause_scheduler(self):
        self._pause(self.world.scheduler)

    def stop_etcd(self):
        self.world.etcd.away_until_s[None] = self.world.now_s + self._outage_s()

    def cut_from_etcd(self):
        for candidate in self.world.etcd.candidates:
            if candidate.scheduler:
                self.world.etcd.away_until_s[candidate] = self.world.now_s + self._outage_s()

    def depose_scheduler(self):
        self._calm_s = max(self._calm_s, self.world.now_s + 1)
        for candidate in self.world.etcd.candidates:
            if candidate.scheduler:
                self.world.etcd.revoke(candidate.lease)

    def kill_worker(self):
        if self._workers:
            self.rng.choice(list(self._workers.values())).crash()

    def isolate_worker(self):
        if self._workers:
            worker = self.rng.choice(list(self._workers.values()))
            self._cut(worker, ["scheduler"])
            for end in list(worker.ends):
                if end.peer.process is self.world.scheduler:
                    end.peer.process.after(0, end.peer.fail)

    def squeeze_memory(self):
        for server in self._servers():
            if self.rng.random() < 0.7:
                server.me.max_memory_bytes = 1
                self.after(20 * self.world.latency_s(), server.me.ClearField, "max_memory_bytes")

    def save(self):
        self.world.scheduler.command("save", self.rng.choice("ab"))

    def restore(self):
        self.world.scheduler.command("restore", self.rng.choice(["a", "latest", "latest"]))

    def save_changes(self):
        self.world.scheduler.command("save", self.rng.choice("aab"), Wanted(incremental=True))

    def save_tables(self):
        wanted = Wanted(
            self.rng.random() < 0.7, self._some([t.spec.name for t in self.world.scheduler.view.tables])
        )
        self.world.scheduler.command("save", self.rng.choice("bp"), wanted)

    def save_automatic(self):
        self.world.scheduler.command("save_automatic")

    def restore_tables(self):
        world = self.world
        world.restores_left -= 1
        if urls := world.storage.checkpoints():
            saved = world.saved_at(url := self.rng.choice(urls))
            is_all = saved.manifest.partial and self.rng.random() < 0.5
            world.scheduler.command("restore", url, None if is_all else self._some(list(saved.contents)))

    def _some(self, names):
        return tuple(self.rng.sample(names, self.rng.randint(min(len(names), 1), len(names))))

    def stop_cluster(self):
        self.world.scheduler.command("save_last", then=partial(self.after, 0, self.crash_cluster))

    def crash_cluster(self):
        """Every process ends, and new ones start with --restore latest, with or without the scheduler's state."""
        world, servers = self.world, self._servers()
        self.troubled.update(servers)
        for process in (world.scheduler, *servers, *self._workers.values(), *self._others):
            process.crash()
        if self.rng.random() < 0.5:  # Versions go on, so that no two tables of a run share an id.
            world.scheduler.saved = self._empty_state(
                world.scheduler.view.version, self.plan.shards_after_restart
            )
            if world.etcd:
                world.etcd.start("latest", world.scheduler.saved)
        self.after(self._outage_s(), self._start_scheduler)
        for _ in range(max(self.plan.servers, self.plan.replicas if self.is_calm else 0)):
            self.join()

    def slow_storage(self):
        self.world.storage.slow_until_s = self.world.now_s + self._outage_s()

    def fill_storage(self):
        self.world.storage.full_until_s = self.world.now_s + self._outage_s()

    def break_storage(self):
        self.world.storage.failing_until_s = self.world.now_s + self._outage_s()

    def stop_removals(self):
        """Saves still succeed, so the chores after them are reached, and each is cut short."""
        self.world.storage.stops_removals = True

    def _empty_state(self, version, shards=0):
        plan = self.plan
        view = common_pb2.View(
            cluster_id="simulated", shards=shards or plan.shards, replicas=plan.replicas, version=version
        )
        view.following = plan.checkpoint_dir if plan.is_follower else ""
        return view.SerializeToString()

    def _start_scheduler(self):
        # After a while, an operator gives up on a checkpoint that cannot be restored.
        restore = "latest" if self._failed_starts < 3 else None
        if self.world.etcd:
            self.world.etcd.start(restore)
        elif not (last := self.world.scheduler).is_alive:
            Scheduler(self.world, last.saved, self._retired_ranks, restore)

    def _watch_scheduler(self):
        self.after(0.5, self._watch_scheduler)
        if (scheduler := self.world.scheduler).could_not_start and not scheduler.is_alive:
            self._failed_starts += 1
            self._start_scheduler()
        elif scheduler.is_alive and self.is_calm and "cannot" in scheduler.cluster.awaited_restore:
            self._failed_starts += 0.1
            if self._failed_starts >= 3:
                self.crash_scheduler()

    def exhaust_system(self):
        for server in self._servers():
            if self.rng.random() < 0.6:
                self.after(self._outage_s(), memory.exhaust_system(server, self.rng.random() < 0.5))

    def _next_fault(self, faults):
        if not faults:
            self._is_striking = False
            if self.world.awaiting_restore:
                self._when(lambda: not self.world.scheduler.busy, 10, self.world.stir, True)
            self.world.at(max(self._calm_s, self.world.now_s), self, self._calm_down)
            return
        self.world.stir()
        self.after(3 * self.world.latency_s(), self._strike, faults)

    def _strike(self, faults):
        self.world.note(faults[0])
        getattr(self, faults[0])()
        if self.plan.increments and self.world.scheduler.busy and self.rng.random() < 0.8:
            self._await_step(faults[0], faults[1:])
            return
        # Most faults land on the last one's heels, or just as the scheduler notices it.
        lead_s = TIMEOUT_S - 0.3 if self._calm_s > self.world.now_s + 2 and self.rng.random() < 0.5 else 0
        gap_s = self.rng.random() * self.rng.choice([3, 15]) * self.plan.latency_s
        self.after(lead_s * self.rng.uniform(1, 1.15) + gap_s, self._next_fault, faults[1:])

    def _await_step(self, last, faults):
        """Saves and restores take long, and every fault would come before their first step."""
        world = self.world
        is_next_harmful = faults and faults[0] not in ("save", "restore", *INCREMENT_EVENTS)

        def is_reached():
            is_loading = last == "restore_tables" and is_next_harmful and self._is_loading()
            return is_loading or not world.scheduler.busy or not world.scheduler.is_alive

        latencies = 300 if last == "restore_tables" else self.rng.choice([40, 300]) * self.rng.random()
        self._when(is_reached, latencies * self.plan.latency_s, self._next_fault, faults)

    def _when(self, condition, limit_s, action, *args):
        if condition() or limit_s <= 0:
            self.after(0, action, *args)
        else:
            step_s = 4 * self.world.latency_s()
            self.after(step_s, self._when, condition, limit_s - step_s, action, *args)

    def _is_loading(self):
        return any(table.restoring for table in self.world.scheduler.view.tables)

    def _keep_churning(self, last=None):
        def is_wanted():
            return self._is_striking or self.world.scheduler.busy

        if self._is_striking:
            if not (last and last.is_alive):
                last = Client(self.world, "churner", partial(workload.churner, is_wanted))
                self._others.append(last)
            self.after(10 * self.plan.latency_s + 0.05, self._keep_churning, last)

    def _calm_down(self):
        staying = sum(not server.is_draining for server in self._servers())
        for _ in range(max(self.plan.replicas, self.plan.servers) - staying):
            self.join()
        self.is_calm = True
        self.world.storage.stops_removals = False

    def _ask_to_drain(self, server):
        try:
            member = self.world.scheduler.cluster.servers.drain(server.host, False, self.world.now_s)
        except InvalidArgumentError:
            return
        self.world.servers[member.incarnation].is_draining = True
        self.drains += 1
        if self.is_calm:
            self._calm_down()

    def _servers(self):
        return [server for server in self.world.servers.values() if server.is_alive]

    def _victim(self):
        if servers := self._servers():
            self.troubled.add(server := self.rng.choice(servers))
            self.world.note(f"  of {server.host}, member {server.node.duties.member}")
            return server

    def _outage_s(self):
        brief_s, long_s = 10 * self.world.latency_s(), TIMEOUT_S * self.rng.uniform(0.8, 1.5)
        outage_s = self.rng.choice([brief_s, long_s])
        self._calm_s = max(self._calm_s, self.world.now_s + outage_s)
        return outage_s

    def _pause(self, process):
        if process.paused_until_s < self.world.now_s:
            process.paused_until_s = self.world.now_s + self._outage_s()

    def _cut(self, process, hosts):
        until_s, cuts = self.world.now_s + self._outage_s(), self.world.cut_until_s
        ways = self.rng.choice([(1,), (-1,), (1, -1)])
        for pair in [(process.host, host)[::way] for host in hosts for way in ways]:
            cuts[pair] = max(cuts.get(pair, 0), until_s)

    def _start_worker(self, rank, phases):
        return Client(self.world, f"w{rank}", partial(workload.worker, self._history, rank, phases))

    def _watch_workers(self):
        for rank, worker in list(self._workers.items()):
            if worker.is_alive:
                continue
            if not worker.is_finished and self._returns_left and self.rng.random() < 0.7:
                self._returns_left -= 1
                self._workers[rank] = self._start_worker(rank, self.rng.randint(1, self.plan.phases))
                self._workers[rank].paused_until_s = self.world.now_s + self.rng.choice([0, TIMEOUT_S])
            else:
                del self._workers[rank]
                self._retired_ranks.append(rank)
        if self._workers:
            self.after(0.2, self._watch_workers)


def _break(end):
    end.lose_unsent()
    end.fail()
