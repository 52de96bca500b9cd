"""Embedding modules over tables: a forward pass pulls rows, and a backward pass records their gradients."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from psrpc.client.blocking import Client
from psrpc.errors import InvalidArgumentError
from psrpc.kernels.lookups import collect, spread
from psrpc.protocol.wire.operation import Array
from psrpc.spec import check_choice
from psrpc.torch.compiler import outside_compiler
from psrpc.torch.devices import Download, dtype_of, upload
from psrpc.torch.gradients import Gradient, Part
from psrpc.torch.private import is_in_join, will_accumulate
from psrpc.torch.pulls import Pull
from psrpc.torch.ranks import is_distributed
from psrpc.torch.updates import Updater, updater_of

_ID_DTYPES = {torch.int64, torch.int32, torch.uint64, torch.uint32}
_INT64 = np.dtype(np.int64)
_MODULES_WANTED = "pass a dict whose keys are psrpc.torch embeddings, as in {users: ids}"


class Local(nn.Module):
    """What `to_local` makes of a module."""


class Several:
    """A module that is made of others, and that `prefetch` takes."""

    def _ids_by_module(self, given: Any) -> dict[Any, torch.Tensor]:
        raise NotImplementedError


class _Module(nn.Module):
    _recorder: Callable[..., None] | None = None
    _gradient: Gradient | None = None
    """Both are set by an `Optimizer`."""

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
        self._updater.modules.add(self)
        self.embedding_dim = table.dim
        self.padding_idx = padding_idx
        # It stands for the rows in autograd, and follows `to` and `requires_grad_` on any parent module.
        self.anchor = nn.Parameter(torch.empty(0, dtype=self._table_dtype))
        self.register_load_state_dict_post_hook(_keep_anchor)  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        return f"{self.table.name!r}, {self.embedding_dim}"

    def __getstate__(self) -> NoReturn:
        raise InvalidArgumentError(
            f"the rows of {self.table.name!r} are on the servers, so its module cannot be copied or pickled; "
            "pass its state_dict() to psrpc.torch.save, or copy it with psrpc.torch.to_local"
        )

    def _keys(self, ids: torch.Tensor, *inputs: Any) -> bytes:
        """The ids that need rows, as uint64."""
        numbers = self._numbers(ids)
        return (numbers if self.padding_idx is None else numbers[self._is_real(numbers)]).tobytes()

    def _numbers(self, ids: torch.Tensor) -> Array:
        if type(ids) is not torch.Tensor or ids.dtype not in _ID_DTYPES:
            _check_ids(ids, self.table.name)
        return (ids if ids.is_cpu else ids.cpu()).numpy().astype(_INT64, "C", copy=False)

    def _is_real(self, numbers: Array) -> Array:
        return numbers != signed(self.padding_idx)  # type: ignore[no-any-return]

    def _positions(self, pull: Pull, ids: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Each id's row among the pull's, or one past them for padding."""
        positions = real = positions_of(pull)
        if self.padding_idx is not None:
            positions = np.full(ids.shape, len(pull.keys))
            positions[self._is_real(self._numbers(ids))] = real
        return upload(positions, device).view(ids.shape)

    def _is_spread(self, like: torch.Tensor) -> bool:
        """Whether on this tensor's device it takes a row for each id, and not one for each distinct id."""
        return False

    def _combine(self, rows: torch.Tensor, pull: Pull, *inputs: Any) -> torch.Tensor:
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

    def _combine(self, rows: torch.Tensor, pull: Pull, *inputs: Any) -> torch.Tensor:
        (ids,) = inputs
        if self._is_spread(rows):
            return rows if ids.ndim == 1 else rows.view(*ids.shape, self.embedding_dim)
        return functional.embedding(self._positions(pull, ids, rows.device), *self._padded(rows))

    def _is_spread(self, like: torch.Tensor) -> bool:
        return self.padding_idx is None and like.is_cpu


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

    def _keys(self, ids: torch.Tensor, *inputs: Any) -> bytes:
        return super()._keys(self._pooled(ids, *inputs)[0])

    def _combine(self, rows: torch.Tensor, pull: Pull, *inputs: Any) -> torch.Tensor:
        ids, offsets, weights = self._pooled(*inputs)
        rows, padding = self._padded(rows)
        return functional.embedding_bag(
            self._positions(pull, ids, rows.device),
            rows,
            None if offsets is None else offsets.to(rows.device),
            mode=self.mode,
            per_sample_weights=weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )

    def _pooled(self, ids: Any, offsets: Any = None, weights: Any = None) -> tuple[Any, Any, Any]:
        """Without the ids past a last offset, which some of PyTorch's kernels would add to the last bag."""
        has_end = self.include_last_offset and isinstance(ids, torch.Tensor) and offsets is not None
        if (
            has_end
            and ids.ndim == offsets.ndim == 1
            and len(offsets)
            and 0 <= (end := int(offsets[-1])) < len(ids)
        ):
            return ids[:end], offsets, None if weights is None else weights[:end]
        return ids, offsets, weights


