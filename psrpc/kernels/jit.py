"""Compiles kernels on first use, and caches them on disk."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.extending import register_jitable
from numpy.typing import DTypeLike, NDArray

from psrpc.kernels.cache import Entry
from psrpc.kernels.span import SpanType

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, so they need no reference counts. There is no fastmath: a result must not
# depend on the processor, or on a row's position in its batch.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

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

    def __init__(self, function: Any, arguments: tuple[Any, ...], variant: str, **options: Any) -> None:
        # The name is also the machine code's symbol, which must differ between variants.
        function.__qualname__ = "_".join(filter(None, (function.__name__, variant)))
        self._function = function
        self._arguments = arguments
        self._options = _OPTIONS | {"nogil": True} | options
        self._dispatcher: Any = None

    @cached_property
    def run(self) -> Callable[..., Any]:
        self.prepare()
        takes_spans = any(isinstance(argument, SpanType) for argument in self._arguments)
        # Spans and numbers check themselves as they are converted, so they need no dispatcher.
        (compiled,) = self._dispatcher.overloads.values()
        return cast(Callable[..., Any], compiled.entry_point if takes_spans else self._dispatcher)

    @cached_property
    def address(self) -> int:
        """Of a callback, for `memory.call`."""
        self.prepare()
        (compiled,) = self._dispatcher.overloads.values()
        return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_cfunc_wrapper_name))

    def prepare(self, wait: bool = True) -> None:
        """Compile or load now. Without `wait`, give up if another process is compiling it."""
        if self._dispatcher is not None:
            return
        entry = Entry(Path(self._function.__code__.co_filename), self._function.__qualname__)
        dispatcher = numba.njit(**self._options)(self._function)
        if (compiled := entry.load()) is None:
            with entry.turn(wait) as mine:
                if not mine:
                    return
                if (compiled := entry.load()) is None:
                    dispatcher.compile(self._arguments)
                    entry.save(*dispatcher.overloads.values())
        if compiled is not None:
            dispatcher.add_overload(compiled)
        dispatcher.disable_compile()
        self._dispatcher = dispatcher


def prepare(*kernels: Kernel) -> None:
    """Prepare several kernels. Processes that start together share the compiling."""
    for wait in (False, True):
        for each in kernels:
            each.prepare(wait)


def kernel(*arguments: Any, variant: str = "", nogil: bool = True) -> Callable[[Callable[..., Any]], Kernel]:
    """Declare a kernel. A closure names what it closes over in `variant`. Spans cannot be mixed with arrays."""
    return lambda function: Kernel(function, arguments, variant, nogil=nogil)


def callback(variant: str) -> Callable[[Callable[..., None]], Kernel]:
    """Declare a kernel that other kernels call by its address. It takes integers, and must not raise."""
    return lambda function: Kernel(
        function, (INT,) * function.__code__.co_argcount, variant, no_cfunc_wrapper=False
    )


def called(function: Function) -> Function:
    """A helper that is too large to be copied into each of its callers."""
    return cast(Function, register_jitable(**_OPTIONS)(function))


def helper(function: Function) -> Function:
    """Let kernels call a plain function, which is compiled into them."""
    return cast(Function, register_jitable(forceinline=True, **_OPTIONS)(function))
