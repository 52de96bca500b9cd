"""Restores. Each finds every reason to refuse the checkpoint, and only then replaces tables with it."""

import copy
import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import fields
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psrpc.checkpoint import chain
from psrpc.checkpoint.folder import Folder
from psrpc.errors import (
    DataLostError,
    DeadlineError,
    Error,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnavailableError,
)
from psrpc.protocol.cluster import loading
from psrpc.protocol.cluster.changes import find
from psrpc.protocol.cluster.heads import UNITS_AT_ONCE, cover
from psrpc.protocol.cluster.loading import Source
from psrpc.protocol.cluster.shell import SchedulerShell, reachable, ready_count
from psrpc.protocol.cluster.state import MAX_TABLES
from psrpc.protocol.cluster.tips import Tip, Tips
from psrpc.protocol.shell import for_each, share_out
from psrpc.protocol.wire import features
from psrpc.protocol.wire.capacity import both_sizes
from psrpc.protocol.wire.files import Files
from psrpc.protocol.wire.shard_map import head_routes, holders
from psrpc.protocol.wire.shards import Shards, every_shard, from_bitmap
from psrpc.spec import TableSpec, units
from psrpc.v1 import checkpoint_pb2 as pb
from psrpc.v1 import common_pb2

ATTEMPTS = 3
PARTS_PER_CALL = 8
WAIT_S = 30.0
log = logging.getLogger(__name__)


class Restored(NamedTuple):
    path: str
    files: Files = {}  # noqa: RUF012
    cleared: bool = False
    """Every table was replaced, and every session has ended."""


def clear(shell: SchedulerShell, restoring: str = "") -> None:
    shell.cluster.clear(restoring, shell.now_s())
    shell.publish()


async def retrying(
    shell: SchedulerShell, path: str, step: Callable[[], Awaitable[None]], *passing: type[Error]
) -> None:
    """Try a step of a restore again after these errors. `Error` stands only for itself, as storage raises it."""
    for attempt in range(1, ATTEMPTS + 1):
        try:
            return await step()
        except Error as error:
            is_unavailable = isinstance(error, UnavailableError)
            if attempt == ATTEMPTS or (UnavailableError if is_unavailable else type(error)) not in passing:
                # A caller would try again for ever after UnavailableError.
                raise Error(str(error)) if is_unavailable else error from None
            log.warning("restoring %s again, after: %s", path, error)
        await shell.sleep(attempt)  # A server's death may show in a call before it shows in the view.


class _Restore:
    def __init__(
        self,
        shell: SchedulerShell,
        folder: Folder,
        saved: pb.Manifest,
        names: Sequence[str] | None = None,
        *,
        is_tracked: bool,
    ) -> None:
        """With no `names`, it takes all the checkpoint's tables. With `is_tracked`, later saves may build on it."""
        self._shell, self._view, self._folder, self._saved = shell, shell.cluster.view, folder, saved
        self._names, self._is_tracked = names, is_tracked and bool(saved.id)
        self._subject = f"checkpoint {folder.url}"
        self._sources: list[Source] = []
        self.tips: Tips = {}

    async def _trace(self) -> None:
        found = units(self._saved.tables, self._names, self._subject)
        names = [[table.spec.name for table in unit] for unit in found]
        chains = await self._shell.blocking(chain.trace, self._folder, self._saved, names)
        self._sources = list(map(Source, chains))

    async def _load_or_abandon(self, load: Callable[[], Awaitable[None]], abandon: Callable[[], str]) -> None:
        # A lack of room may pass too: a server holds more shards during a move, and has less room for each.
        passing = Error, UnavailableError, DataLostError, ResourceExhaustedError
        try:
            await retrying(self._shell, self._folder.url, load, *passing)
        except Error as error:
            # InvalidArgumentError promises that nothing has changed.
            kind = Error if isinstance(error, ValueError) else type(error)
            raise kind(f"restoring {self._folder.url} failed, and {abandon()}: {error}") from None
        self._shell.cluster.end_restore()
        self._shell.publish()

    async def _load_source(self, source: Source, *, has_rows: bool = False) -> None:
        baselines = await loading.load(self._shell, source, has_rows=has_rows)
        if self._is_tracked:
            self.tips[tuple(table.id for table in source.tables)] = Tip.of(source.chain, baselines)


