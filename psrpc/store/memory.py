"""Raw memory: mappings, and the few operations on addresses that kernels use.

Nothing here checks a bound. All of it is portable LLVM, with no instruction of any one processor.
"""

import contextlib
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as _numba_intrinsic

from psrpc.errors import ResourceExhaustedError
from psrpc.store.jit import Array, helper

CACHE_LINE = 64
HUGE_PAGE = 2**21

_intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = _numba_intrinsic
_BYTES = ir.IntType(8).as_pointer()
_I32, _I64 = ir.IntType(32), ir.IntType(64)


class Mapping:
    """Memory at a fixed, aligned `address`. It costs nothing until touched, and is freed with this object."""

    def __init__(self, size: int, alignment: int, huge: bool) -> None:
        if huge:
            alignment = HUGE_PAGE
        try:
            self._map = mmap.mmap(-1, _round_up(size, alignment) + alignment, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise ResourceExhaustedError(
                f"the system refused {size} more bytes for a table ({error}); add servers or memory"
            ) from error
        start = np.frombuffer(self._map, np.uint8).ctypes.data
        self.address = _round_up(start, alignment)
        self._offset = self.address - start
        self._advise("MADV_HUGEPAGE" if huge else "MADV_NOHUGEPAGE", 0)

    def release_after(self, size: int) -> None:
        """Give the system back all but the first `size` bytes. The rest stays usable, with any contents."""
        self._advise("MADV_DONTNEED", _round_up(self._offset + size, mmap.PAGESIZE))

    def _advise(self, advice: str, start: int) -> None:
        if hasattr(mmap, advice) and start < len(self._map):
            with contextlib.suppress(OSError):  # A system may be built without huge pages.
                self._map.madvise(getattr(mmap, advice), start, len(self._map) - start)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def row_addresses(rows: Array, index: Array) -> Array:
    return rows.ctypes.data + index * rows.strides[0]


@_intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    """`pointer(address, np.uint32)[i]` reads or writes the i-th number there."""
    result = types.CPointer(dtype.dtype)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.int64, dtype), generate


@_intrinsic
def address_of(_: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, arguments[0]).data, _I64)

    return types.int64(array), generate


@_intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start loading a cache line. Any address is safe."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_reading, keep_close, is_data = _I32(0), _I32(3), _I32(1)
        builder.call(function, [builder.inttoptr(arguments[0], _BYTES), for_reading, keep_close, is_data])
        return context.get_dummy_value()

    return types.void(types.int64), generate


@_intrinsic
def matches(_: Any, address: Any, word: Any) -> Any:
    """Compare the eight 64-bit words of a cache line with `word` at once. Bit i is set if word i equals it."""

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        vector = ir.VectorType(_I64, 8)
        line = builder.load(builder.inttoptr(arguments[0], vector.as_pointer()), align=CACHE_LINE)
        wanted = vector(None)
        for lane in range(8):
            wanted = builder.insert_element(wanted, arguments[1], _I32(lane))
        return builder.zext(builder.bitcast(builder.icmp_unsigned("==", line, wanted), ir.IntType(8)), _I64)

    return types.int64(types.int64, types.uint64), generate


@_intrinsic
def copy(_: Any, target: Any, source: Any, size: Any) -> Any:
    """memcpy. The usual sizes of a short row get inline code, since a call costs more than they do."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        to, start = (builder.inttoptr(address, _BYTES) for address in arguments[:2])
        other, done = builder.append_basic_block(), builder.append_basic_block()
        switch = builder.switch(arguments[2], other)
        for length in (4, 8, 16, 32, 64, 128, None):
            block = builder.append_basic_block() if length else other
            if length:
                switch.add_case(_I64(length), block)
            builder.position_at_end(block)
            cgutils.raw_memcpy(builder, to, start, _I64(length) if length else arguments[2], 1)
            builder.branch(done)
        builder.position_at_end(done)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), generate


@_intrinsic
def view(_: Any, address: Any, length: Any, dtype: Any) -> Any:
    """The `length` numbers at `address`, as an array."""
    result = types.Array(dtype.dtype, 1, "C")

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        array = context.make_array(result)(context, builder)
        size = _I64(dtype.dtype.bitwidth // 8)
        data = builder.inttoptr(arguments[0], array.data.type)
        context.populate_array(
            array, data=data, shape=[arguments[1]], strides=[size], itemsize=size, meminfo=None
        )
        return array._getvalue()

    return result(types.int64, types.int64, dtype), generate


@helper
def prefetch_span(address: int, size: int) -> None:
    """Start loading a record. The processor's own prefetcher takes over on a long one."""
    prefetch(address)
    if size > 8:
        last = address + min(size, 8 * CACHE_LINE) - 1
        while last // CACHE_LINE > address // CACHE_LINE:
            prefetch(last)
            last -= CACHE_LINE
