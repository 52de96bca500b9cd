"""A table's life, cut into eras by the restores of chosen tables. Each era begins with a checkpoint's rows."""

import math
from dataclasses import dataclass

from tests.simulator.contents import Content


@dataclass(eq=False)
class Era:
    content: Content | None = None
    """None for the first, which begins empty."""
    began_s: float = -math.inf
    loaded_s: float = -math.inf
    returned_s: float = -math.inf
    """Infinite if no caller was ever told."""

    def has_undone(self, write):
        return write.succeeded and write.finished_s < self.began_s

    def must_apply(self, write):
        return write.started_s > self.returned_s


def eras_during(eras, start_s, end_s):
    """Those whose rows may have been read in this time, the newest first."""
    found = []
    for era in reversed(eras):
        if era.loaded_s <= end_s:
            found.append(era)
            if era.returned_s < start_s:
                break
    return found


def check_any(eras, check):
    """All that was read is of one era. Returns that one."""
    problem = None
    for era in eras:
        try:
            check(era)
        except AssertionError as error:
            problem = problem or error
        else:
            return era
    raise problem if len(eras) == 1 else AssertionError(f"neither old nor restored rows; {problem}")