class Restore(_Restore):
    """Replaces every table, and ends every session.

    The parts of a full save are shared out, and each server sends their rows on, so that every byte is read once
    onto any number of shards. A chain must be merged, so each head reads what it has for its own shards.
    """

    async def run(self) -> None:
        if len(self._saved.tables) > MAX_TABLES:
            raise ResourceExhaustedError(f"{self._subject} has over {MAX_TABLES} tables")
        await self._trace()
        await retrying(self._shell, self._folder.url, self._check, UnavailableError)

        def abandon() -> str:
            clear(self._shell)
            return "no tables are left"

        await self._load_or_abandon(self._load, abandon)

    async def _check(self) -> None:
        shell, chains = self._shell, [source for source in self._sources if len(source.chain) > 1]
        await self._await_servers(lambda: True)
        if chains:
            features.require(self._view, features.INCREMENTS, "an incremental checkpoint")
        await loading.prepare(shell, self._loaders(), self._sources)
        if sample := next((request for request in self._requests(True) if request.parts), None):
            del sample.parts[1:]  # A server that cannot see the storage might get no other part to check.
            await for_each(shell, self._loaders(), lambda server: shell.ask(server, "LoadParts", sample))
        needed = loading.nothing_needed(self._view)
        await share_out(shell, self._requests(True), self._loaders(), partial(self._check_parts, needed))
        view, live = self._view_to_be(), reachable(shell.cluster)

        async def check_chains(route: tuple[int, Shards]) -> None:
            for source in chains:
                left = route[1]
                while left:
                    left &= ~await loading.check_on(shell, source, needed, live[route[0]], left)

        if chains and not head_routes(view).keys() <= live.keys():
            raise UnavailableError("a server is out of reach")
        await for_each(shell, list(head_routes(view).items()), check_chains)
        loading.check_room(view, [table.spec for table in self._saved.tables], needed, self._subject)

    async def _check_parts(
        self, needed: loading.Needed, server: common_pb2.Member, request: pb.LoadPartsRequest
    ) -> None:
        spec = TableSpec.from_proto(request.table.spec)
        counted = await self._shell.ask(server, "LoadParts", request)
        for counts, size in (
            (counted.rows, both_sizes(spec, 1)),
            (counted.candidates, both_sizes(spec, 0, 1)),
        ):
            np.add.at(needed, np.fromiter(counts, int), np.outer(list(counts.values()), size))
        if not counted.rows and not counted.candidates:  # A server of the first release does not count.
            needed += sum(_part_bytes(spec, part) for part in request.parts) / len(needed)

    def _view_to_be(self) -> common_pb2.View:
        """Where the shards will lie once the tables are dropped and every move has ended."""
        servers = copy.deepcopy(self._shell.cluster.servers)
        del servers.view.tables[:]
        servers.settle(self._shell.now_s())
        chains = [
            common_pb2.Chain(shards=chain.shards, servers=chain.target) for chain in servers.view.chains
        ]
        return common_pb2.View(shards=self._view.shards, servers=servers.view.servers, chains=chains)

    async def _load(self) -> None:
        shell, chains = self._shell, self._view.chains

        def are_holders_reachable() -> bool:
            live = reachable(shell.cluster)
            return all(server in live for chain in chains for server in holders(chain))

        # Each attempt has new table ids, so a late write from an earlier one finds no table.
        clear(shell, restoring=self._folder.url)
        # Shards at rest have the most room. Slow moves are no reason to fail, with the tables already gone.
        await shell.until(lambda: all(c.servers == c.target and not c.since for c in chains), WAIT_S)
        await self._await_servers(are_holders_reachable)
        self.tips = {}
        loading.begin(shell, self._sources)
        shell.cluster.clients.close_all()  # Any newer session knows the new tables.
        shell.publish()
        await share_out(
            shell,
            self._requests(False),
            self._loaders(),
            lambda server, job: shell.ask(server, "LoadParts", job),
        )
        tracks = self._is_tracked and not features.lacking(self._view, features.INCREMENTS)
        await share_out(
            shell,
            [source for source in self._sources if tracks or len(source.chain) > 1],
            range(UNITS_AT_ONCE),
            lambda _, source: self._load_source(source, has_rows=len(source.chain) == 1),
        )

    def _requests(self, check_only: bool) -> Iterator[pb.LoadPartsRequest]:
        """For the tables that were saved in full."""
        for source in self._sources:
            if len(source.chain) > 1:
                continue
            for table, saved in zip(source.tables, source.chain[0].tables, strict=True):
                # A table with no parts is still loaded once, for its rate.
                for start in range(0, len(saved.parts) or not check_only, PARTS_PER_CALL):
                    yield pb.LoadPartsRequest(
                        version=self._view.version,
                        table=table,
                        path=self._folder.url,
                        parts=saved.parts[start : start + PARTS_PER_CALL],
                        lr=saved.lr if saved.HasField("lr") and not start else None,
                        check_only=check_only,
                    )

    def _loaders(self) -> list[common_pb2.Member]:
        if loaders := [member for member in reachable(self._shell.cluster).values() if not member.draining]:
            return loaders
        raise UnavailableError("no server is live")

    async def _await_servers(self, condition: Callable[[], bool]) -> None:
        cluster = self._shell.cluster

        def is_ready() -> bool:
            return bool(self._view.epoch and ready_count(cluster)) and condition()

        if not await self._shell.until(is_ready, WAIT_S):
            problems = "; ".join(cluster.servers.problems()) or "every server is draining"
            raise DeadlineError(
                f"waited {WAIT_S:g} s for servers to restore {self._folder.url} onto: {problems}"
            )


