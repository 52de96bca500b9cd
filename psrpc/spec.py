"""A table's definition, checked in one place for clients, servers and checkpoints."""

import math
import re
import string
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np

from psrpc import init as initializers
from psrpc import optim
from psrpc.errors import InvalidArgumentError
from psrpc.v1 import checkpoint_pb2
from psrpc.v1 import common_pb2 as pb

DTYPES = ("float32", "float64", "int32", "int64")
HALVES = ("float16", "bfloat16")
LARGEST_FLOAT16 = 65504.0
CONSISTENCIES = ("async", "bounded", "sync")
REDUCTIONS = ("sum", "mean")
MAX_DIM = 2**18
MAX_TENSOR_SIZE = 2**40
TENSOR_ROW = 4096
IDLE_BYTES = 8
"""In a table with limits, a record ends with the time of its last write."""
_INDEX_BYTES = 25  # For each key, with the index's pages as full as they are on average.
_SLOT_TIME_BYTES = 14  # For each cold row of a table with limits, since its file has more slots than rows.
LEAST_SPILLED_BYTES = 32
"""A shorter record would free little beside its key's share of the index."""
_STORE_BYTES = 28 * 2**10  # The first page of an index, and the objects around it.
_COUNTS = {
    "dim": (1, MAX_DIM),
    "max_staleness": (0, 2**31),
    "max_length": (1, MAX_DIM),
    "admit_after": (1, 255),
    "max_rows": (1, 2**48),
}
_CHOICES = {
    "dtype": DTYPES,
    "storage": (*HALVES, *DTYPES),
    "consistency": CONSISTENCIES,
    "reduce": REDUCTIONS,
}
_CODEC = re.compile(r"\w{1,64}(:[\d.e-]{1,24})?", re.ASCII)
_NAME = re.compile(r"\w[\w.\-/:]{0,199}", re.ASCII)
_Listed = TypeVar("_Listed", pb.Table, checkpoint_pb2.SavedTable)


