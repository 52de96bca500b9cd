"""What a client sees while servers die, freeze, join and leave. Each measurement runs as one job."""

import json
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

RECOVERY_TIMEOUT_S = 90
POLL_INTERVAL_S = 0.5
SLICE_S = 0.25
BURNERS_PER_CORE = 2
BURN = "import time\nend = time.monotonic() + {}\nwhile time.monotonic() < end: pass"


def _command(cluster: psrpc.LocalCluster, *words: str) -> str:
    command = [sys.executable, "-m", "psrpc", *words, "--scheduler", cluster.address]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=RECOVERY_TIMEOUT_S).stdout


def _status(cluster: psrpc.LocalCluster) -> tuple[bool, set[str]]:
    status = json.loads(_command(cluster, "status", "--json"))
    return status["healthy"], {server["name"] for server in status["servers"]}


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
        deadline = time.monotonic() + RECOVERY_TIMEOUT_S
        while (status := _status(self.cluster)) != (True, set(self.live)):
            if time.monotonic() > deadline:
                raise TimeoutError(f"wanted a healthy cluster of {self.live}; its status is {status}")
            time.sleep(POLL_INTERVAL_S)


def _longest_step_s(driver: Sparse, event: Callable[[], None]) -> float:
    """Keep stepping until `event` has ended, and a little longer."""
    with ThreadPoolExecutor(1) as pool:
        happening, longest_ms = pool.submit(event), 0.0
        while not happening.done():
            longest_ms = max(longest_ms, driver.run(SLICE_S).longest_ms)
        happening.result()
    return max(longest_ms, driver.run(SLICE_S).longest_ms) / 1000


def _check_every_row(driver: Sparse) -> None:
    rows = np.arange(driver.load.workload.rows)
    driver.load.verify(rows, driver.table.pull(keys_of(rows)), [range(driver.steps)])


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
        names, missing = set(cluster.servers), set()

        def burn() -> None:
            count = BURNERS_PER_CORE * os.cpu_count()
            burners = [subprocess.Popen([sys.executable, "-c", BURN.format(seconds)]) for _ in range(count)]
            while any(burner.poll() is None for burner in burners):
                missing.update(names - _status(cluster)[1])

        _longest_step_s(driver, burn)
        missing.update(names - _status(cluster)[1])
        _check_every_row(driver)
        return {"declared_dead": len(missing), "seconds": seconds}
