"""A scheduler on etcd: it stands by, leads when it is elected, and stands by again when it is deposed."""

import asyncio
import contextlib
import logging
import math
import socket
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import grpc

from psrpc.checkpoint.folder import absolute
from psrpc.errors import DataLostError, Error, InvalidArgumentError, UnavailableError
from psrpc.observe import metrics
from psrpc.protocol.cluster.election import Card, DeposedError, Poll, Term
from psrpc.runtime import loop, parent
from psrpc.scheduler.candidate import LEASE_S, Candidate
from psrpc.scheduler.etcd import Etcd, EtcdSettings
from psrpc.scheduler.front import Front
from psrpc.scheduler.service import DEFAULT_SHARDS, SERVICE, SchedulerSettings, Servicer
from psrpc.scheduler.state import TICK_S
from psrpc.scheduler.state_file import FILE_NAME, MOVED_NAME, StateFile
from psrpc.transport import addresses
from psrpc.transport.grpc.channels import open_channel
from psrpc.transport.grpc.serving import listen
from psrpc.transport.security import Security
from psrpc.v1 import scheduler_pb2 as pb
from psrpc.v1.scheduler_pb2_grpc import SchedulerStub, add_SchedulerServicer_to_server

EXIT_S = 0.5
"""A process that is killed may close its connections this long before its port."""

log = logging.getLogger(__name__)


async def serve(
    stop: asyncio.Event, settings: SchedulerSettings, etcd_settings: EtcdSettings, advertise: str | None
) -> None:
    security, front = Security.from_environment(), Front()
    with contextlib.closing(Etcd(etcd_settings)) as etcd:
        async with listen(
            settings.listen, security, front, SERVICE, add_SchedulerServicer_to_server, is_serving=False
        ) as listener:
            address = await listener.advertised(advertise, ",".join(etcd.members))
            front.candidate = candidate = Candidate(etcd, Card(address, _shared_flags(settings)))
            if settings.state_dir and (settings.state_dir / FILE_NAME).exists():
                await asyncio.to_thread(_move_state, settings.state_dir, candidate.store(0))
            await listener.set_serving(True)  # Only now may other schedulers start.
            log.info("the scheduler listens on %s", listener.address)
            parent.announce_ready()
            standby = Standby(stop, settings, security, front, candidate, address)
            with metrics.reporting(standby.report):
                await loop.race(candidate.run(), standby.run())


