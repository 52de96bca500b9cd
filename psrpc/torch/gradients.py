"""Rows' gradients that wait for an optimizer, and the tensors through which PyTorch's tools reach them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from psrpc.errors import InvalidArgumentError
from psrpc.protocol.wire.operation import Array
from psrpc.torch import private
from psrpc.torch.devices import Download

Rows = tuple[Array, Array]
"""Keys, which may repeat, and their gradients."""
Part = tuple[Array, Array | Download]
"""The same, perhaps still on their way from a device."""
_HARMLESS = ("detach_", "requires_grad_", "share_memory_")


def joined(parts: Sequence[Part]) -> Rows:
    if len(parts) == 1:
        keys, values = parts[0]
        return keys, values.result() if isinstance(values, Download) else values
    all_keys, all_values = zip(*(joined([part]) for part in parts), strict=True)
    return np.concatenate(all_keys), np.concatenate(all_values)


class Gradient:
    """One table's. It lasts as long as the `grad` of `anchor`, which stands for it."""

    norm: Callable[["Gradient", float], float]
    """The optimizer's, since other ranks have the rest of the gradient."""
    on_change: Callable[[], None]

    def __init__(self, anchor: torch.Tensor) -> None:
        self.anchor = anchor
        self.has_stepped = False
        self._parts: list[Part] = []
        self._proxy = Proxy.of(anchor, self)

    def add(self, part: Part) -> None:
        self._parts.append(part)
        self.has_stepped = False

    def rows(self) -> Rows | None:
        self.notice_clearing()
        if not self._parts:
            return None
        self._parts = [rows := joined(self._parts)]
        return rows

    def scale(self, factor: float) -> None:
        if factor != 1 and (rows := self.rows()):
            with np.errstate(all="ignore"):
                self._parts = [(rows[0], rows[1] * factor)]  # A push may still be reading the old ones.
        self.on_change()

    def clear(self) -> None:
        self._parts = []
        self.on_change()

    def notice_clearing(self) -> None:
        # DistributedDataParallel may put a tensor of its own in place of the proxy, or of None.
        if (grad := self.anchor.grad) is not self._proxy and (grad is None or self.has_stepped):
            self.clear()

    def show(self) -> None:
        try:
            self.anchor.grad = self._proxy
        except RuntimeError:  # The module has another dtype or device now.
            self.anchor.grad = self._proxy = Proxy.of(self.anchor, self)


class Proxy(torch.Tensor):
    """A gradient with no elements. Scaling it, clearing it and taking its norm act on the rows'."""

    gradient: Gradient | None = None
    has_overflow: Callable[[], bool] | None = None
    """If set, a GradScaler hears its answer."""

    @classmethod
    def of(cls, anchor: torch.Tensor, gradient: Gradient | None = None) -> "Proxy":
        proxy = anchor.new_empty(0).as_subclass(cls)
        proxy.gradient = gradient
        return proxy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first, kwargs = getattr(func, "__name__", ""), args[0] if args else None, kwargs or {}
        if name == private.UNSCALE:
            _unscale(*args)
        elif name in _BY_LIST:
            return [_BY_LIST[name](tensor, *args[1:], **kwargs) for tensor in args[0]]
        elif isinstance(first, Proxy) and func is torch.linalg.vector_norm:
            order = float(args[1] if args[1:] else kwargs.get("ord", 2))
            return first.new_tensor(first.gradient.norm(first.gradient, order) if first.gradient else 0)
        elif isinstance(first, Proxy) and first.gradient:
            _change(first.gradient, name, *args[1:2])
        return torch.Tensor.__torch_function__(func, (), args, kwargs)  # type: ignore[no-untyped-call]


_BY_LIST: dict[str, Callable[..., Any]] = {
    private.FOREACH + "norm": torch.linalg.vector_norm,
    private.FOREACH + "mul_": torch.Tensor.mul_,
    private.FOREACH + "zero_": torch.Tensor.zero_,
    private.FOREACH + "clamp_min_": torch.Tensor.clamp_min_,
}


def _unscale(grads: list[torch.Tensor], found_inf: torch.Tensor, factor: torch.Tensor) -> None:
    number = factor.item()
    for grad in grads:
        if isinstance(grad, Proxy):
            if grad.gradient:
                grad.gradient.scale(number)
            if grad.has_overflow and grad.has_overflow():
                found_inf.fill_(1)


def _change(gradient: Gradient, name: str, operand: Any = None) -> None:
    if name == "zero_":
        gradient.clear()
    elif name in ("mul_", "div_") and operand is not None:
        gradient.scale(float(operand) if name == "mul_" else 1 / float(operand))
    elif name.endswith("_") and not name.endswith("__") and name not in _HARMLESS:
        raise InvalidArgumentError(
            f"the gradient of a table's rows can be scaled, clipped by norm and cleared, but has no {name}; "
            "leave out the parameters that have no elements"
        )
