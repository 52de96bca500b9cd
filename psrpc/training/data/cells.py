"""Compiled readers of one cell, `data[start:stop]`: as a number, a category or a date."""

import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_F = TypeVar("_F", bound=Callable[..., Any])


def kernel(function: _F) -> _F:
    return cast(_F, numba.njit(nogil=True, cache=True, error_model="numpy")(function))
