import shutil
import sys

import pytest

import psrpc
from psrpc.client import ranks
from psrpc.transport.addresses import reserve_port
from tests.launch.programs import SUMMING, finish, marked

MPI = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4"
SLURM = "SLURM_PROCID=2 SLURM_NTASKS=8 SLURM_STEP_ID=0"


def set_all(monkeypatch, variables):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ("", (None, 0)),
        ("RANK=3", (None, 0)),
        (MPI, (1, 4)),
        ("PMI_RANK=2 PMI_SIZE=3", (2, 3)),
        (SLURM, (2, 8)),
        (f"{SLURM} SLURM_STEP_NUM_TASKS=3", (2, 3)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 ENVIRONMENT=BATCH", (None, 0)),
        ("SLURM_PROCID=0 SLURM_NTASKS=2 ENVIRONMENT=production", (None, 0)),
        ("SLURM_PROCID=0 SLURM_NTASKS=2 SLURM_STEP_ID=4294967290", (None, 0)),
        (f"{SLURM} ENVIRONMENT=BATCH", (2, 8)),
        (f"{SLURM} {MPI}", (1, 4)),
        (f"{SLURM} {MPI} RANK=5 WORLD_SIZE=6", (5, 6)),
        (f"{MPI} PSRPC_RANK=0 PSRPC_WORKERS=2", (0, 2)),
        (f"{MPI} PSRPC_RANK=0 PSRPC_WORKERS=1", (1, 4)),
        (f"{MPI} PSRPC_RANK=0 PSRPC_WORKERS=1 RANK=0 WORLD_SIZE=1", (1, 4)),
        (f"{SLURM} PSRPC_RANK=0 PSRPC_WORKERS=1 RANK=0 WORLD_SIZE=1 TORCHELASTIC_RUN_ID=a", (0, 1)),
        ("PSRPC_RANK=0 PSRPC_WORKERS=1 RANK=0 WORLD_SIZE=1", (0, 1)),
        ("PSRPC_RANK=0 PSRPC_WORKERS=1 RANK=2 WORLD_SIZE=3", (2, 3)),
        (f"{MPI} DMLC_ROLE=worker DMLC_NUM_WORKER=3", (None, 3)),
        (f"{MPI} DMLC_ROLE=server DMLC_NUM_WORKER=3", (None, 0)),
    ],
)
def test_the_innermost_launcher_gives_the_rank(monkeypatch, variables, place):
    set_all(monkeypatch, variables)
    assert ranks.from_environment() == place


def test_a_bad_variable_is_named(monkeypatch):
    set_all(monkeypatch, "SLURM_PROCID=first SLURM_NTASKS=2 SLURM_STEP_ID=0")
    with pytest.raises(psrpc.InvalidArgumentError, match="SLURM_PROCID must be a whole number"):
        ranks.from_environment()


def mpirun():
    if not (program := shutil.which("mpirun.openmpi")):
        pytest.skip("needs Open MPI (openmpi-bin)")
    on_loopback = ["--mca", "oob_tcp_if_include", "lo"]
    return [program, *on_loopback, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "3"]


def torchrun():
    pytest.importorskip("torch")
    holder, port = reserve_port("127.0.0.1")
    holder.close()
    master = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return [sys.executable, "-m", "torch.distributed.run", *master, "--nproc-per-node=3", "--no-python"]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [mpirun, torchrun])
def test_a_real_launcher_gives_ranks(launch, name, launcher):
    lines, _ = finish(launch(SUMMING, "--servers=1", through=launcher()))
    assert lines == [f"[worker-0] rank {rank} of 3 sees True" for rank in range(3)]
    assert not marked(name)
