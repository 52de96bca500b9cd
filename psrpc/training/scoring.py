"""Scores and gradients of a batch, given the rows of its keys.

Every model is `bias + sum(w[i] x[i])`. With factors it adds `sum(dot(v[i], v[j]) x[i] x[j] for i < j)`, which
makes it a factorization machine (Rendle, 2010) and, on (user, item) pairs, a matrix factorization.
"""

import numpy as np

from psrpc.kernels.jit import Array, helper, kernel, reads, writes
from psrpc.kernels.keys import take_rows
from psrpc.training.batches import Batch
from psrpc.training.losses import Loss

Gradients = list[tuple[Array, Array]]
"""Keys and what to push for them: for the weights' table, then for the factors' if there is one."""


class Scoring:
    """One batch under float32 `weights` [keys, outputs] and `factors` [keys, outputs * rank].

    A key's factors count only once it has a weight. So a key that training never saw adds nothing, instead of
    its random start, and a key that L1 removes takes its factors along.
    """

    def __init__(self, batch: Batch, weights: Array, factors: Array | None = None) -> None:
        # Kernels check no bounds.
        assert len(weights) == len(batch.keys) and (factors is None or len(factors) == len(weights))
        self._batch, self._rows = batch, (batch.offsets, batch.slots, batch.values)
        self._weights, self._factors = weights, factors
        self.scores = np.empty((len(batch), weights.shape[1]), np.float32)
        _linear.run(*self._rows, weights, self.scores)
        if factors is not None:
            self._active = np.asarray(weights.any(axis=1))
            self._active[-1] = False
            self._sums, pairs = np.zeros((2, len(batch), factors.shape[1]), np.float32)
            _pairs.run(*self._rows, self._active, factors, self._sums, pairs)
            self.scores += np.einsum("ijk->ij", pairs.reshape(*self.scores.shape, -1))

    def learn(self, loss: Loss, pace: float, l2: float) -> tuple[float, Gradients]:
        """The summed loss, and its gradients times `pace`."""
        batch = self._batch
        total, slopes = loss.evaluate(self.scores, batch.labels, batch.weights)
        slopes *= pace
        gradients = [(batch.keys, self.weight_gradients(slopes))]
        if self._factors is not None:
            slots, values = self.factor_gradients(slopes, pace * l2)
            gradients.append((batch.keys[slots], values))
        return total, gradients

    def weight_gradients(self, slopes: Array) -> Array:
        """By key, summed over the batch, given the loss's slope by each score."""
        gradients = np.zeros_like(self._weights)
        _linear_gradients.run(*self._rows, slopes.astype(np.float32), gradients)
        gradients[-1] = slopes.sum(axis=0)
        return gradients

    def factor_gradients(self, slopes: Array, l2: float) -> tuple[Array, Array]:
        """The slots whose factors count, and their gradients. Each use `x` costs `l2 / 2 * |x v|^2`."""
        assert self._factors is not None
        gradients = np.zeros_like(self._factors)
        slopes = np.repeat(slopes.astype(np.float32), gradients.shape[1] // slopes.shape[1], axis=1)
        l2s = np.full(len(slopes), l2, np.float32) * (
            1 if self._batch.weights is None else self._batch.weights
        )
        _pair_gradients.run(*self._rows, self._active, self._factors, self._sums, slopes, l2s, gradients)
        slots = np.flatnonzero(self._active)
        return slots, take_rows(gradients, slots)


_ROWS = reads(np.int64), reads(np.uint32), reads(np.float32)
_IN, _OUT = reads(np.float32, 2), writes(np.float32, 2)


@helper
def _entries(offsets: Array, row: int) -> range:
    # Unsigned indices spare the checks for negative ones.
    return range(np.uint64(offsets[row]), np.uint64(offsets[row + 1]))


@kernel(*_ROWS, _IN, _OUT)
def _linear(offsets: Array, slots: Array, values: Array, weights: Array, scores: Array) -> None:
    if scores.shape[1] == 1:
        for row in range(len(scores)):
            score = weights[-1, 0]
            for i in _entries(offsets, row):
                score += values[i] * weights[slots[i], 0]
            scores[row, 0] = score
        return
    for row in range(len(scores)):
        for output in range(scores.shape[1]):
            scores[row, output] = weights[-1, output]
        for i in _entries(offsets, row):
            slot, value = slots[i], values[i]
            for output in range(scores.shape[1]):
                scores[row, output] += value * weights[slot, output]


@kernel(*_ROWS, _IN, _OUT)
def _linear_gradients(offsets: Array, slots: Array, values: Array, slopes: Array, gradients: Array) -> None:
    if slopes.shape[1] == 1:
        for row in range(len(slopes)):
            slope = slopes[row, 0]
            for i in _entries(offsets, row):
                gradients[slots[i], 0] += values[i] * slope
        return
    for row in range(len(slopes)):
        for i in _entries(offsets, row):
            slot, value = slots[i], values[i]
            for output in range(slopes.shape[1]):
                gradients[slot, output] += value * slopes[row, output]


@kernel(*_ROWS, reads(np.bool_), _IN, _OUT, _OUT)
def _pairs(
    offsets: Array, slots: Array, values: Array, active: Array, factors: Array, sums: Array, pairs: Array
) -> None:
    for row in range(len(sums)):
        for i in _entries(offsets, row):
            slot, value = slots[i], values[i]
            if active[slot]:
                for f in range(factors.shape[1]):
                    term = value * factors[slot, f]
                    pairs[row, f] += term * sums[row, f]
                    sums[row, f] += term


@kernel(*_ROWS, reads(np.bool_), _IN, _IN, _IN, reads(np.float32), _OUT)
def _pair_gradients(
    offsets: Array,
    slots: Array,
    values: Array,
    active: Array,
    factors: Array,
    sums: Array,
    slopes: Array,
    l2s: Array,
    gradients: Array,
) -> None:
    for row in range(len(slopes)):
        l2 = l2s[row]
        for i in _entries(offsets, row):
            slot, value = slots[i], values[i]
            if active[slot]:
                for f in range(factors.shape[1]):
                    term = value * factors[slot, f]
                    gradients[slot, f] += value * (slopes[row, f] * (sums[row, f] - term) + l2 * term)