class _Rows(torch.autograd.Function):
    """Puts pulled rows in the graph. One node serves all the tables of a lookup."""

    @staticmethod
    def forward(ctx: Any, pulled: Iterable[tuple[_Module, Pull, Array]], *anchors: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)  # Zeros would still step an optimizer that has momentum.
        outputs, sources, frozen = [], [], []
        for (module, pull, rows), anchor in zip(pulled, anchors, strict=True):
            positions = pull.positions if module._is_spread(anchor) else None
            rows = rows if positions is None else spread(rows, positions)
            output = torch.from_numpy(rows) if anchor.is_cpu else upload(rows, anchor.device)
            outputs.append(
                output := output if anchor.dtype is module._table_dtype else output.to(anchor.dtype)
            )
            sources.append((module, pull.keys, positions))
            if not anchor.requires_grad:
                frozen.append(output)
        ctx.sources = sources
        ctx.mark_non_differentiable(*frozen)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        # Optimizers spend no time on anchors with no gradient, but DistributedDataParallel needs them.
        is_needed = is_distributed()
        results: list[torch.Tensor | None] = []
        parts: list[tuple[_Module, Part]] = []
        for (module, keys, positions), gradient, (node, _) in zip(
            ctx.sources, gradients, ctx.next_functions, strict=True
        ):
            if gradient is None:
                results.append(None)
                continue
            is_kept, dtype = will_accumulate(node), module._table_dtype
            results.append(None if is_kept and not is_needed else gradient.new_empty(0))
            if is_kept and positions is None:
                parts.append((module, (keys, Download(gradient, dtype))))
            elif is_kept:
                values = _on_host(gradient if gradient.dtype is dtype else gradient.to(dtype))
                parts.append((module, (keys, collect(values, positions, len(keys)))))
        ctx.sources[0][0]._updater.record(parts)
        return None, *results


def lookup(inputs: Mapping[Any, Any]) -> dict[Any, torch.Tensor]:
    """`{module: ids}` gives `{module: module(ids)}`, in one round trip. A tuple stands for several arguments."""
    if _are_local(inputs):
        return {module: module(*_arguments(given)) for module, given in inputs.items()}
    return outside_compiler(_lookup, inputs)


def prefetch(inputs: Mapping[Any, Any], *, stale: bool = False) -> None:
    """Start the pulls of a later `lookup(inputs)`, or of the same modules called one by one with these ids.

    The rows will reflect this client's gradients: inside a step, or under an `Optimizer`, the pull follows the
    push. With `stale` it starts at once, and may miss one push.
    """
    if not _are_local(inputs):
        outside_compiler(_prefetch, inputs, stale)


