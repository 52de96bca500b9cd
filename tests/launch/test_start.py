"""`psrpc.start()` and ps-lite's variables."""

import json
import sys
import time

import pytest

import psrpc
from psrpc.launch import dmlc
from psrpc.transport.addresses import reserve_port
from psrpc.transport.security import Security
from psrpc.transport.settings import Settings
from tests.launch.programs import finish

PROGRAM = """
import json, psrpc
from psrpc.client.control import ask
from psrpc.v1.scheduler_pb2 import GetStatusRequest

with psrpc.start(token="tracked") as ps:
    table = ps.table("sums")
    for _ in range(20):
        table.push_async(range(100), [1 + ps.rank] * 100)
    ps.barrier()
    servers = ask(None, "GetStatus", GetStatusRequest(), 60, token="tracked").servers
    hosts = [server.address.split(":")[0] for server in servers]
    print(json.dumps([ps.rank, ps.workers, table.pull(range(100)).sum().item(), hosts]))
"""
IMPATIENT = "import psrpc.scheduler.ephemeral; psrpc.scheduler.ephemeral.RETRY_S = 0.1"


@pytest.fixture
def track(spawn):
    """Start one role as ps-lite's trackers do: the same program, with DMLC_ROLE changed."""
    holder, port = reserve_port("127.0.0.1")
    root = {"DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_PS_ROOT_PORT": str(port)}

    def start(role, source, **variables):
        sizes = {"DMLC_NUM_WORKER": "2", "DMLC_NUM_SERVER": "1"}
        return spawn(sys.executable, "-c", source, env=root | sizes | {"DMLC_ROLE": role} | variables)

    with holder:
        yield start


def test_one_program_plays_all_three_roles(track, tmp_path):
    shared = {"DMLC_NODE_HOST": "127.0.0.2", "PS_DROP_MSG": "10", "PSRPC_CHECKPOINT_DIR": "saved"}
    roles = [track(role, PROGRAM, **shared) for role in ("worker", "server", "worker", "scheduler")]
    results = [finish(process) for process in roles]
    assert results[1::2] == [([], "")] * 2
    assert sorted(json.loads(lines[0]) for lines, _ in results[::2]) == [
        [rank, 2, 6000, ["127.0.0.2"]] for rank in range(2)
    ]
    (saved,) = (tmp_path / "saved").glob("*/manifest.json")
    assert psrpc.read_checkpoint(saved.parent)["sums"].values.sum() == 6000


@pytest.mark.slow
def test_the_cluster_awaits_a_late_worker_and_a_late_server_and_not_a_dead_worker(track):
    source = f"{IMPATIENT}; import os; ps = psrpc.start(); print(ps.rank, flush=True)"
    scheduler = track("scheduler", source)
    assert finish(track("worker", source)) == (["0"], "")
    assert finish(track("worker", source + "; ps.barrier(); os._exit(3)"), 3) == (["1"], "")
    server = track("server", source)
    assert finish(scheduler) == finish(server) == ([], "")


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["sys.exit(254)", "os._exit(254)", "with ps: sys.exit(254)"])
def test_the_cluster_awaits_the_retries_of_workers_that_all_failed(track, tmp_path, ending):
    source = "import os, sys, psrpc; ps = psrpc.start(); ps.table('t').push([1], [1]); ps.barrier()\n"
    services = [track(role, source, PSRPC_CHECKPOINT_DIR="saved") for role in dmlc.ROLES[:2]]
    for last_line, status in ((ending, 254), ("ps.close()", 0)):
        for worker in [track("worker", source + last_line) for _ in range(2)]:
            finish(worker, status)
    assert list(map(finish, services)) == [([], "")] * 2
    (saved,) = (tmp_path / "saved").glob("*/manifest.json")
    assert psrpc.read_checkpoint(saved.parent)["t"].values.item() == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "status", "saves"),
    [("pass", 0, 1), ("with ps: exit()", 0, 1), ("1 / 0", 1, 0), ("with ps: exit(3)", 3, 0)],
)
def test_a_job_that_failed_saves_nothing(track, tmp_path, ending, status, saves):
    source = f"{IMPATIENT}; ps = psrpc.start(); ps.table('t')\n{ending}"
    roles = [track(role, source, DMLC_NUM_WORKER="1", PSRPC_CHECKPOINT_DIR=".") for role in dmlc.ROLES]
    (_, errors), *_ = map(finish, roles, (0, 0, status))
    assert len(list(tmp_path.glob("*/manifest.json"))) == saves
    assert ("a worker has failed" in errors) != saves


@pytest.mark.slow
def test_a_last_save_that_fails_fails_the_services(track):
    source = "import os, psrpc\nwith psrpc.start() as ps: ps.table('t'); os.rmdir('c'); open('c', 'w')"
    *services, worker = (
        track(role, source, DMLC_NUM_WORKER="1", PSRPC_CHECKPOINT_DIR="c") for role in dmlc.ROLES
    )
    finish(worker)
    for service in services:
        assert "since the previous checkpoint is lost" in finish(service, 1)[1]


@pytest.mark.slow
def test_a_server_does_not_outlive_its_scheduler(track):
    source = "import psrpc.server.ephemeral; psrpc.server.ephemeral.PATIENCE_S = 1; psrpc.start().table('t')"
    scheduler, server, worker = (track(role, source) for role in dmlc.ROLES)
    finish(worker)
    scheduler.kill()
    assert "giving up after 1 s: the scheduler at" in finish(server, 1)[1]


