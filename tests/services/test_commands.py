import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import psrpc

PLUGIN = """
import sys, threading
import numpy as np
import psrpc

@psrpc.commands.handler("who")
def who(node, body):
    return body + node.role.encode()

@psrpc.commands.handler("relay")
def relay(node, body):
    return b",".join(psrpc.commands.send("who", to="all", scheduler=node.scheduler).values())

@psrpc.commands.handler("misbehave")
def misbehave(node, body):
    return {b"raise": lambda: 1 / 0, b"exit": sys.exit, b"text": lambda: "x", b"hang": threading.Event().wait}[body]()

@psrpc.codecs.register("first")
class First(psrpc.codecs.Codec):
    def encode(self, rows):
        return rows[:, :1]

    def decode(self, data, dim):
        if (data < 0).any():
            raise ValueError("negative")
        return np.repeat(data, dim, axis=1)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    path = tmp_path_factory.mktemp("plugin") / "commands_plugin.py"
    path.write_text(PLUGIN)
    flags = {f"{role}_args": ["--plugin", str(path)] for role in ("scheduler", "server", "worker")}
    with psrpc.LocalCluster(servers=2, workers=1, **flags) as cluster:
        yield cluster


@pytest.fixture
def send(cluster):
    return partial(psrpc.commands.send, scheduler=cluster.address)


def test_a_command_reaches_a_node_or_a_group(send):
    assert send("who", b"a ", to="servers") == {"server-0": b"a server", "server-1": b"a server"}
    assert send("who", to="workers") == send("who", to="worker-0") == {"worker-0": b"worker"}
    for node in ("scheduler", "server-1", "worker-0"):
        assert send("relay", to=node) == {node: b"scheduler,server,server,worker"}


@pytest.mark.parametrize(
    ("body", "cause"), [(b"raise", "ZeroDivisionError"), (b"exit", "SystemExit"), (b"text", "must return")]
)
def test_a_failure_reaches_the_caller_and_the_nodes_live(send, body, cause):
    with pytest.raises(psrpc.Error, match=f"on scheduler: .*{cause}.*3 more"):
        send("misbehave", body, to="all")
    assert len(send("who", to="all")) == 4


def test_a_handler_that_hangs_is_named(send):
    with pytest.raises(psrpc.DeadlineError, match="server server-0"):
        send("misbehave", b"hang", to="server-0", timeout_s=0.2)
    assert send("who", to="server-0")


@pytest.mark.parametrize(
    ("command", "body", "to", "cause"),
    [
        ("nope", b"", "servers", "--plugin"),
        ("who", b"", "nobody", "no live node"),
        ("who", "text", "all", "encode"),
    ],
)
def test_bad_commands(send, command, body, to, cause):
    with pytest.raises(psrpc.InvalidArgumentError, match=cause):
        send(command, body, to=to)


def test_a_users_codec(ps, name):
    with pytest.raises(psrpc.InvalidArgumentError, match="no codec 'first' here"):
        ps.table(name, 3, codec="first")
    exec(PLUGIN, {"__name__": "commands_plugin"})
    table = ps.table(name, 3, codec="first")
    with pytest.raises(psrpc.InvalidArgumentError, match="negative"):
        table.push([1], [[-1, 0, 0]])
    np.testing.assert_array_equal(table.push_pull([1], [[5, 6, 7]]), [[5, 5, 5]])


@pytest.mark.slow
def test_the_example_converges():
    example = Path(__file__).parents[2] / "examples" / "scheduler_sgd.py"
    output = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True).stdout
    assert output.startswith("2 workers")
    assert float(output.split()[-1]) < 1e-4
