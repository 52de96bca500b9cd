"""What every contender of the click model's benchmark trains on, and how it is timed."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import nn

from examples.click_model import COUNTS, DIM, FIELDS, LocalEmbeddings

BATCH_ROWS, WARMUP_STEPS = 1024, 8
FEWEST_IDS, MOST_IDS = 10, 10**6  # Fields' sizes are spread evenly between these, on a log scale.

torch.set_num_threads(1)  # As torchrun sets when processes share a machine.
torch.sparse.check_sparse_tensor_invariants.disable()


class Batch(NamedTuple):
    counts: torch.Tensor
    ids: torch.Tensor
    labels: torch.Tensor


def sizes(shrink: int) -> torch.Tensor:
    most = max(MOST_IDS // shrink, FEWEST_IDS)
    return (FEWEST_IDS * (most / FEWEST_IDS) ** torch.linspace(0, 1, FIELDS)).long()


def first_rows(layout: str, shrink: int) -> list[torch.Tensor]:
    """The rows of each table."""
    counts = sizes(shrink).tolist()
    rows = torch.empty(sum(counts), DIM).uniform_(-0.05, 0.05, generator=torch.Generator().manual_seed(0))
    return [rows] if layout == "joined" else [part.clone() for part in rows.split(counts)]


def plain_embeddings(layout: str, shrink: int) -> nn.Module:
    rows = first_rows(layout, shrink)
    return LocalEmbeddings(rows)[0] if layout == "joined" else LocalEmbeddings(rows)


def batches(layout: str, steps: int, shrink: int) -> list[Batch]:
    """Ids follow Zipf's law, and clicks depend on them."""
    random, shape = torch.Generator().manual_seed(1), (WARMUP_STEPS + steps + 1, BATCH_ROWS)
    counts = sizes(shrink)
    ids = (counts ** torch.rand(*shape, FIELDS, generator=random)).long() - 1
    labels = torch.bernoulli(0.1 + 0.2 * (ids[..., :4] % 2).sum(-1), generator=random)
    if layout == "joined":
        ids += counts.cumsum(0) - counts
    return list(map(Batch, torch.rand(*shape, COUNTS, generator=random), ids, labels))


def timed(train: Callable[[Batch, Batch], torch.Tensor], load: Sequence[Batch]) -> dict[str, float]:
    """`train` takes a batch and the one after it, and returns the loss."""
    pairs = list(itertools.pairwise(load))
    for pair in pairs[:WARMUP_STEPS]:
        train(*pair)
    start_s = time.perf_counter()
    losses = [train(*pair).item() for pair in pairs[WARMUP_STEPS:]]
    return {"steps_per_s": len(losses) / (time.perf_counter() - start_s), "loss": losses[-1]}
