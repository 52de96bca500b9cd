"""Who is asking the scheduler, and how long they will wait."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from psrpc.errors import DeadlineError
from psrpc.protocol.cluster.origin import Origin
from psrpc.protocol.cluster.state import Cluster
from psrpc.transport.grpc.rpc import Context, unary

MARGIN_S, MARGIN_SHARE = 0.15, 0.02
"""An answer needs time to travel, and gRPC rounds a deadline up as it sends it."""


class Caller:
    def __init__(self, cluster: Cluster, context: Context, outlives_restores: bool = False) -> None:
        """It raises if the call has outlived its cluster or its session."""
        self.origin = Origin.from_metadata(context.invocation_metadata() or ())
        self._cluster, self._outlives_restores = cluster, outlives_restores
        self._started_s = time.monotonic()
        left_s = context.time_remaining()
        self._patience_s = left_s and max(left_s * (1 - MARGIN_SHARE) - MARGIN_S, left_s / 2)
        self.check()

    def check(self) -> None:
        """Call again after a wait."""
        self._cluster.check(self.origin, outlives_restores=self._outlives_restores)

    @contextlib.asynccontextmanager
    async def waiting_for(self, what: Callable[[], str]) -> AsyncIterator[None]:
        """Answer just before the deadline, since gRPC's own error would blame the scheduler."""
        left_s = self._patience_s and self._started_s + self._patience_s - time.monotonic()
        try:
            async with asyncio.timeout(left_s) as limit:
                yield
        except TimeoutError:
            if not limit.expired():
                raise
            raise DeadlineError(f"the time ran out while waiting for {what()}") from None


def checked(
    cluster: Cluster,
    method: Callable[[Any, Caller], Any],
    *,
    outlives_restores: bool = False,
    kind: Callable[..., Any] = unary,
) -> Callable[[Any, Context], Awaitable[Any]]:
    """Like `unary` or `streaming`, for a method that takes its caller too."""

    async def handle(request: Any, context: Context) -> Any:
        return await kind(lambda _: method(request, Caller(cluster, context, outlives_restores)))(
            request, context
        )

    return handle
