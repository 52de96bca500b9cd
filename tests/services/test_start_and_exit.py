"""Ordinary trouble at start and exit."""

import json
import os
import signal
import socket
import subprocess
import sys
import textwrap

import numpy as np
import psutil
import pytest

import psrpc


def python(source, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(source), *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


@pytest.fixture
def reserved():
    """A port that refuses connections, but that a service can still take."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder


def test_no_scheduler_is_named(reserved):
    address = f"127.0.0.1:{reserved.getsockname()[1]}"
    with pytest.raises(psrpc.UnavailableError, match=f"scheduler at {address}"):
        psrpc.connect(address, timeout_s=0.3)


def test_a_taken_port_is_one_clear_message(reserved, run_psrpc):
    reserved.listen()
    result = run_psrpc("scheduler", "--listen", f"127.0.0.1:{reserved.getsockname()[1]}")
    assert result.returncode == 1
    assert "already in use" in result.stderr
    assert len(result.stderr.splitlines()) == 1


def test_services_start_in_any_order_by_name_and_stop_cleanly(reserved, run_psrpc):
    address, services = f"localhost:{reserved.getsockname()[1]}", []

    def start(*arguments):
        command = [sys.executable, "-m", "psrpc", *arguments]
        services.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        return services[-1]

    try:
        server = start("server", "--scheduler", address, "--name", "early", "--advertise", "localhost")
        assert "waiting" in server.stderr.readline()
        scheduler = start("scheduler", "--listen", address)
        with psrpc.connect(address) as ps:
            ps.table("t").push([1, 2], [1, 1])
        status = json.loads(run_psrpc("status", "--json", env={"PSRPC_SCHEDULER": address}).stdout)
        assert status["healthy"]
        assert [(found["name"], found["rows"]) for found in status["servers"]] == [("early", 2)]
        for service, number in ((server, signal.SIGTERM), (scheduler, signal.SIGINT)):
            service.send_signal(number)
            assert "Traceback" not in service.communicate(timeout=30)[1]
            assert service.returncode == 0
    finally:
        for service in services:
            service.kill()
            service.communicate()


@pytest.mark.parametrize("stride", [1, 256, 2**32])
def test_small_and_strided_ids_spread_evenly(cluster, ps, name, stride):
    def rows():
        status = psrpc.client.control.ask(
            cluster.address, "GetStatus", psrpc.v1.scheduler_pb2.GetStatusRequest(), 30
        )
        return np.array([server.rows for server in status.servers])

    before = rows()
    ps.table(name).push(np.arange(30_000) * stride, np.ones(30_000))
    np.testing.assert_allclose(rows() - before, 20_000, rtol=0.05)


@pytest.mark.parametrize(
    "transport", ["tcp", *(pytest.param(t, marks=pytest.mark.slow) for t in ("auto", "grpc"))]
)
def test_a_script_that_forks_and_never_closes(cluster, ps, name, transport):
    script = python(
        """
        import os, sys, warnings, psrpc
        warnings.filterwarnings("ignore", ".*multi-threaded")  # Python 3.12 warns of any fork beside threads.
        table = psrpc.connect(sys.argv[1], transport=sys.argv[3]).table(sys.argv[2])
        table.push([1], [1])
        if os.fork() == 0:
            for call in (lambda: table.pull([1]), lambda: psrpc.connect(sys.argv[1])):
                try:
                    call()
                except psrpc.Error as error:
                    print("fork" in str(error))
            sys.exit()
        assert os.wait()[1] == 0
        for _ in range(1000):
            table.push_async([1], [1])
        """,
        cluster.address,
        name,
        transport,
    )
    assert script.communicate(timeout=60) == ("True\nTrue\n", "")
    assert script.returncode == 0
    assert ps.table(name).pull([1]).item() == 1001


def test_a_service_may_open_as_many_files_as_the_system_allows():
    script = python(
        """
        import resource
        from psrpc.runtime.process import run_service
        async def main(_):
            print(*resource.getrlimit(resource.RLIMIT_NOFILE))
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 200))
        run_service(main)
        """
    )
    assert script.communicate(timeout=60) == ("200 200\n", "")


def test_a_local_cluster_dies_with_its_parent_and_leaves_nothing(tmp_path):
    parent = python(
        """
        import sys, psrpc
        table = psrpc.connect(psrpc.LocalCluster(servers=1).address).table("t", 64)
        print(table.pull(range(1000)).sum(), flush=True)
        sys.stdin.read()
        """,
        stdin=subprocess.PIPE,
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path)},
    )
    with parent:
        assert parent.stdout.readline() == "0.0\n"
        children = psutil.Process(parent.pid).children()
        named = [m.path for m in psutil.Process(parent.pid).memory_maps() if m.path.startswith("/dev/shm")]
        parent.kill()
        parent.communicate(timeout=30)  # The children hold its stderr open.
    assert len(children) == 2
    assert not named
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="it needs /dev/full")
def test_a_full_disk_under_stdout_is_one_clear_message(cluster):
    command = [sys.executable, "-m", "psrpc", "status", "--json", "--scheduler", cluster.address]
    with open("/dev/full", "w") as full:
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (1, "Error: [Errno 28] No space left on device\n")


def test_sigterm_leaves_a_trace_and_no_temporary_folder(tmp_path):
    flags = "--rows=500", "--epochs=10000", "--servers=1", "--workers=1", "--trace=trace.json"
    with subprocess.Popen(
        [sys.executable, "-m", "psrpc", "demo", *flags],
        stderr=subprocess.PIPE,
        text=True,
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path)},
    ) as demo:
        assert any(line.startswith("Epoch 1:") for line in demo.stderr)
        demo.terminate()
        assert "Traceback" not in demo.stderr.read()
    assert demo.returncode == 128 + signal.SIGTERM
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert not [*tmp_path.glob("psrpc-demo-*"), *tmp_path.glob("psrpc-trace-*")]
