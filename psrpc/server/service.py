"""The Server service's process and its gRPC methods."""

import asyncio
import secrets
import socket
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc

from psrpc.client.control import Control, scheduler_address
from psrpc.errors import ResourceExhaustedError, UnavailableError
from psrpc.kernels.memory import HEADROOM_BYTES, check_headroom
from psrpc.observe import logs, metrics
from psrpc.protocol.wire import features
from psrpc.runtime import handlers, loop
from psrpc.server import container
from psrpc.server.checkpoints import Checkpoints
from psrpc.server.ephemeral import end_with_scheduler
from psrpc.server.gateway import Gateway
from psrpc.server.heartbeat import Heartbeat
from psrpc.server.host import Host, prepare
from psrpc.server.knocks import knock
from psrpc.server.metrics import report
from psrpc.server.registration import NewClusterError, Registration
from psrpc.server.stores import open_stores
from psrpc.spec import check_name
from psrpc.store.disk.cache import Cache
from psrpc.store.disk.spill import SpillingTables
from psrpc.transport import addresses, registry
from psrpc.transport.grpc import lane as grpc_lane
from psrpc.transport.grpc.errors import Context
from psrpc.transport.grpc.fencing import TermGate
from psrpc.transport.grpc.serving import listen, unary
from psrpc.transport.lane import Lane
from psrpc.transport.listener import DirectListener
from psrpc.transport.security import Security
from psrpc.transport.settings import Settings
from psrpc.v1 import command_pb2, common_pb2, load_pb2, server_pb2_grpc
from psrpc.v1 import server_pb2 as pb

SERVICE = "psrpc.v1.Server"


@dataclass(frozen=True)
class ServerSettings:
    scheduler: str
    listen: str
    advertise: str | None = None
    name: str | None = None
    max_memory_bytes: int | None = None
    """0 is no limit. None takes it from the container's."""
    tcp_port: int | None = None
    """If set, the tcp lane is offered to `auto`. 0 is any free port."""
    zone: str | None = None
    host_name: str | None = None
    has_plugins: bool = False
    rdma: bool = False
    """The rdma lane is offered to `auto`."""
    spill_dir: str | None = None
    max_disk_bytes: int = 0
    threads: int = 1


