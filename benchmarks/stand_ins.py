"""Servers and workers that speak only the control protocol. Each has a connection of its own, as real ones do."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator
from typing import Any

import grpc

from psrpc.client.control import Control
from psrpc.protocol.cluster.changes import apply
from psrpc.protocol.cluster.origin import Origin
from psrpc.runtime import loop
from psrpc.server.registration import RETRY_PAUSE_S
from psrpc.transport.security import Security
from psrpc.v1 import common_pb2, server_pb2, server_pb2_grpc
from psrpc.v1 import scheduler_pb2 as pb

TIMEOUT_S = 120


class Server(server_pb2_grpc.ServerServicer):
    """It holds no rows, so a copy is finished by its next heartbeat."""

    def __init__(self, scheduler: str, name: str) -> None:
        self.view = common_pb2.View()
        self._me = common_pb2.Member(name=name, incarnation=secrets.token_hex(16))
        self._control = Control(scheduler, Security())
        self._listener = grpc.aio.server()
        self._interval_s = 0.5
        server_pb2_grpc.add_ServerServicer_to_server(self, self._listener)
        self._me.address = f"127.0.0.1:{self._listener.add_insecure_port('127.0.0.1:0')}"

    async def PrepareTable(self, request: object, context: object) -> server_pb2.PrepareTableResponse:
        return server_pb2.PrepareTableResponse()

    async def start(self) -> None:
        await self._listener.start()
        await self._control.call("GetStatus", pb.GetStatusRequest(skip_rows=True), TIMEOUT_S)
        self._tasks = [asyncio.create_task(self._follow()), asyncio.create_task(self._beat())]

    async def stop(self) -> None:
        await self._listener.stop(None)
        await loop.cancel(*self._tasks)
        await self._control.close()

    async def _follow(self) -> None:
        while True:
            request = pb.RegisterServerRequest(
                server=self._me,
                cluster_id=self.view.cluster_id,
                version=self.view.version,
                takes_changes=True,
            )
            with contextlib.suppress(grpc.RpcError):
                async for response in self._control.stub.RegisterServer(request):
                    self._interval_s = response.heartbeat_interval_s
                    self.view = self.view if response.changes else response.view
                    for change in response.changes:
                        apply(self.view, change)
            await asyncio.sleep(RETRY_PAUSE_S)

    async def _beat(self) -> None:
        while True:
            with contextlib.suppress(grpc.RpcError):
                async for _ in self._control.stub.Heartbeats(self._beats()):
                    pass
            await asyncio.sleep(self._interval_s)

    async def _beats(self) -> AsyncIterator[pb.HeartbeatsRequest]:
        me = 0
        while True:
            me = me or next((m.id for m in self.view.servers if m.incarnation == self._me.incarnation), 0)
            finished = [chain for chain in self.view.chains if chain.since and chain.servers[0] == me]
            yield pb.HeartbeatsRequest(
                heartbeat=pb.HeartbeatRequest(incarnation=self._me.incarnation, finished=finished)
            )
            await asyncio.sleep(self._interval_s)


class Servers:
    """The subject of a job, so that heartbeats do not queue behind the workers' calls."""

    def __init__(self) -> None:
        self._servers: list[Server] = []

    def start(self, scheduler: str, count: int) -> None:
        async def start() -> None:
            self._servers = [Server(scheduler, f"server-{number}") for number in range(count)]
            await asyncio.gather(*(server.start() for server in self._servers))

        loop.run(start())

    def stop(self, count: int) -> None:
        for _ in range(count):
            loop.run(self._servers.pop().stop())

    def sizes(self) -> list[tuple[int, int, int]]:
        """The versions, and the counts of tables and sessions, that the servers have."""

        async def read() -> list[tuple[int, int, int]]:
            return list({(s.view.version, len(s.view.tables), len(s.view.sessions)) for s in self._servers})

        return loop.run(read())


class Worker:
    def __init__(self, scheduler: str) -> None:
        self.epoch = self.streams = self._version = 0
        self._control = Control(scheduler, Security())

    async def connect(self, rank: int, workers: int) -> None:
        request = pb.OpenSessionRequest(rank=rank, workers=workers, nonce=secrets.token_hex(16))
        opened = await self._call("OpenSession", request)
        self._session, self._generation = opened.session, opened.generation
        self._control.origin = Origin(opened.view.cluster_id, opened.session)
        self._watching = asyncio.create_task(self._watch())

    async def open_table(self, name: str, consistency: str) -> None:
        spec = common_pb2.TableSpec(name=name, dim=16, consistency=consistency)
        await self._call(
            "OpenTable", pb.OpenTableRequest(spec=spec, session=self._session, known_version=self._version)
        )

    async def barrier(self, after_s: float = 0) -> None:
        await asyncio.sleep(after_s)
        request = pb.BarrierRequest(
            session=self._session, generation=self._generation, known_version=self._version
        )
        self._generation = (await self._call("Barrier", request)).generation

    async def close(self) -> None:
        await loop.cancel(self._watching)
        await self._control.call("CloseSession", pb.CloseSessionRequest(session=self._session), TIMEOUT_S)
        await self._control.close()

    async def _call(self, method: str, request: object) -> Any:
        response = await self._control.call(method, request, TIMEOUT_S)
        self._note(response.view)
        return response

    async def _watch(self) -> None:
        while True:
            is_new = True
            with contextlib.suppress(grpc.RpcError):
                async for response in self._control.stub.WatchSession(
                    pb.WatchSessionRequest(session=self._session)
                ):
                    self.streams, is_new = self.streams + is_new, False
                    self._note(response.view)
            await asyncio.sleep(2 * RETRY_PAUSE_S)

    def _note(self, view: common_pb2.View) -> None:
        self._version, self.epoch = max(self._version, view.version), max(self.epoch, view.epoch)
