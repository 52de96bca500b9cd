"""A client's dealings with the scheduler: its session, its tables and its barriers. All run on the shared loop."""

import asyncio
import atexit
import contextlib
import copy
import logging
import math
import secrets
import time
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import grpc

from psrpc.client import ranks
from psrpc.client.control import RETRY_PAUSE_S, Control, check_timeout, scheduler_address
from psrpc.client.driver import Driver
from psrpc.client.encoder import Encoder
from psrpc.client.meter import waiting
from psrpc.client.outcome import Outcome
from psrpc.codecs import check_known
from psrpc.errors import DeadlineError, Error, InvalidArgumentError, UnavailableError
from psrpc.kernels import keys
from psrpc.observe import logs
from psrpc.protocol.client.call import Call, OpenTable
from psrpc.protocol.client.session import tick_call
from psrpc.protocol.client.steps import Step
from psrpc.protocol.cluster.origin import Origin
from psrpc.protocol.cluster.sessions import MAX_SESSIONS, late_ranks
from psrpc.protocol.wire import clocks
from psrpc.protocol.wire.clocks import describe_ranks
from psrpc.protocol.wire.failures import SessionEndedError
from psrpc.protocol.wire.operation import ENTER
from psrpc.runtime import exits, loop
from psrpc.spec import check_count, check_name, options_to_proto
from psrpc.transport import registry
from psrpc.transport.grpc.rpc import translate
from psrpc.transport.security import Security
from psrpc.transport.settings import Settings
from psrpc.v1 import checkpoint_pb2, common_pb2
from psrpc.v1 import scheduler_pb2 as pb

FAREWELL_S = 2.0
MAX_TIMEOUT_S = 10**8

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    address: str | None = None
    rank: int | None = None
    workers: int | None = None
    group: str = "default"
    transport: str = "auto"
    timeout_s: float = 60


