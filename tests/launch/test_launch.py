import json
import logging
import signal
import subprocess
import sys

import psutil
import pytest
from click.testing import CliRunner

import psrpc
from psrpc.cli.launch import command
from psrpc.launch.agent import MARK
from psrpc.launch.environment import Environments
from psrpc.launch.output import MAX_LINE_BYTES, Output
from psrpc.observe import logs
from psrpc.transport.addresses import reserve_port
from tests.launch.programs import LINGERING, SUMMING, command_lines_with, finish, has_ended, marked, survivors


def test_copies_share_a_cluster_and_leave_a_checkpoint_and_a_trace(launch, tmp_path, name):
    source = SUMMING + "import sys; print(sys.argv[1:], end='', file=sys.stderr)"
    flags = "--servers=1", "--workers=2", "--checkpoint-dir=saved", "--trace=trace.json"
    outer = {"RANK": "7", "WORLD_SIZE": "9", "DMLC_ROLE": "server"}
    lines, errors = finish(launch(source, *flags, arguments=["--workers", "a b;$c"], env=outer))
    assert lines == [f"[worker-{rank}] rank {rank} of 2 sees True" for rank in range(2)]
    assert sorted(errors.splitlines()) == [f"[worker-{rank}] ['--workers', 'a b;$c']" for rank in range(2)]
    assert not marked(name)
    (saved,) = (tmp_path / "saved").glob("*/manifest.json")
    assert psrpc.read_checkpoint(saved.parent)["sums"].values.flatten().tolist() == [11] * 100
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len({event["pid"] for event in events if event["name"] == "push"}) == 2


def test_a_failure_stops_the_others_is_passed_on_and_saves_nothing(launch, name, tmp_path):
    source = """
        import os, signal, sys
        if os.environ["PSRPC_RANK"] == "1":
            import psrpc
            psrpc.connect().table("spoiled")
            print("x\\n" * 50_000 + "last words")
            sys.exit(7)
        signal.pause()
    """
    lines, errors = finish(launch(source, "--servers=1", "--workers=2", "--checkpoint-dir=saved"), 7)
    assert lines == ["[worker-1] last words", *["[worker-1] x"] * 50_000]
    assert errors.splitlines() == [
        "[launch] the job did not finish, so no last checkpoint is saved",
        "Error: worker-1 exited with status 7",
    ]
    assert not list((tmp_path / "saved").iterdir())
    assert not marked(name)


def test_the_token_is_enforced_and_unseen_and_nothing_outlives_kill_9(launch, name):
    holder, port = reserve_port("127.0.0.2")
    with holder:
        job = launch(LINGERING, "--servers=1", "--address=127.0.0.2", f"--port={port}")
        *_, token, address = job.stdout.readline().split()
    assert address == f"127.0.0.2:{port}"
    with pytest.raises(psrpc.PermissionDeniedError):
        psrpc.connect(address)
    psrpc.connect(address, token=token).close()
    assert not command_lines_with(token)
    assert len(marked(name)) == 5  # The launcher, two services, the worker and its child.
    (agent,) = psutil.Process(job.pid).children()
    job.kill()
    assert not survivors(name)
    assert has_ended(agent)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_workers_while_the_cluster_still_serves(launch, name, number):
    source = f"""
        import signal, time, psrpc
        table = psrpc.connect().table("t")
        signal.signal({number:d}, lambda *_: print(table.push_pull([1], [5]).item()))
        print("ready")
        time.sleep(600)
    """
    job = launch(source, "--servers=1")
    assert job.stdout.readline() == "[worker-0] ready\n"
    job.send_signal(number)
    assert finish(job, 128 + number) == (["[worker-0] 5.0"], f"Error: stopped by {number.name}\n")
    assert not marked(name)


