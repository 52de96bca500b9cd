"""Which lane carries the stream to one server, and when the stream moves to another.

A lane on this host is tried first, since it fails at once if it fails. A lane to another host may hang behind a
firewall, so the stream starts on gRPC and moves only when that lane has connected.
"""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import Any

import grpc

from psrpc.errors import Error, ResourceExhaustedError
from psrpc.protocol.wire.shard_map import describe
from psrpc.runtime import loop
from psrpc.transport import addresses
from psrpc.transport.grpc import lane as grpc_lane
from psrpc.transport.grpc.channels import open_channel
from psrpc.transport.grpc.refusals import diagnose
from psrpc.transport.lane import TICKET_S, Lane, LaneRefusedError
from psrpc.transport.readers import Readers
from psrpc.transport.registry import Choice, LaneKind
from psrpc.transport.security import Security
from psrpc.transport.settings import wants_rdma
from psrpc.v1 import common_pb2, server_pb2, server_pb2_grpc

OPEN_TIMEOUT_S = 10.0
MOVE_PAUSES_S = (0.0, *(2.0**power for power in range(9)))
"""Before each attempt to leave gRPC. After the last, the stream stays there."""
STEADY_S = 60.0
"""A lane that breaks within this time counts as a failed attempt, or a stream could go back and forth for ever."""
MAX_BREAKS = 3
"""After this many breaks within STEADY_S of its opening, a lane is tried after the slower ones."""
WATCH_S = 0.25

log = logging.getLogger(__name__)


class Peer:
    """`carry` runs the stream on a lane until that ends. Once it has returned, the lane delivers nothing."""

    def __init__(
        self,
        member: common_pb2.Member,
        choice: Choice,
        security: Security,
        readers: Readers | None,
        carry: Callable[[Lane], Coroutine[Any, Any, None]],
    ) -> None:
        self._member = member
        self._choice = choice
        self._security = security
        self._readers = readers
        self._carry = carry
        self._moves = 0  # Attempts since a lane was last steady.
        self._breaks: Counter[str] = Counter()  # By lane, since that one was last steady.
        self._exhausted: set[str] = set()

    async def connect(self) -> None:
        """Carry the stream until it breaks."""
        member = self._member
        # A new channel each time, so that neither a backoff nor a DNS answer is inherited.
        channel = open_channel(
            member.address, self._security, ((grpc_lane.INCARNATION_KEY, member.incarnation),)
        )
        with contextlib.ExitStack() as lanes:
            try:
                first = await self._open_at_once(channel, lanes)
                moved = None if first else await self._stay_on_grpc(channel, lanes)
            except grpc.RpcError as error:
                raise await diagnose(error, describe(member), member.address, self._security) from None
            finally:
                await channel.close()
            try:
                if first:
                    await self._carry(first)
                elif moved:
                    self._breaks[moved.name] += 1
                    await loop.race(self._carry(moved), self._watch(moved))
            except ResourceExhaustedError as error:  # What is resent would exhaust the lane again.
                if not moved:
                    raise LaneRefusedError(str(error)) from None
                log.warning("no %s lane to %s from now on: %s", moved.name, describe(member), error)
                self._exhausted.add(moved.name)

    async def _open_at_once(self, channel: grpc.aio.Channel, lanes: contextlib.ExitStack) -> Lane | None:
        """The direct lane that was named, or else one on this host."""
        if self._choice.may_be_refused:
            return await self._open(self._choice.kinds[0], channel, lanes)
        for kind in self._choice.kinds:
            if kind.is_same_host:
                with contextlib.suppress(Error, OSError):
                    return await self._open(kind, channel, lanes)
        return None

    async def _stay_on_grpc(self, channel: grpc.aio.Channel, lanes: contextlib.ExitStack) -> Lane | None:
        """Until a lane that the server offers has connected, which is returned, or until the stream ends."""
        lane, offered = await grpc_lane.dial(channel)
        names = set(offered) - self._exhausted
        kinds = [kind for kind in self._choice.kinds if kind.is_direct and kind.name in names]
        kinds.sort(key=lambda kind: self._breaks[kind.name] >= MAX_BREAKS)
        moved: Lane | None = None

        async def move() -> None:
            nonlocal moved
            if not (moved := await self._open_in_time(kinds, channel, lanes)):
                await asyncio.Future()  # Never returns, so the stream stays on gRPC until that ends.

        await loop.race(self._carry(lane), move())
        return moved

    async def _open_in_time(
        self, kinds: list[LaneKind], channel: grpc.aio.Channel, lanes: contextlib.ExitStack
    ) -> Lane | None:
        kinds = [kind for kind in kinds if not kind.needs_device or await _is_installed(kind)]
        while kinds and self._moves < len(MOVE_PAUSES_S):
            await asyncio.sleep(MOVE_PAUSES_S[self._moves])
            self._moves += 1
            for kind in kinds:
                try:
                    return await self._open(kind, channel, lanes)
                except (Error, OSError, grpc.RpcError) as error:
                    is_last = self._moves == len(MOVE_PAUSES_S)
                    log.log(
                        logging.WARNING if is_last else logging.INFO,
                        "no %s lane to %s %s: %s",
                        kind.name,
                        describe(self._member),
                        "from now on" if is_last else "for now",
                        error.details() if isinstance(error, grpc.RpcError) else error,
                    )
        return None

    async def _watch(self, lane: Lane) -> None:
        """Return when `lane` is black-holed. With gRPC to fall back on, waiting for TCP to give up would not pay."""
        steady_s = time.monotonic() + STEADY_S
        while not lane.is_black_holed():
            await asyncio.sleep(WATCH_S)
            if time.monotonic() > steady_s:
                self._moves, self._breaks[lane.name] = 1, 0
        log.info("nothing gets through the %s lane to %s", lane.name, describe(self._member))

    async def _open(self, kind: LaneKind, channel: grpc.aio.Channel, lanes: contextlib.ExitStack) -> Lane:
        try:
            request = server_pb2.OpenLaneRequest(lane=kind.name)
            offer = await server_pb2_grpc.ServerStub(channel).OpenLane(request, timeout=OPEN_TIMEOUT_S)
        except grpc.RpcError as error:
            if error.code() is grpc.StatusCode.INVALID_ARGUMENT:
                raise LaneRefusedError(error.details()) from None
            if error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise ResourceExhaustedError(error.details()) from None
            raise
        host = addresses.split(self._member.address)[0]
        try:
            async with asyncio.timeout(TICKET_S):
                lane = await kind.setup().dial(host, offer, self._security, self._readers)
        except TimeoutError:
            where = f"port {offer.port}; let it through the firewall" if offer.port else "its socket"
            where += ", and check that the two devices reach each other" if kind.needs_device else ""
            raise TimeoutError(f"no answer came from {where}") from None
        lanes.callback(lane.close)
        return lane


async def _is_installed(kind: LaneKind) -> bool:
    if missing := await asyncio.to_thread(kind.missing):
        log.log(logging.WARNING if wants_rdma() else logging.INFO, "not taking an offered lane: %s", missing)
    return not missing
