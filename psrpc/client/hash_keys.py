"""Keys from string ids."""

import reprlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psrpc.errors import InvalidArgumentError
from psrpc.kernels import strings
from psrpc.kernels.jit import Array

# Work goes in blocks, so that copies stay in the cache and other threads get their turn.
_BLOCK = 2**14
_BLOCK_BYTES = 2**18
_UNSALTED = np.uint64(0)


def hash_keys(values: Any, salt: str | bytes = "") -> NDArray[np.uint64]:
    """A uint64 key for each string, in an array of the same shape. These keys will never change.

    A key is the XXH64 of the string's UTF-8. The seed is 0 with no salt, and otherwise the salt's own key.

    Args:
        values: `str` or `bytes`, in a list or in an array of NumPy, pandas, Polars or Arrow. None may be missing.
        salt: Keeps apart the ids of several columns that share a table.
    """
    seed = _seed(salt)
    if isinstance(values, str | bytes | bytearray | memoryview):
        raise InvalidArgumentError(
            "hash_keys takes many strings, not one; for one, use hash_keys([value])[0]"
        )
    if isinstance(values, np.ndarray):
        return _of_numpy(values, seed)
    if type(values).__module__.partition(".")[0] == "pandas":
        # A table has no dtype, and a column of Python's objects has one of NumPy's.
        if isinstance(getattr(values, "dtype", np.dtype(object)), np.dtype) or _holds_objects(values):
            return _of_numpy(np.asarray(values), seed)
        return _of_pandas(values, seed)
    if hasattr(values, "__arrow_c_stream__") or hasattr(values, "__arrow_c_array__"):
        return _of_arrow(values, seed)
    if not isinstance(values, Iterable):
        raise InvalidArgumentError(
            f"hash_keys takes a list or an array of strings, not {reprlib.repr(values)}"
        )
    items = values if type(values) is list else list(values)
    if items and isinstance(items[0], list | tuple | np.ndarray):
        return _of_numpy(_nested(items), seed)
    return _of_objects(items, seed, (len(items),))


def _seed(salt: str | bytes) -> np.uint64:
    if isinstance(salt, str | bytes) and not salt:
        return _UNSALTED
    salts, seeds = [salt], np.empty(1, np.uint64)
    if not strings.hash_objects.run(id(salts), True, 0, _UNSALTED, seeds):
        raise InvalidArgumentError(
            f"salt must be bytes, or a str that UTF-8 can hold, not {reprlib.repr(salt)}"
        )
    return np.uint64(seeds[0])


def _nested(items: list[Any]) -> Array:
    try:
        return np.array(items, object)
    except ValueError:
        raise _refusal(items[0], 0, (len(items),)) from None


def _blocks(keys: Array, size: int = _BLOCK) -> Iterator[tuple[int, Array]]:
    return ((first, keys[first : first + size]) for first in range(0, len(keys), size))


def _of_objects(items: list[Any] | Array, seed: np.uint64, shape: tuple[int, ...]) -> Array:
    keys = np.empty(len(items), np.uint64)
    is_list, address = (True, id(items)) if isinstance(items, list) else (False, items.ctypes.data)
    for first, block in _blocks(keys):
        if (done := strings.hash_objects.run(address, is_list, first, seed, block)) < len(block):
            raise _refusal(items[first + done], first + done, shape)
    return keys.reshape(shape)