class TableRestore(_Restore):
    """Replaces the rows of chosen tables. The tables keep their ids, so handles, groups and clocks go on."""

    async def run(self) -> None:
        shell = self._shell
        await self._trace()
        if not self._sources:
            return
        features.require(self._view, features.INCREMENTS, "restoring chosen tables")
        if not await shell.until(lambda: self._view.epoch, WAIT_S):
            raise DeadlineError(
                f"waited {WAIT_S:g} s for servers: {'; '.join(shell.cluster.servers.problems())}"
            )
        self._check_definitions()
        await retrying(
            self._shell,
            self._folder.url,
            lambda: loading.check(shell, self._sources, self._subject),
            UnavailableError,
        )
        self._check_definitions()  # A table may have been made meanwhile.
        loading.begin(shell, self._sources, self._folder.url)
        shell.publish()
        await self._load_or_abandon(
            lambda: share_out(
                shell, self._sources, range(UNITS_AT_ONCE), lambda _, each: self._load_live(each)
            ),
            lambda: f"its tables are dropped ({', '.join(drop_unfinished(shell)):.500})",
        )
        await cover(shell, every_shard(self._view.shards), self._await_view)

    async def _load_live(self, source: Source) -> None:
        try:
            await self._load_source(source)
        except InvalidArgumentError:
            if any(find(self._view.tables, table.id) for table in source.tables):
                raise  # Otherwise it has been dropped, as if just after the restore.

    async def _await_view(self, head: common_pb2.Member, _: Shards) -> Shards:
        """Until a head knows that the restore has ended, it drops pushes."""
        request = pb.GetRoundsRequest(version=self._view.version)
        return from_bitmap((await self._shell.ask(head, "GetRounds", request)).shards)

    def _check_definitions(self) -> None:
        cluster = self._shell.cluster
        specs = [table.spec for source in self._sources for table in source.tables]
        if len(self._view.tables) + sum(cluster.table(spec.name) is None for spec in specs) > MAX_TABLES:
            raise ResourceExhaustedError(f"a cluster has at most {MAX_TABLES} tables; drop some")
        for spec in specs:
            saved, table = TableSpec.from_proto(spec), cluster.table(spec.name)
            live = TableSpec.from_proto(table.spec) if table else saved
            for option in (each.name for each in fields(saved)):
                if getattr(live, option) != getattr(saved, option):
                    raise InvalidArgumentError(
                        f"table {spec.name!r} has {option}={getattr(live, option)!r}, but in {self._subject} it has "
                        f"{option}={getattr(saved, option)!r}; drop the table first"
                    )


def drop_unfinished(shell: SchedulerShell) -> list[str]:
    """Half of a table is of no use. Returns their names."""
    names = [table.spec.name for table in shell.cluster.view.tables if table.restoring]
    shell.cluster.drop_tables(names, shell.now_s())
    shell.publish()
    return names


def _part_bytes(spec: TableSpec, part: pb.Part) -> NDArray[np.int64]:
    return both_sizes(spec, 0, part.rows) if part.candidates else both_sizes(spec, part.rows)
