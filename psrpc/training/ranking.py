"""Ranks all of a matrix factorization's items for a user, and measures such rankings."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from psrpc.data import Examples, Schema
from psrpc.kernels.jit import Array
from psrpc.kernels.keys import mix64
from psrpc.training.batches import BIAS_KEY
from psrpc.training.implicit import log_shares
from psrpc.training.saved import Arrays

MOST_PAIRS = 2**21
_CUTOFF = 10
_SCORES_AT_ONCE = 2**22
# With many items, fewer users are ranked, so that a measurement takes about this many scores.
_SCORES_IN_ALL, _FEWEST_USERS = 2**30, 1000

LookUp = Callable[[Array], list[Array]]
"""The weights and factors of some keys. Both are zero for a key that training never saw."""


def ids_to_arrays(ids: dict[int, str]) -> Arrays:
    """`ids` gives each item's id by its key."""
    keys = sorted(ids)
    text = json.dumps([ids[key] for key in keys], separators=(",", ":"))
    return {"item_keys": np.array(keys, np.uint64), "item_ids": np.frombuffer(text.encode(), np.uint8)}


def ids_from_arrays(arrays: Arrays) -> dict[int, str]:
    if "item_keys" not in arrays:
        return {}
    return dict(zip(arrays["item_keys"].tolist(), json.loads(arrays["item_ids"].tobytes()), strict=True))


class Pairs:
    """The distinct (user, item) keys of some users: at first all, and half as many whenever they are too many.

    Attributes:
        halvings: How often that has happened.
    """

    def __init__(self, arrays: Arrays | None = None) -> None:
        """Starts with what `to_arrays` gave, if that is among `arrays`."""
        arrays = arrays or {}
        self._parts = [arrays.get("seen.pairs", np.empty((0, 2), np.uint64))]
        self.halvings = int(arrays.get("seen.halvings", [0])[0])
        self._unsorted = 0

    def add(self, blocks: Iterable[Examples]) -> "Pairs":
        for block in blocks:
            pairs = block.keys.reshape(len(block), 2)
            self._parts.append(
                _sampled(pairs if block.weights is None else pairs[block.weights > 0], self.halvings)
            )
            self._unsorted += len(self._parts[-1]) + 16  # A part costs memory of its own.
            if self._unsorted > MOST_PAIRS // 2:
                self.sorted()
        return self

    def sorted(self) -> Array:
        """uint64[n, 2], by user and then by item."""
        if self._unsorted:
            pairs = np.concatenate(self._parts)
            pairs = pairs[np.lexsort(pairs.T[::-1])]
            pairs = np.concatenate([pairs[:1], pairs[1:][(pairs[1:] != pairs[:-1]).any(axis=1)]])
            while len(pairs) > MOST_PAIRS and self.halvings < 63:
                self.halvings += 1
                pairs = _sampled(pairs, self.halvings)
            self._parts, self._unsorted = [pairs], 0
        return self._parts[0]

    def to_arrays(self) -> Arrays:
        return {"seen.pairs": self.sorted(), "seen.halvings": np.array([self.halvings])}


def _sampled(pairs: Array, halvings: int) -> Array:
    return pairs[mix64(pairs[:, 0].copy()) <= np.uint64(2**64 - 1 >> halvings)]


class Ranker:
    def __init__(self, schema: Schema, items: Array, look_up: LookUp) -> None:
        """`items` are ascending keys."""
        self._items, self._look_up, self._is_implicit = items, look_up, schema.task == "implicit"
        weights, factors = look_up(np.append(items, BIAS_KEY))
        self._factors, own, bias = factors[:-1], weights[:-1, 0], weights[-1, 0]
        self._bases = log_shares(own, bias) if self._is_implicit else own + bias

    def scores(self, users: Array) -> Array:
        """[users, items]"""
        weights, factors = self._look_up(users)
        scores: Array = factors @ self._factors.T
        scores += self._bases
        return scores if self._is_implicit else scores + weights

    def metrics(self, seen: Pairs, wanted: Pairs) -> dict[str, float]:
        """Means over the users who want an item that they have not seen. Empty if there is no such user."""
        earlier, later = seen.sorted(), wanted.sorted()
        users = np.unique(_sampled(later, seen.halvings)[:, 0])
        most = max(_SCORES_IN_ALL // len(self._items), _FEWEST_USERS)
        users = np.sort(users[np.argsort(mix64(users))[:most]])
        gains = 1 / np.log2(np.arange(_CUTOFF) + 2)
        found = []
        for user, scores in zip(users, self._each_users_scores(users), strict=True):
            old = _items_of(earlier, user)
            if len(new := np.setdiff1d(_items_of(later, user), old, assume_unique=True)):
                hits = np.isin(self._items[best(scores, _CUTOFF, self.places(old))], new)
                found.append((hits.sum() / len(new), gains[: len(hits)] @ hits / gains[: len(new)].sum()))
        if not found:
            return {}
        recall, ndcg = np.mean(found, axis=0).tolist()
        return {"recall_at_10": recall, "ndcg_at_10": ndcg}

    def places(self, keys: Array) -> Array:
        """Of those that are items."""
        places = self._items.searchsorted(keys)
        return places[self._items.take(places, mode="clip") == keys]  # type: ignore[no-any-return]

    def _each_users_scores(self, users: Array) -> Iterator[Array]:
        step = max(_SCORES_AT_ONCE // len(self._items), 1)
        for start in range(0, len(users), step):
            yield from self.scores(users[start : start + step])


def best(scores: Array, count: int, excluded: Array) -> Array:
    """The places of the highest scores, best first. It overwrites the excluded ones."""
    scores[excluded] = -np.inf
    places = np.argpartition(-scores, count)[:count] if count < len(scores) else np.arange(len(scores))
    places = places[np.lexsort((places, -scores[places]))]
    return places[scores[places] > -np.inf]


def _items_of(pairs: Array, user: np.uint64) -> Array:
    users = pairs[:, 0]
    return pairs[bisect_left(users, user) : bisect_right(users, user), 1]
