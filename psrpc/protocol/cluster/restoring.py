"""One restore: find every reason to refuse the checkpoint, and only then replace the cluster's tables with it."""

import copy
import logging
import math
from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psrpc.checkpoint import manifest
from psrpc.checkpoint.folder import Folder
from psrpc.errors import DataLostError, DeadlineError, Error, ResourceExhaustedError, UnavailableError
from psrpc.protocol.cluster.shell import SchedulerShell, reachable
from psrpc.protocol.cluster.state import MAX_TABLES, kind_of
from psrpc.protocol.shell import for_each, share_out
from psrpc.protocol.wire.capacity import shares
from psrpc.protocol.wire.files import Files
from psrpc.protocol.wire.shard_map import Duties, describe, head_routes, holders
from psrpc.protocol.wire.shards import to_flags
from psrpc.spec import TableSpec, empty_bytes, rows_bytes
from psrpc.v1 import checkpoint_pb2 as pb
from psrpc.v1 import common_pb2, server_pb2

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


class Restore:
    def __init__(self, shell: SchedulerShell, folder: Folder) -> None:
        self._shell, self._view, self._folder = shell, shell.cluster.view, folder
        self._saved = pb.Manifest()

    async def run(self) -> None:
        self._saved = await self._shell.blocking(manifest.read_complete, self._folder)
        if len(self._saved.tables) > MAX_TABLES:
            raise ResourceExhaustedError(f"checkpoint {self._folder.url} has over {MAX_TABLES} tables")
        await self._retrying(self._check, UnavailableError)
        try:
            # Servers that hold more shards for a while, in a move, have less room for each.
            await self._retrying(self._load, UnavailableError, DataLostError, ResourceExhaustedError)
        except Error as error:
            clear(self._shell)
            # InvalidArgumentError promises that nothing has changed.
            kind = Error if isinstance(error, ValueError) else type(error)
            raise kind(f"restoring {self._folder.url} failed, and no tables are left: {error}") from None
        self._shell.cluster.end_restore()
        self._shell.publish()

    async def _retrying(self, step: Callable[[], Awaitable[None]], *passing: type[Error]) -> None:
        for attempt in range(1, ATTEMPTS + 1):
            try:
                return await step()
            except passing as error:
                if attempt == ATTEMPTS:  # A caller would try again for ever after UnavailableError.
                    raise Error(str(error)) if isinstance(error, UnavailableError) else error from None
                log.warning("restoring %s again, after: %s", self._folder.url, error)
            await self._shell.sleep(
                attempt
            )  # A server's death may show in a call before it shows in the view.

    async def _check(self) -> None:
        shell, saved = self._shell, self._saved
        await self._await_servers(lambda: True)
        unmade = [common_pb2.Table(spec=table.spec) for table in saved.tables]
        kinds = {kind_of(table.spec): table.spec for table in saved.tables}
        sample = next((request for _, request in self._requests(unmade, True) if request.parts), None)
        if sample:
            del sample.parts[1:]

        async def prepare(server: common_pb2.Member) -> None:
            for spec in kinds.values():  # Refused if the server lacks a plugin.
                await shell.ask(server, "PrepareTable", server_pb2.PrepareTableRequest(spec=spec))
            if sample:  # Or it cannot see the storage. It might get no other part to check, and one to load.
                await shell.ask(server, "LoadParts", sample)

        await for_each(shell, self._loaders(), prepare)
        needed = np.zeros(self._view.shards)

        async def check(server: common_pb2.Member, job: tuple[TableSpec, pb.LoadPartsRequest]) -> None:
            spec, request = job
            counted = await shell.ask(server, "LoadParts", request)
            for counts, each_bytes in (
                (counted.rows, rows_bytes(spec, 1)),
                (counted.candidates, rows_bytes(spec, 0, 1)),
            ):
                np.add.at(needed, np.fromiter(counts, int), [count * each_bytes for count in counts.values()])
            if not counted.rows and not counted.candidates:  # A server of the first release does not count.
                needed[:] += sum(_part_bytes(spec, part) for part in request.parts) / len(needed)

        await share_out(shell, self._requests(unmade, True), self._loaders(), check)
        self._check_room(needed)

    def _check_room(self, needed: NDArray[np.float64]) -> None:
        """`needed` is the bytes of each shard's rows."""
        specs, view = [TableSpec.from_proto(table.spec) for table in self._saved.tables], self._view_to_be()
        routes, fixed = head_routes(view), sum(empty_bytes(spec, view.shards) for spec in specs)
        for head, (allowed, server) in shares(view, specs).items():
            wanted = needed[to_flags(routes[head], view.shards)].sum()
            if wanted > allowed or fixed > server.max_memory_bytes > 0:
                held = Duties.of(view, server.incarnation).held.bit_count()
                least = fixed + wanted * held / routes[head].bit_count()
                raise ResourceExhaustedError(
                    f"checkpoint {self._folder.url} needs {math.ceil(least / 2**20):,} MiB on {describe(server)}, "
                    f"whose --max-memory is {server.max_memory_bytes // 2**20:,} MiB; add servers or raise the limit"
                )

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
            return {server for chain in chains for server in holders(chain)} <= reachable(
                shell.cluster
            ).keys()

        # Each attempt has new table ids, so a late write from an earlier one finds no table.
        clear(shell, restoring=self._folder.url)
        # Shards at rest have the most room. Slow moves are no reason to fail, with the tables already gone.
        await shell.until(lambda: all(c.servers == c.target and not c.since for c in chains), WAIT_S)
        await self._await_servers(are_holders_reachable)
        tables = [shell.cluster.open_table(table.spec) for table in self._saved.tables]
        shell.cluster.clients.close_all()  # Any newer session knows the new tables.
        shell.publish()
        await share_out(
            shell,
            self._requests(tables, False),
            self._loaders(),
            lambda server, job: shell.ask(server, "LoadParts", job[1]),
        )

    def _requests(
        self, tables: list[common_pb2.Table], check_only: bool
    ) -> Iterator[tuple[TableSpec, pb.LoadPartsRequest]]:
        for table, source in zip(tables, self._saved.tables, strict=True):
            spec = TableSpec.from_proto(table.spec)
            for start in range(0, len(source.parts) or not check_only, PARTS_PER_CALL):
                request = pb.LoadPartsRequest(
                    version=self._view.version,
                    table=table,
                    path=self._folder.url,
                    parts=source.parts[start : start + PARTS_PER_CALL],
                    lr=source.lr if source.HasField("lr") and not start else None,
                    check_only=check_only,
                )
                yield spec, request

    def _loaders(self) -> list[common_pb2.Member]:
        if loaders := [member for member in reachable(self._shell.cluster).values() if not member.draining]:
            return loaders
        raise UnavailableError("no server is live")

    async def _await_servers(self, condition: Callable[[], bool]) -> None:
        cluster = self._shell.cluster

        def is_ready() -> bool:
            return (
                bool(self._view.epoch and reachable(cluster).keys() & cluster.servers.eligible())
                and condition()
            )

        if not await self._shell.until(is_ready, WAIT_S):
            problems = "; ".join(cluster.servers.problems()) or "every server is draining"
            raise DeadlineError(
                f"waited {WAIT_S:g} s for servers to restore {self._folder.url} onto: {problems}"
            )


def _part_bytes(spec: TableSpec, part: pb.Part) -> int:
    return rows_bytes(spec, 0, part.rows) if part.candidates else rows_bytes(spec, part.rows)
