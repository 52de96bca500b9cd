"""What a scrape reads of the scheduler."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from psrpc.checkpoint import catalog, manifest
from psrpc.checkpoint.folder import Folder
from psrpc.errors import Error
from psrpc.observe import metrics
from psrpc.observe.metrics import Metric
from psrpc.protocol.cluster.membership import GONE, LIVE, SILENT
from psrpc.protocol.wire.shards import from_bitmap
from psrpc.scheduler.checkpoints import Checkpoints, CheckpointSettings
from psrpc.scheduler.jobs import Jobs
from psrpc.scheduler.meter import Meter
from psrpc.scheduler.state import State
from psrpc.scheduler.status import problems

_STATES = {LIVE: "live", SILENT: "silent", GONE: "gone"}


class Report:
    def __init__(
        self, state: State, meter: Meter, jobs: Jobs, checkpoints: Checkpoints, settings: CheckpointSettings
    ) -> None:
        self._state, self._meter, self._jobs = state, meter, jobs
        self._checkpoints, self._settings = checkpoints, settings
        self._saved_before = time.time()

    async def run(self) -> None:
        with metrics.reporting(self._read):
            if metrics.is_on and self._settings.directory:  # Or a restart makes an old checkpoint look new.
                with contextlib.suppress(Error):
                    await asyncio.to_thread(self._find_latest, Folder.at(self._settings.directory))
            await asyncio.Event().wait()

    def _find_latest(self, directory: Folder) -> None:
        if latest := catalog.latest(directory):
            self._saved_before = manifest.read(latest).saved_at.ToMicroseconds() / 1e6

    def _read(self) -> Iterator[Metric]:
        view, meter = self._state.view, self._meter
        states = {member.id: member.state for member in view.servers}
        servers = {(name,): list(states.values()).count(state) for state, name in _STATES.items()}
        unserved = sum(from_bitmap(c.shards).bit_count() for c in view.chains if states[c.servers[0]] != LIVE)
        yield Metric(
            "healthy", "1 if every shard has all its replicas and none is moving.", not problems(self._state)
        )
        yield Metric("servers", "Servers that the scheduler knows.", servers, ("state",))
        yield Metric("unavailable_shards", "Shards with no live server.", unserved)
        yield Metric("workers", "Worker services that have joined.", len(self._jobs.workers()))
        yield Metric("sessions", "Connected clients.", self._state.cluster.clients.client_count)
        yield Metric("server_failures_total", "Servers that died or fell silent.", meter.failures)
        yield Metric(
            "failovers_total", "Times that replicas took over a failed server's shards.", meter.failovers
        )
        yield Metric(
            "barrier_wait_seconds_total",
            "Time that a rank has waited in barriers.",
            {(rank.group, str(rank.rank)): rank.waited_s for rank in meter.ranks()},
            ("group", "rank"),
        )
        if follower := self._checkpoints.follower_status():
            yield Metric(
                "follower_age_seconds",
                "Since the served checkpoint was saved; with none, since the start.",
                follower.age_s,
            )
            yield Metric(
                "follower_failing",
                "1 while the folder cannot be read, or a later checkpoint cannot be loaded.",
                bool(follower.problem),
            )
        if self._settings.directory:
            age_s = time.time() - (self._checkpoints.last_saved_at or self._saved_before)
            yield Metric(
                "checkpoint_age_seconds", "Since the last checkpoint; with none, since the start.", age_s
            )
        if self._settings.every_s and view.tables:
            yield Metric(
                "checkpoint_interval_seconds",
                "--checkpoint-every, while there are tables.",
                self._settings.every_s,
            )
