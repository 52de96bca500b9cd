"""A client's session at the scheduler: keeping it alive, and taking up a new one with the same tables."""

import asyncio
import contextlib
import copy
import logging
import time
from typing import Any

import grpc

from psrpc.client.control import RETRY_PAUSE_S, Control
from psrpc.client.driver import Driver
from psrpc.client.schedulers import TAKEOVER_S
from psrpc.errors import Error, InvalidArgumentError
from psrpc.observe import logs
from psrpc.protocol.cluster.origin import Origin
from psrpc.protocol.cluster.state import MAX_TABLES
from psrpc.protocol.wire.failures import SessionEndedError, session_ended
from psrpc.runtime import loop
from psrpc.transport.grpc.errors import translate
from psrpc.v1 import common_pb2
from psrpc.v1 import scheduler_pb2 as pb

FAREWELL_S = 2.0
Found = dict[str, common_pb2.Table]

log = logging.getLogger(__name__)


async def open_session(
    control: Control, request: pb.OpenSessionRequest, timeout_s: float, cluster_id: str = ""
) -> pb.OpenSessionResponse:
    opened: pb.OpenSessionResponse = await control.call(
        "OpenSession", request, timeout_s, origin=Origin(cluster_id)
    )
    if request.read_only and not opened.read_only:
        await _close_session(control, opened, pb.ENDING_UNSPECIFIED)
        raise InvalidArgumentError(f"{control.peer} is too old for read_only; upgrade it and every server")
    if opened.group:
        logs.set_rank(opened.rank)
    rank = f" as rank {opened.rank}" if opened.group else ""
    log.info("opened session %d with %s%s", opened.session, control.peer, rank)
    return opened


async def _close_session(control: Control, opened: pb.OpenSessionResponse, ending: pb.Ending) -> None:
    request = pb.CloseSessionRequest(session=opened.session, cluster_id=opened.view.cluster_id, ending=ending)
    # Long enough to reconnect to a scheduler that has just restarted. Otherwise the lease ends it.
    timeout_s = TAKEOVER_S if control.schedulers.term else FAREWELL_S
    with contextlib.suppress(Error):
        await control.call("CloseSession", request, timeout_s, FAREWELL_S / 2)


class Lease:
    def __init__(
        self, control: Control, driver: Driver, request: pb.OpenSessionRequest, opened: pb.OpenSessionResponse
    ) -> None:
        self._control, self._driver, self._request = control, driver, request
        self._is_closed = False
        driver.set_view(opened.view)
        self._keep(opened)

    def check_open(self) -> None:
        if ended := self._driver.session.ended:
            raise type(ended)(*ended.args)

    def set_view(self, view: common_pb2.View) -> None:
        if not view.shards:  # The routes that this client has still hold.
            version, view = view.version, copy.copy(self._driver.session.view)
            view.version = version
        self._driver.set_view(view)

    async def ask_for_tables(self, method: str, request: Any, timeout_s: float) -> Any:
        """OpenTable or FindTables. The ids in its answer hold until the next await."""
        self.check_open()
        opened = self.opened
        request.session, request.known_version = opened.session, self._driver.session.view.version
        response = await self._control.call(method, request, timeout_s)
        if self.opened is not opened:
            raise session_ended(opened.session)
        self.set_view(response.view)
        return response

    async def reopen(self, timeout_s: float, cluster_id: str) -> Found:
        """Go on in a new session, once the old one has ended. With no `cluster_id`, in any cluster."""
        await loop.cancel(self._watching)
        opened = await open_session(self._control, self._request, timeout_s, cluster_id)
        names = list({table.spec.name: None for table in self._driver.session.tables.values()})
        origin, found, view = Origin(opened.view.cluster_id, opened.session), Found(), opened.view
        for start in range(0, len(names), MAX_TABLES):
            some = names[start : start + MAX_TABLES]
            request = pb.FindTablesRequest(names=some, session=opened.session, missing_ok=True)
            response = await self._control.call("FindTables", request, timeout_s, origin=origin)
            found, view = found | by_name(response), response.view
        if self._is_closed or not isinstance(self._driver.session.ended, SessionEndedError | None):
            await _close_session(self._control, opened, pb.ENDING_FAILED)
            self.check_open()
        with self._driver as session:
            session.reopen(opened.session, view, found, time.monotonic())
        self._driver.set_view(view)
        self._keep(opened)
        return found

    async def close(self, ending: pb.Ending) -> None:
        self._is_closed = True
        await loop.cancel(self._watching)
        await _close_session(self._control, self.opened, ending)

    def _keep(self, opened: pb.OpenSessionResponse) -> None:
        self.opened, self.is_watched = opened, asyncio.Event()
        self._control.origin = Origin(opened.view.cluster_id, opened.session)
        self._watching = asyncio.create_task(self._watch())

    def _on_end(self, error: Error) -> None:
        self._driver.end(error)

    async def _watch(self) -> None:
        request = pb.WatchSessionRequest(session=self.opened.session, cluster_id=self.opened.view.cluster_id)
        while not self._driver.session.ended:
            try:
                async for response in self._control.stub.WatchSession(request):
                    self.is_watched.set()
                    self._driver.set_view(response.view)
            except grpc.RpcError as failure:
                log.debug("%s", error := translate(failure, self._control.peer))
                if isinstance(error, SessionEndedError):
                    self._on_end(error)
                    return
            await asyncio.sleep(4 * RETRY_PAUSE_S)


def by_name(response: pb.FindTablesResponse) -> Found:
    return {table.spec.name: table for table in response.tables}
