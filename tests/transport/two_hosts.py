"""Services that listen on 0.0.0.0 of one host, and a client on another. It runs under `run_isolated`."""

import contextlib
import http.client
import os
import tempfile

import psrpc
from psrpc.client.control import ask
from psrpc.v1.scheduler_pb2 import GetStatusRequest
from tests.failure.network import Host, make_switch, run

HEAD_V6 = "fd77::2"


def check(head, hosts, scheduler_host, reached_at, port):
    head.psrpc("scheduler", f"--listen=0.0.0.0:{port}")
    flags = f"--listen=0.0.0.0:{port + 1}", "--tcp-port=0", f"--metrics-port={port + 2}"
    head.psrpc("server", f"--scheduler={scheduler_host}:{port}", *flags, hosts_file=hosts.name)
    for lane in ("grpc", "tcp"):
        with psrpc.connect(f"{reached_at}:{port}", transport=lane) as ps:
            assert ps.table(lane).push_pull([1], [1]).item() == 1
    (server,) = ask(f"{reached_at}:{port}", "GetStatus", GetStatusRequest(), 30).servers
    assert server.address == f"{reached_at}:{port + 1}"
    with contextlib.closing(http.client.HTTPConnection(f"{reached_at}:{port + 2}", timeout=30)) as metrics:
        metrics.request("GET", "/metrics")
        assert b"psrpc_" in metrics.getresponse().read()


if __name__ == "__main__":
    os.environ["PSRPC_TOKEN"] = "token"
    make_switch()
    run("ip", "address", "add", "fd77::1/64", "dev", "switch", "nodad")
    with contextlib.ExitStack() as stack:
        head = Host(2, stack)
        head.run("ip", "address", "add", f"{HEAD_V6}/64", "dev", "eth0", "nodad")
        hosts = stack.enter_context(tempfile.NamedTemporaryFile("w"))
        print("127.0.0.1 localhost\n127.0.1.1 head", file=hosts, flush=True)  # As on Debian.
        check(head, hosts, "head", head.address, 7400)
        check(head, hosts, f"[{HEAD_V6}]", f"[{HEAD_V6}]", 7410)
