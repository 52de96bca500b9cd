"""Codecs make a table's pushes smaller on the wire. Rows are stored, and pulled, exactly."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from psrpc.errors import InvalidArgumentError

__all__ = ["Codec", "register"]

_Array = NDArray[Any]
_Kind = TypeVar("_Kind", bound="type[Codec]")
_KINDS: dict[str, "type[Codec]"] = {}


class Codec(ABC):
    """Turns each row into a fixed number of bytes. A table names it as "name", or as "name:number".

    The number, if any, is given to the constructor.
    """

    error_feedback = False
    """If set, a client adds what encoding lost to the same key's next push."""
    largest = math.inf
    """A push with a number beyond this is refused."""

    @abstractmethod
    def encode(self, rows: _Array) -> _Array:
        """Floats [n, dim] to [n, width] of any number type. The width may depend only on dim."""

    @abstractmethod
    def decode(self, data: _Array, dim: int) -> _Array:
        """What `encode` gave, to floats [n, dim]."""


def register(name: str) -> Callable[[_Kind], _Kind]:
    """Name a codec. Clients import its module, and servers load it with --plugin."""

    def add(kind: _Kind) -> _Kind:
        if not name.isidentifier() or _KINDS.get(name, kind).__module__ != kind.__module__:
            raise InvalidArgumentError(f"{name!r} is taken or is not one word; give the codec another name")
        _KINDS[name] = kind
        return kind

    return add


@register("fp16")
class _Half(Codec):
    largest = 65504.0

    def encode(self, rows: _Array) -> _Array:
        return rows.clip(-self.largest, self.largest).astype(np.float16)  # Summed repeats may be larger.

    def decode(self, data: _Array, dim: int) -> _Array:
        return data


@register("bf16")
class _Brain(Codec):
    largest = 3e38

    def encode(self, rows: _Array) -> _Array:
        bits = rows.astype(np.float32, copy=False).view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)  # To the nearest, ties to even.

    def decode(self, data: _Array, dim: int) -> _Array:
        return (data.astype(np.uint32) << 16).view(np.float32)


@register("int8")
class _Int8(Codec):
    """A float32 scale, then each number as a multiple of it."""

    largest = 3e38

    def encode(self, rows: _Array) -> _Array:
        scales = (np.abs(rows).max(axis=1, keepdims=True) / 127).astype(np.float32)
        steps = np.rint(rows / np.where(scales, scales, 1)).clip(-127, 127)
        return np.hstack([scales.view(np.int8), steps.astype(np.int8)])

    def decode(self, data: _Array, dim: int) -> _Array:
        return data[:, 4:] * data[:, :4].copy().view(np.float32)


@register("topk")
class _TopK(Codec):
    """A row's k largest numbers as float32, then their positions in as few bytes as hold them."""

    error_feedback = True
    largest = 3e38

    def __init__(self, share: float = 0.1) -> None:
        if not 0 < share < 1:
            raise ValueError("the share kept must be between 0 and 1")
        self._share = share

    def encode(self, rows: _Array) -> _Array:
        dim = rows.shape[1]
        count = math.ceil(self._share * dim)
        positions = np.argpartition(np.abs(rows), dim - count, axis=1)[:, dim - count :]
        numbers = np.take_along_axis(rows, positions, axis=1).astype(np.float32, order="C")
        positions = positions.astype(np.min_scalar_type(dim - 1), order="C")
        return np.hstack([numbers.view(np.uint8), positions.view(np.uint8)])

    def decode(self, data: _Array, dim: int) -> _Array:
        split, rows = 4 * math.ceil(self._share * dim), np.zeros((len(data), dim), np.float32)
        positions = data[:, split:].copy().view(np.min_scalar_type(dim - 1))
        np.put_along_axis(rows, positions, data[:, :split].copy().view(np.float32), axis=1)
        return rows


def check_known(name: str) -> None:
    kind = name.partition(":")[0]
    if kind not in _KINDS:
        raise InvalidArgumentError(
            f"there is no codec {kind!r} here; use one of {', '.join(_KINDS)}, or import the module that "
            "registers it (on a server, with --plugin)"
        )


class RowCodec:
    """A codec fitted to one table, between its rows and uint8[n, width]. For psrpc's own use."""

    def __init__(self, name: str, dim: int, dtype: str) -> None:
        kind, _, number = name.partition(":")
        check_known(name)
        self._name, self._dim, self._dtype = name, dim, np.dtype(dtype)
        try:
            self.codec = _KINDS[kind](*([float(number)] if number else []))
            trial = self.codec.encode(np.ones((2, dim), dtype))
            self._wire_dtype, self.width = trial.dtype, trial.shape[1] * trial.itemsize
        except Exception as error:
            raise InvalidArgumentError(
                f"codec {name!r} cannot encode rows of {dim} numbers: {error}"
            ) from None
        self.decode(self.encode(np.ones((2, dim), dtype)))
        if not 0 < self.width < dim * self._dtype.itemsize:
            raise InvalidArgumentError(
                f"codec {name!r} makes {self.width} bytes of a row of {dim} x {dtype}, which saves nothing; "
                "choose another, or none"
            )

    def encode(self, rows: _Array) -> _Array:
        return np.ascontiguousarray(self.codec.encode(rows)).view(np.uint8).reshape(len(rows), self.width)

    def decode(self, data: _Array) -> _Array:
        try:
            if data.shape[1] != self.width:
                raise ValueError(f"a row has {data.shape[1]} bytes, not {self.width}")
            with np.errstate(all="ignore"):
                rows = self.codec.decode(data.view(self._wire_dtype), self._dim)
                return np.array(rows, self._dtype, order="C").reshape(len(data), self._dim)
        except Exception as error:  # The bytes are a client's, and the code may be a user's.
            raise InvalidArgumentError(f"codec {self._name!r} cannot decode a push: {error}") from None
