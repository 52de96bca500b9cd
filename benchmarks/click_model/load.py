"""What every contender of the click model's benchmark trains on, and how it is timed."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from examples.click_model import COUNTS, DIM, FIELDS, LocalEmbeddings

BATCH_ROWS, WARMUP_STEPS, TURN_STEPS = 1024, 8, 12
FEWEST_IDS, MOST_IDS = 10, 10**6  # Fields' sizes are spread evenly between these, on a log scale.

torch.set_num_threads(1)  # As torchrun sets when processes share a machine.
torch.sparse.check_sparse_tensor_invariants.disable()


class Batch(NamedTuple):
    counts: torch.Tensor
    ids: torch.Tensor
    labels: torch.Tensor


Train = Callable[[Batch, Batch], torch.Tensor]
"""Takes a batch and the one after it, and returns the loss."""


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


def timed(runs: Mapping[str, tuple[Train, Sequence[Batch]]]) -> dict[str, dict[str, float]]:
    """The runs take turns, so that the machine's drift is the same for each.

    A turn's first step is not timed, since a server has had a rest before it.
    """
    pairs = {name: list(itertools.pairwise(load)) for name, (_, load) in runs.items()}
    times_s: dict[str, list[float]] = {name: [] for name in runs}
    losses = {}
    for first in range(0, max(map(len, pairs.values())), TURN_STEPS):
        for name, (train, _) in runs.items():
            for step, pair in enumerate(pairs[name][first : first + TURN_STEPS], first):
                start_s = time.perf_counter()
                losses[name] = train(*pair).item()
                if step > first and step >= WARMUP_STEPS:
                    times_s[name].append(time.perf_counter() - start_s)
    return {name: {"steps_per_s": len(own) / sum(own), "loss": losses[name]} for name, own in times_s.items()}
