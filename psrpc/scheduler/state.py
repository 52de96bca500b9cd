"""The cluster's decisions, and telling everyone of them in the safe order: first the disk, then the streams."""

import asyncio
import copy
import logging
import socket
import time
from collections.abc import Callable
from typing import Any, NoReturn

import grpc

from psrpc.errors import Error, UnavailableError
from psrpc.protocol.cluster.state import Cluster
from psrpc.protocol.wire.shard_map import describe
from psrpc.runtime import loop
from psrpc.scheduler.state_file import StateFile
from psrpc.transport import addresses
from psrpc.transport.grpc.rpc import open_channel
from psrpc.transport.security import Security
from psrpc.v1 import common_pb2 as pb
from psrpc.v1.server_pb2_grpc import ServerStub

TICK_S = 0.1
KNOCK_S = 0.5
_NEWS = {
    pb.MEMBER_STATE_LIVE: "is live",
    pb.MEMBER_STATE_SILENT: "is silent",
    pb.MEMBER_STATE_GONE: "has gone",
}

log = logging.getLogger(__name__)


class State:
    def __init__(self, cluster: Cluster, file: StateFile | None, security: Security) -> None:
        self.cluster = cluster
        self.view = cluster.view
        self._file = file
        self._security = security
        self._published = -1
        self._changes = loop.Changes()
        self._channels: dict[str, grpc.aio.Channel] = {}
        self._members: dict[int, pb.Member] = {}
        self._failure: Error | None = None

    def publish(self) -> None:
        """Call after every change, before the next await."""
        if self._failure:
            self.fail(self._failure)
        if self.view.version != self._published:
            try:
                if self._file:
                    self._file.save(self.view)
            except Error as error:
                self.fail(error)
            self._published = self.view.version
            self._log_news()
        self._changes.notify()

    def fail(self, error: Error) -> NoReturn:
        """Stop the scheduler with `error`. Callers are told to try again, as if it had been killed."""
        self._failure = error
        raise UnavailableError(f"the scheduler is stopping: {error}")

    async def until(self, condition: Callable[[], object]) -> None:
        await self._changes.until(lambda: not self._failure and condition())

    def stub(self, member: pb.Member) -> Any:
        if member.incarnation not in self._channels:
            self._channels[member.incarnation] = open_channel(member.address, self._security)
        return ServerStub(self._channels[member.incarnation])

    async def run(self) -> None:
        """Keep time, and look for servers that have ended. It raises if the view cannot be saved."""
        try:
            await loop.race(self._keep_time(), self._knock_on_detached())
        finally:
            for channel in self._channels.values():
                await channel.close()

    async def _keep_time(self) -> None:
        while not self._failure:
            self.cluster.tick(time.monotonic())
            if self.view.version != self._published:
                self.publish()
            for incarnation in self._channels.keys() - {member.incarnation for member in self.view.servers}:
                await self._channels.pop(incarnation).close()
            await asyncio.sleep(TICK_S)
        raise self._failure

    async def _knock_on_detached(self) -> None:
        servers = self.cluster.servers
        while True:
            await self.until(servers.detached)
            await asyncio.gather(*(self._knock(m.incarnation, m.address) for m in servers.detached()))
            await asyncio.sleep(TICK_S)

    async def _knock(self, incarnation: str, address: str) -> None:
        if await asyncio.to_thread(_refuses, address):
            self.cluster.servers.found_gone(incarnation, time.monotonic())
            self.publish()

    def _log_news(self) -> None:
        before, self._members = self._members, {m.id: copy.copy(m) for m in self.view.servers}
        for member_id, member in self._members.items():
            if member_id not in before or before[member_id].state != member.state:
                is_bad = member.state != pb.MEMBER_STATE_LIVE and not member.draining
                log.log(
                    logging.WARNING if is_bad else logging.INFO,
                    "%s %s",
                    describe(member),
                    _NEWS[member.state],
                )
        for member_id in before.keys() - self._members.keys():
            is_bad = before[member_id].state == pb.MEMBER_STATE_LIVE and not before[member_id].draining
            log.log(logging.WARNING if is_bad else logging.INFO, "%s has left", describe(before[member_id]))


def _refuses(address: str) -> bool:
    """Only a refusal shows that a process has ended. Silence may be a freeze or a partition."""
    try:
        socket.create_connection(addresses.split(address), KNOCK_S).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False
