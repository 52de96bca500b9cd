"""Doing costly work in rounds, so that a burst of changes leaves the scheduler time for its calls."""

import asyncio
import time

MIN_PAUSE_S = 0.002
MAX_PAUSE_S, MAX_PAUSE_EACH_S = 1.0, 0.01
"""In all, and for each in the round. One that took longer was only kept off the processor."""


class Pace:
    """All who wait go in one round. The next begins after a pause `factor` times as long as that round took."""

    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._round: asyncio.Event | None = None
        self._waiting = 0
        self._next_s = 0.0

    async def turn(self) -> None:
        """What the caller does before its next await counts as the round's work."""
        if self._round is None:
            self._round, events = asyncio.Event(), asyncio.get_running_loop()
            if (pause_s := self._next_s - time.monotonic()) >= MIN_PAUSE_S:
                events.call_later(pause_s, self._begin, self._round)
            else:
                events.call_soon(self._begin, self._round)
        self._waiting += 1
        await self._round.wait()

    def _begin(self, begun: asyncio.Event) -> None:
        most_s = min(MAX_PAUSE_S, self._waiting * MAX_PAUSE_EACH_S)
        self._round, self._waiting = None, 0
        begun.set()
        # It runs after the tasks that have just been woken.
        asyncio.get_running_loop().call_soon(self._end, time.monotonic(), most_s)

    def _end(self, began_s: float, most_s: float) -> None:
        now_s = time.monotonic()
        self._next_s = now_s + min(self._factor * (now_s - began_s), most_s)
