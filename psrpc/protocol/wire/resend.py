"""When to ask after a batch that has had no answer."""

import math
from dataclasses import dataclass

QUIET_FLOOR_S = 0.05  # A link that has lost nothing does not deserve a fast timer.
LOSSY_FLOOR_S = 0.001
CEILING_S = 0.5


@dataclass(frozen=True)
class ResendPolicy:
    enabled: bool = True
    timeout_s: float | None = None
    """A fixed timer, in place of one that follows the round trip."""


class ProbeTimer:
    """It fires a small probe, never a resend, so firing early on a slow server costs little."""

    def __init__(self, policy: ResendPolicy) -> None:
        self.due_s = math.inf
        self.is_running = False
        """Whether it is due soon enough for a batch sent now. It is left to run out, so most sends skip it."""
        self.shortest_trip_s = math.inf
        self._policy = policy
        self._round_trip_s = 0.001
        self._floor_s = QUIET_FLOOR_S
        self._backoff = 1.0

    @property
    def timeout_s(self) -> float:
        if not self._policy.enabled:
            return math.inf
        return self._policy.timeout_s or min(max(2 * self._round_trip_s, self._floor_s), CEILING_S)

    def start(self, now_s: float) -> float:
        self._backoff, self.is_running = 1.0, True
        self.due_s = min(self.due_s, now_s + self.timeout_s)
        return self.due_s

    def stop(self) -> None:
        self.due_s, self.is_running = math.inf, False

    def probed(self, now_s: float) -> float:
        self._backoff, self.is_running = min(self._backoff * 1.5, 1000), False
        self.due_s = now_s + max(min(self.timeout_s * self._backoff, CEILING_S), self.timeout_s)
        return self.due_s

    def measured(self, round_trip_s: float) -> None:
        self._round_trip_s += (round_trip_s - self._round_trip_s) / 8
        if round_trip_s < self.shortest_trip_s:
            self.shortest_trip_s = round_trip_s

    def saw_loss(self) -> None:
        self._floor_s, self.is_running = LOSSY_FLOOR_S, False