@dataclass(frozen=True)
class TableSpec:
    """What a table is. A tensor is a table with a `shape`, cut into rows of `dim` numbers."""

    name: str
    dim: int = 1
    dtype: str = "float32"
    optimizer: optim.Optimizer | None = None
    init: initializers.Initializer = field(default_factory=initializers.Zeros)
    consistency: str = "async"
    max_staleness: int = 0
    reduce: str = "sum"
    shape: tuple[int, ...] | None = None
    codec: str | None = None
    max_length: int | None = None
    admit_after: int = 1
    expire_after_s: float | None = None
    max_rows: int | None = None
    storage: str | None = None
    """One of HALVES, or None if values are kept as `dtype`."""

    def __post_init__(self) -> None:
        _check_each({f.name: getattr(self, f.name) for f in fields(self)})
        if self.max_staleness and self.consistency != "bounded":
            raise InvalidArgumentError('max_staleness needs consistency="bounded"')
        if self.reduce == "mean" and self.consistency != "sync":
            raise InvalidArgumentError('reduce="mean" needs consistency="sync"')
        if self.shape is not None and self.dim != tensor_dim(self.shape):
            raise InvalidArgumentError(f"a tensor of shape {self.shape} has dim {tensor_dim(self.shape)}")
        if self.has_limits and (self.shape is not None or self.max_length):
            raise InvalidArgumentError(
                "admit_after, expire_after_s and max_rows would tear a tensor or a ragged table; use table()"
            )
        if self.storage == self.dtype:
            object.__setattr__(self, "storage", None)
        if self.storage and (self.storage not in HALVES or self.dtype != "float32"):
            raise InvalidArgumentError(
                f"a {self.dtype} table cannot have storage={self.storage!r}; "
                "only a float32 table has the choice, of float16 or bfloat16"
            )
        if (
            self.storage == "float16"
            and max(map(abs, [0, *self.init.parameters().values()])) > LARGEST_FLOAT16
        ):
            raise InvalidArgumentError(f'{self.init!r} is beyond float16; use storage="bfloat16"')
        if self.dtype.startswith("int"):
            if self.optimizer or self.codec or self.reduce == "mean":
                raise InvalidArgumentError(f"an {self.dtype} table only adds; use a float dtype")
            self.init.check_integer(self.dtype)

    @cached_property
    def row_bytes(self) -> int:
        return self.dim * int(self.dtype[-2:]) // 8

    @cached_property
    def state(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the arrays that the optimizer keeps beside each row, in order."""
        return {
            name: (self.dim,) if size == "dim" else () if size == 1 else (size,)
            for name, size in optim.state_of(self.optimizer)
        }

    @cached_property
    def state_size(self) -> int:
        return sum(map(math.prod, self.state.values()))

    @cached_property
    def values_bytes(self) -> int:
        """Of a row as a server stores it. Halves are padded, so that the state after them is aligned."""
        return 4 * -(-self.dim // 2) if self.storage else self.row_bytes

    @cached_property
    def record_bytes(self) -> int:
        """Of a row with its state, as a server stores it. A half-precision row also counts its steps."""
        others = 4 * bool(self.storage) + IDLE_BYTES * self.has_limits
        return self.values_bytes + self.state_size * self.number.itemsize + others

    @cached_property
    def number(self) -> np.dtype:
        """`dtype` as NumPy takes it without parsing."""
        return np.dtype(self.dtype)

    @cached_property
    def clocked(self) -> bool:
        return self.consistency != "async"

    @property
    def has_limits(self) -> bool:
        return self.admit_after > 1 or self.expire_after_s is not None or self.max_rows is not None

    @cached_property
    def is_finite(self) -> bool:
        """Whether writes to it must hold no NaN and no infinity."""
        return bool(self.optimizer or self.storage)

    @property
    def may_spill(self) -> bool:
        return self.record_bytes >= LEAST_SPILLED_BYTES

    def to_proto(self) -> pb.TableSpec:
        return options_to_proto({f.name: getattr(self, f.name) for f in fields(self)})

    @classmethod
    def from_proto(cls, message: pb.TableSpec) -> "TableSpec":
        options = options_from_proto(message)
        if "shape" in options:
            options.setdefault("dim", tensor_dim(options["shape"]))
        if options.get("consistency") == "bounded":
            options.setdefault("max_staleness", 1)
        return cls(**options)

    def check_matches(self, message: pb.TableSpec) -> None:
        """Refuse options that contradict this table. Omitted ones match."""
        options = options_from_proto(message)
        if self.shape is not None and "shape" not in options:
            raise InvalidArgumentError(
                f"{self.name!r} is a tensor of shape {self.shape}; open it with tensor()"
            )
        if self.max_length and "max_length" not in options:
            raise InvalidArgumentError(f"{self.name!r} is ragged; open it with ragged_table()")
        for option, asked in options.items():
            existing = (self.storage or self.dtype) if option == "storage" else getattr(self, option)
            if asked != existing:
                raise InvalidArgumentError(
                    f"table {self.name!r} has {option}={existing!r}, but {option}={asked!r} was asked for; "
                    "omit the option, use another name, or drop the table"
                )


def _check_each(options: dict[str, Any]) -> None:
    check_name(options.get("name"))
    for option, value in options.items():
        if value is None:
            continue
        if option in _COUNTS:
            check_count(option, value, *_COUNTS[option])
        elif option in _CHOICES:
            check_choice(option, value, _CHOICES[option])
        elif option == "codec" and not (isinstance(value, str) and _CODEC.fullmatch(value)):
            raise InvalidArgumentError(
                f'codec must be a name such as "fp16" or "topk:0.1", not {value!r:.80}'
            )
        elif option == "expire_after_s" and (
            isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < 2**31
        ):
            raise InvalidArgumentError(
                f"expire_after_s must be a number of seconds above 0 and below {2**31}, not {value!r:.80}"
            )


def rows_bytes(spec: TableSpec, rows: int, candidates: int = 0, is_resident: bool = False) -> int:
    """What rows and candidates take, or only the part of that which cannot go to disk.

    A record of four bytes lies in the index.
    """
    record_bytes = spec.record_bytes if spec.record_bytes > 4 else 0
    if is_resident and spec.may_spill:
        record_bytes = _SLOT_TIME_BYTES * spec.has_limits
    return rows * (_INDEX_BYTES + record_bytes) + candidates * (_INDEX_BYTES + 8 + IDLE_BYTES)


def empty_bytes(spec: TableSpec, shards: int) -> int:
    """What a table counts against the --max-memory of every server, besides its rows."""
    return (1 + (spec.admit_after > 1)) * (_STORE_BYTES + 32 * shards) + 24 * shards * spec.has_limits


def segment_name(ragged: str, start: int | str) -> str:
    """The table with a ragged table's numbers from position `start` on."""
    return f"{ragged}/from-{start}"


def units(
    tables: Sequence[_Listed], names: Sequence[str] | None = None, holder: str = ""
) -> list[list[_Listed]]:
    """Group tables that are only whole together: each plain one alone, and a ragged one followed by its segments.

    With `names`, only the groups that have those. `holder` is what an error says lacks one.
    """
    ragged = {segment_name(t.spec.name, ""): t.spec.name for t in tables if t.spec.max_length}
    firsts = {
        name: ragged.get(name.rstrip(string.digits), name) if name[-1:].isdigit() else name
        for name in (table.spec.name for table in tables)
    }
    for name in names or ():
        if name not in firsts:
            raise InvalidArgumentError(
                f"{holder} has no table {name!r:.220}; it has {', '.join(firsts) or 'none':.500}"
            )
    wanted = set(firsts.values() if names is None else map(firsts.__getitem__, names))
    found: dict[str, list[_Listed]] = {}
    for table in tables:
        if (first := firsts[table.spec.name]) in wanted:
            unit = found.setdefault(first, [])
            unit.insert(0 if table.spec.name == first else len(unit), table)
    return list(found.values())


def tensor_dim(shape: tuple[int, ...]) -> int:
    check_count("a tensor's number of axes", len(shape), 0, 32)
    check_count("a tensor's size", size := math.prod(shape), 1, MAX_TENSOR_SIZE)
    return min(size, TENSOR_ROW)


def options_to_proto(options: dict[str, Any]) -> pb.TableSpec:
    """Encode the options that are not None."""
    given = {option: value for option, value in options.items() if value is not None}
    _check_each(given)
    if (optimizer := given.get("optimizer")) is not None:
        if not isinstance(optimizer, optim.Optimizer):
            raise InvalidArgumentError(
                f"optimizer is {optimizer!r}; pass one such as psrpc.optim.SGD(lr=0.1)"
            )
        given["optimizer"] = _optimizer_to_proto(optimizer)
    if (init := given.get("init")) is not None:
        if not isinstance(init, initializers.Initializer):
            raise InvalidArgumentError(f"init is {init!r}; pass one such as psrpc.init.Normal(std=0.01)")
        given["init"] = pb.Initializer(name=init.name, parameters=init.parameters(), seed=init.seed)
    if "shape" in given:
        for size in given["shape"]:
            check_count("each size in shape", size, 1, MAX_TENSOR_SIZE)
        given["shape"] = pb.Shape(sizes=given["shape"])
    return pb.TableSpec(**given)


def options_from_proto(message: pb.TableSpec) -> dict[str, Any]:
    options = {"name": message.name} | {option.name: value for option, value in message.ListFields()}
    if message.HasField("optimizer"):
        options["optimizer"] = _optimizer_from_proto(message.optimizer)
    if message.HasField("init"):
        init = message.init
        options["init"] = initializers.build(init.name, dict(init.parameters), init.seed)
    if message.HasField("shape"):
        options["shape"] = tuple(message.shape.sizes)
    return options


def _optimizer_to_proto(optimizer: optim.Optimizer) -> pb.Optimizer:
    custom = None
    if isinstance(optimizer, optim.Custom):
        state = [pb.OptimizerState(name=n, size=0 if size == "dim" else size) for n, size in optimizer.state]
        custom = pb.CustomOptimizer(state=state)
    return pb.Optimizer(name=optimizer.name, parameters=optimizer.parameters(), custom=custom)


def _optimizer_from_proto(message: pb.Optimizer) -> optim.Optimizer:
    if not message.HasField("custom"):
        return optim.build(message.name, dict(message.parameters))
    state = tuple((array.name, array.size or "dim") for array in message.custom.state)
    return optim.Custom.of(message.name, state, dict(message.parameters))


def check_name(name: object, what: str = "table") -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name) or ".." in name:
        raise InvalidArgumentError(
            f"{name!r:.80} is not a {what} name; use 1 to 200 letters, digits and _ . - / : "
            "that start with a letter, digit or _ and hold no '..'"
        )


def check_count(what: str, value: object, low: int, high: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InvalidArgumentError(f"{what} must be a whole number from {low} to {high}, not {value!r:.80}")


def check_choice(what: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InvalidArgumentError(f"{what} must be one of {', '.join(choices)}, not {value!r:.80}")
