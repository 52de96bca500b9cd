"""The click model on one psrpc server, and in one process. This runs as one job."""

import contextlib

import numpy as np
import torch

import psrpc.torch
from benchmarks.click_model.load import Batch, Train, batches, first_rows, plain_embeddings, timed
from benchmarks.click_model.section import LAYOUTS, VARIANTS
from examples.click_model import ADAGRAD, FIELDS, ClickModel, ServedEmbeddings, log_loss


def served(ps: psrpc.Client, layout: str, variant: str, shrink: int) -> Train:
    fields = ServedEmbeddings(ps, layout)
    for embedding, rows in zip(fields, first_rows(layout, shrink), strict=False):
        embedding.table.assign(np.arange(len(rows)), rows.numpy())
    model = ClickModel(fields[0] if layout == "joined" else fields)
    optimizer = torch.optim.Adagrad(model.parameters(), **ADAGRAD)
    if variant != "step":
        optimizer = psrpc.torch.Optimizer(model, optimizer)

    def train(batch: Batch, following: Batch) -> torch.Tensor:
        with psrpc.torch.step(ps, wait=False) if variant == "step" else contextlib.nullcontext():
            inputs = {fields[0]: following.ids} if layout == "joined" else fields.inputs(following.ids)
            psrpc.torch.prefetch(inputs, stale=variant == "stale")
            (loss := log_loss(model(batch.counts, batch.ids), batch.labels)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return train


def local(layout: str, shrink: int) -> Train:
    model = ClickModel(plain_embeddings(layout, shrink))
    optimizer = torch.optim.Adagrad(model.parameters(), **ADAGRAD)

    def train(batch: Batch, _: Batch) -> torch.Tensor:
        (loss := log_loss(model(batch.counts, batch.ids), batch.labels)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return train


def measure(lanes: list[str], steps: int, shrink: int) -> dict[str, dict[str, dict[str, float]]]:
    runs = {lane: lane for lane in lanes} | dict.fromkeys(VARIANTS if "shm" in lanes else (), "shm")
    loads, timings = {layout: batches(layout, steps, shrink) for layout in LAYOUTS}, {}
    with psrpc.LocalCluster(servers=1) as cluster:
        for name, lane in runs.items():
            with psrpc.connect(cluster.address, transport=lane) as ps:
                timings[name] = timed({key: (served(ps, key, name, shrink), loads[key]) for key in LAYOUTS})
                for table in (f"{layout}/{field}" for layout in LAYOUTS for field in range(FIELDS)):
                    ps.drop_table(table)
    return timings | {"local": timed({layout: (local(layout, shrink), loads[layout]) for layout in LAYOUTS})}
