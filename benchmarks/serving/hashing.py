"""How fast `hash_keys` takes each kind of input."""

import time

import numpy as np
import pyarrow as pa

import psrpc
from psrpc.bench.workloads import WrongResultError

IDS = 2_000_000


def measure(rounds: int, shrink: int) -> dict[str, list[float]]:
    """By kind of input: each turn's strings a second. The ids are like `user_1234567`, of 10 to 13 bytes."""
    numbers = (10 ** np.random.default_rng(0).uniform(4, 8, IDS // shrink)).astype(np.int64)
    ids = [f"user_{number}" for number in numbers.tolist()]
    encoded = [each.encode() for each in ids]
    kinds = {
        "A list of `str`": ids,
        "A list of `bytes`": encoded,
        "NumPy `U`": np.array(ids),
        "NumPy `S`": np.array(encoded),
        "NumPy objects": np.array(ids, object),
        "Arrow strings": pa.array(ids),
        "An Arrow dictionary": pa.array(ids).dictionary_encode(),
    }
    wanted, rates = psrpc.hash_keys(ids), {kind: [] for kind in kinds}
    for _ in range(3 * rounds):
        for kind, values in kinds.items():
            start_s = time.perf_counter()
            keys = psrpc.hash_keys(values)
            rates[kind].append(len(ids) / (time.perf_counter() - start_s))
            if not np.array_equal(keys, wanted):
                raise WrongResultError(f"{kind} gave other keys")
    return rates
