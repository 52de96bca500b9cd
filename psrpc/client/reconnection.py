"""How a read-only client outlives its session, its tables and its cluster."""

import asyncio
import logging
import time
from functools import partial
from typing import Any, cast

from psrpc.client.control import RETRY_PAUSE_S, Control
from psrpc.client.driver import Driver
from psrpc.client.lease import Lease, by_name
from psrpc.errors import Error
from psrpc.protocol.client.reader import ReaderSession
from psrpc.protocol.cluster.state import MAX_TABLES
from psrpc.protocol.wire.failures import SessionEndedError
from psrpc.runtime import loop
from psrpc.v1 import scheduler_pb2 as pb

SHORTEST_ATTEMPT_S, LONGEST_ATTEMPT_S = 0.5, 10.0

log = logging.getLogger(__name__)


class ReaderLease(Lease):
    def __init__(
        self, control: Control, driver: Driver, request: pb.OpenSessionRequest, opened: pb.OpenSessionResponse
    ) -> None:
        super().__init__(control, driver, pb.OpenSessionRequest(nonce=request.nonce, read_only=True), opened)
        self._session, self._changes = cast(ReaderSession, driver.session), loop.Changes()
        self._session.on_hold = partial(loop.call_soon, self._changes.notify)
        # An attempt ends before a held call does, since only then does the scheduler say what it waits for.
        self._attempt_s = min(max(driver.timeout_s / 2, SHORTEST_ATTEMPT_S), LONGEST_ATTEMPT_S)
        self._repairing = asyncio.create_task(self._repair())

    async def ask_for_tables(self, method: str, request: Any, timeout_s: float) -> Any:
        session, end_s = self._session, time.monotonic() + timeout_s
        while True:
            if not session.id:
                try:
                    async with asyncio.timeout(end_s - time.monotonic()):
                        await self._changes.until(lambda: session.id or session.ended)
                except TimeoutError:
                    raise session.explain_outage() from None
            opened = self.opened
            try:
                return await super().ask_for_tables(method, request, end_s - time.monotonic())
            except SessionEndedError as error:
                if time.monotonic() > end_s:
                    raise session.explain_outage() from None
                if self.opened is opened:
                    self._on_end(error)

    async def close(self, ending: pb.Ending) -> None:
        await loop.cancel(self._repairing)
        self._changes.notify()
        await super().close(ending)

    def _on_end(self, error: Error) -> None:
        if self._session.id:
            log.info("session %d has ended, so this read-only client opens another", self._session.id)
            self._watching.cancel()
            with self._driver:
                self._session.lapse()
            self._driver.dialer.set_peers([])  # Another cluster's servers may have the same ids.
            self._changes.notify()

    async def _repair(self) -> None:
        session = self._session
        while True:
            await self._changes.until(lambda: not session.id or session.held)
            if session.ended:
                return
            try:
                await (self._look_up() if session.id else self.reopen(self._attempt_s, ""))
                session.obstacle = None
            except SessionEndedError as error:
                self._on_end(error)
            except Error as error:
                session.obstacle = error
            self._changes.notify()
            if session.held or not session.id:
                await asyncio.sleep(RETRY_PAUSE_S)

    async def _look_up(self) -> None:
        """Ask what has become of the held calls' tables."""
        calls, names = [], set[str]()
        with self._driver:
            for call in self._session.held:
                wanted = {table.spec.name for table in call.tables} - names
                if len(names) + len(wanted) <= MAX_TABLES:
                    calls.append(call)
                    names |= wanted
        request = pb.FindTablesRequest(names=names, missing_ok=True)
        found = by_name(await super().ask_for_tables("FindTables", request, self._attempt_s))
        with self._driver:
            if self._session.id:
                self._session.retry(calls, found, time.monotonic())
