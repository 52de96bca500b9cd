"""The refusals that a client makes before sending, and a server makes again."""

import math

from psrpc.errors import Error, InvalidArgumentError, PermissionDeniedError
from psrpc.spec import LARGEST_FLOAT16

NO_TABLE = 2**62
"""No table has an id from here on."""
_DROPPED = "has been dropped; open it again"


def not_finite_error(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"values for table {name!r} hold NaN or infinity, which would spoil its rows for good; "
        "clip or skip this batch"
    )


def too_large_error(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"table {name!r} is stored as float16, which ends at {LARGEST_FLOAT16:g}; "
        'assign smaller values, or use storage="bfloat16"'
    )


def check_lr(lr: float, name: str, has_optimizer: bool) -> None:
    if not has_optimizer:
        raise InvalidArgumentError(f"table {name!r} has no optimizer, so it has no rate to set")
    if not 0 <= lr < math.inf:
        raise InvalidArgumentError(f"lr must be finite and at least 0, not {lr}")


def outsider_error(name: str, consistency: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"table {name!r} is {consistency}, so only workers of the group that opened it may change it; "
        "connect with that group's rank and workers, and open it from there"
    )


def read_only_error(is_follower: bool) -> PermissionDeniedError:
    return PermissionDeniedError(
        "this cluster is a follower (--follow), so it only serves reads; make changes in the trainers' cluster"
        if is_follower
        else "this client is read-only; to make changes, connect without read_only, and not with the read token"
    )


def dropped_error(table: int) -> InvalidArgumentError:
    which = "" if table >= NO_TABLE else f" (id {table})"
    return InvalidArgumentError(f"the table{which} {_DROPPED}")


def is_dropped_error(error: Error) -> bool:
    """On the wire, only its text tells it from other wrong arguments."""
    return isinstance(error, InvalidArgumentError) and str(error).endswith(_DROPPED)
