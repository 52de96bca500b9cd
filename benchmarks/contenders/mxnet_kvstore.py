"""MXNet's `dist_async` key-value store, which runs on ps-lite."""

import itertools
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.contenders import System, workloads

_ids = itertools.count()


class Sparse(workloads.Driver):
    """MXNet takes only sorted rows. They are sorted here, outside the timing."""

    def __init__(self, nd: ModuleType, store: Any, load: workloads.Load) -> None:
        super().__init__(load)
        self.nd, self.store, self.key = nd, store, next(_ids)
        shape, rows = (load.workload.rows, load.workload.dim), np.arange(load.workload.rows)
        store.init(self.key, nd.sparse.row_sparse_array((load.initial(rows), rows), shape))
        self.orders = [batch.argsort() for batch in load.batches]
        self.gradients = [
            nd.sparse.row_sparse_array((load.values[order], batch[order]), shape)
            for batch, order in zip(load.batches, self.orders, strict=True)
        ]
        self.rows = [gradient.indices for gradient in self.gradients]
        self.pulled = nd.sparse.zeros("row_sparse", shape)
        self.sent = nd.sparse.zeros("row_sparse", shape)
        nd.waitall()

    def step(self, batch: int) -> None:
        self.store.row_sparse_pull(self.key, out=self.pulled, row_ids=self.rows[batch])
        self.pulled.wait_to_read()
        # The next pull overwrites the array pushed, so a prepared gradient cannot be pushed itself.
        self.store.push(self.key, self.gradients[batch].copyto(self.sent))
        self.nd.waitall()
        self.batch = batch

    def result(self) -> workloads.Values:
        return self.pulled.data.asnumpy()[self.orders[self.batch].argsort()]


class Dense(workloads.Driver):
    def __init__(self, nd: ModuleType, store: Any, load: workloads.Load) -> None:
        super().__init__(load)
        self.nd, self.store, self.key = nd, store, next(_ids)
        self.values = nd.array(load.values / -workloads.LR)  # A store has one optimizer; this makes it add.
        self.buffer = nd.zeros(self.values.shape)
        store.init(self.key, nd.zeros(self.values.shape))

    def step(self, batch: int) -> None:
        # A pull lands in the array last pushed. Pulling into that array saves the copy that refilling costs.
        self.store.push(self.key, self.values.copyto(self.buffer))
        self.store.pull(self.key, out=self.buffer)
        self.buffer.wait_to_read()

    def result(self) -> workloads.Values:
        return self.buffer.asnumpy()


class Tiny(workloads.Driver):
    """A key per row, since pushes to one key queue up. There are no futures, so it waits once per window."""

    def __init__(self, nd: ModuleType, store: Any, load: workloads.Load) -> None:
        super().__init__(load)
        self.nd, self.store, self.unanswered = nd, store, 0
        self.keys = [next(_ids) for _ in load.batches]
        self.values = [nd.array(load.values / -workloads.LR) for _ in self.keys]
        store.init(self.keys, [nd.zeros((1, 1)) for _ in self.keys])

    def step(self, batch: int) -> None:
        self.store.push(self.keys[batch], self.values[batch])
        self.unanswered += 1
        if self.unanswered == self.load.workload.in_flight:
            self.settle()

    def settle(self) -> None:
        self.nd.waitall()
        self.unanswered = 0

    def result(self) -> workloads.Values:
        pulled = [self.nd.zeros((1, 1)) for _ in self.keys]
        self.store.pull(self.keys, out=pulled)
        return np.concatenate([row.asnumpy() for row in pulled])


@contextmanager
def launch(servers: int) -> Iterator[System]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ.update(
        DMLC_PS_ROOT_URI="127.0.0.1",
        DMLC_PS_ROOT_PORT=str(port),
        DMLC_NODE_HOST="127.0.0.1",
        DMLC_INTERFACE="lo",
        DMLC_NUM_SERVER=str(servers),
        DMLC_NUM_WORKER="1",
        DMLC_ROLE="worker",
        OMP_NUM_THREADS="1",
    )
    _, *started = (
        subprocess.Popen([sys.executable, "-c", "import mxnet"], env=os.environ | {"DMLC_ROLE": role})
        for role in ["scheduler", *["server"] * servers]
    )
    import mxnet  # It reads the environment on import, which is also what runs the other two roles.

    store = mxnet.kv.create("dist_async")
    store.set_optimizer(mxnet.optimizer.SGD(learning_rate=workloads.LR))
    drivers = {"sparse": Sparse, "dense": Dense, "tiny": Tiny}
    pids = [server.pid for server in started]
    yield System(pids, lambda load: drivers[load.workload.kind](mxnet.nd, store, load))