class Servicer:
    def __init__(self, host: Host, settings: ServerSettings, security: Security) -> None:
        ports = {} if settings.tcp_port is None else {registry.TCP: settings.tcp_port}
        ports |= {registry.RDMA: 0} if settings.rdma else {}
        self.direct = DirectListener(addresses.split(settings.listen)[0], ports, security, self._serve)
        self._host = host
        self._lanes: set[Lane] = set()
        self._settings, self._security = settings, security
        self._gateway, checkpoints = Gateway(host), Checkpoints(host)
        self.Push = unary(self._gateway.push)
        self.GetStats, self.PrepareTable = unary(self._get_stats), unary(self._prepare_table)
        self.RunCommand, self.Knock = unary(self._run_command), unary(partial(knock, host))
        self.GetRounds = unary(checkpoints.get_rounds)
        self.SaveParts, self.LoadParts = unary(checkpoints.save_parts), unary(checkpoints.load_parts)
        self.LoadShards = unary(checkpoints.load_shards)

    def add_to(self, _: object, server: Any) -> None:
        server_pb2_grpc.add_ServerServicer_to_server(self, server)
        # In place of the generated handler, one with no serializers: the lane does that with fewer copies.
        exchange: Any = grpc.stream_stream_rpc_method_handler(self.Exchange)
        server.add_registered_method_handlers(SERVICE, {"Exchange": exchange})

    async def Exchange(self, _: object, context: Context) -> None:
        async def exchange(_: object) -> None:
            self._check_incarnation(context)
            lane = await grpc_lane.accept(context, self.direct.offered)
            lane.read_only = self._is_reader(context)
            await self._serve(lane, context.peer())

        await unary(exchange)(None, context)

    async def OpenLane(self, request: pb.OpenLaneRequest, context: Context) -> Any:
        async def offer(_: object) -> pb.OpenLaneResponse:
            self._check_incarnation(context)
            return self.direct.offer(request.lane, self._is_reader(context))

        return await unary(offer)(None, context)

    async def Pull(self, request: pb.PullRequest, context: Context) -> Any:
        return await unary(lambda _: self._gateway.pull(self._is_reader(context), request))(request, context)

    def end_streams(self) -> None:
        """Once a token is retired. Whoever has a good one opens another stream, and resends what is unanswered."""
        self.direct.void_tickets()
        for lane in list(self._lanes):
            lane.close()

    def _is_reader(self, context: Context) -> bool:
        return self._security.is_read_token(context.invocation_metadata())

    async def _serve(self, lane: Lane, peer: str) -> None:
        self._lanes.add(lane)
        try:
            await self._host.serve(lane, peer)
        finally:
            self._lanes.remove(lane)

    def _check_incarnation(self, context: Context) -> None:
        incarnation = self._host.me.incarnation
        metadata = dict(context.invocation_metadata() or ())
        if metadata.get(grpc_lane.INCARNATION_KEY, incarnation) != incarnation:
            raise UnavailableError("another server has taken that address")

    async def _get_stats(self, _: pb.GetStatsRequest) -> pb.GetStatsResponse:
        node, meter = self._host.node, self._host.meter
        lanes = load_pb2.LaneLoad(streams=Counter(lane.name for lane in self._lanes))
        response = pb.GetStatsResponse(load=meter.load(), ranks=meter.ranks(), lanes=lanes)
        for table_id, table in node.replica.tables.items():
            store = table.store
            head_rows = store.size(table.flags(node.duties.headed))
            stats = response.tables.add(
                table=table_id, rows=store.size(), head_rows=head_rows, memory_bytes=table.nbytes
            )
            if isinstance(store.tier, Cache):
                stats.disk_rows, stats.disk_bytes = store.tier.cold_rows, store.tier.disk_bytes
        return response

    async def _run_command(self, request: command_pb2.RunCommandRequest) -> command_pb2.RunCommandResponse:
        return await handlers.run(
            handlers.Place(self._host.me.name, "server", self._settings.scheduler), request
        )

    async def _prepare_table(self, request: pb.PrepareTableRequest) -> pb.PrepareTableResponse:
        try:  # Now it can be refused. Once it is in the view, every server must map its first page.
            check_headroom(0, HEADROOM_BYTES // 2)
        except ResourceExhaustedError as error:
            raise ResourceExhaustedError(f"it is out of memory ({error}); drop a table first") from None
        await prepare(request.spec)
        return pb.PrepareTableResponse()


async def serve(stop: asyncio.Event, settings: ServerSettings) -> None:
    logs.identify("server", settings.name)
    if settings.name is not None:
        check_name(settings.name, "server")
    for what, name in (("zone", settings.zone), ("host", settings.host_name)):
        if name:
            check_name(name, what)
    while not stop.is_set():
        try:
            return await _serve_one_cluster(stop, settings)
        except NewClusterError:
            continue


async def _serve_one_cluster(stop: asyncio.Event, settings: ServerSettings) -> None:
    scheduler, security = scheduler_address(settings.scheduler), Security.from_environment()
    given = settings.max_memory_bytes
    ceiling = 0 if given == 0 else container.memory_limit()
    limit = container.default_max_memory(ceiling) if given is None else given
    me = common_pb2.Member(incarnation=secrets.token_hex(16), max_memory_bytes=limit, takes_brief_states=True)
    me.features.extend(features.ALL)
    me.zone, me.host_name = settings.zone or "", settings.host_name or socket.gethostname()
    me.may_miss_knocks = settings.has_plugins and security.uses_tls
    me.spills, me.max_disk_bytes = bool(settings.spill_dir), settings.max_disk_bytes
    stores = await asyncio.to_thread(
        open_stores, limit, settings.spill_dir, settings.max_disk_bytes, settings.threads
    )
    host = Host(me, scheduler, security, Settings.from_environment(), stores)
    if isinstance(stores, SpillingTables):
        stores.jobs.wake = partial(loop.call_soon, host.on_disk)
        host.on_disk()
    if ceiling:
        host.node.budget.check_system = partial(container.check_room, ceiling)
    servicer = Servicer(host, settings, security)
    control = Control(scheduler, security)
    gates = [TermGate(lambda: control.schedulers.term)]
    async with (
        control,
        listen(
            settings.listen, security, servicer, SERVICE, servicer.add_to, is_serving=False, gates=gates
        ) as listener,
    ):
        heartbeat = Heartbeat(host, control.schedulers, security)
        registration = Registration(host, control, listener, heartbeat)

        async def join() -> None:
            me.address = await listener.advertised(settings.advertise, scheduler)
            me.name = settings.name or f"{socket.gethostname()}:{listener.port}"
            logs.identify("server", me.name)
            await prepare(common_pb2.TableSpec(name="first"))  # Most of what any table needs.
            await registration.follow()

        async def leave() -> None:
            await stop.wait()
            await registration.leave()

        try:
            servicer.direct.start()  # Only now, since `listen` has judged whether this host may be listened on.
            with metrics.reporting(lambda: report(host)):
                retirements = security.on_each_retirement(servicer.end_streams)
                await loop.race(join(), leave(), heartbeat.run(), end_with_scheduler(control), retirements)
        finally:
            await servicer.direct.close()
            await host.close()
