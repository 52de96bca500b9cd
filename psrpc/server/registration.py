"""A server's place in the cluster: join it, follow its views, and leave it."""

import asyncio
import contextlib
import logging
import math

import grpc

from psrpc.client.control import Control
from psrpc.errors import DataLostError, DeadlineError, Error, InvalidArgumentError, UnavailableError
from psrpc.protocol.wire.failures import SessionEndedError
from psrpc.runtime import loop, parent
from psrpc.server.heartbeat import Heartbeat
from psrpc.server.host import Host, prepare
from psrpc.server.views import catch_up, in_batches
from psrpc.transport.grpc.serving import Listener
from psrpc.v1 import scheduler_pb2 as pb

RETRY_PAUSE_S = 0.1
REMINDER_S = 30.0
ABSENT_S = 3.0
"""How long a server that is stopping looks for its scheduler."""
DRAIN_S = 3600.0

log = logging.getLogger(__name__)


class NewClusterError(Error):
    """The scheduler has started afresh, and this server has no rows to keep from it."""


class Registration:
    def __init__(self, host: Host, control: Control, listener: Listener, heartbeat: Heartbeat) -> None:
        self._host = host
        self._control = control
        self._listener = listener
        self._heartbeat = heartbeat
        self._is_serving = False
        self._complaint = ("", -math.inf)

    async def follow(self) -> None:
        """Return once this server has been drained."""
        await loop.race(self._follow(), self._host.session.keep(self._control.stub))

    async def _follow(self) -> None:
        events = asyncio.get_running_loop()
        self._complaint = ("", events.time() + 3)  # At a common start, the scheduler is only a moment behind.
        while True:
            try:
                if await self._follow_one_stream():
                    log.info("drained")
                    return
            except grpc.RpcError as failure:
                self._raise_or_warn(await self._control.explain(failure), events.time())
            await asyncio.sleep(RETRY_PAUSE_S)

    async def leave(self) -> None:
        """Hand over this server's shards, if anyone can take them."""
        await self._listener.set_serving(False)
        if not self._host.node.duties.member:
            return
        try:
            me = self._host.me
            request = pb.DrainRequest(name=me.name, incarnation=me.incarnation, stopping=True)
            await self._control.call("Drain", request, DRAIN_S, ABSENT_S)
        except DataLostError:  # The last checkpoint failed, so the rows end with this process.
            raise
        except Error as error:
            node = self._host.node
            if node.replica.tables and node.duties.held and not node.view.following:
                log.warning("stopping without handing over any shards: %s", error)

    async def _follow_one_stream(self) -> bool:
        host, stub = self._host, self._control.stub
        if not host.node.view.version:  # Once it has joined, others would wait while it compiles.
            status = await stub.GetStatus(pb.GetStatusRequest(skip_rows=True), timeout=REMINDER_S)
            for table in status.view.tables:
                await prepare(table.spec)
            await host.session.open(stub)
        view = host.node.view
        request = pb.RegisterServerRequest(
            server=host.me, cluster_id=view.cluster_id, version=view.version, takes_changes=True
        )
        async with contextlib.aclosing(in_batches(stub.RegisterServer(request))) as batches:
            async for responses in batches:
                if self._complaint[0] or not host.node.view.version:
                    log.info("%s has joined %s", host.me.name, self._control.peer)
                self._complaint = ("", -math.inf)
                self._heartbeat.interval_s = responses[-1].heartbeat_interval_s
                host.checkpoint_roots = list(responses[-1].checkpoint_roots)
                view, changes = catch_up(view, responses)
                await host.set_view(view, changes)
                if await self._update_health():
                    return True
        return False

    async def _update_health(self) -> bool:
        """Tell health probes and the parent process whether this server is ready. True once it is drained."""
        view, duties = self._host.node.view, self._host.node.duties
        me = next((member for member in view.servers if member.id == duties.member), None)
        if me and me.draining:
            await self._listener.set_serving(False)
            return not duties.held
        if me and me.fault:
            self._is_serving = False
            await self._listener.set_serving(False)
            return False
        is_settled = all(
            chain.servers == chain.target for chain in view.chains if duties.member in chain.target
        )
        if me and is_settled and not self._is_serving:
            self._is_serving = True
            await self._listener.set_serving(True)
        if me and view.epoch:
            parent.announce_ready()
        return False

    def _raise_or_warn(self, error: Error, now_s: float) -> None:
        """Raise if asking the scheduler again cannot help."""
        if isinstance(error, SessionEndedError):
            node = self._host.node  # A follower's rows are only copies of a checkpoint's.
            if node.view.following or not any(table.store.size() for table in node.replica.tables.values()):
                raise NewClusterError from None
        elif isinstance(error, InvalidArgumentError) or not (
            isinstance(error, UnavailableError | DeadlineError) or self._host.node.view.version
        ):
            raise error from None
        text, next_s = self._complaint
        if now_s >= next_s or (text and text != type(error).__name__):
            log.warning("waiting: %s", error)
            self._complaint = (type(error).__name__, now_s + REMINDER_S)
