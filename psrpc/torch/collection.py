"""TorchRec's `EmbeddingBagCollection` over tables. TorchRec is imported only when one is made."""
# mypy: disable-error-code="import-not-found, import-untyped"

from collections import Counter
from collections.abc import Iterable
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from psrpc.client.blocking import Client
from psrpc.errors import InvalidArgumentError
from psrpc.init import Uniform
from psrpc.torch.compiler import outside_compiler
from psrpc.torch.devices import upload
from psrpc.torch.embedding import EmbeddingBag, Several, positions_of, pull_rows


class Collection(nn.Module):
    """What TorchRec asks of a collection, wherever its rows are."""

    def __init__(self, tables: list[Any], is_weighted: bool, bags: dict[str, nn.Module]) -> None:
        super().__init__()
        self.embedding_bags = nn.ModuleDict(bags)
        self._configs, self._is_weighted = tables, is_weighted
        self._features = [(table.name, feature) for table in tables for feature in table.feature_names]
        self._widths = [table.embedding_dim for table in tables for _ in table.feature_names]
        uses = Counter(feature for _, feature in self._features)
        self._keys = [
            feature if uses[feature] == 1 else f"{feature}@{table}" for table, feature in self._features
        ]

    def embedding_bag_configs(self) -> list[Any]:
        return self._configs

    def is_weighted(self) -> bool:
        return self._is_weighted

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def _inverse(self, features: Any) -> torch.Tensor | None:
        """For a batch whose repeated bags are given once: by feature, the bag of each example."""
        if (inverse := features.inverse_indices_or_none()) is None:
            return None
        names, indices = inverse
        return indices[[names.index(feature) for _, feature in self._features]]  # type: ignore[no-any-return]

    def _keyed(self, values: torch.Tensor) -> Any:
        from torchrec.sparse.jagged_tensor import KeyedTensor

        return KeyedTensor(keys=self._keys, length_per_key=self._widths, values=values)


class EmbeddingBagCollection(Collection, Several):
    """TorchRec's module of this name, with a table for each `EmbeddingBagConfig`, under the config's name.

    `options` are TorchRec's `is_weighted` and `device`, and those of `ps.table`.
    """

    def __init__(self, ps: Client, tables: Iterable[Any], **options: Any) -> None:
        is_weighted, device = bool(options.pop("is_weighted", False)), options.pop("device", None)
        _check(tables := list(tables), is_weighted, options)
        for table in tables:  # TorchRec does this too, and its models rely on it.
            table.feature_names = table.feature_names or [table.name]
        super().__init__(tables, is_weighted, {table.name: _bag(ps, table, options) for table in tables})
        self._is_mean = [_mode(table) == "mean" for table in tables for _ in table.feature_names]
        widest = max(self._widths)
        self._columns = [at * widest + i for at, width in enumerate(self._widths) for i in range(width)]
        self.to(device)

    def forward(self, features: Any) -> Any:
        """A `KeyedJaggedTensor` gives a `KeyedTensor`, with one request and one pooling pass."""
        return self._keyed(outside_compiler(self._pool, features))

    def _places(self, features: Any) -> list[int]:
        places = {key: place for place, key in enumerate(features.keys())}
        if missing := [feature for _, feature in self._features if feature not in places]:
            raise InvalidArgumentError(f"the batch has no feature {missing[0]!r}; it has {', '.join(places)}")
        return [places[feature] for _, feature in self._features]

    def _ids_by_module(self, features: Any) -> dict[Any, torch.Tensor]:
        ids = features.values().cpu().split(features.length_per_key())
        parts: dict[str, list[torch.Tensor]] = {}
        for (table, _), place in zip(self._features, self._places(features), strict=True):
            parts.setdefault(table, []).append(ids[place])
        return {
            self.embedding_bags[table]: torch.cat(own) if own[1:] else own[0] for table, own in parts.items()
        }

    def _pool(self, features: Any) -> torch.Tensor:
        ids = self._ids_by_module(features)
        pulls, tables = pull_rows(list(ids), [bag._keys(own) for bag, own in ids.items()])
        widest, device, places = max(self._widths), tables[0].device, self._places(features)
        rows = torch.cat(
            [
                own if own.shape[1] == widest else functional.pad(own, (0, widest - own.shape[1]))
                for own in tables
            ]
        )
        starts = accumulate((len(pull.keys) for pull in pulls), initial=0)
        positions = np.concatenate(
            [positions_of(pull) + start for pull, start in zip(pulls, starts, strict=False)]
        )

        def in_order(given: torch.Tensor, sizes: list[int]) -> torch.Tensor:
            parts = given.split(sizes)  # type: ignore[no-untyped-call]
            return torch.cat([parts[place] for place in places]).to(device)

        strides = features.stride_per_key()
        lengths, bags = in_order(features.lengths(), strides), [strides[place] for place in places]
        weights = (
            in_order(features.weights(), features.length_per_key()).to(rows.dtype)
            if self._is_weighted
            else None
        )
        pooled = functional.embedding_bag(
            upload(positions, device),
            rows,
            lengths.cumsum(0) - lengths,
            mode="sum",
            per_sample_weights=weights,
        )
        if any(self._is_mean):
            pooled = pooled / (lengths * upload(np.repeat(self._is_mean, bags), device)).clamp(min=1)[:, None]
        if (inverse := self._inverse(features)) is None:
            if len(set(bags)) > 1:
                raise InvalidArgumentError(
                    "features with different batch sizes need the batch's inverse_indices"
                )
            values = pooled.view(len(bags), bags[0], widest).transpose(0, 1).flatten(1)
        else:
            values = pooled[inverse.to(device).T + upload(np.cumsum(bags) - bags, device)].flatten(1)
        return values if values.shape[1] == len(self._columns) else values[:, self._columns]


