"""A kernel's argument that takes any contiguous buffer, as an address and a size in bytes.

Numba's own array arguments are matched against a signature at each call, and need a NumPy view of each piece of a
message. On a small request that costs more than the work.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, make_attribute_wrapper, models, register_model, unbox

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_register_model: Callable[[Any], Callable[[Any], Any]] = register_model
_unbox: Callable[[Any], Callable[[Any], Any]] = unbox


class Span(NamedTuple):
    """What such an argument looks like inside a kernel."""

    address: int
    size: int


class SpanType(types.Type):  # type: ignore[misc]
    def __init__(self, is_writable: bool) -> None:
        self.is_writable = is_writable
        super().__init__("WritableSpan" if is_writable else "Span")


IN, OUT = SpanType(False), SpanType(True)


@_register_model(SpanType)
class _Model(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: SpanType) -> None:
        super().__init__(manager, kind, [(name, types.int64) for name in Span._fields])


for _name in Span._fields:
    make_attribute_wrapper(SpanType, _name, _name)


@_unbox(SpanType)
def _from_buffer(kind: SpanType, given: Any, c: Any) -> Any:
    builder, buffer = c.builder, c.pyapi.alloca_buffer()
    signature = ir.FunctionType(_I32, [given.type, buffer.type, _I32])
    get_buffer = cgutils.get_or_insert_function(builder.module, signature, "PyObject_GetBuffer")
    status = builder.call(get_buffer, [given, buffer, _I32(int(kind.is_writable))])
    fields = builder.bitcast(buffer, _I64.as_pointer())  # A Py_buffer begins with buf, obj and len.
    span = cgutils.create_struct_proxy(kind)(c.context, builder)
    span.address, span.size = builder.load(fields), builder.load(builder.gep(fields, [_I32(2)]))
    return NativeValue(
        span._getvalue(),
        is_error=cgutils.is_not_null(builder, status),
        cleanup=lambda: c.pyapi.release_buffer(buffer),
    )
