"""`make test-compose`: deploy/compose.yaml on a real engine, as a project of its own."""

import json
import subprocess
import sys

import pytest

from tests.deploy.project import inspect, logs
from tests.deploy.real import (
    CANNOT_WRITE_CHECKPOINTS,
    COMPILED_SINCE_START,
    ENVIRONMENT,
    FRESH,
    LOAD,
    METRIC_OF,
    READ_METRICS,
    Reader,
    follower_ages,
    follower_serves_an_increment,
    follower_settles,
    run,
    streams_take_tcp,
)

pytestmark = pytest.mark.timeout(3600)
TRAIN_ROWS, EPOCHS = 200_000, 4


def wait_for_line(container, text):
    """Returns at once, as polling would not, or when the container ends."""
    command = ["docker", "logs", "--follow", container]
    with subprocess.Popen(
        command, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as follower:
        try:
            any(text in line for line in follower.stdout)
        finally:
            follower.kill()


def test_a_cluster_trains_scales_and_keeps_its_rows(compose):
    compose.trains_the_demo()
    container, load = compose.start_load()
    load.goes_on()
    streams_take_tcp(compose.status)
    scale(compose, servers=3, workers=3)
    load.goes_on()
    training_survives_a_killed_server(compose)
    load.goes_on()
    scale(compose, servers=2, workers=2)
    load.goes_on()
    scale(compose, servers=3, workers=2)
    streams_take_tcp(compose.status)
    rounds = compose.end_load(container, load)
    nothing_was_compiled(compose)
    every_role_serves_metrics(compose)

    print("stop every server, and start them again")
    compose("stop", "server")
    compose("start", "server")
    compose.settles(servers=3)
    compose.check_sums(rounds)

    print("down, then up with fewer servers")
    compose("down")
    assert not compose.containers("server")
    compose("up", "--detach", "--wait")
    compose.settles(servers=2)
    compose.check_sums(rounds)
    the_host_connects_with_the_token_only(compose, rounds)
    a_follower_serves_and_outlives_the_training_cluster(compose)


def scale(compose, servers, workers):
    print(f"{servers} servers, {workers} workers")
    compose("up", "--detach", "--wait", "--scale", f"server={servers}", "--scale", f"worker={workers}")
    compose.settles(servers, workers)


def training_survives_a_killed_server(compose):
    print("kill a server")
    generate = (
        "from pathlib import Path; from psrpc.training.clicklog import write_click_log; "
        f"print(write_click_log(Path('train.csv'), Path('test.csv'), {TRAIN_ROWS}, 20_000, 1))"
    )
    best_logloss = float(compose.python("demo", "-c", generate))
    options = ["--test", "test.csv", "--epochs", str(EPOCHS), "--validation", "0", "--out", "/models/killed"]
    job = compose.start("train", "client", "train", "train.csv", *options)
    victim = compose.containers("server")[0]
    wait_for_line(job, "Epoch 1")
    run("docker", "kill", victim)
    is_running = inspect(job, "{{.State.Running}}") == "true"
    assert is_running and f"Epoch {EPOCHS}" not in logs(job), (
        f"the job was over before the kill:\n{logs(job)}"
    )
    assert run("docker", "wait", job) == "0\n", logs(job)
    run("docker", "rm", job)

    metrics = compose.metrics_of("killed")
    print(f"log-loss {metrics['test']['logloss']:.4f}; the true probabilities give {best_logloss:.4f}")
    assert metrics["examples"] == TRAIN_ROWS * EPOCHS
    assert metrics["test"]["logloss"] < best_logloss + 0.02
    compose.settles(servers=2, workers=3)
    run("docker", "start", victim)
    compose.settles(servers=3, workers=3)


def nothing_was_compiled(compose):
    for container in compose.containers("server") + compose.containers("worker"):
        assert run("docker", "exec", container, *COMPILED_SINCE_START) == ""
        assert run("docker", "exec", container, "id", "-u") == "10001\n"
    # With the image's kernels out of sight, the same search does find one.
    hidden = ["--env", "NUMBA_CACHE_DIR=/absent", container]
    run("docker", "exec", *hidden, "python", "-c", "from psrpc.kernels import keys; keys.prepare()")
    assert run("docker", "exec", container, *COMPILED_SINCE_START)


def every_role_serves_metrics(compose):
    for role, metric in METRIC_OF.items():
        assert f"\n{metric}" in compose("exec", "-T", role, *READ_METRICS)


def host_reaches_containers():
    engine = json.loads(run("docker", "info", "--format", "{{json .}}"))
    return engine["Name"] == run("uname", "-n").strip() and "name=rootless" not in engine["SecurityOptions"]


def the_host_connects_with_the_token_only(compose, rounds):
    if not host_reaches_containers():
        print("not connecting from the host: this engine's containers have no address here")
        return
    env = {"PSRPC_SCHEDULER": compose("port", "scheduler", "7400").strip()}
    token = compose("exec", "-T", "scheduler", "cat", "/run/psrpc/token").strip()
    assert run(sys.executable, LOAD, "check", str(rounds), env=env | {"PSRPC_TOKEN": token}) == "exact\n"
    with pytest.raises(AssertionError, match="PermissionDeniedError"):
        run(sys.executable, LOAD, "check", str(rounds), env=env)


def a_follower_serves_and_outlives_the_training_cluster(compose):
    def write(version):
        compose.python("client", "-c", FRESH.read_text(), "write", str(version))

    def status():
        return json.loads(compose("run", "--rm", "-T", "reader", "status", "--json"))

    print("serving")
    write(1)
    compose("run", "--rm", "-T", "client", "checkpoint", "first")
    compose.env |= {
        "COMPOSE_PROFILES": "serving",
        "PSRPC_CHECKPOINT_EVERY": "3",
        "PSRPC_CHECKPOINT_INCREMENTAL": "true",
    }
    compose("up", "--detach", "--wait")
    follower_settles(status)
    container = compose.start("reader", "--entrypoint", "python", "reader", "-c", FRESH.read_text(), "read")
    reader = Reader(lambda: logs(container))
    reader.sees(1)
    write(2)
    reader.sees(2)
    follower_serves_an_increment(status, lambda path: compose("exec", "-T", "follower", "cat", path))

    if host_reaches_containers():
        env = {
            "PSRPC_SCHEDULER": compose("port", "follower", "7400").strip(),
            "PSRPC_READ_TOKEN": compose("exec", "-T", "follower", "cat", "/run/psrpc-read/token").strip(),
        }
        size = "import psrpc; print(psrpc.connect().open_table('fresh').size())"
        assert run(sys.executable, "-c", size, env=env) == "5000\n"

    print("kill one of the follower's servers")
    run("docker", "kill", victim := compose.containers("follower-server")[0])
    write(3)
    reader.sees(3)
    run("docker", "start", victim)
    follower_settles(status)

    print("stop the training cluster")
    compose("stop", "worker", "server", "scheduler")
    follower_ages(status)
    reader.goes_on()
    for service in ("follower", "follower-server"):
        compose("exec", "-T", service, *CANNOT_WRITE_CHECKPOINTS)
    assert "\npsrpc_follower_age_seconds" in compose("exec", "-T", "follower", *READ_METRICS)
    for each in (container, *compose.containers("follower-server")):
        assert run("docker", "exec", each, *COMPILED_SINCE_START) == ""

    print("stop the follower, and start it again")
    compose("stop", "follower-server", "follower")
    compose("up", "--detach", "--wait", "follower-server")
    follower_settles(status)
    reader.goes_on()
    reader.sees(3)
    assert not compose.containers("scheduler")
