"""Checking what a user passes, before any of it is sent."""

from typing import Any

import numpy as np

from psrpc.errors import InvalidArgumentError
from psrpc.inputs import as_array
from psrpc.kernels.keys import all_finite
from psrpc.protocol.client.steps import flat
from psrpc.protocol.wire.operation import Array
from psrpc.protocol.wire.refusals import not_finite_error, too_large_error
from psrpc.spec import LARGEST_FLOAT16, TableSpec

_BLOCK = 2**18  # Numbers cast at once.


def as_rows(values: Any, count: int, spec: TableSpec) -> Array:
    """[count, dim], in any layout, of numbers that the table can take."""
    array = values if type(values) is np.ndarray else as_array(values, "values")
    if array.shape != (count, spec.dim):
        if not (array.shape == (count,) and (spec.dim == 1 or not count)):
            raise InvalidArgumentError(
                f"table {spec.name!r} has dim {spec.dim}, so {count} keys need values of shape "
                f"{(count, spec.dim)}, not {array.shape}"
            )
        array = array.reshape(count, spec.dim)
    return checked_numbers(array, spec)


def as_tensor(values: Any, spec: TableSpec) -> Array:
    array = as_array(values, "values")
    if array.shape != spec.shape:
        raise InvalidArgumentError(f"tensor {spec.name!r} has shape {spec.shape}, not {array.shape}")
    return checked_numbers(array, spec)


def check_out(out: Any, shape: tuple[int, ...], spec: TableSpec) -> None:
    if not isinstance(out, np.ndarray):
        given = type(out).__name__
    elif out.shape == shape and out.dtype == spec.number and out.flags.writeable:
        return
    else:
        given = f"{'' if out.flags.writeable else 'read-only '}{out.dtype}{list(out.shape)}"
    raise InvalidArgumentError(f"out must be a writable array of {spec.dtype}{list(shape)}, not {given}")


def checked_numbers(array: Array, spec: TableSpec) -> Array:
    if array.dtype == spec.number:
        if not spec.is_finite:
            return array
        if (flags := array.flags).c_contiguous and flags.aligned:
            if not all_finite.run(array, array.itemsize):
                raise not_finite_error(spec.name)
            return array
    elif array.dtype.kind not in "biuf":
        raise InvalidArgumentError(f"values for table {spec.name!r} must be real numbers, not {array.dtype}")
    if spec.is_finite or spec.dtype.startswith("int"):
        numbers = flat(array)
        for start in range(0, array.size, _BLOCK):
            _check_cast(numbers[start : start + _BLOCK], spec)
    return array


def assignable(array: Array, spec: TableSpec) -> Array:
    """Refuse values that float16 cannot hold. Each server would refuse only its own part."""
    may_overflow = spec.storage == "float16" and array.size
    if may_overflow and max(float(array.max()), -float(array.min())) > LARGEST_FLOAT16:
        raise too_large_error(spec.name)
    return array


def _check_cast(block: Array, spec: TableSpec) -> None:
    with np.errstate(all="ignore"):
        cast = block.astype(spec.dtype)
    if spec.is_finite:
        checked_numbers(cast, spec)
    elif not np.array_equal(cast, block):
        raise InvalidArgumentError(
            f"table {spec.name!r} is {spec.dtype}, so values must be whole numbers that fit it"
        )
