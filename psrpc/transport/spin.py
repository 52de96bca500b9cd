"""Staying awake for a message that is about to come.

Waking a sleeping core costs both ends as much as a small request does. So a thread that expects a message polls
for it briefly, but only while that pays and nothing else wants its core.
"""

import asyncio
import os
import time

SPIN_S = 0.001
_CONTESTED_S = 0.0002  # A longer gap between two polls means that another thread ran.
_SHORTEST_REST_S, _LONGEST_REST_S = 0.002, 0.5


class Spin:
    def __init__(self) -> None:
        self._rest_s = _SHORTEST_REST_S
        self._rested_s = self._polled_s = self._end_s = 0.0

    def begin(self, now_s: float) -> bool:
        """Whether to poll for the next message."""
        if now_s < self._rested_s:
            return False
        self._polled_s, self._end_s = now_s, now_s + SPIN_S
        return True

    def go_on(self) -> bool:
        """A poll has found nothing. Each spin in vain makes the rest before the next one longer."""
        os.sched_yield()
        now_s = time.monotonic()
        if now_s < self._end_s and now_s - self._polled_s < _CONTESTED_S:
            self._polled_s = now_s
            return True
        self._rested_s = now_s + self._rest_s
        self._rest_s = min(2 * self._rest_s, _LONGEST_REST_S)
        return False

    def paid(self) -> None:
        if self._rest_s > _SHORTEST_REST_S:
            self._rest_s *= 0.9


class BusyPoll:
    """Keeps an event loop polling after a request, for the client's next one."""

    def __init__(self) -> None:
        self._spin = Spin()
        self._call_soon = asyncio.get_running_loop().call_soon
        self._is_polling = self._is_wanted = False

    def renew(self, now_s: float) -> None:
        if self._is_polling:
            self._spin.paid()
        self._is_wanted = self._spin.begin(now_s)
        if self._is_wanted and not self._is_polling:
            self._is_polling = True
            self._call_soon(self._poll)

    def _poll(self) -> None:
        self._is_polling = self._is_wanted and self._spin.go_on()
        if self._is_polling:
            self._call_soon(self._poll)
