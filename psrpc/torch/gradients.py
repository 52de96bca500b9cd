"""Rows' gradients that wait for an optimizer, and the tensors through which PyTorch's tools reach them."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch

from psrpc.errors import InvalidArgumentError
from psrpc.protocol.wire.operation import Array
from psrpc.torch import private
from psrpc.torch.compiler import outside_compiler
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

    norm: Callable[["Gradient", float, bool], float]
    """The optimizer's, since other ranks have the rest of the gradient. The flag says that all ranks ask."""
    on_change: Callable[[], None]
    misses_join = False
    """Its optimizer has other ranks, and `ddp.join()` would not cover it."""

    def __init__(self, anchor: torch.Tensor) -> None:
        self.anchor = anchor
        self.has_stepped = self.is_unscaled = False
        self._parts: list[Part] = []
        self._proxy = Proxy.of(anchor, self)

    def add(self, part: Part) -> None:
        self._parts.append(part)
        self.has_stepped = self.is_unscaled = False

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
        if (grad := self.anchor.grad) is self._proxy:
            return
        if isinstance(grad, Proxy) and grad.gradient is self:  # As after `p.grad = p.grad / 4`.
            self.show()
            self.scale(1 if grad.factor is None else grad.factor)
        elif grad is None or self.has_stepped:
            # DDP may put its own tensor in place of the proxy, or of None.
            self.clear()

    def show(self) -> None:
        try:
            self.anchor.grad = self._proxy
        except RuntimeError:  # The module has another dtype or device now.
            self.anchor.grad = self._proxy = Proxy.of(self.anchor, self)


class Proxy(torch.Tensor):
    """A gradient with no elements. Scaling it, clearing it and taking its norm act on the rows'."""

    gradient: Gradient | None = None
    factor: float | None = None
    """Set in a multiple of the gradient, such as `grad / 4`, which counts only once it is assigned."""
    has_overflow: Callable[[], bool] | None = None
    """If set, a GradScaler hears its answer."""

    @classmethod
    def of(cls, like: torch.Tensor, gradient: Gradient | None = None, factor: float | None = None) -> "Proxy":
        proxy = like.new_empty(0).as_subclass(cls)
        proxy.gradient, proxy.factor = gradient, factor
        return proxy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return outside_compiler(cls._call, func, args, kwargs or {})

    @staticmethod
    def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if name == "mul" and args[1:] and isinstance(args[1], Proxy):
            args = args[1], args[0]
        if name == private.UNSCALE:
            _unscale(*args)
        elif name in _BY_LIST:
            return [_BY_LIST[name](tensor, *args[1:], **kwargs) for tensor in args[0]]
        elif args and isinstance(first := args[0], Proxy):
            operand = args[1] if args[1:] else None
            if func is torch.linalg.vector_norm or name in ("norm", "linalg_norm"):
                order = operand or kwargs.get("ord") or kwargs.get("p") or 2
                return first._norm(2.0 if order == "fro" else float(order), func is torch.linalg.vector_norm)
            if first.gradient and (result := first._apply(first.gradient, func, name, operand)) is not None:
                return result
        return torch.Tensor.__torch_function__(func, (), args, kwargs)  # type: ignore[no-untyped-call]

    def _norm(self, order: float, may_meet: bool) -> torch.Tensor:
        size = self.gradient.norm(self.gradient, order, may_meet) if self.gradient else 0
        return self.new_tensor(size * (1 if self.factor is None else abs(self.factor)))

    def _apply(self, gradient: Gradient, func: Any, name: str, operand: Any) -> "Proxy | None":
        """None if the function has only its usual result."""
        is_number = isinstance(operand, Real) or (type(operand) is torch.Tensor and operand.numel() == 1)
        if name == "detach" or func == _DATA.__get__:
            return Proxy.of(self, gradient, self.factor)
        if func == _DATA.__set__ and isinstance(operand, Proxy) and operand.factor is not None:
            gradient.scale(operand.factor)
        elif name.rstrip("_") in ("mul", "div") and is_number:
            factor = float(operand) if name.startswith("mul") else 1 / float(operand)
            if self.factor is None and name.endswith("_"):
                gradient.scale(factor)
                return self
            result = self if name.endswith("_") else Proxy.of(self, gradient)
            result.factor = factor * (1 if self.factor is None else self.factor)
            return result
        elif name == "zero_" and self.factor is None:
            gradient.clear()
        elif name.endswith("_") and not name.endswith("__") and name not in _HARMLESS:
            raise InvalidArgumentError(
                f"the gradient of a table's rows can be scaled, clipped by norm and cleared, but has no {name}; "
                "leave out the parameters that have no elements"
            )
        return None


_DATA: Any = torch.Tensor.data
_BY_LIST: dict[str, Callable[..., Any]] = {
    private.FOREACH + "norm": torch.linalg.vector_norm,
    private.FOREACH + "mul_": torch.Tensor.mul_,
    private.FOREACH + "div_": torch.Tensor.div_,
    private.FOREACH + "zero_": torch.Tensor.zero_,
    private.FOREACH + "clamp_min_": torch.Tensor.clamp_min_,
}


def _unscale(grads: list[torch.Tensor], found_inf: torch.Tensor, factor: torch.Tensor) -> None:
    number = factor.item()
    for grad in grads:
        if isinstance(grad, Proxy):
            # An optimizer that is stepped apart may hold the anchor too.
            if grad.gradient and number != 1 and not grad.gradient.is_unscaled:
                grad.gradient.scale(number)
                grad.gradient.is_unscaled = True
            if grad.has_overflow and grad.has_overflow():
                found_inf.fill_(1)