@pytest.mark.slow
def test_the_heartbeat_timeout_is_how_long_a_group_waits_for_a_dead_worker(track):
    source = f"{IMPATIENT}; import os; ps = psrpc.start(); ps.table('t'); os._exit(0)"
    times = {"DMLC_NUM_WORKER": "1", "PS_HEARTBEAT_INTERVAL": "1", "PS_HEARTBEAT_TIMEOUT": "9"}
    scheduler, _, worker = (track(role, source, **times) for role in dmlc.ROLES)
    finish(worker)
    died_s = time.monotonic()
    finish(scheduler)
    assert time.monotonic() - died_s > 6


@pytest.fixture
def tracked(monkeypatch):
    holder, port = reserve_port("127.0.0.1")

    def set_all(variables):
        given = f"DMLC_PS_ROOT_URI=127.0.0.1 DMLC_PS_ROOT_PORT={port} DMLC_NUM_SERVER=3 DMLC_NUM_WORKER=1"
        for variable in f"{given} {variables}".split():
            monkeypatch.setenv(*variable.split("="))
        return port

    with holder:
        yield set_all


@pytest.mark.parametrize(
    ("variables", "scheduler", "server"),
    [
        ("", "127.0.0.1", ["--listen=127.0.0.1:0"]),
        ("DMLC_PS_ROOT_URI=192.0.2.1 DMLC_NODE_HOST=a DMLC_LOCAL=1", "127.0.0.1", ["--listen=127.0.0.1:0"]),
        ("DMLC_PS_ROOT_URI=::1", "[::1]", ["--listen=[::1]:0"]),
        ("DMLC_PS_ROOT_URI=192.0.2.1", "0.0.0.0", ["--listen=0.0.0.0:0"]),
        ("DMLC_NODE_HOST=192.0.2.7", "127.0.0.1", ["--advertise=192.0.2.7", "--listen=0.0.0.0:0"]),
        ("DMLC_PS_ROOT_URI=192.0.2.1 DMLC_INTERFACE=lo", "0.0.0.0", ["--listen=127.0.0.1:0"]),
    ],
)
def test_where_the_services_listen(tracked, variables, scheduler, server):
    port = tracked(variables.replace("=lo", "=lo0") if sys.platform == "darwin" else variables)
    assert dmlc.scheduler_flags(None, Security()) == [f"--listen={scheduler}:{port}", "--servers=3"]
    assert dmlc.server_flags(None, Security())[1:] == server


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ("DMLC_ROLE=chief", "DMLC_ROLE must be"),
        ("DMLC_ROLE=worker DMLC_NUM_WORKER=", "DMLC_NUM_WORKER .* not set"),
        ("DMLC_ROLE=scheduler DMLC_NUM_SERVER=0", "DMLC_NUM_SERVER must be a whole number from 1"),
        ("DMLC_ROLE=server DMLC_INTERFACE=absent0", "DMLC_INTERFACE .* name one of .*lo"),
        ("DMLC_ROLE=server DMLC_PS_ROOT_PORT=", "DMLC_PS_ROOT_PORT"),
        ("DMLC_ROLE=worker DMLC_LOCAL=maybe", "DMLC_LOCAL must be 1 or 0"),
        ("DMLC_ROLE=worker PS_DROP_MSG=101", "PS_DROP_MSG"),
        ("DMLC_ROLE=worker PS_RESEND_TIMEOUT=soon", "PS_RESEND_TIMEOUT"),
    ],
)
def test_a_bad_variable_is_named(tracked, variables, cause):
    tracked(variables)
    with pytest.raises((psrpc.InvalidArgumentError, SystemExit), match=cause):
        psrpc.start(timeout_s=1)


@pytest.mark.skipif(sys.platform != "linux", reason="the shm lane needs Linux")
def test_dmlc_local_takes_shared_memory_or_fails(cluster, monkeypatch):
    monkeypatch.setenv("DMLC_LOCAL", "1")
    with psrpc.start(cluster.address) as ps:
        assert {lane.name for lane in ps._driver.dialer.lanes.values()} == {"shm"}
    monkeypatch.setattr("psrpc.transport.shm.ring.attach", lambda _: open("/"))  # noqa: SIM115
    with pytest.raises(psrpc.UnavailableError, match="shm lane"):
        psrpc.start(cluster.address)


@pytest.mark.parametrize(("mark", "in_flight"), [("3", 3), ("", 10)])
def test_the_water_mark_bounds_requests_in_flight(cluster, name, monkeypatch, mark, in_flight):
    monkeypatch.setenv("DMLC_PS_WATER_MARK", mark)
    monkeypatch.setenv("PS_DROP_MSG", "100")
    with psrpc.start(cluster.address, transport="tcp") as ps:
        table = ps.table(name)
        for key in range(10):
            table.pull_async([key])
        assert len(ps._driver.session.outbox.requests) == in_flight


def test_the_resend_timeout_is_in_milliseconds(cluster, name, monkeypatch):
    monkeypatch.setenv("PS_RESEND_TIMEOUT", "250")
    assert Settings.from_environment().resend.timeout_s == 0.25
    monkeypatch.setenv("PS_DROP_MSG", "100")
    for timeout_ms, is_probed in (("10", True), ("60000", False)):
        monkeypatch.setenv("PS_RESEND_TIMEOUT", timeout_ms)
        with psrpc.start(cluster.address, transport="tcp") as ps:
            with pytest.raises(TimeoutError):
                ps.table(name).pull_async([1]).result(0.3)
            links = ps._driver.session.outbox.links.values()
            assert any(link.probes > 1 for link in links) == is_probed  # Every stream opens with one.


@pytest.mark.parametrize(("value", "is_on"), [("", True), ("1", True), ("0", False)])
def test_resends_are_on_unless_turned_off(monkeypatch, value, is_on):
    monkeypatch.setenv("PS_RESEND", value)
    assert Settings.from_environment().resend.enabled == is_on
