"""What a client sees while servers die, freeze, join and leave. Each measurement runs as one job."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import psrpc
from psrpc.bench.drivers import Sparse, keys_of
from psrpc.bench.workloads import EMBEDDING, Load
from psrpc.chaos.faults import wait_until_healed
from psrpc.client.control import ask
from psrpc.v1.common_pb2 import MEMBER_STATE_LIVE
from psrpc.v1.scheduler_pb2 import GetStatusRequest

RECOVERY_TIMEOUT_S = 90
POLL_INTERVAL_S = 0.05
SLICE_S = 0.25
BURNERS_PER_CORE = 2
BURN = "import time\nend = time.monotonic() + {}\nwhile time.monotonic() < end: pass"


class Faults:
    """Each method returns once the cluster is whole again."""

    def __init__(self, cluster: psrpc.LocalCluster) -> None:
        self.cluster = cluster
        self.live = list(cluster.servers)

    def add(self) -> None:
        self.live.append(self.cluster.add_server())
        self._recover()

    def drain(self) -> None:
        self._signal_oldest(signal.SIGTERM).wait(RECOVERY_TIMEOUT_S)

    def kill(self) -> None:
        self._signal_oldest(signal.SIGKILL)

    def freeze(self) -> None:
        self._signal_oldest(signal.SIGSTOP).kill()

    def _signal_oldest(self, number: int) -> subprocess.Popen[bytes]:
        server = self.cluster.servers[self.live.pop(0)]
        server.send_signal(number)
        self._recover()
        return server

    def _recover(self) -> None:
        wait_until_healed(self.cluster.address, set(self.live))


def _longest_step_s(driver: Sparse, event: Callable[[], None]) -> float:
    """Keep stepping until `event` has ended, and a little longer."""
    with ThreadPoolExecutor(1) as pool:
        happening, longest_ms = pool.submit(event), 0.0
        while not happening.done():
            longest_ms = max(longest_ms, driver.run(SLICE_S).longest_ms)
        happening.result()
    return float(max(longest_ms, driver.run(SLICE_S).longest_ms)) / 1000


def _check_every_row(driver: Sparse) -> None:
    rows = np.arange(driver.load.workload.rows)
    driver.load.verify(rows, driver.table.pull(keys_of(rows)), [range(driver.steps)])


def _live_members(cluster: psrpc.LocalCluster) -> set[int]:
    """Those that hold shards. One that was given up and came back holds none for a while."""
    view = ask(cluster.address, "GetStatus", GetStatusRequest(skip_rows=True), RECOVERY_TIMEOUT_S).view
    live = {member.id for member in view.servers if member.state == MEMBER_STATE_LIVE}
    return live & {member for chain in view.chains for member in chain.servers}


def pauses(transport: str, rounds: int, shrink: int) -> dict[str, list[float]]:
    """Return the longest step in seconds around each kind of event. A new server replaces each one lost."""
    with (
        psrpc.LocalCluster(servers=3, replicas=2) as cluster,
        psrpc.connect(cluster.address, transport=transport) as ps,
    ):
        driver, faults = Sparse(ps, "faults", Load(EMBEDDING.shrunk(shrink))), Faults(cluster)
        driver.fill()
        driver.measure(SLICE_S)
        longest_s: dict[str, list[float]] = {}
        for event in ["kill", "add", "freeze", "add", "drain", "add"] * rounds:
            longest_s.setdefault(event, []).append(_longest_step_s(driver, getattr(faults, event)))
            driver.check()
        _check_every_row(driver)
        return longest_s


def saturation(transport: str, seconds: float, shrink: int) -> dict[str, float]:
    """Count the servers declared dead while every core is oversubscribed. A dead client would raise."""
    with (
        psrpc.LocalCluster(servers=3, replicas=2) as cluster,
        psrpc.connect(cluster.address, transport=transport) as ps,
    ):
        driver = Sparse(ps, "saturation", Load(EMBEDDING.shrunk(shrink)))
        driver.fill()
        members = _live_members(cluster)
        missing: set[int] = set()

        def burn() -> None:
            count = BURNERS_PER_CORE * (os.cpu_count() or 1)
            burners = [subprocess.Popen([sys.executable, "-c", BURN.format(seconds)]) for _ in range(count)]
            while any(burner.poll() is None for burner in burners):
                time.sleep(POLL_INTERVAL_S)
                missing.update(members - _live_members(cluster))

        _longest_step_s(driver, burn)
        _check_every_row(driver)
        return {"declared_dead": len(missing), "seconds": seconds}
