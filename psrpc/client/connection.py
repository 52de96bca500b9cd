"""What a client asks of the scheduler: its session, tables, checkpoints and barriers. All run on the shared loop."""

import asyncio
import atexit
import contextlib
import logging
import math
import os
import secrets
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from psrpc.client import checkpoints, ragged, ranks
from psrpc.client.control import Control, check_timeout, scheduler_address
from psrpc.client.driver import Driver
from psrpc.client.encoder import Encoder
from psrpc.client.lease import FAREWELL_S, Lease, open_session
from psrpc.client.meter import waiting
from psrpc.client.outcome import Outcome
from psrpc.client.reconnection import ReaderLease
from psrpc.codecs import check_known
from psrpc.errors import DeadlineError, Error, InvalidArgumentError, PermissionDeniedError, UnavailableError
from psrpc.kernels import keys
from psrpc.observe import logs
from psrpc.protocol.client.call import Call, OpenTable
from psrpc.protocol.client.session import tick_call
from psrpc.protocol.client.steps import Step
from psrpc.protocol.cluster.sessions import MAX_SESSIONS, late_ranks
from psrpc.protocol.wire import clocks
from psrpc.protocol.wire.failures import session_ended
from psrpc.protocol.wire.files import check as check_files
from psrpc.protocol.wire.operation import ENTER
from psrpc.protocol.wire.refusals import read_only_error
from psrpc.runtime import exits, loop
from psrpc.spec import HALVES, check_count, check_name, options_to_proto
from psrpc.transport import registry
from psrpc.transport.security import Security
from psrpc.transport.settings import Settings
from psrpc.v1 import common_pb2
from psrpc.v1 import scheduler_pb2 as pb

MAX_TIMEOUT_S = 10**8

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    address: str | None
    rank: int | None
    workers: int | None
    group: str
    transport: str
    timeout_s: float
    read_only: bool