def _mode(table: Any) -> str:
    return str(table.pooling.name).lower()


def _check(tables: list[Any], is_weighted: bool, options: dict[str, Any]) -> None:
    try:
        from torchrec.modules.embedding_configs import EmbeddingBagConfig
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"EmbeddingBagCollection needs TorchRec ({error}); install torchrec and fbgemm-gpu",
            name=error.name,
        ) from None
    if not tables or not all(isinstance(table, EmbeddingBagConfig) for table in tables):
        raise InvalidArgumentError(
            "tables must be a list of TorchRec's EmbeddingBagConfig, with at least one"
        )
    if "padding_idx" in options:
        raise InvalidArgumentError("a collection has no padding_idx; leave such ids out of the batch")
    for name, count in Counter(table.name for table in tables).items():
        if count > 1 or "." in name:
            raise InvalidArgumentError(f"each table needs a name of its own with no dot, unlike {name!r}")
    for table in tables:
        if _mode(table) not in ("sum",) + ("mean",) * (not is_weighted):
            raise InvalidArgumentError(f"table {table.name!r} must pool by sum, or without weights by mean")
        is_default = isinstance(table.init_fn, partial) and table.init_fn.func is nn.init.uniform_
        if not is_default and "init" not in options:
            raise InvalidArgumentError(
                f"servers cannot run the init_fn of table {table.name!r}; pass init=, such as psrpc.init.Normal()"
            )


def _bag(ps: Client, table: Any, options: dict[str, Any]) -> EmbeddingBag:
    make = partial(
        EmbeddingBag,
        ps,
        table.name,
        table.embedding_dim,
        mode=_mode(table),
        include_last_offset=True,
        **options,
    )
    if "init" in options:
        return make()
    init = Uniform(table.init_fn.keywords.get("a", 0), table.init_fn.keywords.get("b", 1))
    try:
        return make(init=init)
    except InvalidArgumentError:  # An omitted option matches an existing table. Any other cause comes again.
        return make()
