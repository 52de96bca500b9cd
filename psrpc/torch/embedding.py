"""Embedding modules over tables: a forward pass pulls rows, and a backward pass records their gradients."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from psrpc.client.arrays import as_keys
from psrpc.client.blocking import Client
from psrpc.errors import InvalidArgumentError
from psrpc.kernels.keys import unique
from psrpc.protocol.wire.operation import Array
from psrpc.spec import check_choice
from psrpc.torch.devices import Download, dtype_of, upload
from psrpc.torch.private import will_accumulate
from psrpc.torch.ranks import is_distributed
from psrpc.torch.updates import Updater, updater_of

_ID_DTYPES = (torch.int64, torch.int32, torch.uint64, torch.uint32)


class _Selection(NamedTuple):
    keys: Array
    positions: Array | None
    """Each id's row among those of `keys`, or one past them for padding. None: the same order."""


class _Module(nn.Module):
    _recorder: Callable[..., None] | None = None
    """Set by an `Optimizer`."""

    def __init__(
        self, ps: Client, name: str, dim: int, padding_idx: int | None, options: dict[str, Any]
    ) -> None:
        super().__init__()
        if not (
            padding_idx is None or (isinstance(padding_idx, Integral) and -(2**63) <= padding_idx < 2**64)
        ):
            raise InvalidArgumentError(f"padding_idx must be an integer of 64 bits, not {padding_idx!r}")
        if isinstance(options.get("dtype"), torch.dtype):
            options["dtype"] = str(options["dtype"]).removeprefix("torch.")
        self._updater = updater_of(ps)
        table = ps.table(name, dim, **options)
        self._table_dtype = dtype_of(table)
        self.table = self._updater.adopt(table)
        self.embedding_dim = table.dim
        self.padding_idx = padding_idx
        # It stands for the rows in autograd, and follows `to` and `requires_grad_` on any parent module.
        self.anchor = nn.Parameter(torch.empty(0, dtype=self._table_dtype))

    def extra_repr(self) -> str:
        return f"{self.table.name!r}, {self.embedding_dim}"

    def __getstate__(self) -> NoReturn:
        raise InvalidArgumentError(
            f"the rows of {self.table.name!r} are on the servers, so its module cannot be copied or pickled; "
            "save model.state_dict() and call ps.checkpoint(name), or make another module on the same table"
        )

    def _select(self, ids: torch.Tensor) -> _Selection:
        if not isinstance(ids, torch.Tensor) or ids.dtype not in _ID_DTYPES:
            given = ids.dtype if isinstance(ids, torch.Tensor) else type(ids).__name__
            raise InvalidArgumentError(f"ids for {self.table.name!r} must be a tensor of int64, not {given}")
        keys = as_keys((ids if ids.is_cpu else ids.cpu()).numpy().flatten())  # A copy: `ids` may be reused.
        if self.padding_idx is None:
            return _Selection(keys, None)
        is_real = keys != np.uint64(int(self.padding_idx) % 2**64)
        real = _distinct(keys[is_real])
        positions = np.full(len(keys), len(real.keys))
        positions[is_real] = real.positions
        return _Selection(real.keys, positions)

    def _combine(self, rows: torch.Tensor, positions: Array | None, *inputs: Any) -> torch.Tensor:
        raise NotImplementedError

    def _padded(self, rows: torch.Tensor) -> tuple[torch.Tensor, int | None]:
        return (rows, None) if self.padding_idx is None else (functional.pad(rows, (0, 0, 0, 1)), len(rows))


class Embedding(_Module):
    """`nn.Embedding` over the table `name`, for any 64-bit ids. `options` are those of `ps.table`."""

    def __init__(
        self, ps: Client, name: str, dim: int, *, padding_idx: int | None = None, **options: Any
    ) -> None:
        super().__init__(ps, name, dim, padding_idx, options)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return lookup({self: (input,)})[self]

    def _combine(self, rows: torch.Tensor, positions: Array | None, *inputs: Any) -> torch.Tensor:
        (ids,) = inputs
        if positions is not None:
            rows = functional.embedding(upload(positions, rows.device), *self._padded(rows))
        return rows if ids.ndim == 1 else rows.view(*ids.shape, self.embedding_dim)


