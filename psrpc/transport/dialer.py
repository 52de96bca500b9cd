"""Keeps a lane open to each server that an outbox sends to."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable
from functools import partial
from typing import Protocol

import grpc

from psrpc.errors import DeadlineError, Error, ResourceExhaustedError, UnavailableError
from psrpc.protocol.wire.operation import Send
from psrpc.protocol.wire.shard_map import describe
from psrpc.runtime import loop
from psrpc.transport import addresses
from psrpc.transport.grpc.lane import EXCHANGE, INCARNATION_KEY, GrpcLane
from psrpc.transport.grpc.refusals import diagnose
from psrpc.transport.grpc.rpc import open_channel
from psrpc.transport.lane import Lane, LaneRefusedError, tapped
from psrpc.transport.readers import Readers
from psrpc.transport.security import Security
from psrpc.transport.socket import direct
from psrpc.v1 import common_pb2, server_pb2, server_pb2_grpc

FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.02, 0.5
OPEN_TIMEOUT_S = 10.0

log = logging.getLogger(__name__)


class Owner(Protocol):
    def on_lane(self, peer: int, send: Send | None) -> None: ...

    def on_response(self, peer: int, response: server_pb2.ExchangeResponse, payload: memoryview) -> None: ...

    def on_refusal(self, error: Error) -> None:
        """Trying again is not likely to help."""


class Dialer:
    def __init__(self, owner: Owner, transport: str, security: Security, drop_percent: float) -> None:
        self.readers: Readers | None = None
        """Set by an owner whose callers may read their own answers."""
        self.lanes: dict[int, Lane] = {}
        self._owner = owner
        self._transport = transport
        self._security = security
        self._drop_percent = drop_percent
        self._keepers: dict[int, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._untried: set[int] = set()
        self._attempts = loop.Changes()

    def set_peers(self, members: Iterable[common_pb2.Member]) -> None:
        wanted = {member.id: member for member in members}
        for peer in self._keepers.keys() - wanted.keys():
            self._keepers.pop(peer).cancel()
            self._tried(peer)
            if lane := self.lanes.pop(peer, None):
                lane.close()
        for peer in wanted.keys() - self._keepers.keys():
            self._untried.add(peer)
            self._keepers[peer] = task = asyncio.create_task(self._keep(wanted[peer]))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def first_attempts(self) -> None:
        await self._attempts.until(lambda: not self._untried)

    async def close(self) -> None:
        self.set_peers([])
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self.readers = None

    def _tried(self, peer: int) -> None:
        self._untried.discard(peer)
        self._attempts.notify()

    async def _keep(self, member: common_pb2.Member) -> None:
        pause_s, refusals, peer = FIRST_PAUSE_S, 0, describe(member)
        while True:
            started_s = asyncio.get_running_loop().time()
            try:
                await self._use_one_lane(member)
                refusals = 0
            except (UnavailableError, DeadlineError, ResourceExhaustedError, OSError) as error:
                log.info("no lane to %s: %s", peer, error)
                refusals = 0
            except LaneRefusedError as error:
                # A server that dies between its offer and the connection looks the same, but only once.
                if (refusals := refusals + 1) == 1:
                    continue
                message = f'cannot use the {self._transport} lane to {peer}: {error}; use transport="auto"'
                self._owner.on_refusal(UnavailableError(message))
            except Error as error:
                self._owner.on_refusal(error)
            except Exception as error:
                log.exception("the lane to %s failed", peer)
                self._owner.on_refusal(Error(f"the lane to {peer} failed: {error!r}"))
            self._tried(member.id)
            lasted = asyncio.get_running_loop().time() - started_s > 2 * LONGEST_PAUSE_S
            pause_s = FIRST_PAUSE_S if lasted else min(2 * pause_s, LONGEST_PAUSE_S)
            await asyncio.sleep(pause_s)

    async def _use_one_lane(self, member: common_pb2.Member) -> None:
        # A new channel each time, so that neither a backoff nor a DNS answer is inherited.
        channel = open_channel(member.address, self._security, ((INCARNATION_KEY, member.incarnation),))
        lane = None
        try:
            lane = await self._open(channel, member)
            if lane.name != "grpc":
                await channel.close()
            log.info("opened a %s lane to %s", lane.name, describe(member))
            self.lanes[member.id] = lane
            self._owner.on_lane(member.id, lane.send)
            self._tried(member.id)
            await lane.run(
                tapped(partial(self._owner.on_response, member.id), member.name, self._drop_percent)
            )
        except grpc.RpcError as error:
            raise await diagnose(error, describe(member), member.address, self._security) from None
        finally:
            if lane:
                if self.lanes.get(member.id) is lane:
                    self._owner.on_lane(member.id, None)
                    del self.lanes[member.id]
                lane.close()
            await channel.close()

    async def _open(self, channel: grpc.aio.Channel, member: common_pb2.Member) -> Lane:
        if self._transport in ("tcp", "shm"):
            return await self._open_direct(self._transport, channel, member)
        if self._transport == "auto":
            with contextlib.suppress(Error, OSError):
                return await self._open_direct("shm", channel, member)
        call: grpc.aio.StreamStreamCall[bytes, bytes] = channel.stream_stream(EXCHANGE)()
        await call.wait_for_connection()
        return GrpcLane(call, server_pb2.ExchangeResponse, is_server=False)

    async def _open_direct(self, lane: str, channel: grpc.aio.Channel, member: common_pb2.Member) -> Lane:
        direct.check_allowed(lane, self._security)
        try:
            request = server_pb2.OpenLaneRequest(lane=lane)
            offer = await server_pb2_grpc.ServerStub(channel).OpenLane(request, timeout=OPEN_TIMEOUT_S)
        except grpc.RpcError as error:
            if error.code() is grpc.StatusCode.INVALID_ARGUMENT:
                raise LaneRefusedError(error.details()) from None
            raise
        return await direct.dial(addresses.split(member.address)[0], offer, self.readers)
