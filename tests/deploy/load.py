"""Runs in a container, beside the cluster. Exits non-zero unless every sum is exact.

load.py push            pushes until /tmp/stop exists, printing how many rounds are done
load.py check ROUNDS    compares the table with what that many rounds add up to
"""

import itertools
import sys
import time
from pathlib import Path

import numpy as np

import psrpc

KEYS = np.arange(20_000, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
DIM = 4


def round_of(number, expected):
    """Eight pushes. Values are positive, so that a lost one and a doubled one cannot cancel by chance."""
    random = np.random.default_rng(number)
    for _ in range(8):
        chosen, values = random.integers(len(KEYS), size=1000), random.integers(1, 2**20, (1000, DIM))
        np.add.at(expected, chosen, values)
        yield KEYS[chosen], values


def compare(table, expected):
    if wrong := int((table.pull(KEYS) != expected).any(axis=1).sum()):
        sys.exit(f"{wrong} of {len(KEYS)} rows are wrong")


def push(table, expected):
    slowest_s = 0.0
    for number in itertools.count():
        started_s = time.monotonic()
        for future in [table.push_async(*batch) for batch in round_of(number, expected)]:
            future.result()
        slowest_s = max(slowest_s, time.monotonic() - started_s)
        if number % 20 == 0:
            compare(table, expected)
            print(f"rounds {number + 1} slowest_s {slowest_s:.2f}", flush=True)
            if Path("/tmp/stop").exists():
                return


def check(table, expected, rounds):
    for number in range(rounds):
        list(round_of(number, expected))
    compare(table, expected)


if __name__ == "__main__":
    with psrpc.connect(timeout_s=120) as ps:
        sums, zeros = ps.table("sums", DIM, dtype="int64"), np.zeros((len(KEYS), DIM), np.int64)
        if sys.argv[1] == "push":
            push(sums, zeros)
        else:
            check(sums, zeros, int(sys.argv[2]))
    print("exact")
