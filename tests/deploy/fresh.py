"""Runs in a container. Every number of a row is the version that last wrote it.

fresh.py write VERSION   on the training cluster: rewrites some rows, or all if the version is 1
fresh.py read            on a follower, with the read token: pulls until it is ended, and prints what it has seen
"""

import itertools
import sys
import time

import numpy as np

import psrpc

KEYS, DIM = psrpc.hash_keys([f"item-{number}" for number in range(5000)]), 8
CHANGING = 100


def write(version):
    keys = KEYS if version == 1 else KEYS[:CHANGING]
    with psrpc.connect(timeout_s=120) as ps:
        ps.table("fresh", DIM).assign(keys, np.full((len(keys), DIM), version))


def read():
    with psrpc.connect(timeout_s=120) as ps:  # Not read_only, so it is the service that must refuse.
        try:
            ps.drop_table("fresh")
        except psrpc.PermissionDeniedError:
            pass
        else:
            sys.exit("wrong: the read token dropped a table")
    with psrpc.connect(read_only=True, timeout_s=300) as ps:
        table, seen = ps.open_table("fresh"), 1
        for count in itertools.count(1):
            rows = table.pull(KEYS)
            if (rows != rows[:, :1]).any() or (rows[CHANGING:] != 1).any() or rows[:CHANGING].min() < seen:
                sys.exit(f"wrong: after version {seen}, rows are torn, missing or older")
            seen = int(rows[:CHANGING].min())
            if count % 20 == 0:
                print(f"rounds {count} version {seen}", flush=True)
            time.sleep(0.02)


if __name__ == "__main__":
    write(int(sys.argv[2])) if sys.argv[1] == "write" else read()
