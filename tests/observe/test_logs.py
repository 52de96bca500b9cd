import json
import logging
import os
import subprocess
import sys

import pytest

from psrpc.errors import InvalidArgumentError
from psrpc.observe import logs

SCRIPT = """
import psrpc
with psrpc.connect() as ps:
    table = ps.table("t", consistency="sync")
    table.push([1], [1.0])
    table.pull([1])
    ps.barrier()
"""


@pytest.fixture
def fresh(monkeypatch):
    logger = logging.getLogger("psrpc")
    level = logger.level
    monkeypatch.setattr(logger, "handlers", [])
    others = [handler for handler in logging.root.handlers if handler is not logs._handler]
    monkeypatch.setattr(logging.root, "handlers", others)  # A command may have run in this process.
    monkeypatch.setattr(logs, "_who", dict.fromkeys(logs._who))
    yield logger
    logger.setLevel(level)


def test_every_process_of_a_launch_logs_its_messages_as_json():
    command = [sys.executable, "-m", "psrpc", "launch", "--servers=1", "--workers=1", "--log-format=json"]
    done = subprocess.run(
        [*command, "--", sys.executable, "-c", SCRIPT],
        env=os.environ | {"PS_VERBOSE": "2"},
        capture_output=True,
        text=True,
        check=True,
    )
    entries = [json.loads(line[line.index("{") :]) for line in done.stderr.splitlines() if '{"time"' in line]

    def has(role, rank, level, words):
        return any(
            (e["role"], e["rank"], e["level"]) == (role, rank, level) and words in e["message"]
            for e in entries
        )

    assert has("scheduler", None, "INFO", "opened") and has("scheduler", None, "DEBUG", "received Barrier")
    assert has("server", None, "INFO", "lane") and has("server", None, "DEBUG", "received batch")
    assert has("worker", 0, "INFO", "opened session") and has("worker", 0, "DEBUG", "received ack")


def test_level_1_has_connections_and_no_messages(cluster, run_psrpc):
    done = run_psrpc("status", "--scheduler", cluster.address, "--json", env={"PS_VERBOSE": "1"})
    assert "servers" in json.loads(done.stdout)
    assert f"INFO [status] connecting to {cluster.address}" in done.stderr and "DEBUG" not in done.stderr


def test_a_program_that_asks_for_nothing_keeps_its_logging(fresh):
    logs.configure()
    assert not fresh.handlers


def test_a_programs_own_handlers_get_each_line_once_with_the_rank(fresh, monkeypatch, caplog, capsys):
    monkeypatch.setenv("PS_VERBOSE", "1")
    logs.configure()
    logs.configure()
    logs.set_rank(3)
    fresh.getChild("x").info("%s", "50% done")
    assert caplog.messages == ["[worker rank 3] 50% done"] and not capsys.readouterr().err


def test_a_name_cannot_forge_a_line(fresh, monkeypatch, capsys):
    monkeypatch.setenv("PSRPC_LOG_LEVEL", "warning")
    monkeypatch.setattr(logging.root, "handlers", [])
    logs.configure()
    fresh.warning("%s left", "a\nb\x1b[2J")
    assert capsys.readouterr().err.endswith(" WARNING [client] a\\nb\\x1b[2J left\n")


@pytest.mark.parametrize("variable", ["PS_VERBOSE", "PSRPC_LOG_LEVEL", "PSRPC_LOG_FORMAT"])
def test_a_bad_setting_is_named(variable, monkeypatch):
    monkeypatch.setenv(variable, "loud")
    with pytest.raises(InvalidArgumentError, match=variable):
        logs.configure()
