"""How much a session may have in flight in one direction."""

from typing import Any

MAX_BYTES = 2**26


class Window:
    """It holds enough to keep both ends busy, plus what is on the wire. More would only spill from the cache."""

    def __init__(self) -> None:
        self.nbytes = 0
        self.requests: dict[Any, tuple[float, int]] = {}
        """Oldest first, each with when it left and how much was then in flight."""
        self.wire_bytes = 0

    def measure(self, request: Any, round_trip_s: float, now_s: float) -> None:
        """A request that took `round_trip_s` of its time on the wire had that share of the window there too."""
        sent_s, nbytes = self.requests[request]
        if now_s > sent_s and nbytes > self.wire_bytes:  # With less in flight, the wire was not full.
            self.wire_bytes = min(int(nbytes * min(round_trip_s / (now_s - sent_s), 1)), MAX_BYTES)
