"""The Scheduler service's process and its gRPC methods."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from psrpc.errors import InvalidArgumentError
from psrpc.protocol.cluster.detection import Timing
from psrpc.protocol.cluster.state import Cluster
from psrpc.protocol.cluster.state_store import StateStore
from psrpc.runtime import loop, parent
from psrpc.scheduler.caller import Caller, checked
from psrpc.scheduler.checkpoint_calls import CheckpointCalls
from psrpc.scheduler.checkpoints import Checkpoints, CheckpointSettings
from psrpc.scheduler.clients import Clients
from psrpc.scheduler.commands import Commands
from psrpc.scheduler.ephemeral import end_with_workers
from psrpc.scheduler.jobs import Jobs
from psrpc.scheduler.meter import Meter
from psrpc.scheduler.metrics import Report
from psrpc.scheduler.servers import Servers, timing_from_environment
from psrpc.scheduler.state import State
from psrpc.scheduler.state_file import StateFile
from psrpc.scheduler.status import Statuses, describe_briefly, describe_cluster
from psrpc.transport.grpc.serving import listen, streaming, unary
from psrpc.transport.security import Security
from psrpc.v1 import common_pb2
from psrpc.v1 import scheduler_pb2 as pb
from psrpc.v1.scheduler_pb2_grpc import add_SchedulerServicer_to_server

SERVICE = "psrpc.v1.Scheduler"
DEFAULT_SHARDS = 256

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SchedulerSettings:
    listen: str
    servers: int = 1
    replicas: int | None = None
    shards: int | None = None
    state_dir: Path | None = None
    checkpoints: CheckpointSettings = field(default_factory=CheckpointSettings)


class Servicer:
    """One cluster's scheduler, for as long as this process leads it."""

    def __init__(self, state: State, security: Security, settings: SchedulerSettings, timing: Timing) -> None:
        self.state, self._settings = state, settings
        self.leadership: pb.Leadership | None = None
        self.warnings: Sequence[str] = ()
        self.checkpoints = Checkpoints(state, settings.checkpoints)
        identify = partial(Caller, state.cluster, security)
        self.jobs = Jobs(state.open_channel, self._excuse)
        self.meter = Meter(state.view)
        self._statuses = Statuses(self._describe)
        state.listeners.append(self.meter.notice)
        self._clients = clients = Clients(state, self.checkpoints)
        self.commands = Commands(state, self.jobs)
        self.servers = servers = Servers(state, self.checkpoints, timing)
        call = partial(checked, identify)
        self.OpenSession, self.RenewSession = call(clients.open_session), call(clients.renew_session)
        self.OpenTable, self.DropTable = call(clients.open_table), call(clients.drop_table, writes=True)
        self.FindTables = call(clients.find_tables)
        self.Barrier, self.GetStatus = call(self._barrier), call(self._get_status)
        self.SendCommand = call(lambda request, _: self.commands.send(request))
        self.Drain = call(servers.drain, outlives_restores=True)
        saves = CheckpointCalls(state, self.checkpoints)
        self.SaveCheckpoint = call(saves.save_checkpoint, writes=True)
        self.Save = call(saves.save, writes=True)
        self.RestoreCheckpoint = call(saves.restore_checkpoint, writes=True, outlives_restores=True)
        self.Restore = call(saves.restore, writes=True, outlives_restores=True, kind=streaming)
        # These name their cluster or their incarnation in the request.
        self.WatchSession = call(clients.watch_session, checks_origin=False, kind=streaming)
        self.CloseSession = call(clients.close_session, checks_origin=False)
        self.RegisterServer, self.Heartbeat = streaming(servers.register), unary(servers.heartbeat)
        self.Heartbeats = streaming(servers.heartbeats)
        self.RegisterWorker, self.WatchLeader = streaming(self.jobs.register_worker), streaming(_lead_alone)
        self.Train = call(lambda request, _: self.jobs.train(request), writes=True, kind=streaming)

    @classmethod
    def load(
        cls, store: StateStore | None, security: Security, settings: SchedulerSettings, term: int = 0
    ) -> "Servicer":
        timing = timing_from_environment()
        view = _first_view(store.load() if store else None, settings)
        cluster = Cluster(view, settings.servers, timing.timeout_s, time.monotonic())
        return cls(State(cluster, store, security, term), security, settings, timing)

    async def run(self, stop: asyncio.Event, address: str) -> None:
        """`address` is where handlers in this process find the scheduler."""
        state, self.commands.address = self.state, address

        async def save_at_stop() -> None:
            await stop.wait()
            await self.checkpoints.save_last()

        report = Report(state, self.meter, self.jobs, self.checkpoints, self._settings.checkpoints)
        try:
            await loop.race(
                state.run(),
                self.servers.run(),
                self.checkpoints.run(),
                report.run(),
                save_at_stop(),
                end_with_workers(state, self.checkpoints),
            )
        finally:
            await self.jobs.close()

    async def _get_status(self, request: pb.GetStatusRequest, caller: Caller) -> pb.GetStatusResponse:
        if request.brief:
            return describe_briefly(self.state, caller.origin.session)
        return await self._statuses.get(request.skip_rows)

    async def _describe(self, skip_rows: bool) -> pb.GetStatusResponse:
        status = await describe_cluster(self.state, self.meter, skip_rows)
        status.workers.extend(self.jobs.workers())
        if follower := self.checkpoints.follower_status():
            status.follower.CopyFrom(follower)
        if self.leadership:
            status.leadership.CopyFrom(self.leadership)
        status.warnings.extend(self.warnings)
        return status

    async def _barrier(self, request: pb.BarrierRequest, caller: Caller) -> pb.BarrierResponse:
        with self.meter.in_barrier(request.session):
            return await self._clients.barrier(request, caller)

    def _excuse(self, group: str, rank: int, workers: int) -> None:
        self.state.cluster.clients.excuse(group, rank, workers)
        self.state.publish()


async def _lead_alone(_: pb.WatchLeaderRequest) -> AsyncIterator[pb.WatchLeaderResponse]:
    yield pb.WatchLeaderResponse(leads=True)


async def serve(stop: asyncio.Event, settings: SchedulerSettings) -> None:
    security = Security.from_environment()
    with contextlib.ExitStack() as stack:
        file = settings.state_dir and stack.enter_context(contextlib.closing(StateFile(settings.state_dir)))
        servicer = Servicer.load(file or None, security, settings)
        async with listen(
            settings.listen, security, servicer, SERVICE, add_SchedulerServicer_to_server
        ) as listener:
            address = await listener.advertised(None, f"localhost:{listener.port}")
            servicer.state.publish()
            log.info("the scheduler listens on %s", listener.address)
            parent.announce_ready()
            await servicer.run(stop, address)


def _first_view(stored: common_pb2.View | None, settings: SchedulerSettings) -> common_pb2.View:
    view = stored or common_pb2.View(
        cluster_id=secrets.token_hex(8), version=1, shards=settings.shards or DEFAULT_SHARDS, replicas=1
    )
    if settings.shards not in (None, view.shards):
        raise InvalidArgumentError(
            f"the cluster in {settings.state_dir or 'etcd'} has {view.shards} shards, not {settings.shards}; "
            "to change that, restore a checkpoint into a new cluster"
        )
    view.replicas = settings.replicas or view.replicas
    if not stored and view.replicas > settings.servers:
        raise InvalidArgumentError(f"--replicas {view.replicas} needs --servers {view.replicas} or more")
    return view
