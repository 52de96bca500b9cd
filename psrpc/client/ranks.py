"""The rank that a launcher has given this process."""

import os

from psrpc.transport.settings import whole

# The innermost launcher comes first, since Slurm may start the others.
_VARIABLES = (
    ("PSRPC_RANK", "PSRPC_WORKERS"),
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
RANK_VARIABLES = frozenset(rank for rank, _ in _VARIABLES)
_SLURM_OWN_STEPS = 0xFFFFFFF0
"""Ids from here on are for batch scripts and interactive shells."""


def from_environment() -> tuple[int | None, int]:
    """The rank, or None to let the scheduler choose, and the group's size, or 0 for no group."""
    # A ps-lite tracker counts servers among its launcher's ranks.
    role = "" if os.environ.get("PSRPC_RANK") else os.environ.get("DMLC_ROLE", "").strip().lower()
    if role in ("scheduler", "server"):
        return None, 0
    if role == "worker" and os.environ.get("DMLC_NUM_WORKER"):
        return None, whole("DMLC_NUM_WORKER")
    found = [pair for pair in _VARIABLES if all(map(os.environ.get, pair))]
    step = os.environ.get("SLURM_STEP_ID", "")
    if not step.isdecimal() or int(step) >= _SLURM_OWN_STEPS:
        # sbatch and salloc call their shell task 0 of many, but only srun starts the others.
        found = [pair for pair in found if pair[0] != "SLURM_PROCID"]
    if found[1:] and found[0] == _VARIABLES[0] and whole("PSRPC_WORKERS") == 1:
        del found[0]  # The one command of `psrpc launch` was itself a launcher.
        is_torchrun = "TORCHELASTIC_RUN_ID" in os.environ or os.environ.get("WORLD_SIZE") != "1"
        if found[1:] and found[0] == _VARIABLES[1] and not is_torchrun:
            del found[0]  # `psrpc launch` sets torchrun's variables too.
    return (whole(found[0][0]), whole(found[0][1])) if found else (None, 0)
