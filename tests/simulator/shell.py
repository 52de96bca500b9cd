"""The protocol's `Shell`, in virtual time."""

import math
import types
from collections import deque
from contextlib import suppress

from psrpc.errors import Error


@types.coroutine
def _wait(is_ready):
    yield is_ready


class VirtualShell:
    """Runs one process's coroutines. The process calls `advance` after each of its events."""

    def __init__(self, process):
        self._process, self._world = process, process.world
        self._tasks = {}  # What each coroutine waits for.
        self._started = deque()

    def start(self, coroutine):
        self._started.append(coroutine)
        return coroutine

    def cancel(self, coroutine):
        if self._tasks.pop(coroutine, None):
            coroutine.close()

    def close(self):
        while self._tasks or self._started:
            (self._started.pop() if self._started else self._tasks.popitem()[0]).close()

    def advance(self):
        while (self._tasks or self._started) and self._process.is_alive:
            ready = self._started.popleft() if self._started else None
            if not (
                ready := ready or next((task for task, is_ready in self._tasks.items() if is_ready()), None)
            ):
                return
            self._tasks.pop(ready, None)
            with suppress(StopIteration):
                self._tasks[ready] = ready.send(None)

    def now_s(self):
        return self._world.now_s

    async def until(self, condition, timeout_s=math.inf):
        if not condition():
            end_s = self._world.now_s + max(timeout_s, 0)
            if end_s < math.inf:
                self._world.at(end_s, self._process, lambda: None)
            await _wait(lambda: condition() or self._world.now_s >= end_s)
        return bool(condition())

    async def sleep(self, delay_s):
        await self.until(lambda: False, delay_s + self._world.latency_s())

    async def together(self, coroutines):
        tasks = [self.start(coroutine) for coroutine in coroutines]
        try:
            await _wait(lambda: not self._started and not any(task in self._tasks for task in tasks))
        finally:
            for task in tasks:
                self.cancel(task)

    async def blocking(self, function, *arguments):
        """Like a thread, the function runs even if its caller has been cancelled."""
        outcome = []

        def run():
            try:
                outcome.append((self._world.storage.run(function, *arguments), None))
            except Error as error:
                outcome.append((None, error))

        self._process.after(self._world.storage.delay_s(), run)
        await _wait(lambda: outcome)
        result, error = outcome[0]
        if error:
            raise error
        return result