@pytest.mark.slow
@pytest.mark.parametrize(("is_stopped", "can_save"), [(True, True), (True, False), (False, False)])
def test_a_stop_saves_and_a_last_save_that_fails_is_a_failure(launch, tmp_path, is_stopped, can_save):
    source = f"""
        import os, signal, psrpc
        psrpc.connect().table("t").push([1], [1])
        if not {can_save}:
            os.rmdir("saved")
            open("saved", "w").close()
        print("ready")
        if {is_stopped}:
            signal.pause()
    """
    job = launch(source, "--servers=1", "--checkpoint-dir=saved")
    assert job.stdout.readline() == "[worker-0] ready\n"
    if is_stopped:
        job.terminate()
    _, errors = finish(job, 128 + signal.SIGTERM if can_save else 1)
    assert len(list(tmp_path.glob("saved/*/manifest.json"))) == can_save
    assert errors.endswith("the last checkpoint was not saved\n") != can_save


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ties a process to its parent")
def test_a_command_has_default_signals_and_dies_with_its_agent():
    command = [sys.executable, "-m", "psrpc.launch.agent"]
    script = "grep SigIgn /proc/self/status; exec sleep 600"
    order = {"kind": "start", "name": "w", "command": ["sh", "-c", script], "env": {}, "cwd": "/"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as agent:
        print(json.dumps(order | {"is_service": False}), file=agent.stdin, flush=True)
        _, output = (json.loads(agent.stdout.readline()[len(MARK) :]) for _ in range(2))
        (worker,) = psutil.Process(agent.pid).children()
        agent.kill()
    assert not int(output["text"].split()[1], 16) & (1 << signal.SIGPIPE - 1 | 1 << signal.SIGXFSZ - 1)
    assert has_ended(worker)


@pytest.mark.slow
@pytest.mark.parametrize(("replicas", "status"), [(1, 137), (2, 0)])
def test_a_dead_server_ends_the_job_unless_it_had_a_replica(launch, name, replicas, status):
    source = f"""
        import signal, psutil, psrpc
        table = psrpc.connect().table("t")
        table.push(range(100), [1] * 100)
        next(p for p in psutil.Process().parent().children() if "--name=server-0" in p.cmdline()).kill()
        print(table.pull(range(100)).sum()) if {replicas} > 1 else signal.pause()
    """
    lines, errors = finish(launch(source, "--servers=2", f"--replicas={replicas}"), status)
    assert lines == ["[worker-0] 100.0"] * (replicas > 1)
    assert "server-0 was killed by signal 9" in errors
    assert not marked(name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        (["--", "./absent"], 127, "cannot start worker-0: ./absent: No such file"),
        (["--restore=absent", "--checkpoint-dir=.", "true"], 1, "[scheduler] Error"),
        (["--server-args=--max-memory lots", "true"], 2, "'lots' is not a size"),
    ],
)
def test_what_cannot_start_is_named(spawn, name, words, status, cause):
    _, errors = finish(spawn(sys.executable, "-m", "psrpc", "launch", "--servers=1", *words), status)
    assert cause in errors
    assert "Traceback" not in errors
    assert not marked(name)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "Missing argument"),
        (["--workers=0", "true"], "--workers"),
        (["--servers=1", "--replicas=2", "true"], "needs --servers 2"),
        (["--env=NOT_SET_ANYWHERE", "true"], "NAME=VALUE"),
        (["--ssh=ssh '", "true"], "quotation"),
        (["--hosts=absent", "--address=a", "true"], "in place of --address"),
        (["--hosts=absent", "true"], "cannot read the hosts file"),
    ],
)
def test_bad_flags_start_nothing(words, cause):
    result = CliRunner().invoke(command, words)
    assert result.exit_code
    assert cause in result.output + str(result.exception)


def test_settings_are_forwarded_and_ssh_gets_no_secret(monkeypatch, tmp_path):
    assert len({Environments.make([]).worker["PSRPC_TOKEN"] for _ in range(2)}) == 2
    (tmp_path / "token").write_text("mine\n")
    given = {
        "PSRPC_TOKEN_FILE": str(tmp_path / "token"),
        "PS_RESEND": "0",
        "PSRPC_NAME": "n",
        "A": "1",
        "B": "2",
    }
    for variable, value in given.items():
        monkeypatch.setenv(variable, value)
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    made = Environments.make(["A", "C=x=y"])
    assert made.worker == {
        "PSRPC_TOKEN": "mine",
        "PS_RESEND": "0",
        "A": "1",
        "C": "x=y",
        "PYTHONUNBUFFERED": "1",
    }
    assert not [variable for variable in made.agent if variable.startswith("PSRPC_")]


async def test_json_log_lines_stay_json(capfd):
    line = logs._Json().format(logging.makeLogRecord({"msg": "joined"}))
    await Output().add("a", 2, f'{line}\n{{"loss": 1}}\n'.encode())
    assert capfd.readouterr().err == f'{line}\n[a] {{"loss": 1}}\n'


async def test_lines_stay_whole_and_bounded(capfdbinary):
    output = Output()
    for source, data in [("a", b"o"), ("b", b"\xff\n"), ("a", b"ne\r"), ("a", b"\n1%\r2%"), ("b", b"end")]:
        await output.add(source, 1, data)
    await output.finish()
    await output.add("a", 2, bytes(MAX_LINE_BYTES))
    written = capfdbinary.readouterr()
    assert written.out == b"[b] \xff\n[a] one\r\n[a] 1%\r[a] 2%\n[b] end\n"
    assert len(written.err) == MAX_LINE_BYTES + len("[a] \n")
