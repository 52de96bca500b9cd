"""How a push changes a row. These are definitions only; the servers run them."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from numbers import Real
from typing import Any, ClassVar

from psrpc.errors import InvalidArgumentError

__all__ = ["FTRL", "SGD", "Adagrad", "Adam", "Optimizer", "RMSProp", "RowwiseAdagrad"]

# Every parameter must survive float32: an eps that rounds to 0, or a decay that rounds to 1, gives NaN.
_LARGEST = 1e38
_DECAY = (0.0, 1 - 1e-7)
_RANGES = {"eps": (1e-30, _LARGEST), "alpha": _DECAY, "beta1": _DECAY, "beta2": _DECAY}


@dataclass(frozen=True)
class Optimizer:
    """Base of the optimizers. docs/optimizers.md gives their formulas."""

    name: ClassVar[str]
    lr: float

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, self._checked(field.name, getattr(self, field.name)))

    def parameters(self) -> dict[str, float]:
        """Every parameter as a number, by its name on the wire."""
        return {field.name: float(getattr(self, field.name)) for field in fields(self)}

    @classmethod
    def _from_parameters(cls, parameters: dict[str, Any]) -> "Optimizer":
        return cls(**parameters)

    def _checked(self, parameter: str, value: Any) -> Any:
        low, high = _RANGES.get(parameter, (0.0, _LARGEST))
        if isinstance(value, bool) or not isinstance(value, Real) or not low <= value <= high:  # type: ignore[operator]
            raise InvalidArgumentError(
                f"{type(self).__name__}'s {parameter} must be a number from {low:.7g} to {high:.7g}, "
                f"not {value!r:.80}"
            )
        return float(value)


@dataclass(frozen=True)
class SGD(Optimizer):
    """Gradient descent, as `torch.optim.SGD`. It keeps state only with `momentum`."""

    name: ClassVar[str] = "sgd"
    lr: float = 1e-3
    momentum: float = 0.0
    _: KW_ONLY
    weight_decay: float = 0.0
    nesterov: bool = False

    def _checked(self, parameter: str, value: Any) -> Any:
        if parameter != "nesterov":
            return super()._checked(parameter, value)
        if value not in (False, True):
            raise InvalidArgumentError(f"SGD's nesterov must be True or False, not {value!r:.80}")
        if value and not self.momentum:
            raise InvalidArgumentError("SGD's nesterov needs a momentum above 0")
        return bool(value)


@dataclass(frozen=True)
class Adagrad(Optimizer):
    """A rate per number that falls with its summed squared gradients, as `torch.optim.Adagrad`."""

    name: ClassVar[str] = "adagrad"
    lr: float = 1e-2
    _: KW_ONLY
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10


@dataclass(frozen=True)
class RowwiseAdagrad(Optimizer):
    """Adagrad with one sum per row, which halves the memory of a wide table."""

    name: ClassVar[str] = "rowwise_adagrad"
    lr: float = 1e-2
    _: KW_ONLY
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10


@dataclass(frozen=True)
class RMSProp(Optimizer):
    """A rate per number that follows its recent squared gradients, as `torch.optim.RMSprop`."""

    name: ClassVar[str] = "rmsprop"
    lr: float = 1e-2
    _: KW_ONLY
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0


@dataclass(frozen=True)
class Adam(Optimizer):
    """As `torch.optim.Adam`, with steps counted per row."""

    name: ClassVar[str] = "adam"
    lr: float = 1e-3
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    def parameters(self) -> dict[str, float]:
        beta1, beta2 = self.betas
        return {
            "lr": self.lr,
            "beta1": beta1,
            "beta2": beta2,
            "eps": self.eps,
            "weight_decay": self.weight_decay,
        }

    @classmethod
    def _from_parameters(cls, parameters: dict[str, Any]) -> "Adam":
        betas = parameters.pop("beta1"), parameters.pop("beta2")
        return cls(betas=betas, **parameters)

    def _checked(self, parameter: str, value: Any) -> Any:
        if parameter != "betas":
            return super()._checked(parameter, value)
        if not isinstance(value, tuple | list) or len(value) != 2:
            raise InvalidArgumentError(f"Adam's betas must be a pair such as (0.9, 0.999), not {value!r:.80}")
        return super()._checked("beta1", value[0]), super()._checked("beta2", value[1])


@dataclass(frozen=True)
class FTRL(Optimizer):
    """FTRL-Proximal (McMahan et al., 2013). With `l1`, weights that explain little are exactly 0."""

    name: ClassVar[str] = "ftrl"
    lr: float = 0.1
    l1: float = 0.0
    l2: float = 0.0
    _: KW_ONLY
    beta: float = 1.0


_KINDS = {kind.name: kind for kind in (SGD, Adagrad, RowwiseAdagrad, RMSProp, Adam, FTRL)}


def build(name: str, parameters: Mapping[str, float]) -> Optimizer:
    """Make an optimizer from its `name` and `parameters()`. Omitted parameters take their defaults."""
    if name not in _KINDS:
        raise InvalidArgumentError(f"there is no optimizer {name!r:.80}; use one of {', '.join(_KINDS)}")
    defaults = _KINDS[name]().parameters()
    if unknown := sorted(parameters.keys() - defaults.keys()):
        raise InvalidArgumentError(
            f"optimizer {name} has no parameter {unknown[0]!r:.80}; it takes {', '.join(defaults)}"
        )
    return _KINDS[name]._from_parameters({**defaults, **parameters})
