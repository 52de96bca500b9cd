"""Metrics as counts, which add up across batches and workers in constant memory."""

import math

import numpy as np
import safetensors.numpy

from psrpc.data import Schema
from psrpc.kernels.jit import Array
from psrpc.training.losses import Logistic, Loss, Softmax, Squared

# AUC counts two examples in one bin as a tie. Bins are even in asinh(logit): 0.0002 wide near a logit of 0.
_BINS = 2**16
_REACH = 6.0


class Tally:
    """Sums over evaluated examples, each times its weight."""

    def __init__(self, loss: Loss) -> None:
        self._loss = loss
        self.examples = 0
        self.weight = self.loss = self._correct = self._squared_error = 0.0
        # Negatives, then positives, by bin.
        self._bins = np.zeros(2 * _BINS if isinstance(loss, Logistic) else 0)

    def add(self, scores: Array, labels: Array, weights: Array | None = None) -> None:
        loss = self._loss
        self.loss += loss.evaluate(scores, labels, weights)[0]
        weights = np.ones(len(labels)) if weights is None else weights.astype(np.float64)
        self.examples += len(labels)
        self.weight += float(weights.sum())
        if isinstance(loss, Logistic):
            logits = loss.logits(scores)
            self._correct += float((weights * ((logits > 0) == labels)).sum())
            bins = ((np.arcsinh(logits) + _REACH) * (_BINS / 2 / _REACH)).astype(np.intp)
            np.add.at(self._bins, bins.clip(0, _BINS - 1) + _BINS * labels.astype(np.intp), weights)
        elif isinstance(loss, Softmax):
            self._correct += float((weights * (loss.predict(scores).argmax(axis=1) == labels)).sum())
        else:
            self._squared_error += float((weights * np.square(loss.predict(scores) - labels)).sum())

    def to_bytes(self) -> bytes:
        counts = self._bins[used := np.flatnonzero(self._bins)]
        # `psrpc train` may be of a release that knows no weights, and adds only integers.
        if not (counts % 1).any() and counts.sum() <= 2**53:
            counts = counts.astype(np.int64)
        return safetensors.numpy.save(
            {
                "counts": np.array([self.examples, self._correct]),
                "sums": np.array([self.loss, self._squared_error, self.weight]),
                "bins": used.astype(np.int32),
                "bin_counts": counts,
            }
        )

    def merge(self, other: bytes) -> None:
        arrays = safetensors.numpy.load(other)
        examples, correct = arrays["counts"].tolist()
        loss, squared_error, *weight = arrays["sums"].tolist()
        self.examples += int(examples)
        self.weight += weight[0] if weight else examples  # An old worker sends no weight.
        self.loss += loss
        self._correct += correct
        self._squared_error += squared_error
        self._bins[arrays["bins"]] += arrays["bin_counts"]

    def metrics(self) -> dict[str, float]:
        """Those that are defined: none without examples, and no AUC without both classes."""
        if not self.weight:
            return {}
        if isinstance(self._loss, Squared):
            return {"rmse": math.sqrt(self._squared_error / self.weight)}
        metrics = {"logloss": self.loss / self.weight}
        negatives, positives = self._bins.reshape(2, -1)
        if pairs := negatives.sum() * positives.sum():
            metrics["auc"] = float((positives * (negatives.cumsum() - negatives / 2)).sum() / pairs)
        return metrics | {"accuracy": self._correct / self.weight}


def shown_loss(schema: Schema, total: float, weight: float) -> float:
    """A summed loss as people read it: the mean log-loss, or RMSE in the label's units."""
    mean = max(total / (weight or 1), 0)  # A difference of sums may round to below 0.
    return (schema.label_std or 1) * math.sqrt(2 * mean) if schema.task == "regression" else mean
