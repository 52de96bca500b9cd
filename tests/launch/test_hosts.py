import shlex

import pytest

import psrpc
from psrpc.launch.hosts import Host, local_ranks, place_servers, place_workers, read_hosts
from psrpc.launch.link import agent_command


def read(tmp_path, text):
    (tmp_path / "hosts").write_text(text)
    return read_hosts(tmp_path / "hosts")


def test_a_hosts_file(tmp_path):
    hosts = read(tmp_path, "\ufeff# Rack 1\r\na slots=2\r\n\nme@b.c:2222 address=10.0.0.2 # Fast\n[::1]:22")
    assert hosts == [Host("a"), Host("me@b.c", 2222, address="10.0.0.2"), Host("::1", 22)]
    assert [host.slots for host in hosts] == [2, 1, 1]


@pytest.mark.parametrize(
    "line", ["-v", "me@-v", "a;b", "a:0", "a:70000", "a slots=0", "a b", "a address=", "\0"]
)
def test_a_bad_line_is_named(tmp_path, line):
    with pytest.raises(psrpc.InvalidArgumentError, match="line 2"):
        read(tmp_path, f"good\n{line}\n")


def test_a_file_needs_a_host(tmp_path):
    with pytest.raises(psrpc.InvalidArgumentError, match="no host"):
        read(tmp_path, "# None\n")


def test_servers_are_spread_and_workers_fill_slots():
    a, b = Host("a", slots=2), Host("b")
    assert place_servers([a, a, b], 3) == [a, b, a]
    assert place_workers([a, b], 5) == [a, a, b, a, a]


def test_two_lines_for_one_machine_share_its_local_ranks(tmp_path):
    placed = place_workers(read(tmp_path, "a slots=2\nb\na"), 4)
    assert local_ranks(placed) == [(0, 3), (1, 3), (0, 1), (2, 3)]


def test_the_remote_shell_takes_the_path_as_one_word():
    *ssh, remote = agent_command(Host("me@a", 2222), ["ssh", "-i", "key"], "/my env/$python")
    assert ssh[:3] + ssh[-3:] == ["ssh", "-i", "key", "-p", "2222", "me@a"]
    assert remote.startswith("exec " + shlex.quote("/my env/$python") + " ")
