"""The diagnosis finds a straggler and a hot server that are planted in a real cluster."""

import pytest

import psrpc
from psrpc.training.clicklog import write_click_log

# Every node loads this. A command slows the one that it is sent to.
PLUGIN = """
import time
import psrpc
from psrpc.store.tables import Tables
from psrpc.training.scoring import Scoring

@psrpc.commands.handler("slow")
def slow(node, body):
    owner, name = {"worker": (Scoring, "weight_gradients"), "server": (Tables, "write")}[node.role]
    plain = getattr(getattr(owner, name), "plain", getattr(owner, name))

    def slowed(*arguments, **options):
        time.sleep(float(body))
        return plain(*arguments, **options)

    slowed.plain = plain
    setattr(owner, name, slowed)
"""


@pytest.fixture(scope="module")
def train_with_slow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    (folder / "slow.py").write_text(PLUGIN)
    write_click_log(folder / "train.csv", folder / "test.csv", 2000, 1, seed=0)
    flags = ["--plugin", str(folder / "slow.py")]
    with psrpc.LocalCluster(2, workers=2, server_args=flags, worker_args=flags) as cluster:

        def train(**options):
            return psrpc.train(
                folder / "train.csv",
                epochs=1,
                batch_size=100,
                scheduler=cluster.address,
                workers=2,
                **options,
            )

        def train_with_slow(node, **options):
            psrpc.commands.send("slow", b"0.1", to=node, scheduler=cluster.address)
            try:
                return train(**options)
            finally:
                psrpc.commands.send("slow", b"0", to=node, scheduler=cluster.address)

        train()  # Loading kernels takes as long as the planted delays.
        yield train_with_slow


@pytest.mark.parametrize("consistency", [pytest.param("async", marks=pytest.mark.slow), "sync"])
def test_a_straggler(train_with_slow, consistency):
    result = train_with_slow("worker-1", consistency=consistency)
    assert (result.diagnosis.straggler, result.diagnosis.hot_server) == ("worker-1", None)
    assert "mostly computing" in str(result.diagnosis)
    others = result.workers["worker-0"]
    assert others["waiting_s"] > others["communicating_s"]


def test_a_hot_server(train_with_slow):
    found = train_with_slow("server-0").diagnosis
    assert (found.straggler, found.hot_server) == (None, "server-0")
    assert max(found.shares, key=found.shares.get) == "communicating"
