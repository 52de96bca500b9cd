"""What clients asked for and were told. The invariants are checked against this."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Record:
    """One step of a call, on one table."""

    client: object
    kind: int
    keys: list[int]
    values: np.ndarray | float | None
    """What was written, or pulled."""
    rank: int
    generation: int
    clock: tuple[int, int] | None
    """Counted by the workload, not taken from the session."""
    column: int
    """The number of earlier writes to the table."""
    started_s: float
    finished_s: float = np.inf
    error: Exception | None = None

    @property
    def succeeded(self):
        return self.finished_s < np.inf and self.error is None

    @property
    def was_refused(self):
        return self.error is not None and self.error.applied == "none"
