"""How soon a follower serves a push, and how much its loading slows pulls."""

import contextlib
import json
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import psrpc
from benchmarks.serving.saves import trainers
from benchmarks.serving.versions import DIM, ROWS, Versions, check_whole, is_increment
from psrpc import commands
from psrpc.bench.drivers import keys_of
from psrpc.bench.workloads import Rows, WrongResultError

KEYS = 200
WAIT_S, POLL_S, SETTLE_S = 120, 0.02, 0.2
PUSHES_PER_ROUND = 5
LOADS_PER_ROUND = {0.001: 6, 0.1: 1}
"""By the share of the rows that an increment holds."""


def follower(stack: ExitStack, folder: Path, *server_flags: str) -> psrpc.LocalCluster:
    cluster = psrpc.LocalCluster(1, scheduler_args=[f"--follow={folder}"], server_args=server_flags)
    return stack.enter_context(cluster)


def open_rows(stack: ExitStack, address: str, transport: str) -> Any:
    ps = stack.enter_context(psrpc.connect(address, read_only=True, transport=transport, timeout_s=WAIT_S))
    return ps.open_table("rows")


def _until_served(served: Any, versions: Versions, changed: Rows) -> Iterator[None]:
    """Yields for as long as some of a sample of the changed rows are old."""
    keys, end_s = keys_of(changed[:KEYS]), time.monotonic() + WAIT_S
    wanted = versions.expected[changed[:KEYS]]
    while (served.pull(keys)[:, 0] < wanted).any():
        if time.monotonic() > end_s:
            raise WrongResultError(f"changed rows were not served within {WAIT_S} s")
        yield


def _full_saves(folder: Path) -> set[str]:
    found = set()
    for checkpoint in folder.glob("auto-*"):
        with contextlib.suppress(FileNotFoundError):  # It is being written or removed.
            found |= set() if is_increment(checkpoint) else {checkpoint.name}
    return found


def freshness(transport: str, rounds: int, shrink: int) -> dict[str, Any]:
    """Each push changes 0.1% of the rows. A random pause puts it anywhere in the cycle of saves."""
    rows, delays_s = ROWS // shrink, {False: [], True: []}
    with ExitStack() as stack:
        _, ps, folder = trainers(stack, "--checkpoint-every=1", "--checkpoint-incremental")
        versions = Versions(ps, rows)
        served = open_rows(stack, follower(stack, folder).address, transport)
        for _ in range(2):  # It may have begun with a checkpoint from before the table was full.
            for _ in _until_served(served, versions, versions.change(KEYS)):
                time.sleep(POLL_S)
        while len(delays_s[False]) < PUSHES_PER_ROUND * rounds:
            before = _full_saves(folder)
            time.sleep(versions.random.uniform(0, 1))
            start_s = time.monotonic()
            for _ in _until_served(served, versions, versions.change(rows // 1000)):
                time.sleep(POLL_S)
            delay_s = time.monotonic() - start_s
            delays_s[bool(_full_saves(folder) - before)].append(delay_s)
        for _ in _until_served(served, versions, versions.change(KEYS)):
            time.sleep(POLL_S)
        time.sleep(SETTLE_S)
        versions.verify(served)
    return {"rows": rows, "delays_s": delays_s[False], "during_full_s": delays_s[True]}


class _Puller:
    """Pulls random rows without a pause, and notes when each pull began and ended."""

    def __init__(self, served: Any, versions: Versions) -> None:
        self.times_s: list[tuple[float, float]] = []
        self._served, self._out = served, np.empty((KEYS, DIM), np.float32)
        self._batches = [
            keys_of(versions.random.choice(len(versions.expected), KEYS, replace=False)) for _ in range(4096)
        ]

    def run(self, seconds: float) -> None:
        end_s = time.monotonic() + seconds
        while (start_s := time.monotonic()) < end_s:
            self._served.pull(self._batches[len(self.times_s) % len(self._batches)], out=self._out)
            self.times_s.append((start_s, time.monotonic()))
            check_whole(self._out)


def _load_time(address: str, puller: _Puller) -> tuple[float, float]:
    """Pull on until the follower's server has been idle for a while. Return when its load began and ended."""
    while True:
        puller.run(SETTLE_S)
        (reply,) = commands.send("load-time", to="servers", scheduler=address).values()
        if times_s := json.loads(reply):
            return times_s[0], times_s[1]


def _summary(waits_s: list[Any]) -> dict[str, float]:
    waits_ms = 1000 * np.concatenate(waits_s)
    return {"pulls": len(waits_ms), "p99_ms": np.percentile(waits_ms, 99), "longest_ms": waits_ms.max()}


def loading(transport: str, rounds: int, shrink: int) -> dict[int, Any]:
    """By an increment's rows: the pulls that overlap a load, and those made between the loads."""
    rows, results = ROWS // shrink, {}
    with ExitStack() as stack:
        _, ps, folder = trainers(stack)
        versions = Versions(ps, rows)
        ps.checkpoint("base")
        address = follower(stack, folder, "--plugin=benchmarks.serving.load_time").address
        served = open_rows(stack, address, transport)
        puller = _Puller(served, versions)
        _load_time(address, puller)
        for share, count in LOADS_PER_ROUND.items():
            loads_s, busy_s, idle_s = [], [], []
            while len(loads_s) < count * rounds:
                changed = versions.change(round(share * rows))
                saved = ps.checkpoint(f"version-{versions.latest}", incremental=True)
                puller.times_s.clear()
                for _ in _until_served(served, versions, changed):
                    puller.run(POLL_S)
                began_s, ended_s = _load_time(address, puller)
                if not is_increment(saved):  # The chain had reached its bound.
                    continue
                loads_s.append(ended_s - began_s)
                starts_s, ends_s = np.array(puller.times_s).T
                busy_s.append((ends_s - starts_s)[(ends_s > began_s) & (starts_s < ended_s)])
                puller.times_s.clear()
                puller.run(max(loads_s[-1], SETTLE_S))
                idle_s.append(np.diff(puller.times_s).ravel())
            results[len(changed)] = {
                "load_ms": 1000 * median(loads_s),
                "loading": _summary(busy_s),
                "idle": _summary(idle_s),
            }
        versions.verify(served)
    return results
