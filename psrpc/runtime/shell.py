"""The protocol's `Shell`, on asyncio."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from psrpc.protocol.shell import Result

Condition = Callable[[], object]


class AsyncioShell:
    def __init__(self, wait: Callable[[Condition], Awaitable[None]]) -> None:
        """`wait` returns once a condition on the process's state is true."""
        self._wait = wait

    def now_s(self) -> float:
        return time.monotonic()

    async def until(self, condition: Condition, timeout_s: float = math.inf) -> bool:
        try:
            async with asyncio.timeout(None if timeout_s == math.inf else timeout_s):
                await self._wait(condition)
        except TimeoutError:
            return bool(condition())  # It may have come true just as the time ran out.
        return True

    async def sleep(self, delay_s: float) -> None:
        await asyncio.sleep(delay_s)

    async def together(self, coroutines: list[Coroutine[Any, Any, None]]) -> None:
        async with asyncio.TaskGroup() as group:
            for coroutine in coroutines:
                group.create_task(coroutine)

    async def blocking(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.to_thread(function, *arguments)
