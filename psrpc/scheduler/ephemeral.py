"""Ending a cluster that exists for one group of workers, as under a ps-lite tracker."""

import asyncio
import contextlib

import grpc

from psrpc.protocol.cluster.membership import GONE
from psrpc.runtime import parent
from psrpc.scheduler.checkpoints import Checkpoints
from psrpc.scheduler.state import State
from psrpc.v1 import command_pb2, common_pb2

FAREWELL_S = 10.0


async def end_with_workers(state: State, checkpoints: Checkpoints) -> None:
    """Return once the workers have come and gone and the servers have been told. In other clusters, never."""
    if (group := parent.only_group()) is None:
        await asyncio.Future()

    def has_group() -> bool:
        return any(other.name == group for other in state.view.groups)

    async def dismiss(member: common_pb2.Member) -> None:
        request = command_pb2.RunCommandRequest(name=parent.DISMISSAL)
        with contextlib.suppress(grpc.RpcError):  # It may exit before it has answered.
            await state.stub(member).RunCommand(request, timeout=FAREWELL_S)

    await state.until(has_group)
    # A server that had not joined would never hear of the end.
    await state.until(lambda: not has_group() and state.view.epoch)
    await checkpoints.save_last()
    parent.hush()
    await asyncio.gather(*(dismiss(member) for member in state.view.servers if member.state != GONE))
