"""Keeping calls to the servers out of `torch.compile`'s graphs."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_T = TypeVar("_T")


def outside_compiler(function: Callable[..., _T], *arguments: Any) -> _T:
    """Unlike a decorator, it does not import the compiler in programs that have no use for it."""
    if torch.compiler.is_compiling():
        function = torch.compiler.disable(function)  # type: ignore[no-untyped-call]
    return function(*arguments)
