"""Declares this package's compiled loops."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from numba.extending import intrinsic

from psrpc.kernels import jit
from psrpc.kernels.jit import INT, Array, Function, Kernel, reads, writes

__all__ = ["BYTES", "FLOAT", "INT", "Array", "called", "eight_bytes", "inlined", "kernel", "reads", "writes"]

BYTES = reads(np.uint8)
FLOAT = numba.float64
# Numba's cache does not notice a change in a helper that lives in another file.
_SOURCES = b"".join(Path(__file__).with_name(name).read_bytes() for name in ("jit.py", "values.py"))
_HELPER: dict[str, Any] = {
    "error_model": "numpy",
    "_nrt": False,
    "no_cfunc_wrapper": True,
    "no_cpython_wrapper": True,
}
_BUILD = hashlib.sha256(_SOURCES).hexdigest()[:8]


def kernel(*arguments: Any) -> Callable[[Callable[..., Any]], Kernel]:
    return jit.kernel(*arguments, variant=_BUILD)


def inlined(function: Function) -> Function:
    """A helper on the hot path. Only compiled code may call a helper."""
    return cast(Function, numba.njit(forceinline=True, **_HELPER)(function))


def called(function: Function) -> Function:
    """A helper for the uncommon case. Inlining it would only slow compiling."""
    return cast(Function, numba.njit(**_HELPER)(function))


@intrinsic  # type: ignore[untyped-decorator]
def eight_bytes(_: Any, data: Any, start: Any) -> Any:
    """`data[start:start + 8]` as one little-endian number, in one load."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = context.make_array(data)(context, builder, arguments[0]).data
        word = context.get_value_type(jit.KEY).as_pointer()
        return builder.load(builder.bitcast(builder.gep(first, [arguments[1]]), word), align=1)

    return jit.KEY(data, INT), generate
