"""Doing a fault to a local cluster, and waiting until it has healed."""

import signal
import subprocess
import time
from collections.abc import Callable

from psrpc.chaos.load import BrokenPromiseError, Load
from psrpc.chaos.plan import Fault
from psrpc.client.control import ask
from psrpc.launch.local import LocalCluster
from psrpc.v1 import scheduler_pb2 as pb

HEAL_S = 60.0
_POLL_S = 0.05


def inflict(fault: Fault, cluster: LocalCluster, load: Load) -> None:
    """Return once every shard has all its replicas again."""
    kind, name = fault.kind, fault.target
    running = {name for name, process in cluster.servers.items() if process.poll() is None}
    if kind == "scheduler":
        cluster.scheduler.kill()
        cluster.scheduler.wait()
        load.wait_for_steps()  # They must flow without it.
        cluster.restart_scheduler()
    elif kind == "join":
        running.add(cluster.add_server(name))
    elif kind == "freeze":
        cluster.servers[name].send_signal(signal.SIGSTOP)
        wait_until_healed(cluster.address, running - {name}, load.check)
        cluster.servers[name].send_signal(signal.SIGCONT)
    elif kind == "restart":
        cluster.servers[name].kill()
        cluster.servers[name].wait()
        cluster.add_server(name)
    else:
        _remove(kind, name, cluster)
        running.remove(name)
    wait_until_healed(cluster.address, running, load.check)


def wait_until_healed(
    address: str, servers: set[str], check: Callable[[], None] = lambda: None
) -> pb.GetStatusResponse:
    """Wait until the cluster is healthy with just these servers, or `check` raises."""
    deadline_s = time.monotonic() + HEAL_S
    while True:
        check()
        status: pb.GetStatusResponse = ask(address, "GetStatus", pb.GetStatusRequest(skip_rows=True), HEAL_S)
        live = {server.name for server in status.servers}
        if status.healthy and live == servers:
            return status
        if time.monotonic() > deadline_s:
            cause = "; ".join(status.problems) or f"its servers are {sorted(live)}, not {sorted(servers)}"
            raise BrokenPromiseError(f"the cluster did not heal within {HEAL_S:g} s: {cause}")
        time.sleep(_POLL_S)


def _remove(kind: str, name: str, cluster: LocalCluster) -> None:
    process = cluster.servers[name]
    if kind == "drain":
        ask(cluster.address, "Drain", pb.DrainRequest(name=name), HEAL_S)
    else:
        process.send_signal(signal.SIGKILL if kind == "kill" else signal.SIGTERM)
    try:
        if process.wait(HEAL_S) and kind != "kill":
            raise BrokenPromiseError(f"{name} exited with status {process.returncode}, not 0")
    except subprocess.TimeoutExpired:
        raise BrokenPromiseError(f"{name} did not exit within {HEAL_S:g} s") from None
