"""PyTorch RPC: a dense tensor on each server process, indexed by row number."""

import itertools
import os
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch.distributed import rpc
from torch.futures import wait_all

from benchmarks.contenders import System, workloads

TABLES: dict[int, torch.Tensor] = {}
_ids = itertools.count()


def create(table: int, rows: int, dim: int) -> None:
    TABLES[table] = torch.zeros(rows, dim)


def assign(table: int, start: int, values: torch.Tensor) -> None:
    TABLES[table][start : start + len(values)] = values


def pull(table: int, rows: torch.Tensor) -> torch.Tensor:
    weights = TABLES[table]
    if weights.shape[1] == 1:  # Indexing a flat view is several times faster than indexing rows of one.
        weights = weights.view(-1)
    return weights.index_select(0, rows)


def descend(table: int, rows: torch.Tensor, gradients: torch.Tensor) -> None:
    weights = TABLES[table]
    if weights.shape[1] == 1:
        weights, gradients = weights.view(-1), gradients.view(-1)
    weights.index_add_(0, rows, gradients.mul_(-workloads.LR))  # Passing `alpha` takes a much slower path.


def pull_all(table: int) -> torch.Tensor:
    return TABLES[table]


def add_all(table: int, values: torch.Tensor) -> None:
    TABLES[table].add_(values)


def add_row(table: int, row: int, value: float) -> None:
    TABLES[table].numpy()[row, 0] += value  # Holds the GIL, so that the server's threads lose no update.


class Table(workloads.Driver):
    def __init__(self, load: workloads.Load) -> None:
        super().__init__(load)
        self.table = next(_ids)
        self.values = torch.from_numpy(load.values)
        self.servers = range(load.workload.servers)
        for server in self.servers:
            rows = len(range(server, load.workload.rows, len(self.servers)))
            rpc.rpc_sync(server, create, (self.table, rows, load.workload.dim))

    def result(self) -> workloads.Values:
        return self.pulled.numpy()


class Sparse(Table):
    def __init__(self, load: workloads.Load) -> None:
        super().__init__(load)
        self.rows = [torch.from_numpy(batch) for batch in load.batches]
        for rows in load.chunks():
            rpc.rpc_sync(0, assign, (self.table, int(rows[0]), torch.from_numpy(load.initial(rows))))

    def step(self, batch: int) -> None:
        self.pulled = rpc.rpc_sync(0, pull, (self.table, self.rows[batch]))
        rpc.rpc_sync(0, descend, (self.table, self.rows[batch], self.values))


class Spread(Table):
    """Row `r` is row `r // n` of server `r % n`. Batches are split by server here, outside the timing."""

    def __init__(self, load: workloads.Load) -> None:
        super().__init__(load)
        self.batches = [self._split(batch, load.values) for batch in load.batches]
        for rows in load.chunks():
            for server, (own, values) in enumerate(self._split(rows, load.initial(rows))):
                rpc.rpc_sync(server, assign, (self.table, int(own[0]), values))

    def _split(self, rows: workloads.Rows, values: workloads.Values) -> list[tuple[torch.Tensor, ...]]:
        places, owners = np.divmod(rows, len(self.servers))
        return [tuple(torch.from_numpy(a[owners == s]) for a in (places, values)) for s in self.servers]

    def step(self, batch: int) -> None:
        parts = list(enumerate(self.batches[batch]))
        self.parts = wait_all([rpc.rpc_async(s, pull, (self.table, rows)) for s, (rows, _) in parts])
        wait_all([rpc.rpc_async(s, descend, (self.table, *part)) for s, part in parts])
        self.batch = batch

    def result(self) -> workloads.Values:
        order = (self.load.batches[self.batch] % len(self.servers)).argsort(kind="stable")
        return torch.cat(self.parts).numpy()[order.argsort()]


class Dense(Table):
    warmup_s = 2.5  # Each of its threads has a heap of its own to grow.

    def step(self, batch: int) -> None:
        rpc.rpc_sync(0, add_all, (self.table, self.values))
        self.pulled = rpc.rpc_sync(0, pull_all, (self.table,))


class Tiny(Table):
    """Sends plain numbers, which costs less than sending tensors."""

    def __init__(self, load: workloads.Load) -> None:
        super().__init__(load)
        self.value = self.values.item()
        self.pending: deque[torch.futures.Future] = deque()

    def step(self, batch: int) -> None:
        self.pending.append(rpc.rpc_async(0, add_row, (self.table, batch, self.value)))
        if len(self.pending) == self.load.workload.in_flight:
            self.pending.popleft().wait()

    def settle(self) -> None:
        while self.pending:
            self.pending.popleft().wait()

    def result(self) -> workloads.Values:
        return rpc.rpc_sync(0, pull_all, (self.table,)).numpy()


def join(rank: int, servers: int, channels: str, rendezvous: str) -> None:
    """Servers have the first ranks, and the worker has the last."""
    lanes = {"_transports": ["uv"], "_channels": ["basic"]} if channels == "tcp" else {}
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{rendezvous}", **lanes)
    rpc.init_rpc(str(rank), rank=rank, world_size=servers + 1, rpc_backend_options=options)


@contextmanager
def launch(servers: int, channels: str) -> Iterator[System]:
    # One compute thread, as torchrun sets when processes share a machine.
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    rendezvous = os.path.join(tempfile.mkdtemp(), "rendezvous")
    pids = [
        subprocess.Popen([sys.executable, "-m", __name__, str(rank), str(servers), channels, rendezvous]).pid
        for rank in range(servers)
    ]
    join(servers, servers, channels, rendezvous)
    drivers = {"sparse": Sparse if servers == 1 else Spread, "dense": Dense, "tiny": Tiny}
    yield System(pids, lambda load: drivers[load.workload.kind](load))
    rpc.shutdown()


if __name__ == "__main__":
    join(*map(int, sys.argv[1:3]), *sys.argv[3:])
    rpc.shutdown()  # Serves until the worker has shut down too.
