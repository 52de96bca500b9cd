import os
import secrets
import subprocess
import sys

import pytest

import psrpc

# The tests choose their own settings, whatever shell or launcher they run under.
for variable in list(os.environ):
    if variable.startswith(("PSRPC_", "PS_", "DMLC_", "SLURM_", "OMPI_", "PMI_")) or variable == "WORLD_SIZE":
        del os.environ[variable]


@pytest.fixture(scope="session")
def cluster():
    """Three servers and two replicas, for tests that harm no process. Use `name` for tables and groups."""
    with psrpc.LocalCluster(servers=3, replicas=2) as shared:
        yield shared


@pytest.fixture
def name():
    return "t" + secrets.token_hex(6)


@pytest.fixture(params=["grpc", "tcp", "shm"])
def lane(request):
    if request.param == "shm" and sys.platform != "linux":
        pytest.skip("the shm lane needs Linux")
    return request.param


@pytest.fixture
def ps(cluster):
    with psrpc.connect(cluster.address) as client:
        yield client


@pytest.fixture
def run_psrpc():
    """Run a command to its end."""

    def run(*arguments, env=None, **options):
        command = [sys.executable, "-m", "psrpc", *map(str, arguments)]
        env = os.environ | (env or {})
        return subprocess.run(command, capture_output=True, text=True, timeout=120, env=env, **options)

    return run
