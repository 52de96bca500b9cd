"""One timed turn of a driver. Peers' environments load this too, so it does not import psrpc."""

import sys
import time
from dataclasses import asdict
from typing import Any

import psutil

UNTIMED_SHARE = 0.2  # Of a turn. The other side's turn has emptied the caches, and this side's threads sleep.


def timed_turn(driver: Any, seconds: float, server_pids: list[int]) -> dict[str, float]:
    """Return a `Timing`'s fields, and the processor time of a step in this process and in its servers."""

    def cpu_s() -> dict[str, float]:
        return {"client_cpu_s": time.process_time(), "server_cpu_s": sum(map(_cpu_s_of, server_pids))}

    driver.run(seconds * UNTIMED_SHARE)
    first, before = driver.steps, cpu_s()
    timing = driver.run(seconds * (1 - UNTIMED_SHARE))
    steps = driver.steps - first
    return asdict(timing) | {name: (after_s - before[name]) / steps for name, after_s in cpu_s().items()}


def _cpu_s_of(pid: int) -> float:
    if sys.platform == "linux":  # There, psutil counts in ticks of 10 ms, which is too coarse for a turn.
        return time.clock_gettime(~pid << 3 | 2)  # The clock that clock_getcpuclockid(3) gives.
    return sum(psutil.Process(pid).cpu_times()[:2])
