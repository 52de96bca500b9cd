"""A trained model, which predicts with no cluster."""

import logging
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from psrpc.data import Examples, Reader, Schema, column_keys
from psrpc.errors import InvalidArgumentError
from psrpc.kernels.jit import Array
from psrpc.spec import check_count
from psrpc.training import saved
from psrpc.training.batches import Batch, to_score
from psrpc.training.implicit import scoring_for
from psrpc.training.losses import Squared, loss_for
from psrpc.training.metrics import Tally
from psrpc.training.ranking import Pairs, Ranker, best, ids_from_arrays
from psrpc.training.recipe import largest_batch
from psrpc.training.saved import Arrays, Location, Saved

Data = Any
"""A file, folder, glob or URL, or a list of them; "-"; a pandas, Polars or Arrow table; or a list of dicts."""
Id = str | int
# An endless input is checked for known ids after this many rows.
_ROWS_TO_CHECK = 10_000
# In fewer rows than this, all the users or all the items may well be new.
_ROWS_TO_CHECK_A_COLUMN = 100

log = logging.getLogger("psrpc.training")


class Model:
    """Made by `psrpc.train` and `psrpc.load_model`.

    `data` is a file, folder, glob or URL, or a list of them; "-" for standard input; a pandas, Polars or Arrow
    table; or a list of dicts.

    Attributes:
        kind: "linear", "fm" or "mf".
        task: "binary", "multiclass", "regression" or "implicit".
        classes: As spelled in the training files; (negative, positive) if binary.
    """

    def __init__(self, kind: str, schema: Schema, arrays: Arrays) -> None:
        """`arrays` holds ascending `keys`, their `weights` and perhaps their `factors`."""
        self.kind, self.task, self.classes = kind, schema.task, schema.classes
        self._schema, self._arrays, self._loss = schema, arrays, loss_for(schema)
        self._saved = Saved(kind, schema, arrays)
        self._tables = [arrays[name] for name in ("weights", "factors") if name in arrays]
        self._batch_size = largest_batch(schema, self._saved.rank)
        self._reading: dict[str, Any] = {}
        self._warnings: set[str] = set()

    @property
    def size(self) -> int:
        """The number of keys with a weight."""
        return len(self._arrays["keys"])

    def predict(self, data: Data) -> Array:
        """For each example, in order: the positive class's probability, the likeliest class, or the value."""
        blocks = list(self.predict_blocks(data))
        return np.concatenate(blocks) if blocks else self._decide(np.empty((0, self._loss.outputs)))

    def probabilities(self, data: Data) -> Array:
        """[n, classes]: each example's probability of each of `classes`."""
        return np.concatenate(
            [np.empty((0, len(self.classes))), *self.predict_blocks(data, probabilities=True)]
        )

    def predict_blocks(self, data: Data, *, probabilities: bool = False) -> Iterator[Array]:
        """What `predict` gives, a block at a time; or what `probabilities` does."""
        if probabilities and not self.classes:
            raise InvalidArgumentError("this model predicts values, so it has no probabilities")
        for scores, _ in self._score(self._reader.read(data)):
            if not probabilities:
                yield self._decide(scores)
            elif (likely := self._loss.predict(scores)).ndim == 2:
                yield likely
            else:
                yield np.stack([1 - likely, likely], axis=1)

    def evaluate(self, data: Data) -> dict[str, float]:
        """The metrics that training reports for a test file."""
        blocks = Reader(self._schema, labelled=True, **self._reading).read(data)
        if self.task == "implicit":
            if "seen.pairs" not in self._saved.state:
                raise InvalidArgumentError(
                    "this model lacks its state.safetensors, which says what each user has seen; copy that too"
                )
            return self._ranker.metrics(Pairs(self._saved.state), Pairs().add(blocks))
        tally = Tally(self._loss)
        for scores, batch in self._score(blocks):
            tally.add(scores, batch.labels, batch.weights)
        return tally.metrics()

    def recommend(self, user: Id, k: int = 10, *, exclude: Iterable[Id] = ()) -> list[tuple[str, float]]:
        """The `k` items that score highest for a user, best first, as (id, score). Scores are not clipped.

        Items that the user has seen are among them, unless they are in `exclude`.
        """
        ranker = self._ranker
        check_count("k", k, 0, 2**63)
        users = column_keys(self._schema, "user", [user])
        if not self._look_up(users)[0].any():
            log.warning(
                "user %.80r was not in the training data, and gets the items that suit most users", user
            )
        scores = ranker.scores(users)[0]
        places = best(scores, k, ranker.places(column_keys(self._schema, "item", _listed(exclude))))
        assert isinstance(self._loss, Squared)
        values = self._loss.unclipped(scores[places, None])
        return [(self._item_ids[place], value) for place, value in zip(places, values.tolist(), strict=True)]

    def embeddings(self, column: str | int, ids: Iterable[Id]) -> Array:
        """[len(ids), rank]: the factors of a column's values. One that training never saw has zeros."""
        if self.kind == "linear":
            raise InvalidArgumentError("a linear model has no factors; train with --model fm or mf")
        weights, factors = self._look_up(column_keys(self._schema, column, _listed(ids)))
        if len(weights) and not weights.any():
            self._warn(f"none of these ids was ever seen in column {column}, so their embeddings are zero")
        return factors

    def save(self, folder: Location) -> None:
        """Write what `load_model` reads, in a folder or at an fsspec URL."""
        saved.write(self._saved, folder)

    @cached_property
    def _reader(self) -> Reader:
        return Reader(self._schema, **self._reading)

    @cached_property
    def _item_ids(self) -> list[str]:
        return list(ids_from_arrays(self._arrays).values())

    @cached_property
    def _ranker(self) -> Ranker:
        if self.kind != "mf":
            raise InvalidArgumentError(f"this model is {self.kind}; to recommend, train with --model mf")
        if not self._item_ids:
            raise InvalidArgumentError(
                "this model has no item ids, as a version 1 model has none; train it again, or go on from it "
                "with --init-from"
            )
        return Ranker(self._schema, self._arrays["item_keys"], self._look_up)

    def _decide(self, scores: Array) -> Array:
        predictions = self._loss.predict(scores)
        return np.array(self.classes)[predictions.argmax(axis=1)] if predictions.ndim == 2 else predictions

    def _look_up(self, keys: Array) -> list[Array]:
        return saved.look_up(self._arrays["keys"], keys, *self._tables)

    def _score(self, blocks: Iterable[Examples]) -> Iterator[tuple[Array, Batch]]:
        width = 2 if self._schema.ratings else 1
        rows, known = 0, np.zeros(width, np.bool_)
        for block in blocks:
            for batch in to_score(block, self._batch_size):
                tables = self._look_up(batch.keys)
                if rows < _ROWS_TO_CHECK:
                    rows += len(batch)
                    known |= tables[0][batch.slots].any(axis=1).reshape(-1, width).any(axis=0)
                    if rows >= _ROWS_TO_CHECK:
                        self._check_known(rows, known)
                yield scoring_for(self._schema)(batch, *tables).scores, batch
        if 0 < rows < _ROWS_TO_CHECK:
            self._check_known(rows, known)

    def _check_known(self, rows: int, known: Array) -> None:
        """`known` is whether any row had a key with a weight; for mf, as its user and as its item."""
        advice = "check that they are written as in the training data, and in the same columns"
        if not known.any():
            what = "id" if self._schema.ratings else "feature"
            self._warn(
                f"no {what} in these rows was ever seen in training, so every prediction is the same; {advice}"
            )
        elif rows >= _ROWS_TO_CHECK_A_COLUMN and not known.all():
            self._warn(
                f"no {'item' if known[0] else 'user'} id in these rows was ever seen in training; {advice}"
            )

    def _warn(self, message: str) -> None:
        """Only once, since a service may score one new user after another."""
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning("%s", message)


def load_model(folder: Location) -> Model:
    """Open what `psrpc train --out` or `Model.save` wrote, or the checkpoint of a stream. It may be an fsspec URL."""
    return model_of(read_model(folder, with_state=True))


def read_model(location: Location, *, with_state: bool) -> Saved:
    if found := saved.read(location, with_state=with_state):
        return found
    from psrpc.training import model_checkpoint  # It loads the client.

    if found := model_checkpoint.read(folder := saved.folder_at(location)):
        return found
    raise InvalidArgumentError(
        f"there is no model in {folder.url}; give the folder that `psrpc train --out` wrote"
    )


def model_of(parts: Saved, **reading: Any) -> Model:
    """`reading` says how its files are read, where they differ from the training files."""
    model = Model(parts.kind, parts.schema, parts.arrays)
    model._saved, model._reading = parts, reading
    return model


def _listed(ids: Iterable[Id]) -> list[Id]:
    if isinstance(ids, str | int | np.generic):
        return [ids]
    return ids.to_pylist() if hasattr(ids, "to_pylist") else list(ids)
