"""Where a service listens, and what it tells others. No packet leaves loopback."""

import socket
from types import SimpleNamespace

import psutil
import pytest

import psrpc
from psrpc.transport import addresses
from psrpc.transport.grpc.serving import Listener, check_address
from psrpc.transport.security import Security
from tests.failure.network import run_isolated


@pytest.fixture
def head(monkeypatch):
    """A machine whose own name is a loopback address, as on Debian. Call it with its interfaces."""
    resolve = socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, *a, **k: resolve("127.0.1.1" if host == "head" else host, *a, **k)
    )

    def give(default=None, **hosts):
        def entry(host):
            return SimpleNamespace(family=socket.AF_INET6 if ":" in host else socket.AF_INET, address=host)

        hosts["lo"] = "127.0.0.1 ::1"
        monkeypatch.setattr(
            psutil, "net_if_addrs", lambda: {n: [*map(entry, hosts[n].split())] for n in hosts}
        )
        monkeypatch.setattr(
            psutil, "net_if_stats", lambda: {n: SimpleNamespace(isup=n != "down") for n in hosts}
        )
        monkeypatch.setattr(addresses, "_default_interfaces", lambda: [default])

    return give


async def advertised(scheduler, host="0.0.0.0"):
    return await Listener(host, 9, "", None).advertised(None, scheduler)


@pytest.mark.parametrize(
    ("interfaces", "address"),
    [
        ({}, "127.0.0.1:9"),
        ({"eth0": "192.0.2.1 2001:db8::1", "down": "192.0.2.2"}, "192.0.2.1:9"),
        ({"eth0": "fe80::1%eth0 2001:db8::1"}, "[2001:db8::1]:9"),
        ({"docker0": "192.0.2.1", "eth0": "192.0.2.2", "default": "eth0"}, "192.0.2.2:9"),
    ],
)
@pytest.mark.parametrize("host", ["0.0.0.0", "0", "::0"])
async def test_a_server_beside_its_scheduler_advertises_what_others_can_reach(
    head, interfaces, address, host
):
    head(**interfaces)
    assert await advertised("head:7400", host) == address


async def test_it_asks_when_it_cannot_tell(head):
    head(eth0="192.0.2.1", ib0="192.0.2.2")
    with pytest.raises(psrpc.InvalidArgumentError, match=r"--advertise .* 192.0.2.1 or 192.0.2.2"):
        await advertised("head:7400")


async def test_loopback_that_was_asked_for_is_kept_with_a_warning(head, caplog):
    head(eth0="192.0.2.1")
    assert await advertised("localhost:9") == "127.0.0.1:9"  # The scheduler itself.
    assert not caplog.text
    assert await advertised("localhost:7400") == "127.0.0.1:9"
    assert "--advertise" in caplog.text


def test_listening_on_a_name_that_is_loopback_gives_a_warning(head, caplog):
    check_address("localhost", 0, Security.from_environment("token"), "--listen")
    assert not caplog.text
    check_address("head", 0, Security.from_environment("token"), "--listen")
    assert "give 0.0.0.0 to --listen" in caplog.text


@pytest.mark.slow
def test_on_a_real_network():
    run_isolated("tests.transport.two_hosts", "ip address add fd77::1/64 dev lo && unshare --mount true")
