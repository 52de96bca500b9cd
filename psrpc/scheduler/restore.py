"""One restore: check the whole checkpoint, and only then replace the cluster's tables with it."""

import asyncio
import logging
import time
from collections.abc import Iterator

from psrpc.checkpoint import manifest
from psrpc.checkpoint.folder import Folder
from psrpc.errors import DataLostError, DeadlineError, Error, ResourceExhaustedError, UnavailableError
from psrpc.scheduler.server_calls import ServerCalls, share_out
from psrpc.scheduler.state import State
from psrpc.v1 import checkpoint_pb2 as pb
from psrpc.v1 import common_pb2, server_pb2

ATTEMPTS = 3
PARTS_PER_CALL = 8
WAIT_S = 30.0
log = logging.getLogger(__name__)


def clear(state: State, restoring: str = "") -> None:
    state.cluster.clear(restoring, time.monotonic())
    state.publish()


class Restore:
    def __init__(self, state: State, server_calls: ServerCalls, folder: Folder) -> None:
        self._state, self._server_calls, self._folder = state, server_calls, folder

    async def run(self) -> None:
        saved = await asyncio.to_thread(manifest.read_complete, self._folder)
        for attempt in range(1, ATTEMPTS + 1):
            try:
                await self._check(saved)
                break
            except UnavailableError as error:
                await self._prepare_retry(attempt, error)
        try:
            for attempt in range(1, ATTEMPTS + 1):
                try:
                    await self._load(saved)
                    break
                except (UnavailableError, DataLostError) as error:
                    await self._prepare_retry(attempt, error)
        except Error as error:
            clear(self._state)
            # InvalidArgumentError promises that nothing has changed.
            kind = Error if isinstance(error, ValueError) else type(error)
            raise kind(f"restoring {self._folder.url} failed, and no tables are left: {error}") from None
        self._state.cluster.end_restore()
        self._state.publish()

    async def _check(self, saved: pb.Manifest) -> None:
        await self._await_servers(need_every_shard=False)
        self._check_room(saved)

        async def prepare(_: int, server: common_pb2.Member) -> None:
            for table in saved.tables:  # Refused if the server lacks a plugin.
                await self._server_calls.ask(
                    server, "PrepareTable", server_pb2.PrepareTableRequest(spec=table.spec)
                )

        servers = list(self._server_calls.reachable().values())
        await share_out(servers, range(len(servers)), prepare)
        await self._send(saved, [common_pb2.Table(spec=table.spec) for table in saved.tables], True)

    def _check_room(self, saved: pb.Manifest) -> None:
        limits = [member.max_memory_bytes for member in self._loaders()]
        copies = min(self._state.view.replicas, len(limits))
        needed = copies * sum(part.size_bytes for part in manifest.parts_of(saved))
        if all(limits) and needed > sum(limits):
            raise ResourceExhaustedError(
                f"checkpoint {self._folder.url} needs over {needed} bytes, but the servers' --max-memory "
                f"adds up to {sum(limits)}; add servers or raise the limit"
            )

    async def _load(self, saved: pb.Manifest) -> None:
        # Each attempt has new table ids, so a late write from an earlier one finds no table.
        clear(self._state, restoring=self._folder.url)
        await self._await_servers(need_every_shard=True)
        tables = [self._state.cluster.open_table(table.spec) for table in saved.tables]
        self._state.cluster.clients.close_all()  # Any newer session knows the new tables.
        self._state.publish()
        await self._send(saved, tables, False)

    async def _send(self, saved: pb.Manifest, tables: list[common_pb2.Table], check_only: bool) -> None:
        def requests() -> Iterator[pb.LoadPartsRequest]:
            for table, source in zip(tables, saved.tables, strict=True):
                for start in range(0, len(source.parts) or 1, PARTS_PER_CALL):
                    yield pb.LoadPartsRequest(
                        version=self._state.view.version,
                        table=table,
                        path=self._folder.url,
                        parts=source.parts[start : start + PARTS_PER_CALL],
                        lr=source.lr if source.HasField("lr") and not start else None,
                        check_only=check_only,
                    )

        if not (loaders := self._loaders()):
            raise UnavailableError("no server is live")
        await share_out(
            requests(), loaders, lambda server, job: self._server_calls.ask(server, "LoadParts", job)
        )

    def _loaders(self) -> list[common_pb2.Member]:
        return [member for member in self._server_calls.reachable().values() if not member.draining]

    async def _await_servers(self, need_every_shard: bool) -> None:
        view = self._state.view

        def is_ready() -> bool:
            holders = {server for chain in view.chains for server in chain.servers if need_every_shard}
            return bool(view.epoch and self._loaders()) and holders <= self._server_calls.reachable().keys()

        try:
            async with asyncio.timeout(WAIT_S):
                await self._state.until(is_ready)
        except TimeoutError:
            problems = "; ".join(self._state.cluster.servers.problems()) or "every server is draining"
            raise DeadlineError(
                f"waited {WAIT_S:g} s for servers to restore {self._folder.url} onto: {problems}"
            ) from None

    async def _prepare_retry(self, attempt: int, error: Error) -> None:
        if attempt == ATTEMPTS:
            # A caller would try again for ever after UnavailableError.
            raise Error(str(error)) if isinstance(error, UnavailableError) else error
        log.warning("restoring %s again, after: %s", self._folder.url, error)
        await asyncio.sleep(attempt)  # A server's death may show in a call before it shows in the view.
