"""Compiles kernels on first use, and caches them on disk."""

import contextlib
import hashlib
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite.binding
import numba
import numpy as np
from numba.extending import register_jitable
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, so they need no reference counts. There is no fastmath: a result must not
# depend on the processor, or on a row's position in its batch.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

# Numba notices a change only in a kernel's own file, not in the files of the helpers compiled into it.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_BUILD = hashlib.sha256(_SOURCES + llvmlite.binding.get_host_cpu_name().encode()).hexdigest()[:8]

INT = numba.int64
KEY = numba.uint64


def reads(dtype: DTypeLike, ndim: int = 1) -> Any:
    """The type of a C-contiguous array that a kernel only reads. Writable arrays match it too."""
    return numba.types.Array(numba.from_dtype(np.dtype(dtype)), ndim, "C", readonly=True)


def writes(dtype: DTypeLike, ndim: int = 1) -> Any:
    """The type of a C-contiguous array that a kernel writes."""
    return reads(dtype, ndim).copy(readonly=False)


class Kernel:
    """A function with one signature. Call it as `kernel.run(...)`; other types raise TypeError."""

    def __init__(self, function: Any, arguments: tuple[Any, ...], variant: str) -> None:
        # The name picks the cache file. Processes that add different variants to one file at the
        # same moment can end up loading each other's code, so each variant has its own.
        function.__qualname__ = "_".join(filter(None, (function.__name__, variant, _BUILD)))
        self._function = function
        self._arguments = arguments

    @cached_property
    def run(self) -> Callable[..., Any]:
        dispatcher = numba.njit(nogil=True, **_OPTIONS)(self._function)
        with contextlib.suppress(RuntimeError):  # No folder is writable, so each process compiles.
            dispatcher.enable_caching()
        dispatcher.compile(self._arguments)
        dispatcher.disable_compile()
        return cast(Callable[..., Any], dispatcher)

    def prepare(self) -> None:
        """Compile or load now, so that no call has to."""
        _ = self.run


def kernel(*arguments: Any, variant: str = "") -> Callable[[Callable[..., Any]], Kernel]:
    """Declare a kernel. A closure names what it closes over in `variant`."""
    return lambda function: Kernel(function, arguments, variant)


def helper(function: Function) -> Function:
    """Let kernels call a plain function, which is compiled into them."""
    return cast(Function, register_jitable(forceinline=True, **_OPTIONS)(function))