class Connection:
    _launched: ClassVar["Connection | None"] = None
    """A launcher gives a process one rank, so only one open connection takes it."""
    _open: ClassVar[set["Connection"]] = set()

    driver: Driver

    def __init__(self, options: Options, security: Security) -> None:
        self._choice = registry.choose(options.transport, security)
        check_name(options.group, "group")
        check_timeout(options.timeout_s)
        self.address = scheduler_address(options.address)
        self.rank: int | None = None
        self.workers: int | None = None
        self._options = replace(options, address=None)  # A LocalCluster lasts as long as its address.
        self._timeout_s = min(float(options.timeout_s), MAX_TIMEOUT_S)
        self._security = security
        logs.configure()
        self._settings = Settings.from_environment()
        self._opened = pb.OpenSessionResponse()
        self._opening_tables = asyncio.Lock()
        self._barrier: Outcome | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_watched = asyncio.Event()
        self._is_closed = False

    async def open(self) -> None:
        options = self._options
        self._control = Control(self.address, self._security)
        try:
            request = self._request()
            opened = self._opened = await self._control.call("OpenSession", request, self._timeout_s)
        except BaseException:
            self._release_rank()
            await self._control.close()
            raise
        self._control.origin = Origin(opened.view.cluster_id, opened.session)
        if opened.group:
            self.rank, self.workers = opened.rank, request.workers
            logs.set_rank(self.rank)
        log.info(
            "opened session %d with %s%s",
            opened.session,
            self._control.peer,
            f" as rank {self.rank}" * bool(opened.group),
        )
        self.driver = Driver(
            opened.session, options.transport, self._timeout_s, self._security, self._settings
        )
        self.driver.set_view(opened.view)
        self._spawn(self._watch())
        self._open.add(self)
        atexit.unregister(self._close_at_exit)
        atexit.register(self._close_at_exit)  # Again, to come before any LocalCluster's.
        try:
            if opened.group:  # Until it is watched, the scheduler cannot tell that this worker has died.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._is_watched.wait(), min(self._timeout_s, 5))
            if self._choice.may_be_refused:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self.driver.dialer.first_attempts(), min(self._timeout_s, 5))
                self._check_open()
        except BaseException:
            await self.close_quietly(FAREWELL_S)
            raise

    async def open_table(self, options: dict[str, Any]) -> OpenTable:
        request = pb.OpenTableRequest(
            spec=options_to_proto(options),
            session=self._opened.session,
            known_version=self.driver.session.view.version,
        )
        if request.spec.codec:  # Before the table is made.
            check_known(request.spec.codec)
        response = await self._call("OpenTable", request)
        definition = response.table
        self._set_view(response.view)
        table = self.driver.adopt(definition)
        await asyncio.to_thread(keys.prepare, table.spec.dtype)  # Or the first call would, under the lock.
        async with self._opening_tables:
            if table.spec.codec and table.encoder is None:
                table.encoder = await asyncio.to_thread(Encoder, table.spec)
            if table.clock is None and definition.group and definition.group == self._opened.group:
                await self._start_clock(table, definition.claimed)
        return table

    async def open_tables(self, definitions: list[dict[str, Any]]) -> list[OpenTable]:
        return [await self.open_table(options) for options in definitions]

    async def drop_table(self, name: str) -> None:
        check_name(name)
        with contextlib.suppress(Error):  # The drop would make them fail.
            await self.driver.wait_for_writes()
        self.driver.set_view((await self._call("DropTable", pb.DropTableRequest(name=name))).view)

    async def checkpoint(self, name: str) -> str:
        if not isinstance(name, str):  # The scheduler checks the rest.
            raise InvalidArgumentError(f"a checkpoint's name is text, not {name!r}")
        await self.driver.flush()
        self._check_open()
        request = checkpoint_pb2.SaveCheckpointRequest(name=name)
        return str((await self._control.call("SaveCheckpoint", request, math.inf, self._timeout_s)).path)

    async def barrier(self) -> None:
        if not self._opened.group:
            raise InvalidArgumentError("a barrier needs a group; connect with rank and workers")
        while self._barrier is None or self._barrier.done():
            await self.driver.flush()
            self._check_open()
            with self.driver as session:
                # Another thread may have pushed meanwhile, and its round must not close without it.
                if any(call.writes and any(t.clock for t in call.tables) for call in session.calls):
                    continue
                session.enter_barrier()
            if self._barrier is None or self._barrier.done():
                self._barrier = Outcome()
                self._spawn(self._pass_barrier(self._barrier))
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
            request = pb.CloseSessionRequest(
                session=self._opened.session, cluster_id=self._opened.view.cluster_id, ending=ending
            )
            # Long enough to reconnect to a scheduler that has just restarted. Otherwise the lease ends it.
            with contextlib.suppress(Error):
                await self._control.call("CloseSession", request, FAREWELL_S, FAREWELL_S / 2)
            await self.driver.dialer.close()
            await self._control.close()

    async def close_quietly(self, patience_s: float | None, ending: pb.Ending = pb.ENDING_FAILED) -> None:
        """For when an error cannot be raised, or would hide another."""
        try:
            await self.close(patience_s, ending)
        except Error as error:
            log.warning("a push failed before the client closed: %s", error)

    async def close_after(self, error: BaseException) -> None:
        """For a `with` block that `error` is leaving."""
        await self.close_quietly(
            FAREWELL_S, pb.ENDING_FAILED if exits.is_failure(error) else pb.ENDING_UNSPECIFIED
        )

    @classmethod
    def _close_at_exit(cls) -> None:
        ending = pb.ENDING_FAILED if exits.has_crashed() else pb.ENDING_UNCLOSED

        async def close_all() -> None:  # Together, since each may wait for a cluster that has gone.
            await asyncio.gather(*(connection.close_quietly(None, ending) for connection in cls._open))

        if cls._open and not loop.is_forked:
            loop.run(close_all())

    def _request(self) -> pb.OpenSessionRequest:
        rank, workers = self._options.rank, self._options.workers
        if rank is None and workers is None and Connection._launched is None:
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
        )

    def _release_rank(self) -> None:
        if Connection._launched is self:
            Connection._launched = None

    def _check_open(self) -> None:
        if ended := self.driver.session.ended:
            raise type(ended)(*ended.args)

    async def _call(self, method: str, request: Any) -> Any:
        self._check_open()
        return await self._control.call(method, request, self._timeout_s)

    def _set_view(self, view: common_pb2.View) -> None:
        if not view.shards:  # The routes that this client has still hold.
            version, view = view.version, copy.copy(self.driver.session.view)
            view.version = version
        self.driver.set_view(view)

    def _spawn(self, work: Any) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _watch(self) -> None:
        request = pb.WatchSessionRequest(
            session=self._opened.session, cluster_id=self._opened.view.cluster_id
        )
        while not self.driver.session.ended:
            try:
                async for response in self._control.stub.WatchSession(request):
                    self._is_watched.set()
                    self.driver.set_view(response.view)
            except grpc.RpcError as failure:
                error = translate(failure, self._control.peer)
                if isinstance(error, SessionEndedError):
                    self.driver.end(error)
                log.debug("%s", error)
            await asyncio.sleep(4 * RETRY_PAUSE_S)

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
            self._set_view(response.view)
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
        whom = describe_ranks(late) if late else self._control.peer
        return DeadlineError(f"waited {self._timeout_s:g} s in a barrier for {whom}")
