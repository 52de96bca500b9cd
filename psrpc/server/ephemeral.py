"""Ending a server whose cluster exists for one group of workers, as under a ps-lite tracker."""

import asyncio
import math

from psrpc.client.control import Control
from psrpc.errors import DeadlineError, UnavailableError
from psrpc.runtime import handlers, loop, parent
from psrpc.v1.scheduler_pb2 import GetStatusRequest

CHECK_S = 2.0
FIRST_PATIENCE_S, PATIENCE_S = 3600.0, 30.0
"""How long the scheduler may be away, before it was first reached and after."""


async def end_with_scheduler(control: Control) -> None:
    """Return when dismissed, and raise if the scheduler has died. In other clusters, do neither."""
    if parent.only_group() is None:
        await asyncio.Future()
    dismissed = asyncio.Event()

    def dismiss(_: object, __: object) -> None:
        parent.hush()
        loop.call(dismissed.set)

    handlers.add(parent.DISMISSAL, dismiss)
    await loop.race(dismissed.wait(), _watch(control))


async def _watch(control: Control) -> None:
    patience_s = FIRST_PATIENCE_S
    while True:
        try:
            await control.call("GetStatus", GetStatusRequest(skip_rows=True), math.inf, patience_s)
        except (UnavailableError, DeadlineError) as error:
            raise UnavailableError(f"giving up after {patience_s:g} s: {error}") from None
        patience_s = PATIENCE_S
        await asyncio.sleep(CHECK_S)
