import gc
import os
import secrets
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import psrpc

# The tests choose their own settings, whatever shell or launcher they run under.
for variable in list(os.environ):
    if variable.startswith(("PSRPC_", "PS_", "DMLC_", "SLURM_", "OMPI_", "PMI_")) or variable == "WORLD_SIZE":
        del os.environ[variable]

# A shell's background job ignores Ctrl-C, and so would every process that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The tests start hundreds of processes. Compiling psrpc's source would be two fifths of each one's start.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would search all that PyTorch, numba and the tests have imported.


def pytest_addoption(parser):
    text = (
        "Run only the tests of a lane, and all streams on the rdma lane. UCX_* variables choose its device."
    )
    parser.addoption("--rdma", action="store_true", help=text)


def pytest_configure(config):
    if config.option.rdma:
        os.environ.update(PSRPC_TRANSPORT="rdma", PSRPC_RDMA="1")


def pytest_generate_tests(metafunc):
    """A test that takes a `lane`, and chooses none itself, runs on each."""
    marks = metafunc.definition.iter_markers("parametrize")
    if "lane" in metafunc.fixturenames and not any("lane" in mark.args[0] for mark in marks):
        shm = pytest.param("shm", marks=pytest.mark.skipif(sys.platform != "linux", reason="shm needs Linux"))
        metafunc.parametrize("lane", ["rdma"] if metafunc.config.option.rdma else ["grpc", "tcp", shm])


def pytest_collection_modifyitems(config, items):
    if config.option.rdma:
        items[:] = [item for item in items if "lane" in item.fixturenames or item.path.parent.name == "rdma"]


@pytest.fixture(scope="session")
def cluster():
    """Three servers and two replicas, for tests that harm no process. Use `name` for tables and groups."""
    with psrpc.LocalCluster(servers=3, replicas=2) as shared:
        yield shared


@pytest.fixture(scope="session")
def public_data():
    if not (folder := os.environ.get("TEST_DATA_DIR")):
        pytest.skip("set TEST_DATA_DIR to the folder of the public data sets; CONTRIBUTING.md lists them")
    return Path(folder).resolve(strict=True)


@pytest.fixture
def name():
    return "t" + secrets.token_hex(6)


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
