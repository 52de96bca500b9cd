"""The Go, Node and C++ examples against real clusters. `make test-clients` builds them and runs this file."""

import os
import re
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc
import numpy as np
import pytest

import psrpc
from psrpc.v1 import scheduler_pb2, scheduler_pb2_grpc
from tests.clients import linear_model
from tests.clients.lossy_proxy import LOSE_EVERY, LossyProxy

ROOT = Path(__file__).parents[2]
COMMANDS = {
    "go": [ROOT / "examples/go/build/train"],
    "node": ["node", ROOT / "examples/node/train.js"],
    "cpp": [ROOT / "examples/cpp/build/train"],
}
STEPS = 61


@contextmanager
def running(language, address, rank=0, workers=1, **variables):
    variables |= {"PSRPC_SCHEDULER": address, "PSRPC_RANK": str(rank), "PSRPC_WORKERS": str(workers)}
    with subprocess.Popen(
        [*COMMANDS[language], str(STEPS)],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()
            if not process.stdout.closed:
                print(language, process.stdout.read())


def output_of(process, exit_code=0):
    output = process.communicate(timeout=90)[0]
    assert process.returncode == exit_code, output
    return output


def train_together(cluster, languages, *, address=None, before_step=lambda step: None):
    """Run the examples beside a Python worker, check all that they did, and return what they printed."""
    workers = len(languages) + 1
    with ExitStack() as stack:
        processes = [
            stack.enter_context(running(language, address or cluster.address, rank, workers))
            for rank, language in enumerate(languages)
        ]
        with psrpc.connect(cluster.address, rank=workers - 1, workers=workers) as ps:
            linear_model.train(ps, STEPS, before_step)
        outputs = [output_of(process) for process in processes]

    weights, visits, losses = linear_model.train_alone(STEPS, workers)
    assert losses[-1].max() < losses[0].min() / 10
    for rank, output in enumerate(outputs):
        printed = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
        np.testing.assert_allclose(printed, losses[::10, rank], atol=1e-5)
    with psrpc.connect(cluster.address) as ps:
        stored_weights, stored_visits = ps.table("example/weights"), ps.table("example/visits")
        assert stored_weights.size() == stored_visits.size() == len(linear_model.KEYS)
        np.testing.assert_array_equal(stored_visits.pull(linear_model.KEYS)[:, 0], visits)
        np.testing.assert_allclose(stored_weights.pull(linear_model.KEYS)[:, 0], weights, atol=1e-5)
    return dict(zip(languages, outputs, strict=True))


def server_addresses(cluster):
    with grpc.insecure_channel(cluster.address) as channel:
        status = scheduler_pb2_grpc.SchedulerStub(channel).GetStatus(scheduler_pb2.GetStatusRequest())
    return {server.name: server.address for server in status.servers}


@pytest.fixture(scope="module")
def shared_cluster():
    with psrpc.LocalCluster(servers=2) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    with psrpc.connect(shared_cluster.address) as ps:
        ps.drop_table("example/weights")
        ps.drop_table("example/visits")


@pytest.mark.parametrize("language", COMMANDS)
def test_trains_beside_python(cluster, language):
    train_together(cluster, [language])


@pytest.mark.parametrize("language", COMMANDS)
def test_creates_its_tables_and_goes_on_from_them_when_run_again(cluster, language):
    for runs in (1, 2):
        with running(language, cluster.address) as process:
            output_of(process)
        with psrpc.connect(cluster.address) as ps:
            visits = ps.table("example/visits").pull(linear_model.KEYS)[:, 0]
        np.testing.assert_array_equal(visits, runs * linear_model.train_alone(STEPS, 1)[1])


@pytest.mark.parametrize("language", ["node", "cpp"])
def test_a_unary_call_whose_answer_is_lost_counts_once(cluster, language):
    with LossyProxy(cluster.address, server_addresses(cluster).values()) as proxy:
        train_together(cluster, [language], address=proxy.address)
    assert proxy.lost.keys() == LOSE_EVERY.keys()


@pytest.mark.parametrize("language", COMMANDS)
def test_a_refusal_is_reported_and_not_retried(cluster, language):
    with psrpc.connect(cluster.address) as ps:
        ps.table("example/weights", consistency="async", optimizer=psrpc.optim.SGD(lr=linear_model.LR))
    with running(language, cluster.address) as process:
        assert "consistency='async'" in output_of(process, exit_code=1)


def test_dropped_messages_are_resent(monkeypatch):
    monkeypatch.setenv("PS_DROP_MSG", "20")
    with psrpc.LocalCluster(servers=2, replicas=2) as cluster:
        outputs = train_together(cluster, list(COMMANDS))
    assert int(re.search(r"resent (\d+)", outputs["go"])[1]) > 0


@pytest.mark.parametrize("languages, drop_percent", [("cpp go node", 0), ("node go cpp", 10)])
def test_killed_server_loses_and_doubles_nothing(monkeypatch, languages, drop_percent):
    monkeypatch.setenv("PS_DROP_MSG", str(drop_percent))
    with psrpc.LocalCluster(servers=3, replicas=2) as cluster:
        # Unary clients start at the server in their rank's place, so this one serves rank 0.
        victim = cluster.servers[next(iter(server_addresses(cluster)))]

        def kill_midway(step):
            if step == STEPS // 2:
                victim.kill()

        train_together(cluster, languages.split(), before_step=kill_midway)


def test_token_is_sent_and_needed(monkeypatch):
    monkeypatch.setenv("PSRPC_TOKEN", "a-token-for-this-test-only")
    with psrpc.LocalCluster(servers=2) as cluster:
        train_together(cluster, list(COMMANDS))
        for language in COMMANDS:
            with running(language, cluster.address, PSRPC_TOKEN="") as process:
                assert "token" in output_of(process, exit_code=1).lower()
