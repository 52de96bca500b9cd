"""The click model on TorchRec, with two ranks on gloo. Each has half of every batch, and its planner shards the tables.

It is the setup that TorchRec is made for: a fused optimizer in the tables, and DDP for the dense layers.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import torch
from torch import distributed, nn

from benchmarks.click_model.load import BATCH_ROWS, Batch, Train, batches, first_rows, timed
from benchmarks.click_model.section import LAYOUTS
from examples.click_model import ADAGRAD, DIM, FIELDS, ClickModel, log_loss

RANKS = 2
KEYS = [f"field{field}" for field in range(FIELDS)]


class Fields(nn.Module):
    def __init__(self, bags: nn.Module) -> None:
        super().__init__()
        self.bags = bags

    def forward(self, features: object) -> torch.Tensor:
        pooled = self.bags(features)
        if pooled.keys() == KEYS:
            return pooled.values().view(-1, FIELDS, DIM)
        return torch.stack(list(map(pooled.to_dict().get, KEYS)), dim=1)  # Sharding has changed their order.


def sharded(layout: str, shrink: int) -> Train:
    import torchrec
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.distributed import DistributedModelParallel

    weights = first_rows(layout, shrink)
    features = [KEYS] if layout == "joined" else [[key] for key in KEYS]
    tables = [
        torchrec.EmbeddingBagConfig(len(rows), DIM, f"table{index}", feature_names=own)
        for index, (rows, own) in enumerate(zip(weights, features, strict=True))
    ]
    bags = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
    _apply_optimizer_in_backward(torch.optim.Adagrad, bags.parameters(), dict(ADAGRAD))
    model = DistributedModelParallel(ClickModel(Fields(bags)), device=torch.device("cpu"))
    with torch.no_grad():
        state = model.state_dict()
        for table, rows in zip(tables, weights, strict=True):
            stored = state[f"embeddings.bags.embedding_bags.{table.name}.weight"]
            if hasattr(stored, "local_shards"):
                for shard in stored.local_shards():
                    (row, column), (height, width) = shard.metadata.shard_offsets, shard.metadata.shard_sizes
                    shard.tensor.copy_(rows[row : row + height, column : column + width])
            else:
                stored.copy_(rows)
    dense = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.Adagrad(dense, **ADAGRAD)
    lengths = torch.ones(FIELDS * BATCH_ROWS // RANKS, dtype=torch.int32)

    def train(batch: Batch, _: Batch) -> torch.Tensor:
        counts, ids, labels = (column.chunk(RANKS)[distributed.get_rank()] for column in batch)
        given = torchrec.KeyedJaggedTensor(KEYS, ids.T.flatten(), lengths=lengths)
        (loss := log_loss(model(counts, given), labels)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return train


def run_rank(rank: int, folder: str, steps: int, shrink: int) -> None:
    distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=RANKS)
    timings = timed({layout: (sharded(layout, shrink), batches(layout, steps, shrink)) for layout in LAYOUTS})
    for timing in timings.values():
        distributed.all_reduce(loss := torch.tensor(timing["loss"] / RANKS))
        timing["loss"] = loss.item()
    Path(folder, f"{rank}.json").write_text(json.dumps(timings))
    distributed.destroy_process_group()


def measure(packages: str, steps: int, shrink: int) -> dict[str, dict[str, dict[str, float]]]:
    sys.path.append(packages)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", LOCAL_WORLD_SIZE=str(RANKS))
    folder = tempfile.mkdtemp()
    torch.multiprocessing.start_processes(run_rank, (folder, steps, shrink), RANKS, start_method="fork")
    return {"torchrec": json.loads(Path(folder, "0.json").read_text())}
