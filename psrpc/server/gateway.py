"""Unary Push and Pull, for clients that do not route. The server's own client sends them on."""

import asyncio
import contextlib

import numpy as np

from psrpc.client.arrays import as_rows
from psrpc.client.driver import Driver
from psrpc.errors import InvalidArgumentError, UnavailableError
from psrpc.protocol.client.call import Call, OpenTable
from psrpc.protocol.client.session import tick_call
from psrpc.protocol.client.steps import SLAB_BYTES, Pull, Write
from psrpc.protocol.wire import clocks, failures, refusals
from psrpc.protocol.wire.operation import PUSH
from psrpc.server.host import Host
from psrpc.spec import check_name
from psrpc.v1 import common_pb2
from psrpc.v1 import server_pb2 as pb

MAX_BYTES = SLAB_BYTES
MAX_CALLS = 4096
MAX_BYTES_IN_FLIGHT = 2**28
VIEW_LAG_S = 2.0
"""The scheduler may answer a client a moment before its view reaches this server."""


class Gateway:
    def __init__(self, host: Host) -> None:
        self._host = host

    async def push(self, request: pb.PushRequest) -> pb.PushResponse:
        if self._host.node.view.following:  # Also for a table that it has yet to load.
            raise refusals.read_only_error(is_follower=True)
        if bool(request.session) != bool(request.sequence):
            raise InvalidArgumentError("give both a session and a sequence from 1, or neither")
        driver, table, clock = await self._open(request)
        identity = (request.session, request.sequence) if request.session else None
        try:
            if table.spec.clocked and clock is None:
                raise refusals.outsider_error(table.spec.name, table.spec.consistency)
            call = Call([table], [_push_step(request, table)])
        except InvalidArgumentError:
            if clock:  # A refused push still ticks its worker's clock.
                await _perform(driver, tick_call(table), identity, clock)
            raise
        await _perform(driver, call, identity, clock)
        return pb.PushResponse()

    async def pull(self, has_read_token: bool, request: pb.PullRequest) -> pb.PullResponse:
        driver, table, clock = await self._open(request)
        if clock and has_read_token:  # It would wait in a writer's name.
            raise refusals.read_only_error(is_follower=False)
        spec = table.spec
        _check_size(len(request.keys), table)
        call = Call([table], [Pull(table.id, spec, np.array(request.keys, np.uint64))])
        rows = await _perform(driver, call, (request.session or driver.session.id, 1), clock)
        return pb.PullResponse(values=pb.Values(**{spec.dtype: rows.reshape(-1).tolist()}), dim=spec.dim)

    async def _open(
        self, request: pb.PushRequest | pb.PullRequest
    ) -> tuple[Driver, OpenTable, clocks.Clock | None]:
        check_name(request.table)
        node = self._host.node

        def find() -> list[common_pb2.Table]:
            return [table for table in node.view.tables if table.spec.name == request.table]

        def is_known() -> bool:
            awaits_group = request.HasField("clock") and any(
                t.spec.consistency != "async" and not t.group for t in find()
            )
            return node.view.version >= request.session and bool(find()) and not awaits_group

        if not is_known():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._host.changes.until(is_known), VIEW_LAG_S)
        if not node.view.epoch or node.view.restoring:
            raise UnavailableError("the cluster is starting or restoring; try again")
        if request.session > node.view.version:  # Sent on, it would hold up the stream that all calls share.
            raise UnavailableError(
                f"session {request.session} is not known here yet; check it, and try again"
            )
        if request.session and request.session not in node.replica.sessions:
            raise failures.session_ended(request.session)
        if not (found := find()):
            raise InvalidArgumentError(
                f"there is no table {request.table!r}; make it with Scheduler.OpenTable"
            )
        driver = await self._host.client()
        table = driver.adopt(found[0])
        is_clocked = table.spec.clocked and request.session and request.HasField("clock")
        return driver, table, clocks.from_proto(request.clock) if is_clocked else None


def _check_size(count: int, table: OpenTable) -> None:
    if count * (8 + table.spec.row_bytes) > MAX_BYTES:
        raise InvalidArgumentError(
            f"a unary call takes at most {MAX_BYTES} bytes of keys and rows; send fewer keys"
        )


def _push_step(request: pb.PushRequest, table: OpenTable) -> Write:
    spec, count = table.spec, len(request.keys)
    _check_size(count, table)
    given = {field.name: len(numbers) for field, numbers in request.values.ListFields()}
    if given != ({spec.dtype: count * spec.dim} if count else {}):
        raise InvalidArgumentError(
            f"{count} keys of table {spec.name!r} need {count * spec.dim} numbers in values.{spec.dtype}, not {given}"
        )
    values = np.array(getattr(request.values, spec.dtype), spec.dtype).reshape(count, spec.dim)
    return Write(
        table.id, PUSH, np.array(request.keys, np.uint64), as_rows(values, count, spec), values.dtype
    )


async def _perform(
    driver: Driver, call: Call, identity: tuple[int, int] | None, clock: clocks.Clock | None
) -> np.ndarray:
    if len(driver.session.calls) >= MAX_CALLS or driver.session.unanswered_bytes > MAX_BYTES_IN_FLIGHT:
        raise UnavailableError("too many unary calls are waiting at this server; try again, or try another")
    call.identity, call.clock, call.is_lent = identity, clock, False
    call.is_one_request = identity is not None
    rows: np.ndarray = await driver.perform(call)
    return rows
