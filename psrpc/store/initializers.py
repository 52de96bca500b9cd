"""Random initial values, as a pure function of table name, seed, key and column.

Only arithmetic that IEEE 754 defines exactly is used, with no call to the C library's log or cos, so
every machine draws the same bits. Stored models rely on these values: they can never change.
"""

import hashlib
import math
from collections.abc import Callable
from functools import cache

import numpy as np

from psrpc import init
from psrpc.kernels.hashing import GOLDEN, mix
from psrpc.kernels.jit import Array, Kernel, callback, helper
from psrpc.kernels.memory import on_stack, pointer
from psrpc.spec import HALVES, TableSpec
from psrpc.store import descriptor as field
from psrpc.store.half.convert import converters

# Peter Acklam's rational approximation of the normal quantile, good to a relative 1.2e-9.
_TAIL = 0.02425
_MIDDLE_ABOVE = (
    -3.969683028665376e01, 2.209460984245205e02, -2.759285104469687e02,
    1.383577518672690e02, -3.066479806614716e01, 2.506628277459239e00,
)  # fmt: skip
_MIDDLE_BELOW = (
    -5.447609879822406e01, 1.615858368580409e02, -1.556989798598866e02,
    6.680131188771972e01, -1.328068155288572e01, 1.0,
)  # fmt: skip
_TAIL_ABOVE = (
    -7.784894002430293e-03, -3.223964580411365e-01, -2.400758277161838e00,
    -2.549732539343734e00, 4.374664141464968e00, 2.938163982698783e00,
)  # fmt: skip
_TAIL_BELOW = (
    0.0, 7.784695709041462e-03, 3.224671290700398e-01,
    2.445134137142996e00, 3.754408661907416e00, 1.0,
)  # fmt: skip
_ATANH = (1 / 11, 1 / 9, 1 / 7, 1 / 5, 1 / 3, 1.0)


@helper
def _quintic(c: tuple[float, ...], x: float) -> float:
    return ((((c[0] * x + c[1]) * x + c[2]) * x + c[3]) * x + c[4]) * x + c[5]


@helper
def _log(x: float) -> float:
    """For x below 1."""
    doublings = 0
    while x < 0.7071067811865476:
        x *= 2
        doublings += 1
    s = (x - 1) / (x + 1)
    return 2 * s * _quintic(_ATANH, s * s) - doublings * 0.6931471805599453


@helper
def _normal(p: float) -> float:
    q = p - 0.5
    if abs(q) <= 0.5 - _TAIL:
        return q * _quintic(_MIDDLE_ABOVE, q * q) / _quintic(_MIDDLE_BELOW, q * q)
    r = math.sqrt(-2 * _log(min(p, 1 - p)))
    return math.copysign(_quintic(_TAIL_ABOVE, r) / _quintic(_TAIL_BELOW, r), q)


@helper
def _uniform(p: float) -> float:
    return p


@cache
def _draw(quantile: Callable[[float], float], storage: str) -> Kernel:
    """A half-precision row gets what a float32 one would, rounded to the nearest."""
    number = np.float32 if storage in HALVES else np.dtype(storage).type
    nearest = converters(storage).nearest if storage in HALVES else None

    @callback(variant=f"{quantile.__name__}_{storage}")
    def draw(table: int, key: int, place: int) -> None:
        fields, reals, row = pointer(table, np.int64), pointer(table, np.float64), pointer(place, number)
        offset, scale, single = reals[field.OFFSET], reals[field.SCALE], on_stack(4)
        stream = mix(mix(np.uint64(key)) ^ np.uint64(fields[field.SEED]))
        for column in range(fields[field.DIM]):
            bits = mix(stream + np.uint64(column + 1) * np.uint64(GOLDEN))
            p = (np.int64(bits >> np.uint64(12)) + 0.5) * 2.0**-52
            if nearest is None:
                row[column] = offset + scale * quantile(p)
            else:
                pointer(single, np.float32)[0] = offset + scale * quantile(p)
                nearest(place + 2 * column, single, 1, 0, 0)

    return draw


def describe(spec: TableSpec, descriptor: Array) -> None:
    """Fill in the initializer's fields, if it is a random one."""
    match spec.init:
        case init.Uniform(low=low, high=high):
            draw, offset, scale = _draw(_uniform, spec.storage or spec.dtype), low, high - low
        case init.Normal(mean=mean, std=std):
            draw, offset, scale = _draw(_normal, spec.storage or spec.dtype), mean, std
        case _:
            return
    digest = hashlib.sha256(spec.init.seed.to_bytes(8, "little") + spec.name.encode()).digest()
    descriptor[[field.DRAW, field.SEED]] = draw.address, int.from_bytes(digest[:8], "little", signed=True)
    descriptor.view(np.float64)[[field.OFFSET, field.SCALE]] = offset, scale
