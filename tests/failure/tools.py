"""What the failure tests share."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import numpy as np

from psrpc.chaos.faults import wait_until_healed
from psrpc.client.control import ask
from psrpc.v1.scheduler_pb2 import GetStatusRequest

KEYS = np.arange(2000)
ONES = np.ones(len(KEYS), np.int64)
PATIENCE_S = 90


def status(cluster, skip_rows=True):
    return ask(cluster.address, "GetStatus", GetStatusRequest(skip_rows=skip_rows), PATIENCE_S)


def eventually(condition):
    """For what another process shows only when asked."""
    deadline_s = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline_s, "it did not happen"
        time.sleep(0.03)
    return result


def running(cluster):
    return {name for name, process in cluster.servers.items() if process.poll() is None}


def healed(cluster, but=()):
    return wait_until_healed(cluster.address, running(cluster) - set(but))


def kill(*processes):
    for process in processes:
        process.kill()
    for process in processes:
        process.wait()


def freeze(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)


def wake(process):
    process.send_signal(signal.SIGCONT)


def counts(ps, name="counts", **options):
    """A table in which every push shows exactly."""
    return ps.table(name, dtype="int64", **options)


def values_of(table, keys=KEYS):
    """The distinct values."""
    return set(table.pull(keys).ravel().tolist())


@contextlib.contextmanager
def python(*arguments, **options):
    """A process that ends with the block."""
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options
    ) as process:
        try:
            yield process
        finally:
            process.kill()