class Connection:
    _launched: ClassVar["Connection | None"] = None
    """A launcher gives a process one rank, so only one open connection takes it."""
    _open: ClassVar[set["Connection"]] = set()

    driver: Driver
    read_only: bool

    def __init__(self, options: Options, security: Security) -> None:
        self._choice = registry.choose(options.transport, security)
        check_name(options.group, "group")
        check_timeout(options.timeout_s)
        if not isinstance(options.read_only, bool):
            raise InvalidArgumentError(f"read_only must be True or False, not {options.read_only!r:.80}")
        self.address = scheduler_address(options.address)
        self.rank: int | None = None
        self.workers: int | None = None
        self._options = options
        self._timeout_s = min(float(options.timeout_s), MAX_TIMEOUT_S)
        self._security = security
        logs.configure()
        self._settings = Settings.from_environment()
        self._opening_tables, self._restoring = asyncio.Lock(), asyncio.Lock()
        self._barrier: Outcome | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_closed = False

    async def open(self) -> None:
        self._control = Control(self.address, self._security)
        try:
            request, opened = await self._open_session()
        except BaseException:
            self._release_rank()
            await self._control.close()
            raise
        if opened.group:
            self.rank, self.workers = opened.rank, request.workers
            request.rank = opened.rank  # For a later session.
        self.read_only = opened.read_only
        if self.read_only:
            self._release_rank()
        else:  # A LocalCluster lasts as long as its address, or a writer.
            self._options = replace(self._options, address=None)
        refusal = read_only_error(opened.follower) if self.read_only else None
        self.driver = Driver(
            opened.session, self._options.transport, self._timeout_s, self._security, self._settings, refusal
        )
        self._lease = (ReaderLease if self.read_only else Lease)(self._control, self.driver, request, opened)
        self._open.add(self)
        atexit.unregister(self._close_at_exit)
        atexit.register(self._close_at_exit)  # Again, to come before any LocalCluster's.
        try:
            await self._until_watched()
            if self._choice.may_be_refused:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self.driver.dialer.first_attempts(), min(self._timeout_s, 5))
                self._lease.check_open()
        except BaseException:
            await self.close_quietly(FAREWELL_S)
            raise

    async def open_table(self, options: dict[str, Any]) -> OpenTable:
        request = pb.OpenTableRequest(spec=options_to_proto(options))
        if request.spec.codec and not self.read_only:  # Before the table is made.
            check_known(request.spec.codec)
        definition = (await self._lease.ask_for_tables("OpenTable", request, self._timeout_s)).table
        if request.spec.storage in HALVES and not definition.spec.storage:
            raise InvalidArgumentError(
                f"{self._control.peer} is too old for storage, so table {request.spec.name!r} is float32; "
                "upgrade it and every server, and drop the table"
            )
        await self._prepare(table := self.driver.adopt(definition), definition)
        return table

    async def open_tables(self, definitions: list[dict[str, Any]]) -> list[OpenTable]:
        return [await self.open_table(options) for options in definitions]

    async def find_table(self, name: str) -> list[OpenTable]:
        """With its segments, if it is ragged."""
        check_name(name)
        tables = await self._find([name])
        if max_length := tables[0].spec.max_length:
            tables += await self._find(list(ragged.segments(name, max_length)))
        return tables

    async def existing_tables(self, names: list[str]) -> list[str]:
        request = pb.FindTablesRequest(names=names, missing_ok=True)
        found = await self._lease.ask_for_tables("FindTables", request, self._timeout_s)
        return [table.spec.name for table in found.tables]

    async def drop_table(self, name: str) -> None:
        self.driver.check_writable()
        check_name(name)
        with contextlib.suppress(Error):  # The drop would make them fail.
            await self.driver.wait_for_writes()
        self._lease.check_open()
        dropped = await self._control.call("DropTable", pb.DropTableRequest(name=name), self._timeout_s)
        self.driver.set_view(dropped.view)

    async def checkpoint(
        self,
        name: str,
        incremental: bool = False,
        tables: Iterable[str] | None = None,
        files: Mapping[str, bytes] | None = None,
    ) -> str:
        self.driver.check_writable()
        request = checkpoints.save_request(name, incremental, tables)
        check_files(files := {} if files is None else files)
        files = dict(files)
        await self.driver.flush()
        self._lease.check_open()
        return await checkpoints.save(self._control, request, files, self._timeout_s)

    async def restore(
        self,
        name: str | os.PathLike[str],
        tables: Iterable[str] | None = None,
        *,
        missing_ok: bool = False,
        skip_files: bool = False,
    ) -> dict[str, bytes] | None:
        """The checkpoint's files or, with `missing_ok`, None if there is no such checkpoint."""
        self.driver.check_writable()
        request = checkpoints.restore_request(name, tables)
        request.missing_ok, request.skip_files = missing_ok, skip_files
        async with self._restoring:
            await self.driver.flush()
            self._lease.check_open()
            restored = await checkpoints.restore(self._control, request, self._timeout_s)
            if restored.cleared:
                await self._join_again()
            elif restored.path:
                self.driver.set_view(restored.view)
        return restored.files if restored.path else None

    async def barrier(self) -> None:
        self.driver.check_writable()
        if not self._opened.group:
            raise InvalidArgumentError("a barrier needs a group; connect with rank and workers")
        while self._barrier is None or self._barrier.done():
            await self.driver.flush()
            self._lease.check_open()
            with self.driver as session:
                # Another thread may have pushed meanwhile, and its round must not close without it.
                if any(call.writes and any(t.clock for t in call.tables) for call in session.calls):
                    continue
                session.enter_barrier()
            if self._barrier is None or self._barrier.done():
                self._barrier = Outcome()
                self._tasks.add(task := asyncio.create_task(self._pass_barrier(self._barrier)))
                task.add_done_callback(self._tasks.discard)
        passing = self._barrier
        try:
            with waiting("barrier"):
                await asyncio.wait_for(asyncio.wrap_future(passing), self._timeout_s)
        except TimeoutError:
            error = await self._explain_barrier()
            error.pending = passing
            raise error from None

    async def close(self, patience_s: float | None = None, ending: pb.Ending = pb.ENDING_UNSPECIFIED) -> None:
        """Wait for earlier pushes, for at most `patience_s` in all, then end the session."""
        if self._is_closed:
            return
        self._is_closed = True
        self._open.discard(self)
        try:
            await asyncio.wait_for(self.driver.flush(), patience_s)
        except TimeoutError as error:
            if isinstance(error, Error):
                raise
            log.warning("closed before every push was acknowledged")
        finally:
            self._release_rank()
            self.driver.end(UnavailableError("this client is closed; connect again"))
            await loop.cancel(*self._tasks)
            await self._lease.close(ending)
            await self.driver.close()
            await self._control.close()

    async def close_quietly(self, patience_s: float | None, ending: pb.Ending = pb.ENDING_FAILED) -> None:
        """For when an error cannot be raised, or would hide another."""
        try:
            await self.close(patience_s, ending)
        except Error as error:
            log.warning("a push failed before the client closed: %s", error)

    async def close_after(self, error: BaseException) -> None:
        """For a `with` block that `error` is leaving."""
        ending = pb.ENDING_FAILED if exits.is_failure(error) else pb.ENDING_UNSPECIFIED
        await self.close_quietly(FAREWELL_S, ending)

    @classmethod
    def _close_at_exit(cls) -> None:
        ending = pb.ENDING_FAILED if exits.has_crashed() else pb.ENDING_UNCLOSED

        async def close_all() -> None:  # Together, since each may wait for a cluster that has gone.
            await asyncio.gather(*(connection.close_quietly(None, ending) for connection in cls._open))

        if cls._open and not loop.is_forked:
            loop.run(close_all())

    @property
    def _opened(self) -> pb.OpenSessionResponse:
        return self._lease.opened

    async def _open_session(self) -> tuple[pb.OpenSessionRequest, pb.OpenSessionResponse]:
        request = self._request(self._options.read_only)
        try:
            return request, await open_session(self._control, request, self._timeout_s)
        except PermissionDeniedError:
            if Connection._launched is not self or not request.workers:
                raise
        request = self._request(True)  # The rank was a launcher's, and the token may be the read token.
        return request, await open_session(self._control, request, self._timeout_s)

    def _request(self, read_only: bool) -> pb.OpenSessionRequest:
        rank, workers = self._options.rank, self._options.workers
        if rank is None and workers is None and Connection._launched is None and not read_only:
            rank, workers = ranks.from_environment()
            Connection._launched = self
        if workers is not None:
            check_count("workers", workers, 0, MAX_SESSIONS)
        if rank is not None:
            if not workers:
                raise InvalidArgumentError("a rank needs the size of its group; pass workers too")
            check_count("rank", rank, 0, workers - 1)
        return pb.OpenSessionRequest(
            group=self._options.group,
            workers=workers,
            rank=rank,
            nonce=secrets.token_hex(16),
            read_only=read_only,
        )

    def _release_rank(self) -> None:
        if Connection._launched is self:
            Connection._launched = None

    async def _until_watched(self) -> None:
        if self._opened.group:  # Until it is watched, the scheduler cannot tell that this worker has died.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._lease.is_watched.wait(), min(self._timeout_s, 5))

    async def _join_again(self) -> None:
        """After this client's own restore, go on as if it had connected again, with its rank, and opened its tables."""
        self.driver.end(session_ended(self._opened.session))
        await loop.cancel(*self._tasks)
        with self.driver as session:
            for encoder in filter(None, (each.encoder for each in session.tables.values())):
                encoder.forget()
        found = await self._lease.reopen(self._timeout_s, self._opened.view.cluster_id)
        for definition in found.values():
            if table := self.driver.session.tables.get(definition.id):
                await self._prepare(table, definition, needs_codec=False)
        await self._until_watched()

    async def _find(self, names: list[str]) -> list[OpenTable]:
        request = pb.FindTablesRequest(names=names)
        found = await self._lease.ask_for_tables("FindTables", request, self._timeout_s)
        tables = [self.driver.adopt(definition) for definition in found.tables]
        for table, definition in zip(tables, found.tables, strict=True):
            await self._prepare(table, definition, needs_codec=False)
        return tables

    async def _prepare(
        self, table: OpenTable, definition: common_pb2.Table, needs_codec: bool = True
    ) -> None:
        await asyncio.to_thread(keys.prepare, table.spec.dtype)  # Or the first call would, under the lock.
        async with self._opening_tables:
            if table.spec.codec and table.encoder is None and not self.read_only:
                try:
                    table.encoder = await asyncio.to_thread(Encoder, table.spec)
                except InvalidArgumentError:  # Without its plugin, pushes go plain.
                    if needs_codec:
                        raise
            if table.clock is None and definition.group and definition.group == self._opened.group:
                await self._start_clock(table, definition.claimed)

    async def _start_clock(self, table: OpenTable, claimed: int) -> None:
        clock = max(self._opened.generation, claimed), 0
        if self._opened.returning:  # Rounds may have closed without this rank.
            entering = Call([table], [step := Step(table.id, ENTER)])
            entering.clock = clock
            await self.driver.perform(entering)
            tick = tick_call(table)
            tick.clock = clock = max(clock, *(clocks.from_proto(result.clock) for result, _ in step.results))
            await self.driver.perform(tick)
        with self.driver:
            table.clock = max(clock, (self._opened.generation, 0))

    async def _pass_barrier(self, passing: Outcome) -> None:
        request = pb.BarrierRequest(
            session=self._opened.session,
            generation=self._opened.generation,
            known_version=self.driver.session.view.version,
        )
        try:
            response = await self._control.call("Barrier", request, math.inf)
        except Error as error:
            self.driver.end(error)
            passing.set_exception(error)
        except asyncio.CancelledError:
            passing.set_exception(UnavailableError("the client was closed in a barrier"))
            raise
        else:
            self._opened.generation = response.generation
            self._lease.set_view(response.view)
            with self.driver as session:
                session.leave_barrier(response.generation, time.monotonic())
            passing.set_result(None)

    async def _explain_barrier(self) -> Error:
        try:
            request = pb.GetStatusRequest(skip_rows=True, brief=True)
            status = await self._control.call("GetStatus", request, FAREWELL_S, 0)
        except Error as error:
            return error
        group = next((group for group in status.view.groups if group.id == self._opened.group), None)
        late = late_ranks(group) if group else []
        whom = clocks.describe_ranks(late) if late else self._control.peer
        return DeadlineError(f"waited {self._timeout_s:g} s in a barrier for {whom}")