class EmbeddingBag(_Module):
    """`nn.EmbeddingBag` over the table `name`, except that `mode` is "sum" by default."""

    def __init__(
        self,
        ps: Client,
        name: str,
        dim: int,
        *,
        mode: str = "sum",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        **options: Any,
    ) -> None:
        check_choice("mode", mode, ("sum", "mean", "max"))
        super().__init__(ps, name, dim, padding_idx, options)
        self.mode = mode
        self.include_last_offset = include_last_offset

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return lookup({self: (input, offsets, per_sample_weights)})[self]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"

    def _select(self, ids: torch.Tensor) -> _Selection:
        selection = super()._select(ids)
        return _distinct(selection.keys) if selection.positions is None else selection

    def _combine(self, rows: torch.Tensor, positions: Array | None, *inputs: Any) -> torch.Tensor:
        assert positions is not None
        ids, offsets, weights = inputs + (None,) * (3 - len(inputs))
        rows, padding = self._padded(rows)
        return functional.embedding_bag(
            upload(positions, rows.device).view(ids.shape),
            rows,
            None if offsets is None else offsets.to(rows.device),
            mode=self.mode,
            per_sample_weights=weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )


class _Rows(torch.autograd.Function):
    """Puts pulled rows in the graph. One node serves all the tables of a lookup."""

    @staticmethod
    def forward(ctx: Any, pulled: list[tuple[_Module, Array, Array]], *anchors: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)  # Zeros would still step an optimizer that has momentum.
        ctx.sources = [(module, keys) for module, keys, _ in pulled]
        outputs = [
            upload(rows, a.device).to(a.dtype) for (_, _, rows), a in zip(pulled, anchors, strict=True)
        ]
        ctx.mark_non_differentiable(
            *(o for o, a in zip(outputs, anchors, strict=True) if not a.requires_grad)
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        updater, update = ctx.sources[0][0]._updater, None
        # Optimizers spend no time on anchors with no gradient, but DistributedDataParallel needs them.
        is_needed, results = is_distributed(), []
        for (module, keys), gradient, (node, _) in zip(
            ctx.sources, gradients, ctx.next_functions, strict=True
        ):
            if is_kept := gradient is not None and will_accumulate(node):
                part = keys, Download(gradient, module._table_dtype)
                if record := updater.recorders.get(module.table):
                    record(part)
                else:
                    (update := update or updater.current()).add(module.table, part)
            results.append(None if gradient is None or (is_kept and not is_needed) else gradient.new_empty(0))
        return None, *results


def lookup(inputs: Mapping[Any, Any]) -> dict[Any, torch.Tensor]:
    """`{module: ids}` gives `{module: module(ids)}`, in one round trip. A tuple stands for several arguments."""
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_lookup)(inputs)  # type: ignore[no-any-return, no-untyped-call]
    return _lookup(inputs)


def prefetch(inputs: Mapping[Any, Any], *, stale: bool = False) -> None:
    """Start the pulls of a later `lookup(inputs)`, or of the same modules called one by one with these ids.

    The rows will reflect this client's gradients: inside a step, or under an `Optimizer`, the pull follows the
    push. With `stale` it starts at once, and may miss one push.
    """
    if updater := _updater_of_all(inputs):
        wanted = [
            (module.table, module._select(_arguments(given)[0]).keys) for module, given in inputs.items()
        ]
        is_trained = torch.is_grad_enabled() and any(module._recorder for module in inputs)
        updater.pulls.prefetch(wanted, stale, start=stale or not (updater.step or is_trained))


def _lookup(inputs: Mapping[Any, Any]) -> dict[Any, torch.Tensor]:
    if not (updater := _updater_of_all(inputs)):
        return {}
    calls = [(module, _arguments(given)) for module, given in inputs.items()]
    selections = {module: module._select(arguments[0]) for module, arguments in calls}
    arrays = updater.pulls.rows([(module.table, keys) for module, (keys, _) in selections.items()])
    pulled = [(module, selections[module].keys, rows) for module, rows in zip(inputs, arrays, strict=True)]
    tensors = _Rows.apply(pulled, *(module.anchor for module in inputs))  # type: ignore[no-untyped-call]
    return {
        module: module._combine(rows, selections[module].positions, *arguments)
        for (module, arguments), rows in zip(calls, tensors, strict=True)
    }


def _updater_of_all(inputs: Mapping[Any, Any]) -> Updater | None:
    if not isinstance(inputs, Mapping) or not all(isinstance(module, _Module) for module in inputs):
        raise InvalidArgumentError("pass a dict whose keys are psrpc.torch embeddings, as in {users: ids}")
    if len(updaters := {module._updater for module in inputs}) > 1:
        raise InvalidArgumentError("these modules belong to different clients; make one call for each client")
    return updaters.pop() if updaters else None


def _arguments(given: Any) -> tuple[Any, ...]:
    return given if isinstance(given, tuple) and given else (given,)


def _distinct(keys: Array) -> _Selection:
    distinct, inverse = unique(keys)
    return _Selection(distinct, np.arange(len(keys)) if inverse is None else inverse.astype(np.int64))
