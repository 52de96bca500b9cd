"""How the ranks' optimizers agree on their next call.

Every rank comes to a meeting before it needs the others. So a rank that has run out of inputs learns what to take part
in, an overflow on one rank is known to all, and ranks that make different calls get an error where they would hang.
"""

from enum import IntEnum
from typing import NamedTuple

from psrpc.errors import InvalidArgumentError
from psrpc.torch.ranks import Ranks


class Call(IntEnum):
    JOINED = 0
    UNSCALE = 1
    CLIP = 2
    STEP = 3


class Meeting(NamedTuple):
    """What the ranks have told each other."""

    call: Call
    active: list[int]
    """The ranks that have not run out of inputs."""
    divisor: int
    """What the sum of their gradients is divided by."""
    has_overflow: bool
    numbers: list[float]
    """Those of the first active rank, which speaks for all."""


def meet(ranks: Ranks, call: Call, numbers: list[float], has_overflow: bool, counts_joined: bool) -> Meeting:
    """Every rank must pass as many `numbers`. With `counts_joined`, the mean is over all ranks, active or not."""
    reports = ranks.gather([float(call), has_overflow, *numbers])
    active = [rank for rank, report in enumerate(reports) if report[0] != Call.JOINED]
    if len({reports[rank][0] for rank in active}) > 1:
        calls = ", ".join(Call(int(report[0])).name.lower() for report in reports)
        raise InvalidArgumentError(f"every rank must make the same calls, but they are at: {calls}")
    first, divisor = reports[active[0] if active else 0], ranks.size if counts_joined else len(active)
    return Meeting(Call(int(first[0])), active, divisor, any(report[1] for report in reports), first[2:])
