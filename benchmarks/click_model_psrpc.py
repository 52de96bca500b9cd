"""The click model on one psrpc server, and in one process. This runs as one job."""

import numpy as np
import torch

import psrpc.torch
from benchmarks.click_model import LAYOUTS
from benchmarks.click_model_load import Batch, batches, first_rows, plain_embeddings, timed
from examples.click_model import ADAGRAD, ClickModel, ServedEmbeddings, log_loss


def served(ps: psrpc.Client, layout: str, stale: bool, steps: int, shrink: int) -> dict[str, float]:
    fields = ServedEmbeddings(ps)
    for embedding, rows in zip(fields, first_rows(layout, shrink), strict=False):
        embedding.table.assign(np.arange(len(rows)), rows.numpy())
    model = ClickModel(fields[0] if layout == "joined" else fields)
    optimizer = torch.optim.Adagrad(model.parameters(), **ADAGRAD)

    def train(batch: Batch, following: Batch) -> torch.Tensor:
        with psrpc.torch.step(ps, wait=False):
            inputs = {fields[0]: following.ids} if layout == "joined" else fields.inputs(following.ids)
            psrpc.torch.prefetch(inputs, stale=stale)
            (loss := log_loss(model(batch.counts, batch.ids), batch.labels)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    timing = timed(train, batches(layout, steps, shrink))
    ps.flush()
    for embedding in fields:
        ps.drop_table(embedding.table.name)
    return timing


def local(layout: str, steps: int, shrink: int) -> dict[str, float]:
    model = ClickModel(plain_embeddings(layout, shrink))
    optimizer = torch.optim.Adagrad(model.parameters(), **ADAGRAD)

    def train(batch: Batch, _: Batch) -> torch.Tensor:
        (loss := log_loss(model(batch.counts, batch.ids), batch.labels)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return timed(train, batches(layout, steps, shrink))


def measure(lanes: list[str], steps: int, shrink: int) -> dict[str, dict[str, dict[str, float]]]:
    runs = {lane: lane for lane in lanes} | ({"stale": "shm"} if "shm" in lanes else {})
    timings = {}
    with psrpc.LocalCluster(servers=1) as cluster:
        for name, lane in runs.items():
            with psrpc.connect(cluster.address, transport=lane) as ps:
                timings[name] = {
                    layout: served(ps, layout, name == "stale", steps, shrink) for layout in LAYOUTS
                }
    return timings | {"local": {layout: local(layout, steps, shrink) for layout in LAYOUTS}}