def _of_numpy(values: Array, seed: np.uint64) -> Array:
    shape, kind = values.shape, values.dtype.kind
    if not values.size:
        return np.empty(shape, np.uint64)
    if (mask := getattr(values, "mask", None)) is not None and np.any(mask):
        raise _refusal(None, int(np.argmax(mask)), shape)
    flat = np.asarray(values).reshape(-1)
    if kind == "O":
        return _of_objects(np.ascontiguousarray(flat), seed, shape)
    if kind == "T":
        import pyarrow as pa

        return _of_arrow(pa.array(flat), seed, shape)
    if kind not in "SU":
        raise _wrong_type(values.dtype)
    keys, width = np.empty(len(flat), np.uint64), flat.itemsize
    for first, block in _blocks(keys, _BLOCK_BYTES // max(width, 1) + 1):
        part = np.require(flat[first : first + len(block)], flat.dtype.newbyteorder("="), ["C", "A"])
        if kind == "S":
            strings.hash_padded.run(np.frombuffer(part, np.uint8), part.itemsize, seed, block)
            continue
        codes = np.frombuffer(part, np.uint32)
        if codes.max(initial=0) < 0x80:
            strings.hash_padded.run(codes.astype(np.uint8), part.itemsize // 4, seed, block)
            continue
        data, offsets = np.empty(part.nbytes, np.uint8), np.empty(len(block) + 1, np.int64)
        if (done := strings.pack_utf8.run(codes, part.itemsize // 4, data, offsets)) < len(block):
            raise _refusal(str(part[done]), first + done, shape)
        strings.hash_packed.run(data, offsets, seed, block)
    return keys.reshape(shape)


def _holds_objects(column: Any) -> bool:
    return getattr(column.dtype, "storage", None) == "python"


def _of_pandas(column: Any, seed: np.uint64) -> Array:
    import pyarrow as pa

    try:
        converted = pa.array(column)
    except (pa.ArrowException, TypeError, ValueError):  # Such as categories of several types.
        return _of_numpy(np.asarray(column, object), seed)
    return _of_arrow(converted, seed)


def _of_arrow(values: Any, seed: np.uint64, shape: tuple[int, ...] | None = None) -> Array:
    import pyarrow as pa  # Here, so that a process which has only lists does not load it.

    if not isinstance(values, pa.Array | pa.ChunkedArray):
        values = pa.chunked_array(values) if hasattr(values, "__arrow_c_stream__") else pa.array(values)
    keys, first = np.empty(len(values), np.uint64), 0
    shape = keys.shape if shape is None else shape
    for chunk in getattr(values, "chunks", [values]):
        if len(chunk) and (done := _of_chunk(chunk, seed, keys[first : first + len(chunk)])) < len(chunk):
            raise _refusal(None, first + done, shape)
        first += len(chunk)
    return keys.reshape(shape)


def _of_chunk(chunk: Any, seed: np.uint64, keys: Array) -> int:
    """Fills `keys` and returns their number, or else returns the position of the first null."""
    import pyarrow as pa

    if chunk.null_count:
        return int(chunk.is_null().index(True).as_py())
    if pa.types.is_dictionary(chunk.type):
        known = chunk.dictionary
        if known.null_count or len(known) > len(chunk):
            if known.type in (pa.string_view(), pa.binary_view()):  # Arrow cannot take from these.
                known = known.cast(pa.large_binary())
            return _of_chunk(known.take(chunk.indices), seed, keys)
        hashes = _of_arrow(known, seed)
        for first, block in _blocks(keys):
            block[:] = hashes.take(chunk.indices[first : first + len(block)].to_numpy())
        return len(keys)
    for first, block in _blocks(keys):
        if strings.hash_packed.run(*_packed(chunk[first : first + len(block)]), seed, block) < len(block):
            raise InvalidArgumentError("this Arrow array is damaged: its offsets lie outside its data")
    return len(keys)


def _packed(array: Any) -> tuple[Array, Array]:
    """Its bytes and 64-bit offsets. Arrow's own cast of a slice may copy the whole array's."""
    import pyarrow as pa

    if array.type in (pa.string_view(), pa.binary_view()):
        array = array.cast(pa.large_binary())
    kind, buffers, first, count = array.type, array.buffers(), array.offset, len(array) + 1
    if pa.types.is_fixed_size_binary(kind):
        offsets = np.arange(first, first + count) * kind.byte_width
    elif kind in (pa.string(), pa.binary()):
        offsets = np.frombuffer(buffers[1], np.int32, count, 4 * first).astype(np.int64)
    elif kind in (pa.large_string(), pa.large_binary()):
        offsets = np.frombuffer(buffers[1], np.int64, count, 8 * first)
    else:
        raise _wrong_type(kind)
    return np.frombuffer(buffers[-1] or b"", np.uint8), offsets


def _wrong_type(kind: Any) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"hash_keys takes a column of strings or bytes, not of {kind}; integer ids are keys as they are, "
        "and anything else must first be written as text"
    )


def _refusal(value: Any, position: int, shape: tuple[int, ...]) -> InvalidArgumentError:
    where = f"values[{', '.join(map(str, np.unravel_index(position, shape))) or '()'}]"
    if isinstance(value, str):
        why = f"is {reprlib.repr(value)}, whose lone surrogate UTF-8 cannot hold; pass its bytes instead"
    elif value is None or type(value).__name__ in ("NAType", "NaTType") or _is_nan(value):
        why = 'is missing; drop it, or fill it with a string such as ""'
    elif isinstance(value, list | tuple | np.ndarray):
        why = "is a list, not a string; nested lists must be of equal length, so flatten these"
    else:
        why = (
            f"is {reprlib.repr(value)} ({type(value).__name__}), not str or bytes; integer ids are keys as they "
            "are, and anything else must first be written as text"
        )
    return InvalidArgumentError(f"hash_keys: {where} {why}")


def _is_nan(value: Any) -> bool:
    return isinstance(value, float | np.floating) and bool(np.isnan(value))
