"""A small network whose parameters are on psrpc, trained by sync and by async workers, beside one process.

Run `python examples/small_network.py`. It learns to tell three interleaved spirals apart.
"""

import contextlib
import multiprocessing
import secrets
from concurrent.futures import ProcessPoolExecutor

import click
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import psrpc.torch

CLASSES, BATCH_ROWS, STEPS, LR = 3, 120, 150, 0.01
torch.set_num_threads(1)  # Several processes share this machine.


def spirals(rows, seed):
    random = torch.Generator().manual_seed(seed)
    labels, radius = torch.randint(CLASSES, (rows,), generator=random), torch.rand(rows, generator=random)
    angle = 2 * torch.pi * labels / CLASSES + 5 * radius + 0.4 * torch.randn(rows, generator=random)
    return 2 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1), labels


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, CLASSES))


@torch.no_grad()
def score(model):
    points, labels = spirals(5000, seed=STEPS)
    logits = model(points)
    return f"test loss {cross_entropy(logits, labels):.4f}, accuracy {(logits.argmax(1) == labels).float().mean():.3f}"


def alone():
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), lr=LR)
    for batch in range(STEPS):
        points, labels = spirals(BATCH_ROWS, seed=batch)
        optimizer.zero_grad()
        cross_entropy(model(points), labels).backward()
        optimizer.step()
    return score(model)


def work(scheduler, name, consistency, rank, workers):
    """Sync workers share each batch, and async ones take whole batches in turn."""
    with psrpc.connect(scheduler, rank=rank, workers=workers, group=name) as ps:
        model = network()
        parameters = psrpc.torch.Parameters(
            ps, name, model, optimizer=psrpc.optim.Adam(LR), consistency=consistency
        )
        ps.barrier()
        share = slice(rank, None, workers)
        batches, rows = (slice(None), share) if consistency == "sync" else (share, slice(None))
        for batch in range(STEPS)[batches]:
            points, labels = spirals(BATCH_ROWS, seed=batch)
            with psrpc.torch.step(ps, grad_scale=1 / BATCH_ROWS):
                cross_entropy(model(points[rows]), labels[rows], reduction="sum").backward()
        ps.barrier()
        parameters.pull()
        return score(model)


@click.command(help=__doc__)
@click.option("--scheduler", help="HOST:PORT of a running cluster.  [default: start one]")
@click.option("--workers", default=2, type=click.IntRange(1, BATCH_ROWS), show_default=True)
def main(scheduler, workers):
    print(f"one process: {alone()}")
    with contextlib.ExitStack() as stack:
        scheduler = scheduler or stack.enter_context(psrpc.LocalCluster(servers=2)).address
        pool = stack.enter_context(ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")))
        for consistency in ("sync", "async"):
            name = f"spirals-{secrets.token_hex(4)}"
            runs = [pool.submit(work, scheduler, name, consistency, rank, workers) for rank in range(workers)]
            scores = [run.result() for run in runs]
            print(f"{consistency} workers: {scores[0]}")


if __name__ == "__main__":
    main()
