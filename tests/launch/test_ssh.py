"""`psrpc launch --hosts`, against an sshd that the test runs on loopback. Its two addresses stand for two hosts."""

import getpass
import json
import os
import shlex
import shutil
import subprocess

import psutil
import pytest

from psrpc.transport.addresses import reserve_port
from tests.launch.programs import LINGERING, SUMMING, command_lines_with, finish, marked, survivors

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (SSHD and shutil.which("ssh")), reason="needs ssh and sshd (openssh-server)"),
]


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ssh")
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    if not os.geteuid() and not os.path.isdir("/run/sshd"):
        pytest.skip("as root, sshd needs the folder /run/sshd")
    holder, port = reserve_port("127.0.0.1")
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nListenAddress 127.0.0.2:{port}\nHostKey {folder}/host\n"
        f"AuthorizedKeysFile {folder}/user.pub\nAuthenticationMethods publickey\nStrictModes no\nPidFile none\n"
        # As a talkative login script would.
        'ForceCommand printf welcome; eval "$SSH_ORIGINAL_COMMAND"\n'
    )
    (folder / "known").write_text("* " + (folder / "host.pub").read_text())
    (folder / "ssh_config").write_text(
        f"IdentityFile {folder}/user\nIdentitiesOnly yes\nIdentityAgent none\nUserKnownHostsFile {folder}/known\n"
    )
    (folder / "hosts").write_text(f"127.0.0.1:{port} slots=2\n{getpass.getuser()}@127.0.0.2:{port}\n")
    command = [SSHD, "-D", "-e", "-f", folder / "sshd_config"]
    with holder, subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as sshd:
        try:
            for _ in range(2):
                assert "listening" in sshd.stderr.readline()
            yield [f"--hosts={folder}/hosts", f"--ssh=ssh -F {shlex.quote(str(folder))}/ssh_config"]
        finally:
            sshd.kill()


def test_a_job_runs_across_hosts(launch, flags, tmp_path, name):
    source = SUMMING + (
        "import sys; given = os.environ\n"
        "print('at', given['SSH_CONNECTION'].split()[2], given['PSRPC_LOCAL_RANK'], given['NOTE'], *sys.argv[1:])"
    )
    more = "--servers=2", "--replicas=2", "--workers=3", "--env=NOTE=$(a) 'b", "--trace=trace.json"
    lines, errors = finish(launch(source, *flags, *more, arguments=["; c"]))
    assert not errors
    assert lines[::2] == [
        f"[worker-{rank}] at 127.0.0.{host} {local} $(a) 'b ; c"
        for rank, (host, local) in enumerate([(1, 0), (1, 1), (2, 0)])
    ]
    assert lines[1::2] == [f"[worker-{rank}] rank {rank} of 3 sees True" for rank in range(3)]
    assert not marked(name)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len({event["pid"] for event in events if event["name"] == "push"}) == 3


def test_pytorch_s_ranks_meet_across_hosts(launch, flags):
    source = """
    import os, torch
    torch.distributed.init_process_group("gloo")
    torch.distributed.all_reduce(total := torch.ones(1))
    print(total.item(), *map(os.environ.get, ["LOCAL_RANK", "LOCAL_WORLD_SIZE"]))
    torch.distributed.destroy_process_group()
    """
    lines, _ = finish(launch(source, *flags, "--servers=1", "--workers=3"))
    assert [line for line in lines if "Gloo" not in line] == [
        "[worker-0] 3.0 0 2",
        "[worker-1] 3.0 1 2",
        "[worker-2] 3.0 0 1",
    ]


def test_a_remote_failure_is_passed_on(launch, flags, name):
    source = "import os, signal; exit(9) if os.environ['PSRPC_RANK'] == '2' else signal.pause()"
    _, errors = finish(launch(source, *flags, "--servers=1", "--workers=3"), 9)
    assert errors == "Error: worker-2 exited with status 9\n"
    assert not marked(name)


@pytest.mark.parametrize("victim", ["launcher", "ssh"])
def test_nothing_outlives_kill_9_and_no_command_line_has_the_token(launch, flags, name, victim):
    job = launch(LINGERING, *flags, "--servers=2")
    token = job.stdout.readline().split()[2]
    assert not command_lines_with(token)
    if victim == "launcher":
        job.kill()
    else:
        next(child for child in psutil.Process(job.pid).children() if "@" in " ".join(child.cmdline())).kill()
        assert "server-1 was lost with the connection to" in finish(job, 255)[1]
    assert not survivors(name)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--python=/absent/python", "/absent/python has psrpc"),
        ("--ssh=/absent/ssh", "cannot run /absent/ssh"),
        ("--ssh=ssh -F /dev/null -o UserKnownHostsFile=/dev/null", "Host key verification failed"),
    ],
)
def test_a_host_that_cannot_be_used_is_explained(launch, flags, flag, cause):
    _, errors = finish(launch("", *flags, flag), 1)
    assert cause in errors
    assert "Traceback" not in errors
