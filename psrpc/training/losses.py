"""What a model's scores mean, and what they cost when wrong.

Scores are [n, outputs], and 0 is the best constant guess. So training starts calibrated, however rare the
positives or large the labels.
"""

from typing import Protocol

import numpy as np

from psrpc.data import Schema
from psrpc.kernels.jit import Array


class Loss(Protocol):
    outputs: int
    # The mean loss of scores of 0, by the training labels. It sets the scale of a worthwhile gain.
    baseline: float

    def evaluate(self, scores: Array, labels: Array, weights: Array | None = None) -> tuple[float, Array]:
        """The summed loss, and its slope by each score. Each row counts as often as its weight says."""

    def predict(self, scores: Array) -> Array:
        """[n] probabilities of the positive class, [n, classes] probabilities, or [n] values."""


class Logistic:
    outputs = 1

    def __init__(self, shares: Array) -> None:
        self._base = float(np.log(shares[1] / shares[0]))
        self.baseline = _entropy(shares)

    def evaluate(self, scores: Array, labels: Array, weights: Array | None = None) -> tuple[float, Array]:
        logits = self.logits(scores)
        softplus = _softplus(logits)
        return _weighed(softplus - labels * logits, (np.exp(logits - softplus) - labels)[:, None], weights)

    def predict(self, scores: Array) -> Array:
        logits = self.logits(scores)
        return np.exp(logits - _softplus(logits))  # type: ignore[no-any-return]

    def logits(self, scores: Array) -> Array:
        return scores[:, 0].astype(np.float64) + self._base


class Softmax:
    def __init__(self, shares: Array) -> None:
        self.outputs = len(shares)
        self._base = np.log(shares)
        self.baseline = _entropy(shares)

    def evaluate(self, scores: Array, labels: Array, weights: Array | None = None) -> tuple[float, Array]:
        truth = np.arange(len(labels)), labels.astype(np.intp)
        logs = self._log_probabilities(scores)
        slopes = np.exp(logs)
        slopes[truth] -= 1
        return _weighed(-logs[truth], slopes, weights)

    def predict(self, scores: Array) -> Array:
        return np.exp(self._log_probabilities(scores))

    def _log_probabilities(self, scores: Array) -> Array:
        logits = scores + self._base
        logits -= logits.max(axis=1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))  # type: ignore[no-any-return]


class Squared:
    """Half the squared error, in units of the labels' standard deviation."""

    outputs = 1
    baseline = 0.5

    def __init__(self, mean: float, std: float, limits: tuple[float, float] = (-np.inf, np.inf)) -> None:
        self._mean, self.std, self._limits = mean, std or 1.0, limits

    def evaluate(self, scores: Array, labels: Array, weights: Array | None = None) -> tuple[float, Array]:
        errors = scores - (labels[:, None].astype(np.float64) - self._mean) / self.std
        return _weighed(np.square(errors[:, 0]) / 2, errors, weights)

    def predict(self, scores: Array) -> Array:
        return self.unclipped(scores).clip(*self._limits)

    def unclipped(self, scores: Array) -> Array:
        return self._mean + self.std * scores[:, 0].astype(np.float64)


def loss_for(schema: Schema) -> Loss:
    if schema.task == "implicit":
        return Squared(0, 1)  # Its scores need no conversion. Its loss is of whole batches: see implicit.py.
    if schema.task == "regression":
        limits = (schema.label_min, schema.label_max) if schema.ratings else (-np.inf, np.inf)
        return Squared(schema.label_mean, schema.label_std, limits)
    # A class that the sample missed still needs a finite score.
    shares = np.maximum(schema.class_shares or np.ones(len(schema.classes)), 1e-6)
    return (Logistic if schema.task == "binary" else Softmax)(shares / shares.sum())


def _weighed(losses: Array, slopes: Array, weights: Array | None) -> tuple[float, Array]:
    if weights is None:
        return float(losses.sum()), slopes
    return float((losses * weights).sum()), slopes * weights[:, None]


def _softplus(logits: Array) -> Array:
    # np.logaddexp is several times slower.
    return np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits)))


def _entropy(shares: Array) -> float:
    return float(-(shares * np.log(shares)).sum())
