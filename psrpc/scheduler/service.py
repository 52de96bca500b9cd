"""The Scheduler service's process and its gRPC methods."""

import asyncio
import contextlib
import logging
import secrets
import time
from dataclasses import dataclass, field
from pathlib import Path

from psrpc.errors import InvalidArgumentError
from psrpc.observe import logs
from psrpc.protocol.cluster.state import Cluster
from psrpc.runtime import loop, parent
from psrpc.scheduler.checkpoints import Checkpoints, CheckpointSettings
from psrpc.scheduler.clients import Clients
from psrpc.scheduler.commands import Commands
from psrpc.scheduler.ephemeral import end_with_workers
from psrpc.scheduler.jobs import Jobs
from psrpc.scheduler.meter import Meter
from psrpc.scheduler.metrics import Report
from psrpc.scheduler.servers import Servers
from psrpc.scheduler.state import State
from psrpc.scheduler.state_file import StateFile
from psrpc.scheduler.status import describe_cluster
from psrpc.transport.grpc.rpc import listen, streaming, unary
from psrpc.transport.security import Security
from psrpc.transport.settings import number
from psrpc.v1 import checkpoint_pb2, common_pb2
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
    def __init__(
        self, state: State, security: Security, settings: SchedulerSettings, interval_s: float
    ) -> None:
        self._state = state
        self.checkpoints = Checkpoints(state, settings.checkpoints)
        self.jobs = Jobs(security, self._excuse)
        self.meter = Meter(state.view)
        self._clients = clients = Clients(state, self.checkpoints)
        servers = Servers(state, self.checkpoints, interval_s)
        self.OpenSession, self.CloseSession = unary(clients.open_session), unary(clients.close_session)
        self.WatchSession, self.RenewSession = streaming(clients.watch_session), unary(clients.renew_session)
        self.OpenTable, self.DropTable = unary(clients.open_table), unary(clients.drop_table)
        self.Barrier, self.GetStatus = unary(self._barrier), unary(self._get_status)
        self.RegisterServer, self.Heartbeat = streaming(servers.register), unary(servers.heartbeat)
        self.commands = Commands(state, self.jobs, security)
        self.Drain, self.SendCommand = unary(servers.drain), unary(self.commands.send)
        self.SaveCheckpoint, self.RestoreCheckpoint = unary(self._save), unary(self._restore)
        self.RegisterWorker, self.Train = self.jobs.register_worker, self.jobs.train

    async def _get_status(self, request: pb.GetStatusRequest) -> pb.GetStatusResponse:
        status = await describe_cluster(self._state, self.meter, request.skip_rows)
        status.workers.extend(self.jobs.workers())
        return status

    async def _barrier(self, request: pb.BarrierRequest) -> pb.BarrierResponse:
        with self.meter.in_barrier(request.session):
            return await self._clients.barrier(request)

    async def _save(
        self, request: checkpoint_pb2.SaveCheckpointRequest
    ) -> checkpoint_pb2.SaveCheckpointResponse:
        return checkpoint_pb2.SaveCheckpointResponse(path=await self.checkpoints.save(request.name))

    async def _restore(
        self, request: checkpoint_pb2.RestoreCheckpointRequest
    ) -> checkpoint_pb2.RestoreCheckpointResponse:
        return checkpoint_pb2.RestoreCheckpointResponse(path=await self.checkpoints.restore(request.path))

    def _excuse(self, group: str, rank: int, workers: int) -> None:
        self._state.cluster.clients.excuse(group, rank, workers)
        self._state.publish()


async def serve(stop: asyncio.Event, settings: SchedulerSettings) -> None:
    logs.identify("scheduler")
    security = Security.from_environment()
    interval_s, timeout_s = _heartbeat_times()
    async with contextlib.AsyncExitStack() as stack:
        file = (
            stack.enter_context(contextlib.closing(StateFile(settings.state_dir)))
            if settings.state_dir
            else None
        )
        view = _first_view(file.load() if file else None, settings)
        state = State(Cluster(view, settings.servers, timeout_s, time.monotonic()), file, security)
        servicer = Servicer(state, security, settings, interval_s)
        listener = await stack.enter_async_context(
            listen(settings.listen, security, servicer, SERVICE, add_SchedulerServicer_to_server)
        )
        servicer.commands.address = await listener.advertised(None, f"localhost:{listener.port}")
        stack.push_async_callback(servicer.jobs.close)
        state.publish()
        log.info("the scheduler listens on %s", listener.address)
        parent.announce_ready()

        async def save_at_stop() -> None:
            await stop.wait()
            await servicer.checkpoints.save_last()

        report = Report(state, servicer.meter, servicer.jobs, servicer.checkpoints, settings.checkpoints)
        await loop.race(
            state.run(),
            servicer.checkpoints.run(),
            servicer.meter.run(state),
            report.run(),
            save_at_stop(),
            end_with_workers(state, servicer.checkpoints),
        )


def _heartbeat_times() -> tuple[float, float]:
    # To ps-lite, 0 means no heartbeats. They cannot be done without, so here it means the default.
    interval_s, timeout_s = (number(f"PS_HEARTBEAT_{name}", 0, 0, 86_400) for name in ("INTERVAL", "TIMEOUT"))
    timeout_s = timeout_s or max(3.0, 3 * interval_s)
    interval_s = interval_s or min(0.5, timeout_s / 6)
    if timeout_s <= interval_s:
        raise InvalidArgumentError("PS_HEARTBEAT_TIMEOUT must be longer than PS_HEARTBEAT_INTERVAL")
    return min(interval_s, timeout_s / 3), timeout_s


def _first_view(stored: common_pb2.View | None, settings: SchedulerSettings) -> common_pb2.View:
    view = stored or common_pb2.View(
        cluster_id=secrets.token_hex(8), version=1, shards=settings.shards or DEFAULT_SHARDS, replicas=1
    )
    if settings.shards not in (None, view.shards):
        raise InvalidArgumentError(
            f"the cluster in {settings.state_dir} has {view.shards} shards, not {settings.shards}; "
            "to change that, restore a checkpoint into a new cluster"
        )
    view.replicas = settings.replicas or view.replicas
    if not stored and view.replicas > settings.servers:
        raise InvalidArgumentError(f"--replicas {view.replicas} needs --servers {view.replicas} or more")
    return view
