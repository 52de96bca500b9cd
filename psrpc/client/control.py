"""Calls to the scheduler. They ride out a restart or a takeover, and name their origin, so a repeat is harmless."""

import asyncio
import math
import os
import time
from collections.abc import Awaitable, Callable
from numbers import Real
from typing import Any

import grpc

from psrpc.client.schedulers import Schedulers
from psrpc.errors import Error, InvalidArgumentError, UnavailableError
from psrpc.protocol.cluster.origin import Origin
from psrpc.protocol.wire.failures import SessionEndedError
from psrpc.runtime import loop
from psrpc.transport import addresses
from psrpc.transport.grpc.errors import TooOldError
from psrpc.transport.grpc.refusals import diagnose
from psrpc.transport.security import Security
from psrpc.transport.settings import flag
from psrpc.v1.scheduler_pb2 import GetStatusRequest

RETRY_PAUSE_S = 0.05
REACH_S = 5.0
"""How long a command looks for the scheduler."""
_BRIEF = GetStatusRequest(skip_rows=True, brief=True)
_BY_NAME = {"DropTable", "Drain", "SaveCheckpoint", "RestoreCheckpoint", "Save", "Restore"}
"""These destroy what has a name when they arrive, which may not be what had it when they were called."""
_FEATURES = {
    "Save": "a checkpoint that is incremental, of chosen tables or with files",
    "Restore": "restore() and for restoring chosen tables",
    "FindTables": "open_table()",
}
"""What needs the methods that the first release lacks."""


def scheduler_address(given: str | None) -> str:
    address = os.environ.get("PSRPC_SCHEDULER") if given is None else given
    if given is None and not address and (host := os.environ.get("DMLC_PS_ROOT_URI")):
        if flag("DMLC_LOCAL") and not addresses.is_spelled_loopback(host):
            host = "127.0.0.1"  # ps-lite's local tracker names the machine's public address.
        address = f"{f'[{host}]' if ':' in host else host}:{os.environ.get('DMLC_PS_ROOT_PORT', '')}"
    if address is None:
        raise InvalidArgumentError("no scheduler was named; give its HOST:PORT, or set PSRPC_SCHEDULER")
    return ",".join(addresses.split_list(address))


def check_timeout(timeout_s: object) -> None:
    if not isinstance(timeout_s, Real) or not float(timeout_s) > 0:
        raise InvalidArgumentError(f"timeout_s must be above 0, not {timeout_s!r}")


class Control:
    def __init__(self, address: str, security: Security) -> None:
        self.peer = f"the scheduler at {address}"
        self._security = security
        self.schedulers = Schedulers(address, security)
        self.stub = self.schedulers.stub
        self.origin = Origin()
        self._is_closed = False

    async def call(
        self,
        method: str,
        request: Any,
        timeout_s: float,
        reach_s: float | None = None,
        *,
        origin: Origin | None = None,
    ) -> Any:
        """Wait `timeout_s`, which may be infinite, for the answer, and at most `reach_s` for a connection.

        For a stream of requests, `request` is a function that starts it. A stream of responses comes as a list.
        """
        deadline_s = time.monotonic() + timeout_s
        reach_s, origin = timeout_s if reach_s is None else reach_s, origin or self.origin
        if method in _BY_NAME:
            view = (await self._repeat("GetStatus", _BRIEF, origin, deadline_s, reach_s)).view
            session = 0 if method == "Restore" else origin.session  # It may end the session, and be repeated.
            origin = Origin(origin.cluster_id or view.cluster_id, session, view.version)
        return await self._repeat(method, request, origin, deadline_s, reach_s)

    async def _repeat(
        self, method: str, request: Any, origin: Origin, deadline_s: float, reach_s: float
    ) -> Any:
        metadata = origin.to_metadata()
        absent_since_s = time.monotonic()
        while True:
            if self._is_closed:
                raise UnavailableError("this client is closed; connect again")
            started_s = time.monotonic()
            self.schedulers.check_one_cluster()
            try:
                left_s = None if deadline_s == math.inf else max(deadline_s - started_s, 0.2)
                given = request() if callable(request) else request
                call = getattr(self.stub, method)(given, timeout=left_s, metadata=metadata)
                return await call if isinstance(call, Awaitable) else [each async for each in call]
            except grpc.RpcError as failure:
                error = await self.explain(failure)
            if isinstance(error, TooOldError) and method in _FEATURES:
                raise InvalidArgumentError(f"{self.peer} is too old for {_FEATURES[method]}; upgrade it")
            if not isinstance(error, UnavailableError) or isinstance(error, SessionEndedError):
                raise error
            now_s = time.monotonic()
            if now_s - started_s > 2 * REACH_S:  # It was there, at work on the call.
                absent_since_s = now_s
            if not reach_s or now_s + RETRY_PAUSE_S >= deadline_s:
                raise error
            await asyncio.sleep(RETRY_PAUSE_S)
            if time.monotonic() >= max(absent_since_s + reach_s, self.schedulers.takeover_ends_s):
                raise error

    async def explain(self, failure: grpc.RpcError) -> Error:
        return await diagnose(failure, self.peer, self.schedulers.address, self._security)

    async def __aenter__(self) -> "Control":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._is_closed = True
        await self.schedulers.close()


def ask(
    address: str | None,
    method: str,
    request: Any,
    timeout_s: float | None,
    *,
    token: str | None = None,
    once: bool = False,
) -> Any:
    """Make one call, from any thread but the loop's. None waits for as long as the scheduler works on it."""

    async def call(control: Control) -> Any:
        if once:  # It gets one attempt, so that must go to the leader.
            await control.call("GetStatus", _BRIEF, timeout_s or math.inf, REACH_S)
        return await control.call(method, request, timeout_s or math.inf, 0 if once else REACH_S)

    return with_control(address, call, token)


def with_control(
    address: str | None, work: Callable[[Control], Awaitable[Any]], token: str | None = None
) -> Any:
    async def call() -> Any:
        async with Control(scheduler_address(address), Security.from_environment(token)) as control:
            return await work(control)

    return loop.run(call())
