"""What the ranks of PyTorch's default process group work out together."""

import math
import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import distributed
from torch.distributed.constants import default_pg_timeout

from psrpc.kernels.keys import add_rows, partition, take_rows, unique
from psrpc.protocol.wire.operation import Array
from psrpc.torch.gradients import Rows, joined
from psrpc.torch.private import default_store


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


class Ranks:
    """Every rank makes one, in the same order. Without a process group, this process is the only rank.

    It has a gloo group of its own. So it takes arrays on the host whatever the default backend is, and its calls
    need no fixed order among those of DistributedDataParallel.
    """

    def __init__(self) -> None:
        self.world = distributed.group.WORLD if is_distributed() else None
        self.rank, self.size = (
            (distributed.get_rank(), distributed.get_world_size()) if self.world else (0, 1)
        )
        self._group: Any = _new_group(self.rank, self.size) if self.size > 1 else None

    @property
    def is_current(self) -> bool:
        return self.world is (distributed.group.WORLD if is_distributed() else None)

    def gather(self, numbers: list[float]) -> list[list[float]]:
        """Every rank's numbers."""
        if self.size == 1:
            return [numbers]
        table = torch.zeros(self.size, len(numbers), dtype=torch.float64)
        self._group.allgather([list(table)], [table.new_tensor(numbers)]).wait()
        return table.tolist()

    def norms_of_sums(self, tables: list[Rows], order: float) -> list[float]:
        """For each table, the norm of all ranks' gradients added up."""
        tables = [_summed(rows) for rows in tables]
        if self.size > 1:
            tables = [_summed(rows) for rows in self._deal(tables)]
        norms = self.gather([norm(values, order) for _, values in tables])
        return [norm(column, order) for column in zip(*norms, strict=True)]

    def _deal(self, tables: list[Rows]) -> list[Rows]:
        """Send each row to the rank that its key falls to, so that no rank has to hold them all."""
        cuts = [partition(keys, self.size) for keys, _ in tables]
        pieces = [
            take_rows(column, order[bounds[rank] : bounds[rank + 1]]).reshape(-1).view(np.uint8)
            for rank in range(self.size)
            for rows, (order, bounds) in zip(tables, cuts, strict=True)
            for column in rows
        ]
        sent = torch.tensor([len(piece) for piece in pieces]).view(self.size, -1)
        self._group.alltoall_base(sizes := torch.empty_like(sent), sent, [], []).wait()
        received = torch.empty(int(sizes.sum()), dtype=torch.uint8)
        data = torch.from_numpy(np.concatenate(pieces))
        self._group.alltoall_base(received, data, sizes.sum(1).tolist(), sent.sum(1).tolist()).wait()
        arrived = iter(np.split(received.numpy(), sizes.numpy().cumsum()[:-1]))
        parts: list[list[Rows]] = [[] for _ in tables]
        for _ in range(self.size):
            for own, (keys, values) in zip(parts, tables, strict=True):
                own.append(
                    (
                        next(arrived).view(keys.dtype),
                        next(arrived).view(values.dtype).reshape(-1, values.shape[1]),
                    )
                )
        return [joined(own) for own in parts]


def _new_group(rank: int, size: int) -> Any:
    """Unlike `new_group`, it cannot find the addresses of ranks that died before a restart."""
    distributed.broadcast_object_list(prefix := [f"psrpc/{secrets.token_hex()}"], 0)
    store = distributed.PrefixStore(prefix[0], default_store())  # type: ignore[attr-defined]
    return distributed.ProcessGroupGloo(store, rank, size, default_pg_timeout)


def norm(numbers: Array | Sequence[float], order: float) -> float:
    sizes = np.abs(numbers, dtype=np.float64)
    with np.errstate(all="ignore"):
        return float(sizes.max(initial=0) if order == math.inf else (sizes**order).sum() ** (1 / order))


def _summed(rows: Rows) -> Rows:
    keys, inverse = unique(rows[0])
    if inverse is None:
        return rows
    add_rows(total := np.zeros((len(keys), rows[1].shape[1]), rows[1].dtype), inverse, rows[1])
    return keys, total
