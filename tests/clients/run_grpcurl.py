"""The grpcurl calls in docs/protocol.md, as printed. `make test-clients` runs this file."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import psrpc

pytestmark = pytest.mark.skipif(
    not shutil.which("grpcurl"), reason="needs grpcurl, from conda-forge or Homebrew"
)
PAGE = (Path(__file__).parents[2] / "docs/protocol.md").read_text()
FIRST_CALL, COMMAND = re.findall(r"```sh\n(grpcurl.*?)```", PAGE, re.DOTALL)
PLUGIN = """
import psrpc

@psrpc.commands.handler("greet")
def greet(node, body):
    return body + b" from " + node.name.encode()

@psrpc.commands.handler("fail")
def fail(node, body):
    raise ValueError("on purpose")
"""


def last_answer(script, cluster):
    status = [sys.executable, "-m", "psrpc", "status", "--scheduler", cluster.address, "--json"]
    server = json.loads(subprocess.check_output(status))["servers"][0]["address"]
    env = os.environ | {"SCHEDULER": cluster.address, "SERVER": server}
    printed = "\n" + subprocess.check_output(["sh", "-ec", script], env=env, text=True)
    return json.loads(printed[printed.rindex("\n{\n") :])


@pytest.mark.parametrize("has_token", [False, True])
def test_the_first_call_prints_what_the_page_shows(monkeypatch, has_token):
    script = FIRST_CALL
    if has_token:
        monkeypatch.setenv("PSRPC_TOKEN", "a-token-for-this-test-only")
        script = script.replace("-plaintext", "-plaintext " + re.search(r"`(-expand-headers.*?)`", PAGE)[1])
    with psrpc.LocalCluster(servers=2) as cluster:
        assert last_answer(script, cluster) == json.loads(re.search(r"```json\n(.*)\n```", PAGE)[1])


def test_a_command_is_answered_by_each_server_with_the_codes_shown(tmp_path):
    (plugin := tmp_path / "greeting.py").write_text(PLUGIN)
    with psrpc.LocalCluster(servers=2, server_args=["--plugin", str(plugin)]) as cluster:
        replies = last_answer(COMMAND, cluster)["replies"]
        assert {reply["node"]: base64.b64decode(reply["body"]).decode() for reply in replies} == {
            name: f"hello from {name}" for name in cluster.servers
        }
        for name, meaning in [("fail", "The handler raised"), ("absent", "The node has no such handler")]:
            code = int(re.search(rf"\| (\d+), `\w+` \| {meaning}", PAGE)[1])
            replies = last_answer(COMMAND.replace("greet", name), cluster)["replies"]
            assert [reply["code"] for reply in replies] == [code, code]
