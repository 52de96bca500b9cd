"""Metrics as counts, which add up across batches and workers in constant memory."""

import math

import numpy as np
import safetensors.numpy

from psrpc.kernels.jit import Array
from psrpc.training.losses import Logistic, Loss, Softmax, Squared

TITLES = {"logloss": "log-loss", "auc": "AUC", "accuracy": "accuracy", "rmse": "RMSE"}

# AUC counts two examples in one bin as a tie. Bins are even in asinh(logit): 0.0002 wide near a logit of 0.
_BINS = 2**16
_REACH = 6.0


class Tally:
    """Sums over evaluated examples."""

    def __init__(self, loss: Loss) -> None:
        self._loss = loss
        self.examples = 0
        self.loss = 0.0
        self._correct = 0
        self._squared_error = 0.0
        # Negatives, then positives, by bin.
        self._bins = np.zeros(2 * _BINS if isinstance(loss, Logistic) else 0, np.int64)

    def add(self, scores: Array, labels: Array) -> None:
        loss = self._loss
        self.examples += len(labels)
        self.loss += loss.evaluate(scores, labels)[0]
        if isinstance(loss, Logistic):
            logits = loss.logits(scores)
            self._correct += int(((logits > 0) == labels).sum())
            bins = ((np.arcsinh(logits) + _REACH) * (_BINS / 2 / _REACH)).astype(np.intp)
            np.add.at(self._bins, bins.clip(0, _BINS - 1) + _BINS * labels.astype(np.intp), 1)
        elif isinstance(loss, Softmax):
            self._correct += int((loss.predict(scores).argmax(axis=1) == labels).sum())
        else:
            self._squared_error += float(np.square(loss.predict(scores) - labels).sum())

    def to_bytes(self) -> bytes:
        used = np.flatnonzero(self._bins)
        return safetensors.numpy.save(
            {
                "counts": np.array([self.examples, self._correct]),
                "sums": np.array([self.loss, self._squared_error]),
                "bins": used.astype(np.int32),
                "bin_counts": self._bins[used],
            }
        )

    def merge(self, other: bytes) -> None:
        arrays = safetensors.numpy.load(other)
        self.examples += int(arrays["counts"][0])
        self._correct += int(arrays["counts"][1])
        self.loss += float(arrays["sums"][0])
        self._squared_error += float(arrays["sums"][1])
        self._bins[arrays["bins"]] += arrays["bin_counts"]

    def metrics(self) -> dict[str, float]:
        """Those that are defined: none without examples, and no AUC without both classes."""
        if not self.examples:
            return {}
        if isinstance(self._loss, Squared):
            return {"rmse": math.sqrt(self._squared_error / self.examples)}
        metrics = {"logloss": self.loss / self.examples}
        negatives, positives = self._bins.reshape(2, -1).astype(np.float64)
        if pairs := negatives.sum() * positives.sum():
            metrics["auc"] = float((positives * (negatives.cumsum() - negatives / 2)).sum() / pairs)
        return metrics | {"accuracy": self._correct / self.examples}


def shown_loss(loss: Loss, mean: float) -> float:
    """A mean loss as people read it: log-loss, or RMSE in the label's units."""
    return loss.std * math.sqrt(2 * mean) if isinstance(loss, Squared) else mean
