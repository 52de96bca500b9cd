"""A real follower behind a real cluster that trains."""

import numpy as np
import pytest

import psrpc
from psrpc.errors import InvalidArgumentError
from psrpc.scheduler.checkpoints import Checkpoints, CheckpointSettings
from psrpc.scheduler.state import State
from psrpc.spec import TableSpec
from psrpc.transport.security import Security
from tests.checkpoint.clusters import KEYS
from tests.checkpoint.gated import wait_until
from tests.protocol.rig import make_cluster


def test_a_follower_serves_automatic_increments_through_its_own_failures_and_a_rollback(tmp_path):
    saved, flags = tmp_path / "saved", ["--checkpoint-every=0.2", "--checkpoint-incremental"]
    with (
        psrpc.LocalCluster(1, checkpoint_dir=saved, scheduler_args=flags) as trainers,
        psrpc.LocalCluster(
            2, 2, state_dir=tmp_path / "state", scheduler_args=[f"--follow={saved}"]
        ) as serving,
        psrpc.connect(trainers.address) as ps,
        psrpc.connect(serving.address, read_only=True) as reader,
    ):
        table = ps.table("t", 2, optimizer=psrpc.optim.SGD(lr=1))

        def step(value):
            table.push(KEYS[::2], np.ones((len(KEYS) // 2, 2)))
            wait_until(lambda: (reader.open_table("t").pull(KEYS[::2]) == value).all())

        step(-1)
        ps.checkpoint("good", incremental=True)
        serving.servers["server-0"].kill()
        step(-2)
        serving.restart_scheduler()
        table.push(KEYS[1::2], np.ones((len(KEYS) // 2, 2)))
        step(-3)
        ps.restore("good", tables=["t"])
        step(-2)
        assert reader.open_table("t").size() == len(KEYS) // 2
        with pytest.raises(psrpc.PermissionDeniedError, match="follow"):
            reader.checkpoint("x")


@pytest.mark.slow
@pytest.mark.parametrize("follows", [False, True])
def test_only_a_server_whose_rows_are_not_copies_warns_that_it_stops_with_them(tmp_path, capfd, follows):
    with psrpc.LocalCluster(1, checkpoint_dir=tmp_path) as trainers, psrpc.connect(trainers.address) as ps:
        ps.table("t").push([1], [1])
        ps.checkpoint("a")
    flags = [f"--follow={tmp_path}" if follows else f"--restore={tmp_path}/a"]
    with psrpc.LocalCluster(1, scheduler_args=flags, server_args=["--log-level=warning"]) as cluster:
        with psrpc.connect(cluster.address, read_only=True) as reader:
            assert reader.open_table("t").pull([1]) == 1
        cluster.scheduler.kill()
        (server,) = cluster.servers.values()
        server.terminate()
        assert server.wait(60) == 0
    assert ("without handing over" in capfd.readouterr().err) != follows


@pytest.mark.parametrize(
    "other", [{"directory": "a"}, {"restore": "a"}, {"every_s": 1}, {"incremental": True}]
)
def test_a_follower_neither_saves_nor_restores(other):
    with pytest.raises(InvalidArgumentError, match="with --follow, leave out"):
        CheckpointSettings(follow="b", **other)


async def test_a_cluster_with_tables_does_not_turn_into_a_follower_or_back(tmp_path):
    cluster = make_cluster()
    cluster.open_table(TableSpec("t").to_proto())
    state = State(cluster, None, Security())
    with pytest.raises(InvalidArgumentError, match="leave out --follow"):
        Checkpoints(state, CheckpointSettings(follow=str(tmp_path)))
    cluster.view.following = str(tmp_path)
    with pytest.raises(InvalidArgumentError, match="give --follow"):
        Checkpoints(state, CheckpointSettings())
