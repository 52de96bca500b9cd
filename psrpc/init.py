"""The value of a row that has never been written: a pure function of table name, seed, key and column."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, MISSING, dataclass, field, fields
from numbers import Integral, Real
from typing import ClassVar

from psrpc.errors import InvalidArgumentError

__all__ = ["Constant", "Initializer", "Normal", "Uniform", "Zeros"]

_LARGEST = 1e37  # Even a normal's far tail then fits float32.
_WHOLE = {"int32": (-(2**31), 2**31 - 1), "int64": (1 - 2**53, 2**53 - 1)}  # Parameters travel as doubles.


@dataclass(frozen=True)
class Initializer:
    """Base of the initializers. The `seed` is mixed with the table's name, so tables differ by default."""

    name: ClassVar[str]
    seed: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        kind, seed = type(self).__name__, self.seed
        if isinstance(seed, bool) or not isinstance(seed, Integral) or not 0 <= int(seed) < 2**64:
            raise InvalidArgumentError(
                f"{kind}'s seed must be a whole number from 0 to 2**64 - 1, not {seed!r:.80}"
            )
        object.__setattr__(self, "seed", int(seed))
        for parameter, value in self.parameters().items():
            object.__setattr__(self, parameter, _number(f"{kind}'s {parameter}", value))

    def parameters(self) -> dict[str, float]:
        """Every parameter but the seed, by its name on the wire."""
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name != "seed"}

    def check_integer(self, dtype: str) -> None:
        """Raise unless this suits a table of the integer `dtype`."""
        raise InvalidArgumentError(
            f"{type(self).__name__} gives fractions, which an {dtype} table cannot hold; "
            "use Zeros, Constant or a float dtype"
        )


@dataclass(frozen=True)
class Zeros(Initializer):
    """Every number starts at 0."""

    name: ClassVar[str] = "zeros"

    def check_integer(self, dtype: str) -> None:
        pass


@dataclass(frozen=True)
class Constant(Initializer):
    """Every number starts at `value`."""

    name: ClassVar[str] = "constant"
    value: float

    def check_integer(self, dtype: str) -> None:
        low, high = _WHOLE[dtype]
        if not self.value.is_integer() or not low <= self.value <= high:
            raise InvalidArgumentError(
                f"an {dtype} table's Constant must be a whole number from {low} to {high}, not {self.value!r}"
            )


@dataclass(frozen=True)
class Uniform(Initializer):
    """Numbers start evenly spread from `low` to `high`."""

    name: ClassVar[str] = "uniform"
    low: float = 0.0
    high: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low > self.high:
            raise InvalidArgumentError(
                f"Uniform's low ({self.low}) is above its high ({self.high}); swap them"
            )


@dataclass(frozen=True)
class Normal(Initializer):
    """Numbers start normally distributed, with standard deviation `std`."""

    name: ClassVar[str] = "normal"
    std: float = 1.0
    _: KW_ONLY
    mean: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.std < 0:
            raise InvalidArgumentError(f"Normal's std must be 0 or more, not {self.std}")


_KINDS = {kind.name: kind for kind in (Zeros, Constant, Uniform, Normal)}


def build(name: str, parameters: Mapping[str, float], seed: int = 0) -> Initializer:
    """Make an initializer from its `name`, `parameters()` and `seed`."""
    if name not in _KINDS:
        raise InvalidArgumentError(f"there is no initializer {name!r:.80}; use one of {', '.join(_KINDS)}")
    defaults = {f.name: f.default for f in fields(_KINDS[name]) if f.name != "seed"}
    if unknown := sorted(parameters.keys() - defaults.keys()):
        known = ", ".join(defaults) or "none"
        raise InvalidArgumentError(
            f"initializer {name} has no parameter {unknown[0]!r:.80}; it takes {known}"
        )
    for parameter, default in defaults.items():
        if default is MISSING and parameter not in parameters:
            raise InvalidArgumentError(f"initializer {name} needs the parameter {parameter!r}")
    return _KINDS[name](**parameters, seed=seed)


def _number(what: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not abs(float(value)) <= _LARGEST:
        raise InvalidArgumentError(
            f"{what} must be a number from {-_LARGEST} to {_LARGEST}, not {value!r:.80}"
        )
    return float(value)
