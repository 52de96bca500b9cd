"""Who is asking the scheduler, what they may do, and how long they will wait."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from psrpc.errors import DeadlineError, PermissionDeniedError
from psrpc.protocol.cluster.origin import Origin
from psrpc.protocol.cluster.sessions import is_reader
from psrpc.protocol.cluster.state import Cluster
from psrpc.protocol.wire.refusals import read_only_error
from psrpc.transport.grpc.errors import Context
from psrpc.transport.grpc.serving import unary
from psrpc.transport.security import Security

MARGIN_S, MARGIN_SHARE = 0.15, 0.02
"""An answer needs time to travel, and gRPC rounds a deadline up as it sends it."""


class Caller:
    def __init__(
        self,
        cluster: Cluster,
        security: Security,
        context: Context,
        *,
        outlives_restores: bool = False,
        checks_origin: bool = True,
        writes: bool = False,
    ) -> None:
        """It raises if the call has outlived its cluster or its session, or if it `writes` and may not."""
        metadata = context.invocation_metadata() or ()
        self.origin = Origin.from_metadata(metadata) if checks_origin else Origin()
        self.has_read_token = security.is_read_token(metadata)
        self._cluster, self._outlives_restores = cluster, outlives_restores
        self._started_s = time.monotonic()
        left_s = context.time_remaining()
        self._patience_s = left_s and max(left_s * (1 - MARGIN_SHARE) - MARGIN_S, left_s / 2)
        self.check()
        if writes and self.is_read_only():
            raise read_only_error(bool(cluster.view.following))

    def check(self) -> None:
        """Call again after a wait."""
        self._cluster.check(self.origin, outlives_restores=self._outlives_restores)

    def is_read_only(self, session: int = 0) -> bool:
        """`session` is one that the request names."""
        named = [self._cluster.clients.session(each) for each in (session, self.origin.session) if each]
        return self.has_read_token or bool(self._cluster.view.following) or any(s.read_only for s in named)

    def check_owns(self, session: int) -> None:
        sessions = self._cluster.clients
        if self.has_read_token and sessions.is_live(session) and not is_reader(sessions.session(session)):
            raise PermissionDeniedError(
                f"the read token admits only read-only sessions, not session {session}"
            )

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
    identify: Callable[..., Caller],
    method: Callable[[Any, Caller], Any],
    *,
    kind: Callable[..., Any] = unary,
    **rules: bool,
) -> Callable[[Any, Context], Awaitable[Any]]:
    """Like `unary` or `streaming`, for a method that takes its caller too."""

    async def handle(request: Any, context: Context) -> Any:
        return await kind(lambda _: method(request, identify(context, **rules)))(request, context)

    return handle
