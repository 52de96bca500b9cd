"""The click model on a PyTorch RPC parameter server, with distributed autograd and a distributed optimizer.

All the tables are in one remote module, so a forward pass makes one call, and their gradients are sparse.
"""

import os
import subprocess
import sys
import tempfile

import torch
from torch.distributed import autograd, rpc
from torch.distributed.optim import DistributedOptimizer

from benchmarks.click_model.load import Batch, Train, batches, plain_embeddings, timed
from benchmarks.click_model.section import LAYOUTS
from benchmarks.contenders import CONTENDERS
from benchmarks.contenders.torch_rpc import join
from examples.click_model import ADAGRAD, ClickModel, log_loss

SERVER = 0  # Its rank.


def look_up(tables: rpc.RRef, ids: torch.Tensor) -> torch.Tensor:
    return tables.local_value()(ids)


def weights_of(tables: rpc.RRef) -> list[rpc.RRef]:
    return [rpc.RRef(weight) for weight in tables.local_value().parameters()]


def remote(layout: str, shrink: int) -> Train:
    tables = rpc.remote(SERVER, plain_embeddings, (layout, shrink))
    model = ClickModel(lambda ids: rpc.rpc_sync(SERVER, look_up, (tables, ids)))
    weights = rpc.rpc_sync(SERVER, weights_of, (tables,)) + [rpc.RRef(p) for p in model.parameters()]
    optimizer = DistributedOptimizer(torch.optim.Adagrad, weights, **ADAGRAD)

    def train(batch: Batch, _: Batch) -> torch.Tensor:
        with autograd.context() as context:
            loss = log_loss(model(batch.counts, batch.ids), batch.labels)
            autograd.backward(context, [loss])
            optimizer.step(context)
        return loss

    return train


def measure(name: str, steps: int, shrink: int) -> dict[str, dict[str, dict[str, float]]]:
    (channels,) = CONTENDERS[name].arguments
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    rendezvous = os.path.join(tempfile.mkdtemp(), "rendezvous")
    server = subprocess.Popen([sys.executable, "-m", __name__, channels, rendezvous])
    join(1, 1, channels, rendezvous)
    timings = timed({layout: (remote(layout, shrink), batches(layout, steps, shrink)) for layout in LAYOUTS})
    rpc.shutdown()
    server.wait()
    return {name: timings}


if __name__ == "__main__":
    join(0, 1, *sys.argv[1:])
    rpc.shutdown()  # Serves until the worker has shut down too.