def pull_rows(modules: Sequence[_Module], keys: list[bytes]) -> tuple[list[Pull], tuple[torch.Tensor, ...]]:
    """Some modules' rows, in one round trip and in the graph."""
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        raise _traced_error(modules[0].table.name)
    if is_in_join() and torch.is_grad_enabled():
        _check_join(modules)
    pulls, arrays = modules[0]._updater.pulls.rows([module.table for module in modules], keys)
    anchors = [module.anchor for module in modules]
    return pulls, _Rows.apply(zip(modules, pulls, arrays, strict=True), *anchors)  # type: ignore[no-untyped-call]


def positions_of(pull: Pull) -> Array:
    return np.arange(len(pull.keys)) if pull.positions is None else pull.positions.astype(np.int64)


def signed(key: Any) -> int:
    return (int(key) + 2**63) % 2**64 - 2**63


def _prefetch(inputs: Mapping[Any, Any], stale: bool) -> None:
    for module in [module for module in inputs if isinstance(module, Several)]:
        inputs = {each: inputs[each] for each in inputs if each is not module} | module._ids_by_module(
            inputs[module]
        )
    updater = _updater_of_all(inputs)
    keys = [module._keys(*_arguments(given)) for module, given in inputs.items()]
    waits = updater.step or (torch.is_grad_enabled() and any(module._recorder for module in inputs))
    updater.pulls.prefetch([module.table for module in inputs], keys, stale, start=stale or not waits)


def _lookup(inputs: Mapping[Any, Any]) -> dict[Any, torch.Tensor]:
    _updater_of_all(inputs)
    calls = [(module, _arguments(given)) for module, given in inputs.items()]
    pulls, tensors = pull_rows(list(inputs), [module._keys(*arguments) for module, arguments in calls])
    return {
        module: module._combine(rows, pull, *arguments)
        for (module, arguments), pull, rows in zip(calls, pulls, tensors, strict=True)
    }


def _are_local(inputs: Mapping[Any, Any]) -> bool:
    if not isinstance(inputs, Mapping):
        raise InvalidArgumentError(_MODULES_WANTED)
    return all(isinstance(module, Local) for module in inputs)


def _updater_of_all(inputs: Mapping[Any, Any]) -> Updater:
    if None in (updaters := {module._updater if isinstance(module, _Module) else None for module in inputs}):
        raise InvalidArgumentError(_MODULES_WANTED)
    if len(updaters) > 1:
        raise InvalidArgumentError("these modules belong to different clients; make one call for each client")
    return updaters.pop()  # type: ignore[return-value]


def _arguments(given: Any) -> tuple[Any, ...]:
    return given if isinstance(given, tuple) and given else (given,)


def _keep_anchor(module: _Module, _: Any) -> None:
    """`load_state_dict(assign=True)` replaces it, and `zero_grad` would then miss the rows."""
    if module._gradient:
        module.anchor = module._gradient.anchor  # type: ignore[assignment]


def _on_host(tensor: torch.Tensor) -> Array:
    try:
        return tensor.numpy()  # Several times faster than with `force`.
    except RuntimeError:
        return tensor.numpy(force=True)


def _check_join(modules: Sequence[_Module]) -> None:
    if any(module._gradient and module._gradient.misses_join for module in modules):
        raise InvalidArgumentError(
            "this Join leaves out the psrpc.torch.Optimizer, so a step would hang once a rank has run out of "
            "inputs; use Join([ddp, optimizer]), or pass the DDP wrapper to the Optimizer"
        )


def _check_ids(ids: Any, name: str) -> None:
    if not isinstance(ids, torch.Tensor) or ids.dtype not in _ID_DTYPES:
        given = ids.dtype if isinstance(ids, torch.Tensor) else type(ids).__name__
        raise InvalidArgumentError(f"ids for {name!r} must be a tensor of int64, not {given}")
    try:
        ids.numpy(force=True)
    except RuntimeError:  # It only stands for a tensor.
        raise _traced_error(name) from None


def _traced_error(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"the rows of {name!r} are on the servers, so they cannot be traced or exported; "
        "do that to psrpc.torch.to_local(model)"
    )
