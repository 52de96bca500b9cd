"""How a push changes a row. These are definitions only; the servers run them."""

import dis
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from itertools import pairwise
from numbers import Real
from typing import Any, ClassVar, Literal, overload

from psrpc.errors import InvalidArgumentError

__all__ = ["FTRL", "SGD", "Adagrad", "Adam", "Optimizer", "RMSProp", "RowwiseAdagrad", "custom"]

# Every parameter must survive float32: an eps that rounds to 0, or a decay that rounds to 1, gives NaN.
_LARGEST = 1e38
_DECAY = (0.0, 1 - 1e-7)
_RANGES = {"eps": (1e-30, _LARGEST), "alpha": _DECAY, "beta1": _DECAY, "beta2": _DECAY}

State = tuple[tuple[str, int | Literal["dim"]], ...]
"""The name and the size of each array that an optimizer keeps beside a row, in order."""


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

    def _state(self) -> State:
        """Checkpoints store these names, so they can never change."""
        return ()

    def _checked(self, parameter: str, value: Any) -> Any:
        return _number(
            f"{type(self).__name__}'s {parameter}", value, *_RANGES.get(parameter, (0.0, _LARGEST))
        )


def _number(what: str, value: Any, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= value <= high:  # type: ignore[operator]
        raise InvalidArgumentError(f"{what} must be a number from {low:.7g} to {high:.7g}, not {value!r:.80}")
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

    def _state(self) -> State:
        return (("momentum", "dim"),) if self.momentum else ()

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

    def _state(self) -> State:
        return (("sum", "dim"),)


@dataclass(frozen=True)
class RowwiseAdagrad(Optimizer):
    """Adagrad with one sum per row, which halves the memory of a wide table."""

    name: ClassVar[str] = "rowwise_adagrad"
    lr: float = 1e-2
    _: KW_ONLY
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10

    def _state(self) -> State:
        return (("sum", 1),)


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

    def _state(self) -> State:
        return (("square_avg", "dim"), ("momentum", "dim")) if self.momentum else (("square_avg", "dim"),)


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

    def _state(self) -> State:
        return ("exp_avg", "dim"), ("exp_avg_sq", "dim"), ("step", 1)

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

    def _state(self) -> State:
        return ("sum", "dim"), ("z", "dim")


BUILT_IN = {kind.name: kind for kind in Optimizer.__subclasses__()}
"""The built-in optimizers, which are the classes above this line."""


def state_of(optimizer: Optimizer | None) -> State:
    return optimizer._state() if optimizer else ()


def build(name: str, parameters: Mapping[str, float]) -> Optimizer:
    """Make an optimizer from its `name` and `parameters()`. Omitted parameters take their defaults."""
    if name not in BUILT_IN:
        raise InvalidArgumentError(f"there is no optimizer {name!r:.80}; use one of {', '.join(BUILT_IN)}")
    defaults = BUILT_IN[name]().parameters()  # type: ignore[call-arg]
    if unknown := sorted(parameters.keys() - defaults.keys()):
        raise InvalidArgumentError(
            f"optimizer {name} has no parameter {unknown[0]!r:.80}; it takes {', '.join(defaults)}"
        )
    return BUILT_IN[name]._from_parameters({**defaults, **parameters})


_WORD = re.compile(r"[A-Za-z_]\w{0,63}", re.ASCII)
_MAX_STATE_ARRAYS, _MAX_STATE_SIZE, _MAX_PARAMETERS = 8, 4096, 32


@dataclass(frozen=True, repr=False, kw_only=True)
class Custom(Optimizer):
    """A user's optimizer with its parameters. It holds no code, so a process needs no plugin to handle it."""

    name: str  # type: ignore[misc]
    state: State
    others: tuple[tuple[str, float], ...]

    @classmethod
    def of(cls, name: str, state: Any, parameters: Mapping[str, Any]) -> "Custom":
        if "lr" not in parameters:
            raise InvalidArgumentError(f"optimizer {name:.80} needs the parameter 'lr'")
        others = tuple(sorted(item for item in parameters.items() if item[0] != "lr"))
        return cls(parameters["lr"], name=name, state=state, others=others)

    def __post_init__(self) -> None:
        _check_definition(self.name, self.state, ["lr", *dict(self.others)])
        others = tuple(
            (
                name,
                _number(f"{self.name}'s {name}", int(x) if isinstance(x, bool) else x, -_LARGEST, _LARGEST),
            )
            for name, x in self.others
        )
        object.__setattr__(self, "others", others)
        object.__setattr__(self, "lr", _number(f"{self.name}'s lr", self.lr, 0.0, _LARGEST))

    def __repr__(self) -> str:
        shown = [f"{name}={value}" for name, value in self.parameters().items()]
        return f"{self.name}({', '.join(shown)}, state={dict(self.state)})"

    def parameters(self) -> dict[str, float]:
        return {"lr": self.lr, **dict(self.others)}

    def _state(self) -> State:
        return self.state

    def definition(self) -> "Definition":
        """This process's code for the optimizer. Raises if there is none, or it does not fit."""
        if (found := _DEFINITIONS.get(self.name)) is None:
            raise InvalidArgumentError(
                f"optimizer {self.name!r} is not loaded; start every server with --plugin MODULE, "
                f"naming the module that defines it (loaded: {', '.join(_DEFINITIONS) or 'none'})"
            )
        try:
            if found.state != self.state:
                raise InvalidArgumentError(f"its state is {dict(found.state)}, not {dict(self.state)}")
            found(**self.parameters())
        except InvalidArgumentError as error:
            raise InvalidArgumentError(
                f"optimizer {self.name!r} of --plugin {found.function.__module__} differs from the table's: "
                f"{error}; give servers and clients the same version of the module"
            ) from None
        return found


class Definition:
    """What `custom` makes of a function. Call it with parameters, like a built-in optimizer's class.

    Attributes:
        defaults: Each parameter's default, or None, in the function's order.
    """

    def __init__(self, function: Callable[..., None], name: str, state: State) -> None:
        self.function, self.name, self.state, self.__doc__ = function, name, state, function.__doc__
        arguments = list(inspect.signature(function).parameters.values())
        expected, parameters = [*dict(state), "lr"], arguments[2 + len(state) :]
        _check_definition(name, state, [parameter.name for parameter in parameters])
        if [argument.name for argument in arguments[2 : 3 + len(state)]] != expected or any(
            argument.kind not in (argument.POSITIONAL_ONLY, argument.POSITIONAL_OR_KEYWORD)
            for argument in arguments
        ):
            raise InvalidArgumentError(
                f"optimizer {name} must take (row, grad, {', '.join(expected)}), then any other parameters, "
                f"with no * or **; it takes {inspect.signature(function)}"
            )
        self.defaults = {
            each.name: None if each.default is each.empty else each.default for each in parameters
        }
        self.__signature__ = inspect.Signature(parameters)
        _check_in_place(name, function, [arguments[0].name, *dict(state)])

    def __repr__(self) -> str:
        return f"<optimizer {self.name}: call it with {', '.join(self.defaults)}>"

    def __call__(self, /, *args: float, **kwargs: float) -> Custom:
        try:
            given = self.__signature__.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise InvalidArgumentError(f"{self.name} takes {', '.join(self.defaults)}: {error}") from None
        return Custom.of(self.name, self.state, self.defaults | given)


_DEFINITIONS: dict[str, Definition] = {}


@overload
def custom(function: Callable[..., None], /) -> Definition: ...
@overload
def custom(
    *, name: str | None = None, state: Mapping[str, int | Literal["dim"]] | None = None
) -> Callable[[Callable[..., None]], Definition]: ...
def custom(function: Any = None, /, *, name: str | None = None, state: Any = None) -> Any:
    """Make an optimizer of a function that updates one row in place. Servers load it with `--plugin`.

    The function takes the row, its gradient, each state array, `lr`, and any other numbers:

        @psrpc.optim.custom(state={"velocity": "dim"})
        def signum(row, grad, velocity, lr=0.01, beta=0.9): ...

    Args:
        name: What tables and checkpoints call it. By default, the function's name.
        state: The arrays kept with each row, which start at zero: their names, and "dim" or a size.
    """
    if not isinstance(state, Mapping | None):
        raise InvalidArgumentError(f'state must be a dict such as {{"velocity": "dim"}}, not {state!r:.80}')

    def define(function: Callable[..., None]) -> Definition:
        if not inspect.isfunction(function):
            raise InvalidArgumentError(
                f"optim.custom decorates a plain function, not {function!r:.80}; "
                "pass name= and state= by keyword"
            )
        new = Definition(function, name or function.__name__, tuple((state or {}).items()))
        modules = {_DEFINITIONS.get(new.name, new).function.__module__, function.__module__} - {"__main__"}
        if len(modules) > 1:
            raise InvalidArgumentError(
                f"{' and '.join(sorted(modules))} both define optimizer {new.name}; give one another name="
            )
        _DEFINITIONS[new.name] = new
        return new

    return define if function is None else define(function)


def _check_definition(name: str, state: State, parameters: list[str]) -> None:
    arrays = [array for array, _ in state]
    for word in (name, *arrays, *parameters):
        if not isinstance(word, str) or not _WORD.fullmatch(word):
            raise InvalidArgumentError(
                f"{word!r:.80} cannot name an optimizer, its state or a parameter; "
                "use up to 64 ASCII letters, digits and _, with no digit first"
            )
    if name in BUILT_IN:
        raise InvalidArgumentError(f"{name} is a built-in optimizer; give yours another name")
    if len(state) > _MAX_STATE_ARRAYS or len(parameters) > _MAX_PARAMETERS:
        raise InvalidArgumentError(
            f"optimizer {name} may have {_MAX_STATE_ARRAYS} state arrays and {_MAX_PARAMETERS} parameters, "
            f"not {len(state)} and {len(parameters)}"
        )
    if len({"keys", "values", *arrays}) != len(arrays) + 2:  # They are a checkpoint's columns.
        raise InvalidArgumentError(f"{name}'s state arrays need distinct names other than keys and values")
    for array, size in state:
        if size != "dim" and (type(size) is not int or not 1 <= size <= _MAX_STATE_SIZE):
            raise InvalidArgumentError(
                f'the size of {name}\'s {array} must be "dim" or 1 to {_MAX_STATE_SIZE}, not {size!r:.80}'
            )


def _check_in_place(name: str, function: Callable[..., None], arrays: list[str]) -> None:
    """Refuse `row = row - ...`, which would run without an error and change nothing."""
    for before, each in pairwise(dis.get_instructions(function)):
        augmented = before.opname == "BINARY_OP" and before.argrepr.endswith("=")
        if each.opname.startswith("STORE_FAST") and not augmented:
            target = each.argval[0] if isinstance(each.argval, tuple) else each.argval
            if target in arrays:
                raise InvalidArgumentError(
                    f"optimizer {name} assigns to the name {target}, which leaves the stored numbers as "
                    f"they were; write {target}[:] = ... or {target}[i] = ..."
                )
