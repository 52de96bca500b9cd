"""Checking what a user passes, before any of it is sent."""

import operator
from typing import Any

import numpy as np

from psrpc.errors import InvalidArgumentError
from psrpc.kernels.keys import all_finite
from psrpc.protocol.client.steps import flat, plain
from psrpc.protocol.wire.operation import Array
from psrpc.protocol.wire.refusals import not_finite_error
from psrpc.spec import TableSpec

MAX_KEYS = 2**31
_BLOCK = 2**18  # Numbers cast at once.
_UINT64, _INT64 = np.dtype(np.uint64), np.dtype(np.int64)


def as_keys(keys: Any) -> Array:
    """Contiguous uint64[n]. Signed keys are read as their 64 bits."""
    is_array = type(keys) is np.ndarray
    if is_array and keys.dtype is _UINT64 and keys.ndim == 1 and keys.flags.carray and len(keys) <= MAX_KEYS:
        return keys  # type: ignore[no-any-return]
    array = keys if is_array else as_array(keys, "keys")
    if array.ndim != 1:
        raise InvalidArgumentError(f"keys must have one axis, not shape {array.shape}; try np.ravel(keys)")
    if len(array) > MAX_KEYS:
        raise InvalidArgumentError(f"a call takes at most {MAX_KEYS} keys; make several")
    if array.dtype.kind not in "iu" and len(array):
        return _from_integers(keys, array.dtype)
    return plain(array.view(_UINT64) if array.dtype == _INT64 else array.astype(_UINT64, copy=False), _UINT64)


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
    if not (
        isinstance(out, np.ndarray)
        and out.shape == shape
        and out.dtype == spec.number
        and out.flags.writeable
    ):
        given = f"{out.dtype}{list(out.shape)}" if isinstance(out, np.ndarray) else type(out).__name__
        raise InvalidArgumentError(
            f"out must be a writable NumPy array of {spec.dtype}{list(shape)}, not {given}"
        )


def as_array(given: Any, what: str) -> Array:
    try:
        return np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidArgumentError(f"{what} must be an array, or lists of equal length: {error}") from None


def _from_integers(keys: Any, dtype: np.dtype) -> Array:
    """NumPy makes floats or objects of a list that has both negative and very large integers."""
    try:
        numbers = [operator.index(key) for key in keys] if dtype.kind in "fO" else None
    except TypeError:
        numbers = None
    if numbers is None:
        raise InvalidArgumentError(
            f"keys must be integers, not {dtype}; convert ids exactly, or give text to psrpc.hash_keys"
        )
    if not -(2**63) <= min(numbers) <= max(numbers) < 2**64:
        raise InvalidArgumentError("keys must fit in 64 bits; give larger ids to psrpc.hash_keys, as text")
    return np.array([number % 2**64 for number in numbers], _UINT64)


def checked_numbers(array: Array, spec: TableSpec) -> Array:
    if array.dtype == spec.number:
        if not spec.optimizer:
            return array
        if (flags := array.flags).c_contiguous and flags.aligned:
            if not all_finite.run(array, array.itemsize):
                raise not_finite_error(spec.name)
            return array
    elif array.dtype.kind not in "biuf":
        raise InvalidArgumentError(f"values for table {spec.name!r} must be real numbers, not {array.dtype}")
    if spec.optimizer or spec.dtype.startswith("int"):
        numbers = flat(array)
        for start in range(0, array.size, _BLOCK):
            _check_cast(numbers[start : start + _BLOCK], spec)
    return array


def _check_cast(block: Array, spec: TableSpec) -> None:
    with np.errstate(all="ignore"):
        cast = block.astype(spec.dtype)
    if spec.optimizer:
        checked_numbers(cast, spec)
    elif not np.array_equal(cast, block):
        raise InvalidArgumentError(
            f"table {spec.name!r} is {spec.dtype}, so values must be whole numbers that fit it"
        )
