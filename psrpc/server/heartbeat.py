"""Heartbeats, from a thread, so that long work on the loop does not pass for death."""

import asyncio
import threading
import time

import grpc

from psrpc.runtime import loop
from psrpc.server.host import Host
from psrpc.transport.grpc.rpc import open_blocking_channel
from psrpc.transport.security import Security
from psrpc.v1.scheduler_pb2 import HeartbeatRequest
from psrpc.v1.scheduler_pb2_grpc import SchedulerStub

WEDGED_S = 60.0
"""A loop that has stood still for this long is as good as dead."""


class Heartbeat:
    def __init__(self, host: Host, scheduler: str, security: Security) -> None:
        self.interval_s = 0.5
        self._host = host
        self._channel = open_blocking_channel(scheduler, security)
        self._now = threading.Event()
        self._loop_seen_s = time.monotonic()
        self._is_stopped = False
        host.on_move_finished = self._now.set

    async def run(self) -> None:
        thread = threading.Thread(target=self._beat, name="psrpc-heartbeat", daemon=True)
        thread.start()
        try:
            while True:
                self._loop_seen_s = time.monotonic()
                await asyncio.sleep(WEDGED_S / 10)
        finally:
            self._is_stopped = True
            self._now.set()
            self._channel.close()
            thread.join(1)

    def _beat(self) -> None:
        stub, was_answering = SchedulerStub(self._channel), True
        while not self._is_stopped:
            self._now.clear()
            if time.monotonic() - self._loop_seen_s < WEDGED_S:
                request = HeartbeatRequest(
                    incarnation=self._host.me.incarnation, finished=self._host.finished_moves
                )
                try:
                    stub.Heartbeat(request, timeout=max(4 * self.interval_s, 2))
                    is_answering = True
                except (grpc.RpcError, ValueError):  # ValueError: the channel was closed.
                    is_answering = False
                if not (is_answering and was_answering):
                    loop.call(self._host.on_scheduler, was_answering := is_answering)
            self._now.wait(self.interval_s)
