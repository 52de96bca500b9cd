"""The scheduler's methods that save and restore."""

import asyncio
from collections.abc import AsyncIterator

from psrpc.checkpoint.catalog import LATEST
from psrpc.errors import InvalidArgumentError, ResourceExhaustedError
from psrpc.protocol.cluster.restoring import Restored
from psrpc.protocol.cluster.saving import Wanted
from psrpc.protocol.wire import files
from psrpc.scheduler.caller import Caller
from psrpc.scheduler.checkpoints import Checkpoints
from psrpc.scheduler.state import State
from psrpc.v1 import checkpoint_pb2 as pb

MAX_HELD_BYTES = 2 * files.MAX_BYTES
"""Of the files of all saves that have yet to end."""


class CheckpointCalls:
    def __init__(self, state: State, checkpoints: Checkpoints) -> None:
        self._state, self._checkpoints = state, checkpoints
        self._held: set[files.Assembly] = set()

    async def save_checkpoint(
        self, request: pb.SaveCheckpointRequest, caller: Caller
    ) -> pb.SaveCheckpointResponse:
        async with caller.waiting_for(
            lambda: f"the servers to save checkpoint {request.name}, which goes on"
        ):
            return pb.SaveCheckpointResponse(path=await self._checkpoints.save(request.name))

    async def save(self, requests: AsyncIterator[pb.SaveRequest], caller: Caller) -> pb.SaveResponse:
        self._held.add(assembly := files.Assembly())
        try:
            first = await self._receive(requests, assembly)
            caller.check()
        except BaseException:
            self._held.remove(assembly)
            raise
        wanted = Wanted(first.incremental, _names(first), assembly.files())

        def forget(task: asyncio.Task[str]) -> None:
            self._held.remove(assembly)
            if not task.cancelled():
                task.exception()  # The queue has logged it.

        saving = asyncio.create_task(self._checkpoints.save(first.name, wanted))
        saving.add_done_callback(forget)
        async with caller.waiting_for(lambda: f"the servers to save checkpoint {first.name}, which goes on"):
            return pb.SaveResponse(path=await asyncio.shield(saving))

    async def restore_checkpoint(
        self, request: pb.RestoreCheckpointRequest, caller: Caller
    ) -> pb.RestoreCheckpointResponse:
        restored = await self._restore(pb.RestoreRequest(path=request.path, skip_files=True), caller)
        return pb.RestoreCheckpointResponse(path=restored.path)

    async def restore(self, request: pb.RestoreRequest, caller: Caller) -> AsyncIterator[pb.RestoreResponse]:
        restored = await self._restore(request, caller)
        yield pb.RestoreResponse(
            path=restored.path, view=self._state.feed.for_client(), cleared=restored.cleared
        )
        for piece in files.pieces(restored.files):
            yield pb.RestoreResponse(piece=piece)

    async def _receive(
        self, requests: AsyncIterator[pb.SaveRequest], assembly: files.Assembly
    ) -> pb.SaveRequest:
        first = None
        async for request in requests:
            first = first or request
            if request.HasField("piece"):
                assembly.add(request.piece)
            if sum(each.nbytes for each in self._held) > MAX_HELD_BYTES:
                raise ResourceExhaustedError(
                    f"saves with {MAX_HELD_BYTES // 2**30} GiB of files are waiting; try again later"
                )
            if request.last:
                return first
        raise InvalidArgumentError("a save's last message must set `last`")

    async def _restore(self, request: pb.RestoreRequest, caller: Caller) -> Restored:
        view, path, tables = self._state.view, request.path, _names(request)
        is_repeat = False
        if caller.origin.predates(view.cleared):  # To do it again would drop what has been pushed since.
            begun = view.restoring or view.restored
            if tables is not None or not (
                begun and (path == LATEST or f"/{begun}".endswith("/" + path.strip("/")))
            ):
                self._state.cluster.check(caller.origin)
            if is_repeat := bool(view.restored):
                if request.skip_files:
                    return Restored(view.restored, cleared=True)
                path, tables = view.restored, ()
        async with caller.waiting_for(lambda: f"the servers to restore {path}, which goes on"):
            restored = await self._checkpoints.restore(
                path, tables, missing_ok=request.missing_ok, with_files=not request.skip_files
            )
        return restored._replace(cleared=True) if is_repeat else restored


def _names(request: pb.SaveRequest | pb.RestoreRequest) -> tuple[str, ...] | None:
    return tuple(request.tables.names) if request.HasField("tables") else None
