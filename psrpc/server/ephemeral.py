"""Ending a server whose cluster exists for one group of workers, as under a ps-lite tracker."""

import asyncio
import math

from psrpc.client.control import Control
from psrpc.errors import DataLostError, DeadlineError, UnavailableError
from psrpc.runtime import handlers, loop, parent
from psrpc.v1.scheduler_pb2 import GetStatusRequest

CHECK_S = 2.0
FIRST_PATIENCE_S, PATIENCE_S = 3600.0, 30.0
"""How long the scheduler may be away, before it was first reached and after."""


async def end_with_scheduler(control: Control) -> None:
    """Return when dismissed, and raise if the last save failed or the scheduler died. In other clusters, wait."""
    if parent.only_group() is None:
        await asyncio.Future()
    dismissals = asyncio.Queue[bytes]()

    def dismiss(_: object, failure: bytes) -> None:
        parent.hush()
        loop.call(dismissals.put_nowait, failure)

    async def leave() -> None:
        if failure := await dismissals.get():
            raise DataLostError(failure.decode(errors="replace"))

    handlers.add(parent.DISMISSAL, dismiss)
    await loop.race(leave(), _watch(control))


async def _watch(control: Control) -> None:
    patience_s = FIRST_PATIENCE_S
    while True:
        try:
            await control.call(
                "GetStatus", GetStatusRequest(skip_rows=True, brief=True), math.inf, patience_s
            )
        except (UnavailableError, DeadlineError) as error:
            raise UnavailableError(f"giving up after {patience_s:g} s: {error}") from None
        patience_s = PATIENCE_S
        await asyncio.sleep(CHECK_S)
