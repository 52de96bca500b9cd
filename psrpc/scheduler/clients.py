"""The scheduler's methods for clients: sessions, tables and barriers."""

import asyncio
import difflib
import time
from collections.abc import AsyncIterator, Callable, Sequence

from psrpc.errors import InvalidArgumentError, PermissionDeniedError
from psrpc.protocol.cluster.changes import find
from psrpc.protocol.cluster.following import SERVED_OPTIONS
from psrpc.protocol.cluster.sessions import late_ranks
from psrpc.protocol.cluster.state import MAX_TABLES
from psrpc.protocol.wire.failures import session_ended
from psrpc.scheduler.caller import Caller
from psrpc.scheduler.checkpoints import Checkpoints
from psrpc.scheduler.feeds import SENDING_PAUSE
from psrpc.scheduler.pace import Pace
from psrpc.scheduler.preparation import Preparations
from psrpc.scheduler.state import State
from psrpc.scheduler.status import problems
from psrpc.spec import TableSpec, check_count, check_name, units
from psrpc.v1 import common_pb2
from psrpc.v1 import scheduler_pb2 as pb

ENTRY_DELAY_PER_SERVER_S, MAX_ENTRY_DELAY_S = 0.01, 1.0
"""Servers hear of ranks that enter a barrier in batches, or each entry would cost a message for each server."""
MAX_LISTED = 20
_RETRY = "that is slow on a busy machine, and the result is cached, so call again or raise timeout_s"


class Clients:
    def __init__(self, state: State, checkpoints: Checkpoints) -> None:
        self._state = state
        self._view = state.view
        self._sessions = state.cluster.clients
        self._checkpoints = checkpoints
        self._preparations = Preparations(state)
        self._pace = Pace(SENDING_PAUSE)

    async def open_session(self, request: pb.OpenSessionRequest, caller: Caller) -> pb.OpenSessionResponse:
        request.read_only |= caller.has_read_token
        if not request.restorer and not self._view.following:
            await self._wait(self._is_restored, caller)
        opened = self._sessions.open(request, time.monotonic())
        await self._state.publish_together()
        opened.view.CopyFrom(await self._after_servers())
        return opened

    async def watch_session(
        self, request: pb.WatchSessionRequest, caller: Caller
    ) -> AsyncIterator[pb.WatchSessionResponse]:
        state, session, sent = self._state, request.session, 0
        if request.cluster_id not in ("", self._view.cluster_id):
            raise session_ended(session)
        caller.check_owns(session)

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

    async def renew_session(self, request: pb.RenewSessionRequest, caller: Caller) -> pb.RenewSessionResponse:
        caller.check_owns(request.session)
        self._sessions.renew(request.session, time.monotonic())
        return pb.RenewSessionResponse(view=self._state.feed.for_client())

    async def close_session(self, request: pb.CloseSessionRequest, caller: Caller) -> pb.CloseSessionResponse:
        if request.cluster_id in ("", self._view.cluster_id):
            caller.check_owns(request.session)
            self._sessions.close(request.session, request.ending)
            await self._state.publish_together()
        return pb.CloseSessionResponse()

    async def open_table(self, request: pb.OpenTableRequest, caller: Caller) -> pb.OpenTableResponse:
        if caller.is_read_only(request.session):
            return await self._open_for_reading(request, caller)
        if self._state.cluster.table(request.spec.name) is None:
            spec = TableSpec.from_proto(request.spec).to_proto()
            await self._wait(self._takes_tables, caller)
            async with caller.waiting_for(
                lambda: f"{self._preparations.awaited(spec)} to compile for table {spec.name!r}; {_RETRY}"
            ):
                await self._preparations.prepare(spec)
            caller.check()
        await self._wait(self._takes_tables, caller)
        table = self._state.cluster.open_table(request.spec, request.session)
        self._state.flush()
        return pb.OpenTableResponse(table=table, view=await self._after_servers(request.known_version))

    async def find_tables(self, request: pb.FindTablesRequest, caller: Caller) -> pb.FindTablesResponse:
        cluster, response = self._state.cluster, pb.FindTablesResponse()
        check_count("the number of names", len(request.names), 0, MAX_TABLES)
        await self._await_tables(() if request.missing_ok else request.names, caller)
        session = 0 if caller.is_read_only(request.session) else request.session  # A reader claims nothing.
        if not request.missing_ok and (missing := [n for n in request.names if not cluster.table(n)]):
            raise InvalidArgumentError(self._describe_missing(missing[0]))
        for table in filter(None, map(cluster.table, request.names)):
            response.tables.append(cluster.open_table(table.spec, session) if session else table)
        self._state.flush()
        response.view.CopyFrom(await self._after_servers(request.known_version))
        return response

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

    async def _open_for_reading(self, request: pb.OpenTableRequest, caller: Caller) -> pb.OpenTableResponse:
        asked = request.spec
        await self._await_tables([asked.name], caller)
        if (table := self._state.cluster.table(asked.name)) is None:
            who = "a follower" if self._view.following else "a read-only client"
            raise PermissionDeniedError(
                f"{who} cannot create tables, and {self._describe_missing(asked.name)}"
            )
        if self._view.following:
            asked = common_pb2.TableSpec(
                **{f.name: value for f, value in asked.ListFields() if f.name in SERVED_OPTIONS}
            )
        TableSpec.from_proto(table.spec).check_matches(asked)
        self._state.flush()
        return pb.OpenTableResponse(table=table, view=await self._after_servers(request.known_version))

    async def _await_tables(self, names: Sequence[str], caller: Caller) -> None:
        """Until it is known whether they exist, and those that do are loaded."""

        def loading() -> str | None:
            tables = filter(None, map(self._state.cluster.table, names))
            return next((table.spec.name for table in tables if table.restoring), None)

        for name in names:
            check_name(name)
        while not self._takes_tables() or (loading() and self._view.following):
            await self._wait(self._takes_tables, caller)
            async with caller.waiting_for(lambda: f"this follower to load table {loading()!r}"):
                await self._state.until(lambda: not loading())
            caller.check()

    def _describe_missing(self, name: str) -> str:
        names = sorted(unit[0].spec.name for unit in units(self._view.tables))
        if not names:
            return f"there is no table {name!r}, nor any other"
        matcher = difflib.SequenceMatcher(b=name)

        def likeness(other: str) -> float:
            matcher.set_seq1(other)
            return matcher.quick_ratio()  # `ratio` takes quadratic time, in the scheduler's only thread.

        listed = ", ".join(map(repr, sorted(names, key=likeness, reverse=True)[:MAX_LISTED]))
        more = f" and {len(names) - MAX_LISTED} more" if len(names) > MAX_LISTED else ""
        return f"there is no table {name!r}; the tables are {listed}{more}"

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
            return (
                f"servers: {found}. Start more, or read their logs: one that holds another cluster's rows stays "
                f"out. One that has just started may still be compiling; {_RETRY}"
            )
        if self._view.following:
            return (
                f"this follower to load its first checkpoint from {self._view.following}; see `psrpc status`"
            )
        return f"a restore to end ({found or 'it has yet to begin'}); see `psrpc status`"
