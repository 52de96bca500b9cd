"""The rank that a launcher has given this process."""

import os

from psrpc.errors import InvalidArgumentError

# The innermost launcher comes first, since Slurm may start the others.
_VARIABLES = (
    ("PSRPC_RANK", "PSRPC_WORKERS"),
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


def from_environment() -> tuple[int | None, int]:
    """The rank, or None to let the scheduler choose, and the group's size, or 0 for no group."""
    # A ps-lite tracker counts servers among its launcher's ranks.
    is_tracked = os.environ.get("DMLC_ROLE", "").lower() == "worker" and not os.environ.get("PSRPC_RANK")
    if is_tracked and os.environ.get("DMLC_NUM_WORKER"):
        return None, _whole("DMLC_NUM_WORKER")
    for rank, size in _VARIABLES:
        if os.environ.get(rank) and os.environ.get(size):
            return _whole(rank), _whole(size)
    return None, 0


def _whole(variable: str) -> int:
    try:
        return int(os.environ[variable])
    except ValueError:
        raise InvalidArgumentError(
            f"{variable} must be a whole number, not {os.environ[variable]!r}"
        ) from None
