"""Servers on hosts of their own, whose tcp port a firewall drops at first, then admits, then drops again."""

import contextlib
import os
import secrets
import time
from collections import Counter

import numpy as np
import pytest

import psrpc
from psrpc.client.control import ask
from psrpc.runtime.parent import PARENT_VARIABLE
from psrpc.v1.scheduler_pb2 import GetStatusRequest
from tests.failure import network
from tests.security.certificates import Authority

TCP_PORT = 7401
PATIENCE_S = 90
KEYS, ONES = np.arange(5000), np.ones(5000)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("has_tls", [False, True])
def test_streams_use_tcp_only_while_the_firewall_lets_them(has_tls, tmp_path):
    authority = Authority(tmp_path)
    tls = authority.trusted | authority.issue("cluster.test")
    tls |= {"PSRPC_TLS_SERVER_NAME": "cluster.test", "PSRPC_TLS_MUTUAL": "1"}
    variables = os.environ | (tls if has_tls else {})
    network.run_isolated("tests.failure.test_firewall", "nft add table inet trial", variables)


class Pusher:
    def __init__(self, address, ps):
        self._address, self._table, self._pushes = address, ps.table("sums"), 0

    def step(self):
        """Returns how long it took."""
        started_s = time.monotonic()
        self._pushes += 1
        assert (self._table.push_pull(KEYS, ONES) == self._pushes).all()
        return time.monotonic() - started_s

    def until(self, **streams):
        """Step until the servers have just these streams. Returns the longest step."""
        deadline_s, longest_s = time.monotonic() + PATIENCE_S, self.step()
        while (found := self.streams()) != streams:
            assert time.monotonic() < deadline_s, found
            longest_s = max(longest_s, *(self.step() for _ in range(20)))
        return longest_s

    def streams(self):
        servers = ask(self._address, "GetStatus", GetStatusRequest(), 30).servers
        return sum((Counter(dict(server.lanes.streams)) for server in servers), Counter())


def main(stack):
    network.make_switch()
    os.environ.update({"PSRPC_TOKEN": secrets.token_hex(16), PARENT_VARIABLE: str(os.getpid())})
    scheduler, servers = network.Host(2, stack), [network.Host(10 + index, stack) for index in range(2)]
    address = f"{scheduler.address}:7400"

    @contextlib.contextmanager
    def firewall():
        with servers[0].dropping_port(TCP_PORT), servers[1].dropping_port(TCP_PORT):
            yield

    with firewall():
        scheduler.psrpc("scheduler", f"--listen={address}", "--servers=2", "--replicas=2")
        flags = [f"--scheduler={address}", "--listen=0.0.0.0:7400", f"--tcp-port={TCP_PORT}"]
        for host in servers:
            host.psrpc("server", f"--name={host.address}", *flags)
        with psrpc.connect(address, transport="grpc") as ps:  # Kernels are loaded before steps are timed.
            ps.table("first").push_pull(KEYS, ONES)
        pusher = Pusher(address, stack.enter_context(psrpc.connect(address)))
        pause_s = pusher.until(grpc=4)  # Each server has the client's stream and the other server's.
        deadline_s = time.monotonic() + PATIENCE_S
        while not all(host.port_packets_dropped() >= 8 for host in servers):
            assert time.monotonic() < deadline_s, "nobody tries the port"
            pause_s = max(pause_s, *(pusher.step() for _ in range(20)))
        print(f"dropped from the start: longest step {pause_s:.3f} s")
        assert pause_s < 1

    pause_s = pusher.until(tcp=4)
    print(f"admitted: longest step {pause_s:.3f} s")
    assert pause_s < 1

    with firewall():
        pause_s = pusher.until(grpc=4)
        print(f"dropped while in use: longest step {pause_s:.3f} s")
        assert pause_s < 8  # The client's lane and then the replica's. TCP alone would wait 15 s for each.

    pusher.until(tcp=4)


if __name__ == "__main__":
    with contextlib.ExitStack() as everything:
        main(everything)
