"""Clients come and go for ten minutes, and no process grows."""

import gc
import itertools
import statistics
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import psrpc
from psrpc.chaos.load import usable_lanes

SECONDS = 600
WARM_UP_S = 120
MAX_GROWTH_BYTES = 8 * 2**20
KEYS = np.arange(2000)
ONES = np.ones((len(KEYS), 8), np.int64)
CRASH = """
import os, sys, psrpc
psrpc.connect(sys.argv[1], transport=sys.argv[2], rank=0, workers=1, group="crash").table("async").pull([1])
os._exit(0)
"""


def visit(address, lane, number):
    """Two workers make a group, push in each mode, use a table of their own, and leave."""
    options = {"workers": 2, "group": f"group-{number}", "transport": lane}
    with psrpc.connect(address, rank=0, **options) as one, psrpc.connect(address, rank=1, **options) as two:
        for mode, staleness in (("async", None), ("bounded", 1), ("sync", None)):
            tables = [
                ps.table(mode, 8, dtype="int64", consistency=mode, max_staleness=staleness)
                for ps in (one, two)
            ]
            for table in tables:
                table.push(KEYS, ONES)
            assert (tables[0].pull(KEYS) == 2 * number).all()
        one.table(f"table-{number}", 8, dtype="int64").push(KEYS, ONES)
        one.drop_table(f"table-{number}")


@pytest.mark.slow
@pytest.mark.timeout(SECONDS + 300)
def test_memory_descriptors_and_threads_stay_flat(tmp_path):
    with psrpc.LocalCluster(servers=2, replicas=2, state_dir=tmp_path) as cluster:
        processes = {name: psutil.Process(p.pid) for name, p in cluster.servers.items()}
        processes |= {"scheduler": psutil.Process(cluster.scheduler.pid), "clients": psutil.Process()}
        samples = {name: [] for name in processes}
        started_s = time.monotonic()
        for number, lane in enumerate(itertools.cycle(usable_lanes()), 1):
            visit(cluster.address, lane, number)
            if number % 100 == 0:
                subprocess.run([sys.executable, "-c", CRASH, cluster.address, lane], check=True, timeout=120)
            time.sleep(0.2)  # Keeps the load light.
            if (elapsed_s := time.monotonic() - started_s) > SECONDS:
                break
            if elapsed_s > WARM_UP_S and number % 5 == 0:
                gc.collect()
                for name, process in processes.items():
                    samples[name].append(
                        (process.memory_info().rss, process.num_fds(), process.num_threads())
                    )

    print(f"\n{2 * number} sessions; medians of the first and last quarter after {WARM_UP_S} s:")
    grown = []
    for name, rows in samples.items():
        quarter = len(rows) // 4
        first, last = (
            [statistics.median(column) for column in zip(*part, strict=True)]
            for part in (rows[:quarter], rows[-quarter:])
        )
        print(
            f"{name:10} {first[0] / 2**20:.1f} to {last[0] / 2**20:.1f} MiB, "
            f"{first[1]:g} to {last[1]:g} descriptors, {first[2]:g} to {last[2]:g} threads"
        )
        if (np.subtract(last, first) > (MAX_GROWTH_BYTES, 3, 6)).any():
            grown.append(name)
    assert not grown
