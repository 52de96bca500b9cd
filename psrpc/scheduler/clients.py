"""The scheduler's methods for clients: sessions, tables and barriers."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable

from psrpc.protocol.cluster.changes import find
from psrpc.protocol.cluster.sessions import late_ranks
from psrpc.protocol.wire.failures import session_ended
from psrpc.scheduler.caller import Caller
from psrpc.scheduler.checkpoints import Checkpoints
from psrpc.scheduler.feeds import SENDING_PAUSE
from psrpc.scheduler.pace import Pace
from psrpc.scheduler.preparation import Preparations
from psrpc.scheduler.state import State
from psrpc.scheduler.status import problems
from psrpc.spec import TableSpec
from psrpc.v1 import common_pb2
from psrpc.v1 import scheduler_pb2 as pb

ENTRY_DELAY_PER_SERVER_S, MAX_ENTRY_DELAY_S = 0.01, 1.0
"""Servers hear of ranks that enter a barrier in batches, or each entry would cost a message for each server."""


class Clients:
    def __init__(self, state: State, checkpoints: Checkpoints) -> None:
        self._state = state
        self._view = state.view
        self._sessions = state.cluster.clients
        self._checkpoints = checkpoints
        self._preparations = Preparations(state)
        self._pace = Pace(SENDING_PAUSE)

    async def open_session(self, request: pb.OpenSessionRequest, caller: Caller) -> pb.OpenSessionResponse:
        if not request.restorer:
            await self._wait(self._is_restored, caller)
        opened = self._sessions.open(request, time.monotonic())
        await self._state.publish_together()
        opened.view.CopyFrom(await self._after_servers())
        return opened

    async def watch_session(self, request: pb.WatchSessionRequest) -> AsyncIterator[pb.WatchSessionResponse]:
        state, session, sent = self._state, request.session, 0
        if request.cluster_id not in ("", self._view.cluster_id):
            raise session_ended(session)

        def has_news() -> bool:
            # Until there are chains, a server that joins is of no use to a client.
            return not self._sessions.is_live(session) or (
                self._view.epoch > 0 and state.feed.head_version > sent
            )

        self._sessions.attach(session, time.monotonic())
        try:
            while self._sessions.is_live(session):
                response = pb.WatchSessionResponse(view=state.feed.for_client())
                sent = response.view.version
                yield response
                await state.until_session(session, has_news)
                await self._pace.turn()
        finally:
            self._sessions.detach(session, time.monotonic())
        state.flush()
        raise session_ended(session)

    async def renew_session(self, request: pb.RenewSessionRequest, _: Caller) -> pb.RenewSessionResponse:
        self._sessions.renew(request.session, time.monotonic())
        return pb.RenewSessionResponse(view=self._state.feed.for_client())

    async def close_session(self, request: pb.CloseSessionRequest) -> pb.CloseSessionResponse:
        if request.cluster_id in ("", self._view.cluster_id):
            self._sessions.close(request.session, request.ending)
            await self._state.publish_together()
        return pb.CloseSessionResponse()

    async def open_table(self, request: pb.OpenTableRequest, caller: Caller) -> pb.OpenTableResponse:
        if self._state.cluster.table(request.spec.name) is None:
            spec = TableSpec.from_proto(request.spec).to_proto()
            await self._wait(self._takes_tables, caller)
            async with caller.waiting_for(
                lambda: f"{self._preparations.awaited(spec)} to compile for table {spec.name!r}"
            ):
                await self._preparations.prepare(spec)
            caller.check()
        await self._wait(self._takes_tables, caller)
        table = self._state.cluster.open_table(request.spec, request.session)
        self._state.flush()
        return pb.OpenTableResponse(table=table, view=await self._after_servers(request.known_version))

    async def drop_table(self, request: pb.DropTableRequest, caller: Caller) -> pb.DropTableResponse:
        await self._wait(self._is_restored, caller)
        # A table that is newer than the call may have been made after its first attempt dropped another.
        if (table := self._state.cluster.table(request.name)) and not caller.origin.predates(table.id):
            self._state.cluster.drop_table(request.name, time.monotonic())
        self._state.flush()
        return pb.DropTableResponse(view=await self._after_servers())

    async def barrier(self, request: pb.BarrierRequest, caller: Caller) -> pb.BarrierResponse:
        state, sessions, session = self._state, self._sessions, request.session
        if (generation := sessions.barrier(session, request.generation)) is None:
            group = find(self._view.groups, sessions.session(session).group)
            if sessions.has_tables(group.id):  # Their rounds wait for this rank until the servers know.
                state.publish_within(min(len(state.live) * ENTRY_DELAY_PER_SERVER_S, MAX_ENTRY_DELAY_S))
            async with caller.waiting_for(
                lambda: f"ranks to enter the barrier, such as {late_ranks(group)[:16]}"
            ):
                await state.until_session(
                    session, lambda: not sessions.is_live(session) or group.generation != request.generation
                )
            generation = sessions.barrier(session, request.generation)
        assert generation is not None
        if generation > state.feed.routes.version:  # Later entries can wait.
            state.publish()
        return pb.BarrierResponse(
            generation=generation, view=await self._after_servers(request.known_version)
        )

    async def _after_servers(self, known_version: int = 0) -> common_pb2.View:
        """Servers hold a client's requests until they have its view, so theirs go first, in case of a crash."""
        await asyncio.sleep(0)
        return self._state.feed.for_client(known_version)

    def _is_restored(self) -> bool:
        return not self._checkpoints.is_restoring

    def _takes_tables(self) -> bool:
        return bool(self._view.epoch) and self._is_restored()

    async def _wait(self, condition: Callable[[], bool], caller: Caller) -> None:
        if not condition():
            async with caller.waiting_for(self._describe_wait):
                await self._state.until(condition)
            caller.check()

    def _describe_wait(self) -> str:
        found = "; ".join(problems(self._state))
        if not self._view.epoch:
            return f"servers: {found}. Start more, or read their logs: one that holds another cluster's rows stays out"
        return f"a restore to end ({found or 'it has yet to begin'}); see `psrpc status`"
