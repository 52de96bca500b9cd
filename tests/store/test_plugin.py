"""A user's optimizer, through real processes."""

import runpy

import numpy as np
import pytest

import psrpc

SOURCE = """
import psrpc

@psrpc.optim.custom(state={"steps": 1})
def ramp(row, grad, steps, lr):
    steps[0] += 1
    row[int(grad[0])] += lr * steps[0]
"""


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    monkeypatch.setattr(psrpc.optim, "_DEFINITIONS", {})
    (tmp_path / "ramps.py").write_text(SOURCE)
    return tmp_path / "ramps.py"


def test_servers_without_the_plugin_say_so_and_make_no_table(ps, name, plugin):
    ramp = runpy.run_path(str(plugin))["ramp"]
    with pytest.raises(psrpc.InvalidArgumentError, match=r"'ramp' is not loaded.*--plugin"):
        ps.table(name, dim=2, optimizer=ramp(1))
    assert ps.table(name, dim=3).pull([1]).shape == (1, 3)


@pytest.mark.slow
def test_its_state_survives_a_failover_and_a_checkpoint(plugin, tmp_path):
    ramp, keys = runpy.run_path(str(plugin))["ramp"], np.arange(50)
    options = {"checkpoint_dir": tmp_path / "saved", "server_args": ["--plugin", str(plugin)]}
    with psrpc.LocalCluster(2, 2, **options) as cluster, psrpc.connect(cluster.address) as ps:
        table, grads = ps.table("t", dim=2, optimizer=ramp(1)), np.zeros((50, 2))
        table.push(keys, grads)
        with pytest.raises(psrpc.Error, match="ramp of table 't' raised IndexError"):
            table.push(keys[:1], [[2, 0]])
        next(iter(cluster.servers.values())).kill()
        table.push(keys, grads)
        assert table.pull(keys).tolist() == [[3, 0]] * 50
        path = ps.checkpoint("one")
    psrpc.optim._DEFINITIONS.clear()
    assert psrpc.read_checkpoint(path)["t"].values.tolist() == [[3, 0]] * 50
