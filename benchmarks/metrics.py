"""What metrics cost, scrapes included.

Two processes are never equally fast, so one server is switched back and forth. It loads this file as a plugin
that can remove its counters, which are otherwise kept with or without a metrics port.
"""

import socket
import time
import urllib.request
from concurrent.futures import Future, ThreadPoolExecutor
from statistics import fmean

import psrpc
from psrpc import commands
from psrpc.bench.drivers import temporary_driver
from psrpc.bench.workloads import EMBEDDING, TINY, Driver, Load
from psrpc.observe import metrics
from psrpc.server.meter import Meter

TURN_S = 0.05
"""Turns must be short for a few percent to show above a machine's drift."""
TURNS_PER_SCRAPE = 100
"""Every 5 s, and at least once a round."""
_COUNTERS = {name: getattr(Meter, name) for name in ("count", "served")}


@commands.handler("metrics")
def _switch(_: commands.Node, state: bytes) -> None:
    for name, method in _COUNTERS.items():
        setattr(Meter, name, method if state == b"on" else lambda *_: None)


def _scrape(port: int) -> None:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=10) as response:
        assert b"psrpc_keys_total" in response.read()


def _compare(driver: Driver, scheduler: str, port: int, seconds: float) -> dict[str, float]:
    rates: dict[str, list[float]] = {"off": [], "on": []}
    scrapes: list[Future[None]] = []
    end_s = time.monotonic() + seconds
    with ThreadPoolExecutor(1) as scraper:
        while time.monotonic() < end_s or not rates["on"]:
            for state in ("off", "on", "on", "off"):
                commands.send("metrics", state.encode(), to="servers", scheduler=scheduler)
                metrics.is_on = state == "on"  # The client times its calls, as a worker with a port does.
                driver.run(TURN_S / 10)
                if state == "on" and len(rates["on"]) % TURNS_PER_SCRAPE == 0:
                    scrapes.append(scraper.submit(_scrape, port))
                rates[state].append(driver.run(TURN_S).steps_per_s)
    for scrape in scrapes:
        scrape.result()
    driver.check()
    # Means, since a median would leave out the turns with a scrape.
    return {state: fmean(turns) for state, turns in rates.items()}


def measure(transport: str, rounds: int, seconds: float, shrink: int) -> dict[str, list[dict[str, float]]]:
    """By workload: each round's steps per second, with metrics off and on."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    flags, results = [f"--metrics-port={port}", f"--plugin={__name__}"], {}
    with (
        psrpc.LocalCluster(servers=1, server_args=flags) as cluster,
        psrpc.connect(cluster.address, transport=transport) as ps,
    ):
        for workload in (EMBEDDING.shrunk(shrink), TINY):
            with temporary_driver(ps, Load(workload)) as driver:
                driver.measure(TURN_S)
                results[workload.name] = [
                    _compare(driver, cluster.address, port, 4.5 * seconds) for _ in range(rounds)
                ]
    return results
