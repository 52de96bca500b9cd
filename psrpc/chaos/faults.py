"""Doing a fault to a local cluster, and waiting until it has healed."""

import signal
import subprocess
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from psrpc.chaos.checkpoints import Checkpoints
from psrpc.chaos.ledger import BrokenPromiseError
from psrpc.chaos.load import Load
from psrpc.chaos.plan import REMOVALS, Fault
from psrpc.client.control import ask
from psrpc.errors import UnavailableError
from psrpc.launch.local import LocalCluster
from psrpc.v1 import scheduler_pb2 as pb

HEAL_S = 60.0
_POLL_S = 0.05
_SIGNALS = {"freeze": signal.SIGSTOP, "stop": signal.SIGTERM}
_Work = Callable[[], object]


def inflict(fault: Fault, cluster: LocalCluster, load: Load, checkpoints: Checkpoints | None = None) -> None:
    """Return once every shard has all its replicas again."""
    parts, checkpoints = fault.parts or (fault,), checkpoints or Checkpoints(cluster.address, load)
    kinds = {part.kind for part in parts}
    running = {name for name, process in cluster.servers.items() if process.poll() is None}
    running |= {part.target for part in parts if part.kind == "join"}
    running -= {part.target for part in parts if part.kind in REMOVALS}
    if "restore" in kinds:
        checkpoints.prepare_restore()

    calls = []
    for part in parts:
        time.sleep(part.delay_s if fault.parts else 0)
        if work := _begin(part, cluster, checkpoints):
            calls.append((work, _in_background(work)))

    if "scheduler" in kinds:
        cluster.scheduler.wait()
        if kinds <= {"scheduler", "checkpoint"}:
            load.wait_for_steps()  # They must flow without it, unless a shard has to move or fail over.
        cluster.restart_scheduler()
    for name in [part.target for part in parts if part.kind == "restart"]:
        cluster.servers[name].wait()
        cluster.add_server(name)
    for work, call in calls:
        if "scheduler" in kinds and isinstance(call.exception(), UnavailableError):
            work()  # A save or a restore may fail with the scheduler, but must work once that is back.
        else:
            call.result()
    for part in parts:
        if part.kind in REMOVALS:
            _wait_for_exit(part, cluster)
    if frozen := {part.target for part in parts if part.kind == "freeze"}:
        wait_until_healed(cluster.address, running - frozen, load.check)
        for name in frozen:
            cluster.servers[name].send_signal(signal.SIGCONT)
    if "restore" in kinds:
        load.resume(checkpoints.rows)
    wait_until_healed(cluster.address, running, load.check)


def wait_until_healed(
    address: str, servers: set[str], check: Callable[[], None] = lambda: None
) -> pb.GetStatusResponse:
    """Wait until the cluster is healthy with just these servers, or `check` raises."""
    deadline_s = time.monotonic() + HEAL_S
    while True:
        check()
        try:
            status: pb.GetStatusResponse = ask(
                address, "GetStatus", pb.GetStatusRequest(skip_rows=True), HEAL_S
            )
        except UnavailableError as error:  # On a busy machine, a scheduler may still be starting.
            status = pb.GetStatusResponse(problems=[str(error)])
        live = {server.name for server in status.servers}
        if status.healthy and live == servers:
            return status
        if time.monotonic() > deadline_s:
            cause = "; ".join(status.problems) or f"its servers are {sorted(live)}, not {sorted(servers)}"
            raise BrokenPromiseError(f"the cluster did not heal within {HEAL_S:g} s: {cause}")
        time.sleep(_POLL_S)


def _begin(fault: Fault, cluster: LocalCluster, checkpoints: Checkpoints) -> _Work | None:
    """Do a fault, or return the call that does it."""
    match fault.kind:
        case "checkpoint":
            return checkpoints.save
        case "restore":
            return checkpoints.restore
        case "drain":
            return partial(ask, cluster.address, "Drain", pb.DrainRequest(name=fault.target), HEAL_S)
        case "join":
            cluster.add_server(fault.target)
        case "scheduler":
            cluster.scheduler.kill()
        case _:
            cluster.servers[fault.target].send_signal(_SIGNALS.get(fault.kind, signal.SIGKILL))
    return None


def _in_background(work: _Work) -> Future[object]:
    """On a daemon thread, unlike a pool's, so that Ctrl-C does not wait for it."""
    future: Future[object] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _wait_for_exit(fault: Fault, cluster: LocalCluster) -> None:
    kind, name, process = fault.kind, fault.target, cluster.servers[fault.target]
    try:
        if process.wait(HEAL_S) and kind != "kill":
            raise BrokenPromiseError(f"{name} exited with status {process.returncode}, not 0")
    except subprocess.TimeoutExpired:
        raise BrokenPromiseError(f"{name} did not exit within {HEAL_S:g} s") from None
