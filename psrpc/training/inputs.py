"""Looks at a job's files and settles everything that can be settled before a cluster is needed."""

import hashlib
import os
from dataclasses import dataclass, fields
from typing import Any

from psrpc.data import Schema, infer_schema, read
from psrpc.training.model import Paths, files
from psrpc.training.recipe import Recipe
from psrpc.training.tasks import Dataset


@dataclass(frozen=True)
class Inputs:
    """
    Attributes:
        fingerprint: The same for two jobs only if one can resume the other.
    """

    schema: Schema
    recipe: Recipe
    train: Dataset
    test: Dataset | None
    fingerprint: int
    batch_size_given: bool

    @classmethod
    def inspect(cls, data: Paths, test: Paths | None, **options: Any) -> "Inputs":
        """`options` are the fields of `Recipe` and the options of `infer_schema`."""
        recipe = Recipe(**{f.name: options.pop(f.name) for f in fields(Recipe) if f.name in options})
        columns = {name: _as_typed(name, value) for name, value in options.items()}
        paths, test_paths = files(data), files(test) if test else []
        schema = infer_schema(paths, ratings=recipe.model == "mf", **columns)
        batch_size_given = recipe.batch_size is not None
        recipe = recipe.completed(schema)
        recipe.tables(schema, "check")
        rows = schema.estimated_rows
        sizes = [os.path.getsize(path) for path in paths]
        train = Dataset(paths, schema, rows=rows, held_rows=rows * (recipe.validation or 0))
        tests = None
        if test_paths:
            test_rows = rows * sum(map(os.path.getsize, test_paths)) / max(sum(sizes), 1)
            tests = Dataset(test_paths, schema, rows=test_rows)
            # A test file of the wrong kind should not be found out after hours of training.
            for piece in tests.pieces[:1]:
                next(iter(read(piece.split, schema)), None)
        identity = repr(([os.path.basename(path) for path in paths], sizes, schema.to_json(), recipe)).encode(
            errors="backslashreplace"
        )
        return cls(
            schema,
            recipe,
            train,
            tests,
            int.from_bytes(hashlib.sha256(identity).digest()[:6]),
            batch_size_given,
        )

    def recipe_for(self, workers: int) -> Recipe:
        return self.recipe if self.batch_size_given else self.recipe.shared_by(workers, self.schema)

    def describe(self) -> list[str]:
        recipe = self.recipe
        rank = f" of rank {recipe.rank}" if recipe.rank else ""
        optimizer = "FTRL" if recipe.l1 or recipe.l2 else "Adagrad"
        lines = [
            f"Model: {recipe.model}{rank}, {optimizer} at rate {recipe.lr:.3g}, "
            f"batches of {recipe.batch_size:,}, {recipe.consistency}"
        ]
        epochs = f"Epochs: {recipe.epochs or 'until validation stops improving'}"
        held = f", with {100 * recipe.validation:.3g}% of the rows held out" if recipe.validation else ""
        lines.append(f"{epochs}{held} (change with --epochs and --validation)")
        if self.train.spill:
            lines.append("Order: sorted by label, so workers shuffle by way of temporary files")
        return self.schema.describe() + lines


def _as_typed(option: str, value: Any) -> Any:
    """An option as the command line gives it. From Python, a class may be a number and a list a lone name."""
    if option in ("categorical", "numeric", "ignore", "classes"):
        return [str(item) for item in ([value] if isinstance(value, str | int) else value or ())]
    return None if value is None else str(value)
