"""Arrays and keys from what a user passes, for a cluster or for a checkpoint that is read without one."""

import operator
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psrpc.errors import InvalidArgumentError

Array = NDArray[Any]
MAX_KEYS = 2**31
_UINT64, _INT64 = np.dtype(np.uint64), np.dtype(np.int64)
_DLPACK_HOST = 1, 3, 11  # Ordinary memory, and that which CUDA or ROCm has pinned.
CONVERSION_ERRORS = ValueError, TypeError, RuntimeError, BufferError, AttributeError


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
        return _from_integers(array if hasattr(keys, "__dlpack__") else keys, array.dtype)
    array = array.view(_UINT64) if array.dtype == _INT64 else array.astype(_UINT64, copy=False)
    return array if (flags := array.flags).c_contiguous and flags.aligned else array.copy()


def as_array(given: Any, what: str) -> Array:
    """Host memory is not copied, and a device's is copied once."""
    is_foreign = hasattr(given, "__dlpack__") and not isinstance(given, np.ndarray)
    try:
        array = _to_host(given) if is_foreign else np.asarray(given)
    except CONVERSION_ERRORS as error:
        need = "cannot be read on the host" if is_foreign else "must be an array, or lists of equal length"
        raise InvalidArgumentError(f"{what} {need}: {error}") from None
    # To NumPy, JAX's bfloat16 and 8-bit floats are not numbers.
    return array.astype(np.float32) if array.dtype.kind == "V" and np.can_cast(array.dtype, "f") else array


def is_instance(given: Any, library: str, name: str) -> bool:
    """It imports nothing: if the library is not loaded, no array is its."""
    return isinstance(given, getattr(sys.modules.get(library), name, ()))


def is_on_host(given: Any) -> bool:
    return given.__dlpack_device__()[0] in _DLPACK_HOST


def _to_host(given: Any) -> Array:
    if is_instance(given, "torch", "Tensor"):  # Its DLPack refuses a tensor that requires a gradient.
        if given.is_floating_point() and given.itemsize < 4:  # NumPy has no bfloat16.
            given = given if given.dtype is sys.modules["torch"].float16 else given.detach().cpu().float()
        return given.numpy(force=True)  # type: ignore[no-any-return]
    try:
        if getattr(getattr(given, "dtype", None), "kind", "") == "V":
            raise TypeError(f"NumPy takes no {given.dtype} through DLPack")  # It would say so after the copy.
        return np.from_dlpack(given, copy=False) if is_on_host(given) else np.from_dlpack(given, device="cpu")
    except CONVERSION_ERRORS:  # Such as an array on several devices, or a library from before DLPack 1.0.
        if is_instance(given, "cupy", "ndarray"):
            return given.get()  # type: ignore[no-any-return]
        if hasattr(given, "__array__"):
            return np.asarray(given)
        if is_on_host(given):
            return np.from_dlpack(given)
        raise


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


def as_lengths(lengths: Any, count: int, max_length: int) -> Array:
    """Of a ragged table's values."""
    array = as_array(lengths, "lengths")
    is_whole = array.shape == (count,) and (array.dtype.kind in "iu" or not count)
    if not is_whole or (count and not 0 <= array.min() <= array.max() <= max_length):
        raise InvalidArgumentError(f"lengths must be {count} whole numbers from 0 to {max_length}")
    return array.astype(np.int64)


def segment_cells(start: int, width: int, lengths: Array, ends: Array) -> tuple[Array, Array]:
    """Which cells of a ragged table's segment are in use, and their places in the flat values.

    The segment has the positions from `start` on. Each of its rows belongs to a value with that length and end.
    """
    positions = np.arange(start, start + width)
    used = positions < lengths[:, None]
    return used, ((ends - lengths)[:, None] + positions)[used]
