"""Total throughput of many client processes on one table. This runs as one job."""

import multiprocessing
import time
from multiprocessing.connection import Connection
from typing import Any

import psrpc
from psrpc.bench.drivers import Sparse
from psrpc.bench.workloads import EMBEDDING, WARMUP_SHARE, Load

REPLY_TIMEOUT_S = 120
STEP_SPACING = 4  # Clients begin on different batches.


def _client(pipe: Connection, index: int, transport: str, shrink: int) -> None:
    load = Load(EMBEDDING.shrunk(shrink))
    while address := pipe.recv():
        with psrpc.connect(address, transport=transport) as ps:
            driver = Sparse(ps, "scaling", load)
            driver.steps = first = index * STEP_SPACING
            driver.run(0)
            pipe.send(None)
            while window := pipe.recv():
                # One window for all, so that no client is timed while others have yet to start or are done.
                start, end = window
                driver.run(start - time.monotonic())
                before = driver.steps
                timing = driver.run(end - time.monotonic())
                pipe.send((driver.steps - before, timing.p99_ms))
        pipe.send(range(first, driver.steps))


def _ask(pipes: list[Connection], message: Any) -> list[Any]:
    for pipe in pipes:
        pipe.send(message)
    if not all(pipe.poll(REPLY_TIMEOUT_S) for pipe in pipes):
        raise TimeoutError(f"a client gave no answer in {REPLY_TIMEOUT_S} s")
    return [pipe.recv() for pipe in pipes]


def _measure(pipes: list[Connection], seconds: float) -> dict[str, float]:
    start = time.monotonic() + seconds * WARMUP_SHARE
    steps, p99s_ms = zip(*_ask(pipes, (start, start + seconds)), strict=True)
    # Steps that span the start are not counted and those that span the end are, which evens out.
    return {"steps_per_s": sum(steps) / seconds, "p99_ms": max(p99s_ms)}


def scaling(
    servers: list[int], clients: list[int], transport: str, rounds: int, seconds: float, shrink: int
) -> dict[str, dict[int, list[dict[str, float]]]]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    pipes = []
    for index in range(max(clients)):
        ours, theirs = context.Pipe()
        context.Process(target=_client, args=(theirs, index, transport, shrink), daemon=True).start()
        theirs.close()
        pipes.append(ours)
    load, results = Load(EMBEDDING.shrunk(shrink)), {}
    for count in servers:
        with psrpc.LocalCluster(servers=count) as cluster, psrpc.connect(cluster.address) as ps:
            driver = Sparse(ps, "scaling", load)
            driver.fill()
            _ask(pipes, cluster.address)
            timings = results[str(count)] = {active: [] for active in clients}
            for _ in range(rounds):
                for active in clients:
                    timings[active].append(_measure(pipes[:active], seconds))
            pushed = _ask(pipes, None)
            load.verify(load.batches[0], driver.table.pull(driver.keys[0]), pushed)
    return results
