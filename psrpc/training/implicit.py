"""Matrix factorization from (user, item) pairs with no rating.

A pair's score is `log(share of the item) + dot(v_user, v_item)`. The shares are counted: a key's weight is how
often it was seen, and the bias key's is the number of pairs. The factors learn by a softmax in which the items of
other pairs are the wrong answers. Those come in proportion to their shares, so the shares cancel out of it
(Yi et al., 2019), and a worker needs no list of the items.
"""

import numpy as np

from psrpc.data import Schema
from psrpc.kernels.jit import Array
from psrpc.kernels.keys import add_rows
from psrpc.training.batches import Batch
from psrpc.training.losses import Loss
from psrpc.training.scoring import Gradients, Scoring

# Pairs that are each other's wrong answers, at most. The work for a pair grows with it.
GROUP = 256


class PairScoring:
    """One batch, as `Scoring` is for the other tasks."""

    def __init__(self, batch: Batch, counts: Array, factors: Array) -> None:
        self._batch, self._counts, self._factors = batch, counts[:, 0], factors
        self._pairs = batch.slots.reshape(len(batch), 2)

    @property
    def scores(self) -> Array:
        users, items = self._pairs.T
        products = np.einsum("ij,ij->i", self._factors[users], self._factors[items])
        return (products + log_shares(self._counts[items], self._counts[-1]))[:, None]  # type: ignore[no-any-return]

    def learn(self, _: Loss, pace: float, l2: float) -> tuple[float, Gradients]:
        batch, total = self._batch, 0.0
        weights = np.ones(len(batch), np.float32) if batch.weights is None else batch.weights
        gradients = np.zeros_like(self._factors)
        groups = -(-len(batch) // GROUP)
        for first in range(groups):
            rows = slice(first, None, groups)  # Neighbours may be one user's.
            user_slots, item_slots = self._pairs[rows].T
            users, items, weight = self._factors[user_slots], self._factors[item_slots], weights[rows, None]
            logits = users @ items.T
            logits -= logits.max(axis=1, keepdims=True)
            slopes = np.exp(logits)
            sums = slopes.sum(axis=1, keepdims=True)
            total += float((weight[:, 0] * (np.log(sums[:, 0]) - logits.diagonal())).sum())
            slopes *= weight / sums
            slopes.flat[:: len(users) + 1] -= weight[:, 0]
            add_rows(gradients, user_slots, slopes @ items + l2 * weight * users)
            add_rows(gradients, item_slots, slopes.T @ users + l2 * weight * items)
        counted = self._pairs[weights > 0]
        counts = np.bincount(counted.ravel(), minlength=len(batch.keys)).astype(np.float32)
        counts[-1] = len(counted)
        return total, [(batch.keys, counts[:, None]), (batch.keys[:-1], pace * gradients[:-1])]


def log_shares(counts: Array, total: float) -> Array:
    """An item that was never seen ranks just below one that was seen once."""
    return np.log((counts + np.float32(0.1)) / max(total, 1))  # type: ignore[no-any-return]


def scoring_for(schema: Schema) -> type[Scoring] | type[PairScoring]:
    return PairScoring if schema.task == "implicit" else Scoring
