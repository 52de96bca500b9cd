"""Heartbeats, from a thread, so that a server whose loop is busy does not look dead."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

import grpc

from psrpc.client.schedulers import Schedulers
from psrpc.runtime import loop
from psrpc.server.host import Host
from psrpc.server.stalls import StallWatch
from psrpc.transport.grpc.channels import open_blocking_channel
from psrpc.transport.security import Security
from psrpc.v1.scheduler_pb2 import HeartbeatRequest, HeartbeatsRequest
from psrpc.v1.scheduler_pb2_grpc import SchedulerStub

WEDGED_S = 60.0
"""A loop that has stood still for this long is as good as dead."""


class Heartbeat:
    def __init__(self, host: Host, schedulers: Schedulers, security: Security) -> None:
        self.interval_s = 0.5
        self._host = host
        self._schedulers, self._security = schedulers, security
        self._channel = open_blocking_channel(schedulers.own_address, security)
        self._now = threading.Event()
        self._stalls = StallWatch(host)
        self._answered_s = time.monotonic()
        self._is_answering = True
        self._is_stopped = False
        host.on_move_finished, schedulers.on_move = self._now.set, self._follow_leader

    async def run(self) -> None:
        thread = threading.Thread(target=self._beat, name="psrpc-heartbeat", daemon=True)
        thread.start()
        try:
            await self._stalls.run()
        finally:
            self._is_stopped = True
            self._now.set()
            self._channel.close()
            thread.join(1)

    def _follow_leader(self) -> None:
        if not self._is_stopped:
            old = self._channel
            self._channel = open_blocking_channel(self._schedulers.own_address, self._security)
            old.close()
            self._now.set()

    def _beat(self) -> None:
        while not self._is_stopped:
            with contextlib.suppress(ValueError):  # The channel was closed.
                stub = SchedulerStub(self._channel)
                try:
                    for _ in stub.Heartbeats(self._beats()):
                        self._report(True)
                except grpc.RpcError as error:
                    self._report(error.code() is grpc.StatusCode.UNIMPLEMENTED and self._beat_once(stub))
                self._now.wait(self.interval_s)
                self._now.clear()

    def _beats(self) -> Iterator[HeartbeatsRequest]:
        """gRPC reads this in a thread of its own, until the stream ends."""
        while not self._is_stopped:
            if self._is_running():
                yield HeartbeatsRequest(heartbeat=self._request())
            self._now.wait(self.interval_s)
            self._now.clear()
            if time.monotonic() - self._answered_s > self._patience_s():
                self._report(False)

    def _beat_once(self, stub: Any) -> bool:
        """For an older scheduler, which has no stream."""
        try:
            return (
                self._is_running() and stub.Heartbeat(self._request(), timeout=self._patience_s()) is not None
            )
        except grpc.RpcError:
            return False

    def _request(self) -> HeartbeatRequest:
        host, stalls = self._host, self._stalls.read(self.interval_s)
        return HeartbeatRequest(incarnation=host.me.incarnation, finished=host.finished_moves, stalls=stalls)

    def _is_running(self) -> bool:
        return time.monotonic() - self._host.ran_s < WEDGED_S

    def _patience_s(self) -> float:
        return max(4 * self.interval_s, 2)

    def _report(self, is_answering: bool) -> None:
        if is_answering:
            self._answered_s = time.monotonic()
        if not (is_answering and self._is_answering):
            self._is_answering = is_answering
            loop.call(self._host.on_scheduler, is_answering)
