"""Raw memory: mappings, and the few operations on addresses that kernels use.

Nothing here checks a bound. All of it is portable LLVM, with no instruction of any one processor.
"""

import contextlib
import ctypes
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as _numba_intrinsic

from psrpc.errors import ResourceExhaustedError
from psrpc.kernels.jit import helper

CACHE_LINE = 64
HUGE_PAGE = 2**21
HEADROOM_BYTES = 2**27
"""What tables leave of the system's memory, for messages and all else that cannot be refused."""
# A copy of this size or more goes in four strands, since the processor prefetches each strand separately.
_STRANDS_BYTES = 2**14

LIBC = ctypes.CDLL(None)

intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = _numba_intrinsic
_BYTES = ir.IntType(8).as_pointer()
_I32, _I64 = ir.IntType(32), ir.IntType(64)


class Mapping:
    """Memory at a fixed, aligned `address`. It costs nothing until touched, and is freed with this object."""

    def __init__(self, size: int, alignment: int, huge: bool) -> None:
        if huge:
            alignment = HUGE_PAGE
        self._map = _map(_round_up(size, alignment) + alignment)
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


def check_headroom(size: int, headroom: int = HEADROOM_BYTES) -> None:
    """Raise unless the system would grant `size` bytes and still have `headroom` left."""
    _map(size + headroom).close()


def libc_addresses(*names: str) -> list[int]:
    """Of functions of the C library, for `call`."""
    return [ctypes.cast(LIBC[name], ctypes.c_void_p).value or 0 for name in names]


def _map(size: int) -> mmap.mmap:
    try:
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, MemoryError) as error:
        raise ResourceExhaustedError(f"the system refused {size} more bytes: {error}") from error


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


@intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    """`pointer(address, np.uint32)[i]` reads or writes the i-th number there."""
    result = types.CPointer(dtype.dtype)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.int64, dtype), generate


@intrinsic
def load(_: Any, address: Any, size: Any) -> Any:
    """A constant number of bytes at any address, as a uint64."""
    if not isinstance(size, types.IntegerLiteral):
        return None

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        word = ir.IntType(8 * size.literal_value).as_pointer()
        return builder.zext(builder.load(builder.inttoptr(arguments[0], word), align=1), _I64)

    return types.uint64(types.int64, size), generate


@intrinsic
def address_of(_: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, arguments[0]).data, _I64)

    return types.int64(array), generate


