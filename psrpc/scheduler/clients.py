"""The scheduler's methods for clients: sessions, tables and barriers."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncIterator

import grpc

from psrpc.errors import InvalidArgumentError
from psrpc.protocol.cluster.membership import LIVE
from psrpc.protocol.cluster.sessions import MAX_SESSIONS
from psrpc.protocol.cluster.state import for_clients
from psrpc.protocol.wire.failures import session_ended
from psrpc.protocol.wire.shard_map import describe
from psrpc.runtime import loop
from psrpc.scheduler.checkpoints import Checkpoints
from psrpc.scheduler.state import State
from psrpc.spec import TableSpec, segment_name
from psrpc.v1 import common_pb2, server_pb2
from psrpc.v1 import scheduler_pb2 as pb

PREPARE_S = 120.0


class Clients:
    def __init__(self, state: State, checkpoints: Checkpoints) -> None:
        self._state = state
        self._view = state.view
        self._roster = state.cluster.clients
        self._checkpoints = checkpoints
        self._opened: OrderedDict[str, pb.OpenSessionResponse] = OrderedDict()

    async def open_session(self, request: pb.OpenSessionRequest) -> pb.OpenSessionResponse:
        await self._state.until(lambda: request.restorer or not self._checkpoints.is_restoring)
        opened = self._opened.get(nonce := request.nonce[:200])
        if opened is None or not self._roster.is_live(opened.session):
            opened = self._roster.open(request, time.monotonic())
            self._state.publish()
            if nonce:
                self._opened[nonce] = opened
                if len(self._opened) > MAX_SESSIONS // 16:
                    self._opened.popitem(last=False)
        response = pb.OpenSessionResponse(view=for_clients(self._view))
        response.MergeFrom(opened)
        return response

    async def watch_session(self, request: pb.WatchSessionRequest) -> AsyncIterator[pb.WatchSessionResponse]:
        view, session = self._view, request.session
        if request.cluster_id not in ("", view.cluster_id):
            raise session_ended(session)
        self._roster.attach(session, time.monotonic())
        try:
            while self._roster.is_live(session):
                sent = for_clients(view)
                yield pb.WatchSessionResponse(view=sent)
                await self._state.until(
                    lambda sent=sent: (  # type: ignore[misc]
                        view.epoch != sent.epoch
                        or view.servers != sent.servers
                        or not self._roster.is_live(session)
                    )
                )
        finally:
            self._roster.detach(session, time.monotonic())
        raise session_ended(session)

    async def renew_session(self, request: pb.RenewSessionRequest) -> pb.RenewSessionResponse:
        self._roster.renew(request.session, time.monotonic())
        return pb.RenewSessionResponse(view=for_clients(self._view))

    async def close_session(self, request: pb.CloseSessionRequest) -> pb.CloseSessionResponse:
        if request.cluster_id in ("", self._view.cluster_id):
            self._roster.close(request.session)
            self._state.publish()
        return pb.CloseSessionResponse()

    async def open_table(self, request: pb.OpenTableRequest) -> pb.OpenTableResponse:
        def is_open() -> bool:
            return bool(self._view.epoch) and not self._checkpoints.is_restoring

        if not any(table.spec.name == request.spec.name for table in self._view.tables):
            spec = TableSpec.from_proto(request.spec).to_proto()
            await self._state.until(is_open)
            await asyncio.gather(*(self._prepare(m, spec) for m in self._view.servers if m.state == LIVE))
        await self._state.until(is_open)
        table = self._state.cluster.open_table(request.spec, request.session)
        self._state.publish()
        return pb.OpenTableResponse(table=table, view=for_clients(self._view))

    async def drop_table(self, request: pb.DropTableRequest) -> pb.DropTableResponse:
        await self._state.until(lambda: not self._checkpoints.is_restoring)
        names = [table.spec.name for table in self._view.tables]
        is_ragged = any(t.spec.name == request.name and t.spec.max_length for t in self._view.tables)
        segments = [
            n
            for n in names
            if is_ragged and n.removeprefix(segment_name(request.name, "")).isdigit() and "/" in n
        ]
        for name in (request.name, *segments):
            self._state.cluster.drop_table(name, time.monotonic())
        self._state.publish()
        return pb.DropTableResponse(view=for_clients(self._view))

    async def barrier(self, request: pb.BarrierRequest) -> pb.BarrierResponse:
        while (generation := self._roster.barrier(request.session, request.generation)) is None:
            self._state.publish()
            version = self._view.version
            await self._state.until(lambda version=version: self._view.version != version)  # type: ignore[misc]
        self._state.publish()
        return pb.BarrierResponse(generation=generation, view=for_clients(self._view))

    async def _prepare(self, member: common_pb2.Member, spec: common_pb2.TableSpec) -> None:
        """Compile first, so that no view, which may carry a failover, has to wait for that."""
        peer, member_id, stub = describe(member), member.id, self._state.stub(member)

        async def prepare() -> None:
            try:
                await stub.PrepareTable(server_pb2.PrepareTableRequest(spec=spec), timeout=PREPARE_S)
            except grpc.RpcError as error:
                if error.code() is grpc.StatusCode.INVALID_ARGUMENT:
                    raise InvalidArgumentError(
                        f"{peer} cannot hold table {spec.name!r}: {error.details()}"
                    ) from None

        def has_failed() -> bool:
            return not any(other.id == member_id and other.state == LIVE for other in self._view.servers)

        await loop.race(prepare(), self._state.until(has_failed))
