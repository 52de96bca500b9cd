"""The scheduler's methods for servers: joining, heartbeats and draining."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator

import grpc

from psrpc.errors import DataLostError, Error, InvalidArgumentError
from psrpc.protocol.cluster.detection import ANSWER_S, Detector, Knock, Timing
from psrpc.protocol.cluster.draining import check_room_without
from psrpc.protocol.cluster.membership import GONE, LIVE
from psrpc.protocol.wire import features
from psrpc.protocol.wire.failures import SessionEndedError
from psrpc.protocol.wire.shard_map import describe
from psrpc.runtime import loop
from psrpc.scheduler.caller import Caller
from psrpc.scheduler.checkpoints import Checkpoints
from psrpc.scheduler.feeds import SENDING_PAUSE
from psrpc.scheduler.pace import Pace
from psrpc.scheduler.shell import StateShell
from psrpc.scheduler.state import State
from psrpc.transport import addresses
from psrpc.transport.settings import number
from psrpc.v1 import scheduler_pb2 as pb

FEW_SERVERS = 8
"""So few are sent each change at once."""
DETECTION_TICK_S = 0.05
REVIVAL_S = 3.0
RETURN_S = 15.0
"""How long a server that is stopping keeps its rows for silent ones, which may only be overloaded."""


def timing_from_environment() -> Timing:
    # To ps-lite, 0 means no heartbeats. They cannot be done without, so here it means the default.
    interval_s, given_s = (number(f"PS_HEARTBEAT_{name}", 0, 0, 86_400) for name in ("INTERVAL", "TIMEOUT"))
    timeout_s = given_s or max(Timing.timeout_s, 3 * interval_s)
    interval_s = interval_s or min(Timing.interval_s, timeout_s / 6)
    if timeout_s <= interval_s:
        raise InvalidArgumentError("PS_HEARTBEAT_TIMEOUT must be longer than PS_HEARTBEAT_INTERVAL")
    # Whoever sets a timeout wants no server given up sooner.
    frozen_s = given_s or Timing.frozen_s * max(interval_s / Timing.interval_s, 1)
    return Timing(min(interval_s, timeout_s / 3), timeout_s, frozen_s)


class Servers:
    def __init__(self, state: State, checkpoints: Checkpoints, timing: Timing) -> None:
        self._state = state
        self._view, self._shell = state.view, StateShell(state)
        self._membership = state.cluster.servers
        self._checkpoints = checkpoints
        self._timing = timing
        self.detector = Detector(self._membership, timing, time.monotonic())
        self._pace = Pace(SENDING_PAUSE)

    async def run(self) -> None:
        """Look for frozen and half-dead servers."""
        calls: set[asyncio.Task[None]] = set()
        try:
            while True:
                with self._publishing():
                    knocks = self.detector.tick(time.monotonic())
                    calls.update(asyncio.create_task(self._knock(knock)) for knock in knocks)
                await asyncio.sleep(DETECTION_TICK_S)
                for call in [call for call in calls if call.done()]:
                    calls.remove(call)
                    if not call.cancelled():  # As it is when its server leaves, and the channel is closed.
                        call.result()
        finally:
            await loop.cancel(*calls)

    async def _knock(self, knock: Knock) -> None:
        answer, timeout_s = None, knock.request.patience_s + ANSWER_S
        with contextlib.suppress(Error, grpc.RpcError):
            answer = await self._state.stub(knock.server).Knock(knock.request, timeout=timeout_s)
        with self._publishing():
            knock.on_answer(answer, time.monotonic())

    @contextlib.contextmanager
    def _publishing(self) -> Iterator[None]:
        version = self._view.version
        yield
        if self._view.version != version:
            with contextlib.suppress(Error):  # `State.run` raises it.
                self._state.publish()

    async def register(self, request: pb.RegisterServerRequest) -> AsyncIterator[pb.RegisterServerResponse]:
        view, server = self._view, request.server
        if request.cluster_id:
            self._check_return(request)
        addresses.split(server.address)
        if view.following and not {features.INCREMENTS, features.READERS} <= set(server.features):
            raise InvalidArgumentError(f"server {server.name} is too old for --follow; upgrade it")
        features.check_joining(view, server)
        self._membership.attach(server, time.monotonic())
        try:
            self._state.publish()
            changes = None
            while True:
                version = view.version
                yield pb.RegisterServerResponse(
                    view=None if changes else view,
                    changes=changes,
                    heartbeat_interval_s=self._timing.interval_s,
                    checkpoint_roots=self._checkpoints.roots,
                )
                await self._state.until_newer(version)
                if len(self._state.live) > FEW_SERVERS:
                    await self._pace.turn()
                self._state.flush()
                changes = self._state.feed.since(version) if request.takes_changes else None
        finally:
            self._membership.detach(server.incarnation, time.monotonic())
            self._state.publish()

    async def heartbeat(self, request: pb.HeartbeatRequest) -> pb.HeartbeatResponse:
        self.detector.hear(request.incarnation, request.stalls)
        with self._publishing():
            self._membership.heartbeat(request.incarnation, request.finished, time.monotonic())
        return pb.HeartbeatResponse()

    async def heartbeats(
        self, requests: AsyncIterator[pb.HeartbeatsRequest]
    ) -> AsyncIterator[pb.HeartbeatsResponse]:
        async for request in requests:
            await self.heartbeat(request.heartbeat)
            yield pb.HeartbeatsResponse()

    async def drain(self, request: pb.DrainRequest, caller: Caller) -> pb.DrainResponse:
        membership = self._membership
        if not request.stopping:  # Otherwise it exits in any case, and its rows are better off anywhere else.
            async with caller.waiting_for(lambda: "the servers to count their rows"):
                await check_room_without(self._shell, request.name)
        if request.incarnation:
            await self._wait_until_live(request.incarnation)
        elif any(m.name == request.name and caller.origin.predates(m.id) for m in self._state.live.values()):
            raise Error(
                f"another server has taken the name {request.name} since this drain began, and was left alone"
            )
        member_id = membership.drain(request.name, request.stopping, time.monotonic()).id
        self._state.publish()

        def is_live() -> bool:
            return member_id in self._state.live and not self._state.live[member_id].fault

        def is_moving() -> bool:
            return is_live() and membership.holds_shards(member_id) and bool(membership.eligible())

        def is_held_up() -> bool:
            """Only by silence: its own, or that of all who could take its shards."""
            present = {m.id: m for m in self._view.servers if m.state != GONE}
            has_taker = member_id in present and not all(m.draining for m in present.values())
            return has_taker and membership.holds_shards(member_id) and not is_moving()

        while True:
            async with caller.waiting_for(lambda: f"the shards of {request.name} to move, which goes on"):
                with contextlib.suppress(TimeoutError):
                    while is_moving() or (request.stopping and is_held_up()):
                        await self._state.until_head(lambda: not is_moving())
                        if request.stopping:
                            await asyncio.wait_for(self._state.until_head(lambda: not is_held_up()), RETURN_S)
            if not membership.holds_shards(member_id):
                break
            if not request.stopping:
                cause = "no server is left to take its shards" if is_live() else "it has failed"
                raise Error(f"{request.name} was not drained: {cause}; see `psrpc status`")
            async with caller.waiting_for(lambda: "the last checkpoint"):
                await self._checkpoints.save_last()
            # One that came back meanwhile is taking shards. If it got only some, nothing would restore the rest.
            if not is_moving():
                break
        return pb.DrainResponse()

    async def _wait_until_live(self, incarnation: str) -> None:
        """A server that is stopped just as it wakes asks before it has been heard from."""

        def is_live() -> bool:
            member = self._membership.find(incarnation)
            return member is not None and member.state == LIVE

        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._state.until(is_live), REVIVAL_S)
        if not is_live():
            raise Error("the scheduler has given this server up")

    def _check_return(self, request: pb.RegisterServerRequest) -> None:
        view, server, flag = self._view, request.server, self._state.flag
        if request.cluster_id != view.cluster_id:
            raise SessionEndedError(
                "this server's rows belong to an earlier cluster; start the scheduler with that cluster's "
                f"{flag}, or restart this server to discard them"
            )
        if request.version > view.version:  # Ids would be issued twice, and new pushes taken for repeats.
            self._state.fail(
                DataLostError(
                    f"the state in {flag} is older than what {describe(server)} has seen; put the "
                    f"latest back, or choose a new {flag}, restart the servers, and use --restore"
                )
            )
        if self._membership.find(server.incarnation) is None:
            for other in view.servers:
                if other.name == server.name:
                    raise InvalidArgumentError(
                        f"this server was given up, and {describe(other)} has replaced it"
                    )