@intrinsic
def call(_: Any, address: Any, integers: Any) -> Any:
    """Call the `jit.callback` or C function at an address with a tuple of int64. Only the latter has a result."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        function = builder.inttoptr(arguments[0], ir.FunctionType(_I64, [_I64] * len(integers)).as_pointer())
        return builder.call(function, cgutils.unpack_tuple(builder, arguments[1]))

    return types.int64(types.int64, types.UniTuple(types.int64, len(integers))), generate


def _atomic(operation: str) -> Callable[..., Any]:
    @intrinsic
    def atomic(_: Any, address: Any, operand: Any) -> Any:
        """Change the int64 at an address, and return what it was. It orders the thread's other reads and writes."""

        def generate(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
            return builder.atomic_rmw(
                operation, builder.inttoptr(arguments[0], _I64.as_pointer()), arguments[1], "acq_rel"
            )

        return types.int64(types.int64, types.int64), generate

    return atomic


atomic_add, atomic_exchange = _atomic("add"), _atomic("xchg")


@intrinsic
def on_stack(_: Any, size: Any) -> Any:
    """The address of a constant number of bytes, which last until the calling function returns."""
    if not isinstance(size, types.IntegerLiteral):
        return None

    def generate(_: Any, builder: Any, __: Any, ___: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once(builder, _I64, size=-(-size.literal_value // 8)), _I64)

    return types.int64(size), generate


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start loading a cache line. Any address is safe."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_reading, keep_close, is_data = _I32(0), _I32(3), _I32(1)
        builder.call(function, [builder.inttoptr(arguments[0], _BYTES), for_reading, keep_close, is_data])
        return context.get_dummy_value()

    return types.void(types.int64), generate


@intrinsic
def matches(_: Any, address: Any, word: Any) -> Any:
    """Compare 64 bytes, as words of the same type, with `word` at once. Bit i is set if word i equals it."""
    lanes = 8 * CACHE_LINE // word.bitwidth

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        vector = ir.VectorType(arguments[1].type, lanes)
        line = builder.load(builder.inttoptr(arguments[0], vector.as_pointer()), align=1)
        wanted = vector(None)
        for lane in range(lanes):
            wanted = builder.insert_element(wanted, arguments[1], _I32(lane))
        return builder.zext(
            builder.bitcast(builder.icmp_unsigned("==", line, wanted), ir.IntType(lanes)), _I64
        )

    return types.int64(types.int64, word), generate


@intrinsic
def _copy_block(_: Any, target: Any, source: Any, size: Any) -> Any:
    """Copy a constant number of bytes, through registers."""
    if not isinstance(size, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        block = ir.VectorType(_I32, size.literal_value // 4).as_pointer()
        to, start = (builder.inttoptr(address, block) for address in arguments[:2])
        builder.store(builder.load(start, align=1), to, align=1)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, size), generate


@helper
def copy(target: int, source: int, size: int) -> None:
    """memcpy, inline. A call costs more than a short row, and glibc's was 4 times slower on long ones."""
    if size == 4:
        _copy_block(target, source, 4)
    elif size == 8:
        _copy_block(target, source, 8)
    elif size >= 64:
        done = 0
        if size >= _STRANDS_BYTES:
            strand = size // 256 * 64
            for offset in range(0, strand, 64):
                for start in (offset, offset + strand, offset + 2 * strand, offset + 3 * strand):
                    _copy_block(target + start, source + start, 64)
            done = 4 * strand
        for offset in range(done, size - 64, 64):
            _copy_block(target + offset, source + offset, 64)
        _copy_block(target + size - 64, source + size - 64, 64)
    elif size >= 32:
        _copy_block(target, source, 32)
        _copy_block(target + size - 32, source + size - 32, 32)
    elif size >= 16:
        _copy_block(target, source, 16)
        _copy_block(target + size - 16, source + size - 16, 16)
    else:
        for offset in range(size):
            pointer(target, np.uint8)[offset] = pointer(source, np.uint8)[offset]


def _array(context: Any, builder: Any, kind: Any, address: Any, length: Any) -> Any:
    array, size = context.make_array(kind)(context, builder), _I64(kind.dtype.bitwidth // 8)
    data = builder.inttoptr(address, array.data.type)
    context.populate_array(array, data=data, shape=[length], strides=[size], itemsize=size, meminfo=None)
    return array._getvalue()


def _viewer(readonly: bool) -> Callable[..., Any]:
    @intrinsic
    def view(_: Any, address: Any, length: Any, dtype: Any) -> Any:
        """The `length` numbers at `address`, as an array."""
        result = types.Array(dtype.dtype, 1, "C", readonly=readonly)

        def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            return _array(context, builder, result, *arguments[:2])

        return result(types.int64, types.int64, dtype), generate

    return view


view, read_only_view = _viewer(False), _viewer(True)


def views(lengths: tuple[int, ...]) -> Callable[..., Any]:
    """Like `view`, for a tuple of arrays that lie end to end. A length of 0 stands for `length`."""

    @intrinsic
    def views(_: Any, address: Any, length: Any, dtype: Any) -> Any:
        kind = types.Array(dtype.dtype, 1, "C")
        result = types.Tuple((kind,) * len(lengths))

        def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            start, arrays = arguments[0], []
            for fixed in lengths:
                count = _I64(fixed) if fixed else arguments[1]
                arrays.append(_array(context, builder, kind, start, count))
                start = builder.add(start, builder.mul(count, _I64(kind.dtype.bitwidth // 8)))
            return context.make_tuple(builder, result, arrays)

        return result(types.int64, types.int64, dtype), generate

    return views


@helper
def prefetch_span(address: int, size: int) -> None:
    """Start loading a record. The processor's own prefetcher takes over on a long one."""
    prefetch(address)
    if size > CACHE_LINE:
        for offset in range(CACHE_LINE, min(size, 8 * CACHE_LINE), CACHE_LINE):
            prefetch(address + offset)
    if size & (size - 1):  # Only records whose size is a power of two never reach into one more line.
        prefetch(address + size - 1)
