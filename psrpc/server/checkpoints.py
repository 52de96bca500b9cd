"""A server's methods for checkpoints: write the shards that it heads, and load parts into the cluster."""

import asyncio

import numpy as np

from psrpc.checkpoint import parts
from psrpc.checkpoint.folder import Folder
from psrpc.errors import UnavailableError
from psrpc.kernels.hashing import shards_of
from psrpc.protocol.client.call import Call
from psrpc.protocol.client.steps import Step, Write
from psrpc.protocol.server import saving
from psrpc.protocol.server.loading import ShardLoad
from psrpc.protocol.shell import Shell
from psrpc.protocol.wire.operation import LOAD, SET_LR, Array
from psrpc.runtime.shell import AsyncioShell
from psrpc.server.host import Host
from psrpc.spec import TableSpec
from psrpc.v1 import checkpoint_pb2 as pb
from psrpc.v1 import server_pb2


class Checkpoints:
    def __init__(self, host: Host, shell: Shell | None = None) -> None:
        self._host = host
        self._shell = shell or AsyncioShell(host.until)

    async def get_rounds(self, request: pb.GetRoundsRequest) -> pb.GetRoundsResponse:
        await self._await_view(request.version)
        return saving.report_rounds(self._host.node, self._shell.now_s())

    async def save_parts(self, request: pb.SavePartsRequest) -> pb.SavePartsResponse:
        folder = await self._open(request)
        return await saving.ShardSave(self._host.node, self._shell, folder, request).run()

    async def load_parts(self, request: pb.LoadPartsRequest) -> pb.LoadPartsResponse:
        folder, spec = await self._open(request), TableSpec.from_proto(request.table.spec)
        if request.check_only:
            shards = self._host.node.view.shards
            return await self._shell.blocking(_check, folder, list(request.parts), spec, shards)
        driver = await self._host.client()
        table = driver.adopt(request.table)
        if request.HasField("lr"):
            await driver.perform(Call([table], [Step(table.id, SET_LR, lr=request.lr)]))
        for part in request.parts:
            keys, records = await self._shell.blocking(_read_records, folder, part, spec)
            load = Write(table.id, LOAD, keys, records, records.dtype)
            load.detail = server_pb2.Operation(candidates=part.candidates)
            await driver.perform(Call([table], [load]))
        return pb.LoadPartsResponse()

    async def load_shards(self, request: pb.LoadShardsRequest) -> pb.LoadShardsResponse:
        await self._await_view(request.version)
        roots, paths = self._host.checkpoint_roots, [link.path for link in request.links]
        folders = await self._shell.blocking(lambda: [Folder.within(roots, path) for path in paths])
        return await ShardLoad(self._host.node, self._shell, self._wake, folders, request).run()

    def _wake(self) -> None:
        asyncio.get_running_loop().call_soon(self._host.wake)

    async def _open(self, request: pb.SavePartsRequest | pb.LoadPartsRequest) -> Folder:
        await self._await_view(request.version)  # The roots come with a view.
        return await self._shell.blocking(Folder.within, self._host.checkpoint_roots, request.path)

    async def _await_view(self, version: int) -> None:
        if not await self._shell.until(lambda: self._host.node.view.version >= version, saving.WAIT_S):
            raise UnavailableError(f"no word from the scheduler came for {saving.WAIT_S:g} s")


def _check(folder: Folder, listed: list[pb.Part], spec: TableSpec, shards: int) -> pb.LoadPartsResponse:
    """Read the parts, and count their keys by shard."""
    counts = np.zeros((2, shards), np.int64)
    for part in listed:
        keys = parts.read(folder, part, spec)[parts.KEYS]
        counts[int(part.candidates)] += np.bincount(shards_of(keys, shards), minlength=shards)
    rows, candidates = ({shard: n for shard, n in enumerate(each) if n} for each in counts.tolist())
    return pb.LoadPartsResponse(rows=rows, candidates=candidates)


def _read_records(folder: Folder, part: pb.Part, spec: TableSpec) -> tuple[Array, Array]:
    columns = parts.read(folder, part, spec)
    return columns[parts.KEYS], parts.to_records(columns, parts.spec_of(part, spec))