class Standby:
    def __init__(
        self,
        stop: asyncio.Event,
        settings: SchedulerSettings,
        security: Security,
        front: Front,
        candidate: Candidate,
        address: str,
    ) -> None:
        self._stop, self._settings, self._security = stop, settings, security
        self._front, self._candidate, self._address = front, candidate, address
        self._broke_s = -math.inf
        self._reached_term = 0

    async def run(self) -> None:
        candidate = self._candidate
        while not self._stop.is_set():
            if term := candidate.term:
                await self._lead(term)
            else:
                await loop.race(self._stand_by(candidate.poll), self._stop.wait())

    def report(self) -> Iterator[metrics.Metric]:
        yield metrics.Metric("leading", "1 on the scheduler that leads.", self._front.news.leads)

    async def _lead(self, term: int) -> None:
        candidate, store = self._candidate, self._candidate.store(term)
        try:
            servicer = Servicer.load(store, self._security, self._settings, term)
            servicer.state.before_failover = partial(self._check_network, servicer, store)
            servicer.state.publish()
            log.log(
                logging.WARNING if servicer.state.view.epoch else logging.INFO, "this scheduler now leads"
            )
            self._front.route(servicer=servicer)
            await loop.race(servicer.run(self._stop, self._address), self._hold(servicer, term))
        except Error as error:
            # A deposed leader's troubles, such as a server that has seen a later view, are no longer its own.
            if not isinstance(error, UnavailableError) and _is_current(store):
                raise
            if self._stop.is_set() and self._settings.checkpoints.directory:
                raise DataLostError(
                    f"the last checkpoint was not saved: {error}. If the servers stop too, all since the "
                    "previous one is lost; stop etcd last"
                ) from None
            log.warning("this scheduler no longer leads: %s", error)
        finally:
            candidate.resign(LEASE_S / 2)
            self._front.route()

    def _check_network(self, servicer: Servicer, store: Term) -> None:
        """A leader that is cut off would keep only the replicas on its own side, and its successor would have none."""
        store.confirm()  # With a cut in one direction, its writes still reach etcd.
        has_standby = len(self._front.news.leadership.schedulers) > 1
        if has_standby and servicer.servers.detector.has_lost_most(time.monotonic()):
            raise DeposedError("it has lost touch with most servers, and another scheduler may not have")

    async def _hold(self, servicer: Servicer, term: int) -> None:
        """Raise once the term is over."""
        candidate = self._candidate
        leadership = pb.Leadership(term=term, leader=self._address)
        while candidate.term == term:
            if candidate.poll.leadership.term == term:
                leadership = candidate.poll.leadership
            servicer.leadership, servicer.warnings = leadership, candidate.poll.warnings
            self._front.announce(leadership)
            await asyncio.sleep(TICK_S)
        raise DeposedError(candidate.problem or "its lease in etcd has ended")

    async def _stand_by(self, poll: Poll) -> None:
        """Return once the term changes."""
        candidate, leader = self._candidate, poll.leadership.leader

        def has_changed() -> bool:
            if candidate.term or candidate.poll.leadership.term != poll.leadership.term:
                return True
            self._front.announce(candidate.poll.leadership)
            return False

        if leader in ("", self._address):  # Its own is that of a term that has ended.
            return await candidate.changes.until(has_changed)
        channel = open_channel(leader, self._security, has_tokens=False)
        try:
            self._front.route(leader=(stub := SchedulerStub(channel)))
            await loop.race(
                candidate.changes.until(has_changed),
                self._watch(stub, poll.leadership.term),
                self._notice_loss(poll),
            )
        finally:
            self._front.route()
            # The calls that it forwards end first, or their callers would see CANCELLED.
            await asyncio.sleep(0)
            await channel.close()

    async def _watch(self, leader: Any, term: int) -> None:
        request = pb.WatchLeaderRequest()
        while True:
            with contextlib.suppress(grpc.RpcError):
                async for _ in leader.WatchLeader(
                    request, wait_for_ready=True, metadata=self._security.metadata
                ):
                    self._reached_term = term
            self._broke_s = time.monotonic()
            await asyncio.sleep(EXIT_S)

    async def _notice_loss(self, poll: Poll) -> None:
        """End the lease of a leader that has answered before, rather than wait for it to run out.

        A refusal shows that its process has ended. Silence alone may be a bad link between the two, so it counts only
        just after etcd was away. Then a machine has likely been lost, and etcd has made every lease new.
        """
        while True:
            await asyncio.sleep(TICK_S)
            was_etcd_away = time.monotonic() < self._candidate.recovered_s + LEASE_S
            has_broken = time.monotonic() < self._broke_s + EXIT_S
            if self._reached_term == poll.leadership.term and (was_etcd_away or has_broken):
                failure = await asyncio.to_thread(addresses.connection_error, poll.leadership.leader)
                is_silent = failure and not isinstance(failure, socket.gaierror)
                if isinstance(failure, ConnectionRefusedError) or (was_etcd_away and is_silent):
                    self._candidate.revoke(poll.leader_lease)


def _shared_flags(settings: SchedulerSettings) -> dict[str, str]:
    saves = settings.checkpoints
    flags = {
        "--shards": settings.shards or DEFAULT_SHARDS,
        "--replicas": settings.replicas,
        "--follow": saves.follow and absolute(saves.follow),
        "--checkpoint-dir": saves.directory and absolute(saves.directory),
        "--checkpoint-every": saves.every_s,
        "--checkpoint-keep": saves.keep,
        "--checkpoint-incremental": saves.incremental and "set",
        "--restore": saves.restore,
    }
    return {flag: str(value or "") for flag, value in flags.items()}


def _is_current(store: Term) -> bool:
    try:
        store.confirm()
    except Error:
        return False
    return True


def _move_state(directory: Path, store: Term) -> None:
    """The file is then renamed, so that no scheduler goes on from it."""
    with contextlib.closing(StateFile(directory)) as file:
        view = file.load()
        try:
            found = store.load()
            if view and not found:
                store.save_whole(view)
        except DeposedError:
            raise InvalidArgumentError(
                f"the state in {directory} cannot move to etcd while a scheduler leads there; stop the others, "
                "and start this one first"
            ) from None
    if view and found and (found.cluster_id != view.cluster_id or found.version < view.version):
        raise InvalidArgumentError(
            f"the state in {directory} cannot move to etcd, which holds another; choose another --etcd-prefix"
        )
    moved = (directory / FILE_NAME).rename(directory / MOVED_NAME)
    log.warning("the state is now in etcd, and %s is no longer used", moved)
