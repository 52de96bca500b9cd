"""XXH64 of many strings, in each layout that they come in. Users store these hashes, so they can never change.

A kernel returns how many strings it has hashed. It stops at the first that it cannot take.
"""

import sys
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from psrpc.kernels.jit import INT, KEY, Array, called, helper, kernel, reads, writes
from psrpc.kernels.memory import address_of, intrinsic, load, on_stack, pointer

_U64 = np.uint64
_P1, _P2, _P3 = _U64(0x9E3779B185EBCA87), _U64(0xC2B2AE3D27D4EB4F), _U64(0x165667B19E3779F9)
_P4, _P5 = _U64(0x85EBCA77C2B2AE63), _U64(0x27D4EB2F165667C5)
_TYPE_OFFSET = object.__basicsize__ - 8  # An object's header ends with its type.
_IS_BYTES, _IS_STR = 1 << 27, 1 << 28  # Py_TPFLAGS_BYTES_SUBCLASS and Py_TPFLAGS_UNICODE_SUBCLASS

assert sys.byteorder == "little"


@helper
def _rotate(x: Any, bits: int) -> Any:
    return (x << _U64(bits)) | (x >> _U64(64 - bits))


@helper
def _round(state: Any, word: Any) -> Any:
    return _rotate(state + word * _P2, 31) * _P1


@called
def _stripes(address: int, count: int, seed: Any) -> Any:
    """The state after `count` stripes of 32 bytes."""
    a, b, c, d = seed + _P1 + _P2, seed + _P2, seed, seed - _P1
    for at in range(address, address + 32 * count, 32):
        a, b = _round(a, load(at, 8)), _round(b, load(at + 8, 8))
        c, d = _round(c, load(at + 16, 8)), _round(d, load(at + 24, 8))
    state = _rotate(a, 1) + _rotate(b, 7) + _rotate(c, 12) + _rotate(d, 18)
    for lane in (a, b, c, d):
        state = (state ^ _round(_U64(0), lane)) * _P1 + _P4
    return state


@helper
def _xxh64(address: int, size: int, seed: Any) -> Any:
    state = (_stripes(address, size >> 5, seed) if size >= 32 else seed + _P5) + _U64(size)
    at, end = address + (size & ~31), address + size
    while at + 8 <= end:
        state = _rotate(state ^ _round(_U64(0), load(at, 8)), 27) * _P1 + _P4
        at += 8
    if at + 4 <= end:
        state = _rotate(state ^ (load(at, 4) * _P1), 23) * _P2 + _P3
        at += 4
    while at < end:
        state = _rotate(state ^ (load(at, 1) * _P5), 11) * _P1
        at += 1
    state = (state ^ (state >> _U64(33))) * _P2
    state = (state ^ (state >> _U64(29))) * _P3
    return state ^ (state >> _U64(32))


@kernel(reads(np.uint8), reads(np.int64), KEY, writes(np.uint64))
def hash_packed(data: Array, offsets: Array, seed: Any, keys: Array) -> int:
    """Arrow's layout: string i is `data[offsets[i]:offsets[i + 1]]`."""
    for i in range(len(keys)):
        start, end = offsets[i], offsets[i + 1]
        if not 0 <= start <= end <= len(data):
            return i
        keys[i] = _xxh64(address_of(data) + start, end - start, seed)
    return len(keys)


@helper
def _without_padding(address: int, size: int) -> int:
    """How many bytes come before the trailing zeros."""
    while size >= 8 and not load(address + size - 8, 8):
        size -= 8
    while size and not load(address + size - 1, 1):
        size -= 1
    return size


@kernel(reads(np.uint8), INT, KEY, writes(np.uint64))
def hash_padded(data: Array, width: int, seed: Any, keys: Array) -> int:
    """NumPy's `S`: each string is padded with zeros to `width` bytes."""
    for i in range(len(keys)):
        address = address_of(data) + i * width
        keys[i] = _xxh64(address, _without_padding(address, width), seed)
    return len(keys)


@kernel(reads(np.uint32), INT, writes(np.uint8), writes(np.int64))
def pack_utf8(codes: Array, width: int, data: Array, offsets: Array) -> int:
    """From NumPy's `U`, of `width` code points each, to Arrow's layout. `data` has 4 bytes for each code point."""
    out, end = pointer(address_of(data), np.uint8), 0
    offsets[0] = 0
    for i in range(len(offsets) - 1):
        address = address_of(codes) + 4 * i * width
        for j in range((_without_padding(address, 4 * width) + 3) >> 2):
            code = np.int64(pointer(address, np.uint32)[j])
            if code < 0x80:
                out[end] = code
                end += 1
            elif code < 0x800:
                out[end], out[end + 1] = 0xC0 | code >> 6, 0x80 | code & 63
                end += 2
            elif 0xD800 <= code <= 0xDFFF or code > 0x10FFFF:
                return i
            elif code < 0x10000:
                out[end], out[end + 1], out[end + 2] = (
                    0xE0 | code >> 12,
                    0x80 | code >> 6 & 63,
                    0x80 | code & 63,
                )
                end += 3
            else:
                out[end], out[end + 1] = 0xF0 | code >> 18, 0x80 | code >> 12 & 63
                out[end + 2], out[end + 3] = 0x80 | code >> 6 & 63, 0x80 | code & 63
                end += 4
        offsets[i + 1] = end
    return len(offsets) - 1


@intrinsic
def _python(_: Any, name: Any, words: Any) -> Any:
    """Call a function of CPython's stable ABI whose arguments and result are all pointers or sizes."""
    if not isinstance(name, types.StringLiteral):
        return None

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        word = ir.IntType(64)
        kind = ir.FunctionType(word, [word] * len(words))
        function = cgutils.get_or_insert_function(builder.module, kind, name.literal_value)
        return builder.call(function, cgutils.unpack_tuple(builder, arguments[1]))

    return types.int64(name, types.UniTuple(types.int64, len(words))), generate


@intrinsic
def _clear_error(_: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, __: Any) -> Any:
        context.get_python_api(builder).err_clear()
        return context.get_dummy_value()

    return types.void(), generate


@kernel(INT, INT, INT, KEY, writes(np.uint64), nogil=False)
def hash_objects(items: int, is_list: int, first: int, seed: Any, keys: Array) -> int:
    """Python's `str` and `bytes`, from `first` on. `items` is the address of a list, or of an object array's data.

    They are read in place, since any way to copy them out takes several times as long as the hash.
    """
    size = on_stack(8)
    for i in range(len(keys)):
        item = (
            _python("PyList_GetItem", (items, first + i)) if is_list else pointer(items, np.int64)[first + i]
        )
        flags = _python("PyType_GetFlags", (pointer(item + _TYPE_OFFSET, np.int64)[0],)) if item else 0
        address = 0
        if flags & _IS_STR:
            address = _python("PyUnicode_AsUTF8AndSize", (item, size))
        elif flags & _IS_BYTES:
            address = _python("PyBytes_AsString", (item,))
            pointer(size, np.int64)[0] = _python("PyBytes_Size", (item,))
        if not address:
            _clear_error()
            return i
        keys[i] = _xxh64(address, pointer(size, np.int64)[0], seed)
    return len(keys)
