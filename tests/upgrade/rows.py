"""Keys and values whose sums are exact in every dtype."""

import numpy as np

TIMEOUT_S = 60
"""Leaves time for a first run to compile kernels."""


def make_keys(count, first=0):
    """Distinct, and spread over all 64 bits."""
    return np.arange(first, first + count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)


def make_rows(keys, dim, dtype="float32"):
    """Small whole numbers that differ by key and column, so that a misplaced one shows."""
    return ((keys % np.uint64(61)).astype(np.int64)[:, None] + np.arange(dim) % 7 + 1).astype(dtype)


def same(actual, expected):
    assert np.shape(actual) == np.shape(expected), f"shape {np.shape(actual)}, not {np.shape(expected)}"
    if not np.array_equal(actual, expected):  # The quick way first.
        np.testing.assert_array_equal(actual, expected)


def stored(table):
    """Every key, ascending, and their rows."""
    keys, rows = map(np.concatenate, zip(*table.items(), strict=True))
    return np.sort(keys), rows[np.argsort(keys)]
