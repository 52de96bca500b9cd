"""A trained model, which predicts with no cluster."""

import json
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from psrpc.data import Schema, find_files, make_splits, read
from psrpc.errors import DataLostError, InvalidArgumentError
from psrpc.kernels.jit import Array
from psrpc.training.batches import in_order
from psrpc.training.losses import loss_for
from psrpc.training.metrics import Tally
from psrpc.training.recipe import largest_batch
from psrpc.training.scoring import Scoring

VERSION = 1
Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
_SETTINGS, _ARRAYS = "model.json", "model.safetensors"


class Model:
    """Made by `psrpc.train` and `psrpc.load_model`. `data` is a file, folder or glob, or a list of them.

    Attributes:
        kind: "linear", "fm" or "mf".
        task: "binary", "multiclass" or "regression".
        classes: As spelled in the training files; (negative, positive) if binary.
    """

    def __init__(self, kind: str, schema: Schema, arrays: dict[str, Array]) -> None:
        """`arrays` holds ascending `keys`, their `weights` and perhaps their `factors`."""
        self.kind, self.task, self.classes = kind, schema.task, schema.classes
        self._schema, self._arrays, self._loss = schema, arrays, loss_for(schema)

    @property
    def size(self) -> int:
        """The number of keys with a weight."""
        return len(self._arrays["keys"])

    def predict(self, data: Paths) -> Array:
        """For each example, in order: the positive class's probability, the likeliest class, or the value."""
        return np.concatenate([self._decide(np.empty((0, self._loss.outputs))), *self.predict_blocks(data)])

    def probabilities(self, data: Paths) -> Array:
        """[n, classes]: each example's probability of each of `classes`."""
        return np.concatenate(
            [np.empty((0, len(self.classes))), *self.predict_blocks(data, probabilities=True)]
        )

    def predict_blocks(self, data: Paths, *, probabilities: bool = False) -> Iterator[Array]:
        """What `predict` gives, a block at a time; or what `probabilities` does."""
        if probabilities and self.task == "regression":
            raise InvalidArgumentError("this model predicts values, so it has no probabilities")
        for scores, _ in self._score(data, labelled=False):
            if not probabilities:
                yield self._decide(scores)
            elif (likely := self._loss.predict(scores)).ndim == 2:
                yield likely
            else:
                yield np.stack([1 - likely, likely], axis=1)

    def evaluate(self, data: Paths) -> dict[str, float]:
        """The metrics that training reports for a test file."""
        tally = Tally(self._loss)
        for scores, labels in self._score(data, labelled=True):
            tally.add(scores, labels)
        return tally.metrics()

    def save(self, folder: str | os.PathLike[str]) -> None:
        folder = Path(folder)
        settings = {
            "version": VERSION,
            "kind": self.kind,
            "crc32": _checksum(self._arrays),
            "features": json.loads(self._schema.to_json()),
        }
        arrays_draft, settings_draft = (folder / f".{name}.{os.getpid()}" for name in (_ARRAYS, _SETTINGS))
        try:
            folder.mkdir(parents=True, exist_ok=True)
            try:
                # Both are written before either replaces an earlier model, so that a full disk spares it.
                safetensors.numpy.save_file(self._arrays, arrays_draft)
                settings_draft.write_text(json.dumps(settings, indent=1))
                arrays_draft.chmod(settings_draft.stat().st_mode)
                arrays_draft.replace(folder / _ARRAYS)
                settings_draft.replace(folder / _SETTINGS)
            finally:
                arrays_draft.unlink(missing_ok=True)
                settings_draft.unlink(missing_ok=True)
        except (OSError, safetensors.SafetensorError) as error:
            raise InvalidArgumentError(f"cannot save the model in {folder}: {error}") from None

    def _decide(self, scores: Array) -> Array:
        predictions = self._loss.predict(scores)
        return np.array(self.classes)[predictions.argmax(axis=1)] if predictions.ndim == 2 else predictions

    def _score(self, data: Paths, labelled: bool) -> Iterator[tuple[Array, Array]]:
        tables = [self._arrays[name] for name in ("weights", "factors") if name in self._arrays]
        size = largest_batch(self._schema, sum(table.shape[1] for table in tables) // self._loss.outputs - 1)
        for split in make_splits(files(data), self._schema, 2**62):
            for block in read(split, self._schema, labels="required" if labelled else "optional"):
                for batch in in_order(block, size):
                    yield Scoring(batch, *self._look_up(batch.keys, tables)).scores, batch.labels

    def _look_up(self, keys: Array, tables: list[Array]) -> Iterator[Array]:
        places = np.searchsorted(self._arrays["keys"], keys)
        known = np.flatnonzero(places < self.size)
        known = known[self._arrays["keys"][places[known]] == keys[known]]
        for table in tables:
            rows = np.zeros((len(keys), table.shape[1]), np.float32)
            rows[known] = table[places[known]]
            yield rows


def load_model(folder: str | os.PathLike[str]) -> Model:
    """Open what `psrpc train --out` or `Model.save` wrote."""
    folder = Path(folder)
    if folder.name in (_SETTINGS, _ARRAYS):
        folder = folder.parent
    try:
        settings = json.loads((folder / _SETTINGS).read_bytes())
        if (version := settings["version"]) != VERSION:
            raise InvalidArgumentError(
                f"the model in {folder} has version {version!r:.20} and this psrpc reads version {VERSION}; "
                "use the psrpc release that wrote it"
            )
        arrays = safetensors.numpy.load_file(folder / _ARRAYS)
        model = Model(settings["kind"], Schema.from_json(json.dumps(settings["features"])), arrays)
        if _checksum(arrays) != settings["crc32"] or arrays["weights"].shape[1] != model._loss.outputs:
            raise ValueError(f"{_ARRAYS} does not match {_SETTINGS}")
    except InvalidArgumentError:
        raise
    except OSError as error:
        raise InvalidArgumentError(
            f"there is no model in {folder} ({error}); give the folder that `psrpc train --out` wrote"
        ) from None
    except (ValueError, TypeError, LookupError, RecursionError, safetensors.SafetensorError) as error:
        raise DataLostError(
            f"the model in {folder} is damaged ({error}); copy it or train it again"
        ) from None
    return model


def files(data: Paths) -> list[str]:
    patterns = [data] if isinstance(data, str | os.PathLike) else data
    if not isinstance(patterns, Sequence) or not all(isinstance(p, str | os.PathLike) for p in patterns):
        raise InvalidArgumentError(f"data is a {type(data).__name__}; give a path or a list of paths")
    return find_files([os.fspath(pattern) for pattern in patterns])


def _checksum(arrays: dict[str, Array]) -> int:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].data, zlib.crc32(f"{name}{arrays[name].shape}".encode(), checksum))
    return checksum
