"""The hash that places keys. Shards depend on it, so it can never change."""

from typing import Any

import numpy as np

from psrpc.kernels.jit import Array, helper

GOLDEN = 0x9E3779B97F4A7C15
"""splitmix64's increment: `mix` of its multiples gives a stream of random bits."""


@helper
def mix(x: Any) -> Any:
    """The splitmix64 finalizer, on a uint64 or, outside kernels, an array of them."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@helper
def shard_of(key: Any, shards: int) -> Any:
    if shards & (shards - 1):
        return mix(key) % np.uint64(shards)
    return mix(key) & np.uint64(shards - 1)


def shards_of(keys: Array, shards: int) -> Array:
    """`shard_of` for an array, outside kernels, as int64."""
    found: Array = (mix(keys) % np.uint64(shards)).view(np.int64)
    return found
