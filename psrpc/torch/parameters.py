"""A module's dense parameters, kept in one table.

Each parameter has whole rows of its own. So one without a gradient is left out of a push and does not step, as in
`torch.optim`. A last row, written once the others have their first values, identifies the layout.
"""

import hashlib
import time
from collections.abc import Callable, Mapping
from random import SystemRandom
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn

from psrpc.client.blocking import Client
from psrpc.errors import DeadlineError, InvalidArgumentError
from psrpc.optim import Optimizer
from psrpc.protocol.wire.clocks import START
from psrpc.protocol.wire.operation import Array
from psrpc.torch.devices import Download, dtype_of, upload
from psrpc.torch.gradients import Part
from psrpc.torch.updates import updater_of

ROW = 256
_LAYOUT_KEY = [2**64 - 1]
_POLL_S = 0.05
_open: WeakKeyDictionary["Parameters", None] = WeakKeyDictionary()  # In the order made.


class _Place(NamedTuple):
    parameter: torch.Tensor
    rows: slice


class Parameters:
    """Keeps the parameters of `module` in the table `name`, where `optimizer` trains them.

    When a backward pass or a step ends, their gradients are pushed and cleared, and their new values are pulled.
    Under an `Optimizer`, its `step` pushes and pulls instead.
    A new table starts from the values of rank 0, or outside a group from those of the first client to come.

    Args:
        module: Or some of its parameters, by name. Buffers stay local.
        options: `consistency`, `max_staleness`, `reduce` and `codec`, as for `ps.table`.
    """

    _recorder: Callable[..., None] | None = None
    """Set by an `Optimizer`."""

    def __init__(
        self,
        ps: Client,
        name: str,
        module: nn.Module | Mapping[str, torch.Tensor],
        *,
        optimizer: Optimizer | None = None,
        consistency: str | None = None,
        max_staleness: int | None = None,
        reduce: str | None = None,
        codec: str | None = None,
    ) -> None:
        self._updater = updater_of(ps)
        named = _dense(module)
        self._places, rows = [], 0
        for parameter in named.values():
            self._places.append(_Place(parameter, slice(rows, rows := rows - (-parameter.numel() // ROW))))
        self._tensors: list[torch.Tensor] = list(named.values())
        self._keys = np.arange(rows, dtype=np.uint64)
        is_double = any(parameter.dtype == torch.float64 for parameter in named.values())
        table = ps.table(
            name,
            ROW,
            dtype="float64" if is_double else "float32",
            optimizer=optimizer,
            consistency=consistency,
            max_staleness=max_staleness,
            reduce=reduce,
            codec=codec,
        )
        self.table = self._updater.adopt(table)
        self._join(ps, _layout(named))
        self._load(self._first_pull(self._keys))
        self._hooks = [self._watch(parameter) for parameter in named.values()]
        self._updater.parameters.add(self)
        _open[self] = None

    def pull(self) -> None:
        """Load the servers' values into the module, such as after a barrier."""
        self._load(self.table.pull(self._keys))

    def assign(self) -> None:
        """Overwrite the servers' values with the module's, such as after `load_state_dict`."""
        self.table.assign(self._keys, self._pack(self._tensors).result())

    def close(self) -> None:
        """Leave the module with its present values, as a plain one."""
        for hook in self._hooks:
            hook.remove()
        self._updater.parameters.discard(self)
        _open.pop(self, None)

    def _watch(self, parameter: torch.Tensor) -> Any:
        is_trained = parameter.requires_grad  # A frozen one takes no hook, yet may thaw later.
        hook = parameter.requires_grad_().register_post_accumulate_grad_hook(self._on_gradient)  # type: ignore[no-untyped-call]
        parameter.requires_grad_(is_trained)
        return hook

    def _on_gradient(self, _: torch.Tensor) -> None:
        if self._recorder:
            self._recorder()
        else:
            self._updater.current().parameters.add(self)

    def _gradients(self, weight_of: Callable[[torch.Tensor], int] = lambda _: 1) -> Part | None:
        used = [
            (rows, p.grad.to_dense() if weight == 1 else p.grad.to_dense().to(dtype_of(self.table)) * weight)
            for p, rows in self._places
            if p.grad is not None and (weight := weight_of(p))
        ]
        if not used:
            return None
        return np.concatenate([self._keys[rows] for rows, _ in used]), self._pack([grad for _, grad in used])

    def _drop_gradients(self) -> None:
        for parameter, _ in self._places:
            parameter.grad = None

    @torch.no_grad()
    def _pack(self, tensors: list[torch.Tensor]) -> Download:
        zeros = tensors[0].new_zeros(ROW)
        parts = [
            part for t in tensors for part in (t.reshape(-1).to(zeros.device), zeros[: -t.numel() % ROW])
        ]
        return Download(torch.cat(parts).view(-1, ROW), dtype_of(self.table))

    @torch.no_grad()
    def _load(self, values: Array) -> None:
        numbers = upload(values, self._places[0].parameter.device).view(-1)
        for parameter, rows in self._places:
            parameter.copy_(numbers.narrow(0, rows.start * ROW, parameter.numel()).view_as(parameter))

    def _first_pull(self, keys: ArrayLike) -> Array:
        call, ps = self.table._pull(keys, None), self._updater.ps
        if ps._connection._opened.returning and self.table._table.clock:
            # Ranks that died in different rounds return in those. One would wait for a push that never comes.
            call.clock = START
        return ps._driver.run(call)  # type: ignore[no-any-return]

    def _join(self, ps: Client, layout: Array) -> None:
        name, timeout_s = self.table.name, ps._driver.timeout_s
        deadline_s = time.monotonic() + timeout_s
        while not (stored := self._first_pull(_LAYOUT_KEY)).any():
            if not ps.rank and self._fill(ps, layout):
                continue
            if time.monotonic() > deadline_s:
                raise DeadlineError(
                    f"waited {timeout_s:g} s for {'rank 0' if ps.rank else 'another client'} to give {name!r} its "
                    f"first values; if it died doing so, call ps.drop_table({name + '/lock'!r})"
                )
            time.sleep(SystemRandom().uniform(0, _POLL_S))  # Uneven, so that rivals stop meeting.
        if not np.array_equal(stored, layout):
            raise InvalidArgumentError(
                f"table {name!r} holds parameters with other names or shapes; use another name, or drop the table"
            )

    def _fill(self, ps: Client, layout: Array) -> bool:
        """Write the first values, unless another client is at it: a late write would undo others' pushes."""
        lock = ps.table(f"{self.table.name}/lock", dtype="int64")
        claims = lock.push_pull([0], [1]).item()
        try:
            if claims != 1:
                return False
            if not self._first_pull(_LAYOUT_KEY).any():
                self.assign()
                self.table.assign(_LAYOUT_KEY, layout)
        finally:
            lock.push([0], [-1])
        return True


def parameters_of(model: nn.Module) -> list[Parameters]:
    """Those that hold any of the model's parameters."""
    own = set(map(id, model.parameters()))
    return [each for each in _open if not own.isdisjoint(map(id, each._tensors))]


def _dense(module: nn.Module | Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    given = dict(module.named_parameters()) if isinstance(module, nn.Module) else module
    if not isinstance(given, Mapping) or not all(isinstance(p, nn.Parameter) for p in given.values()):
        raise InvalidArgumentError("pass a module, or a dict of its parameters by name")
    if any(map(nn.parameter.is_lazy, given.values())):
        raise InvalidArgumentError("a lazy module has no parameters yet; run it on one batch first")
    named = {name: parameter for name, parameter in given.items() if parameter.numel()}
    if not named:
        raise InvalidArgumentError("the module has no dense parameters; its embeddings need no Parameters")
    holders = {id(place.parameter): other.table.name for other in _open for place in other._places}
    for name, parameter in named.items():
        if not parameter.is_floating_point():
            raise InvalidArgumentError(
                f"parameter {name!r} is {parameter.dtype}; pass a dict of the real ones"
            )
        if holder := holders.get(id(parameter)):
            raise InvalidArgumentError(
                f"parameter {name!r} is in table {holder!r}; close that Parameters first"
            )
    return named


def _layout(named: dict[str, torch.Tensor]) -> Array:
    shapes = repr([(name, tuple(parameter.shape)) for name, parameter in named.items()])
    return np.frombuffer(hashlib.shake_128(shapes.encode()).digest(ROW), np.uint8).reshape(1, ROW)
