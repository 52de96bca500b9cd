"""A copy of a model that holds its own rows."""

import copy
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from psrpc.client.blocking import Table
from psrpc.errors import InvalidArgumentError
from psrpc.torch.collection import Collection, EmbeddingBagCollection
from psrpc.torch.embedding import Embedding, EmbeddingBag, Local, _Module, signed
from psrpc.torch.parameters import parameters_of
from psrpc.torch.private import uncompiled

_Stored = tuple[torch.Tensor, nn.Parameter]


class LocalEmbedding(Local):
    """`weight` has a row for each of `ids`, which ascend, then one for unknown ids and one for padding."""

    ids: torch.Tensor

    def __init__(self, served: _Module, stored: _Stored) -> None:
        super().__init__()
        self.register_buffer("ids", stored[0])
        self.weight, self._count = stored[1], len(stored[0])
        self.embedding_dim = served.embedding_dim
        self.padding_idx = None if served.padding_idx is None else signed(served.padding_idx)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return functional.embedding(self._positions(input), self.weight, self._count + 1)

    def _positions(self, input: torch.Tensor) -> torch.Tensor:
        wanted, count = input.to(self.ids.device, torch.int64).contiguous(), self._count
        if count:
            nearest = torch.searchsorted(self.ids, wanted).clamp(max=count - 1)
            positions = torch.where(self.ids.take(nearest) == wanted, nearest, count)
        else:
            positions = torch.zeros_like(wanted)
        return (
            positions
            if self.padding_idx is None
            else torch.where(wanted == self.padding_idx, count + 1, positions)
        )


class LocalEmbeddingBag(LocalEmbedding):
    def __init__(self, served: EmbeddingBag, stored: _Stored) -> None:
        super().__init__(served, stored)
        self.mode, self.include_last_offset = served.mode, served.include_last_offset

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        positions, padding = self._positions(input), self._count + 1
        offsets = None if offsets is None else offsets.to(positions.device, torch.int64)
        if has_end := self.include_last_offset and offsets is not None and input.ndim == 1:
            assert offsets is not None
            is_pooled = torch.arange(positions.shape[0], device=positions.device) < offsets[-1]
            positions, offsets = torch.where(is_pooled, positions, padding), offsets[:-1]
        return functional.embedding_bag(
            positions,
            self.weight,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            padding_idx=padding if has_end or self.padding_idx is not None else None,
        )


class LocalCollection(Collection):
    def forward(self, features: Any) -> Any:
        given, pooled = features.to_dict(), []
        for table, feature in self._features:
            bags = given[feature]
            weights = bags.weights() if self._is_weighted else None
            pooled.append(self.embedding_bags[table](bags.values(), bags.offsets(), weights))
        if (inverse := self._inverse(features)) is not None:
            pooled = [own[indices] for own, indices in zip(pooled, inverse, strict=True)]
        return self._keyed(torch.cat(pooled, dim=1))


def to_local(model: nn.Module) -> nn.Module:
    """A copy that needs no cluster: it holds every stored row, and reads other ids as zeros.

    Wrappers from `torch.compile` and DistributedDataParallel are left out.
    """
    if not isinstance(model, nn.Module):
        raise InvalidArgumentError(f"pass the model itself, not {type(model).__name__}")
    # `deepcopy` takes these for copies that it has made already.
    copies: dict[int, Any] = {id(held): None for held in parameters_of(model)}
    stored: dict[Table, _Stored] = {}
    for module in _children_first(model):
        if isinstance(module, _Module | EmbeddingBagCollection):
            copies[id(module)] = _local(module, stored, copies).train(module.training)
    for module in _children_first(model):
        inner = module.module if isinstance(module, DistributedDataParallel) else uncompiled(module)
        if inner is not module:
            copies[id(module)] = copy.deepcopy(inner, copies)
    return copy.deepcopy(model, copies)


def _children_first(module: nn.Module) -> list[nn.Module]:
    return [*(each for child in module.children() for each in _children_first(child)), module]


def _local(
    module: _Module | EmbeddingBagCollection, stored: dict[Table, _Stored], copies: dict[int, Any]
) -> nn.Module:
    if type(module).forward not in (Embedding.forward, EmbeddingBag.forward, EmbeddingBagCollection.forward):
        raise InvalidArgumentError(
            f"{type(module).__name__} overrides the forward of a psrpc module; make that module a child of it"
        )
    if isinstance(module, EmbeddingBagCollection):
        bags = {name: copies[id(bag)] for name, bag in module.embedding_bags.items()}
        return LocalCollection(module._configs, module._is_weighted, bags)
    copies[id(module._updater.ps)] = copies[id(module.table)] = None
    if module.table not in stored:
        stored[module.table] = _stored(module)
    if isinstance(module, EmbeddingBag):
        return LocalEmbeddingBag(module, stored[module.table])
    return LocalEmbedding(module, stored[module.table])


def _stored(module: _Module) -> _Stored:
    table, anchor = module.table, module.anchor
    blocks = list(table.items())
    ids = np.concatenate([np.empty(0, np.uint64), *(keys for keys, _ in blocks)]).view(np.int64)
    order = ids.argsort()
    places, rows, stop = order.argsort(), np.zeros((len(ids) + 2, table.dim), table.dtype), len(ids)
    while blocks:  # Each is freed once it has been copied.
        _, values = blocks.pop()
        rows[places[stop - len(values) : stop]], stop = values, stop - len(values)
    weight = nn.Parameter(torch.from_numpy(rows).to(anchor.device, anchor.dtype), anchor.requires_grad)
    return torch.from_numpy(ids[order]).to(anchor.device), weight
