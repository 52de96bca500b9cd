"""Going on from a saved model."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from psrpc.data import Examples, Schema
from psrpc.data.columns import find_column
from psrpc.data.labels import identify
from psrpc.data.schema import listing
from psrpc.errors import InvalidArgumentError
from psrpc.training.batches import in_order
from psrpc.training.implicit import scoring_for
from psrpc.training.losses import loss_for
from psrpc.training.recipe import INHERITED, Recipe, largest_batch
from psrpc.training.saved import Arrays, Saved, look_up
from psrpc.training.tables import NAMES

_ROLES = {
    "label": ("label",),
    "weight": ("weight",),
    "categorical": ("categorical", "user", "item"),
    "numeric": ("numeric",),
    "ignore": ("ignored",),
}
FEATURE_OPTIONS = (*_ROLES, "task", "positive", "classes")
_SAMPLE_ROWS, _BATCH_ROWS = 200_000, 256
# A model without state does not say how long it was trained. Default runs take about this many epochs.
_ASSUMED_EPOCHS = 4


def inherit(model: Saved, given: dict[str, Any], flag: str) -> dict[str, Any]:
    """The fields of `Recipe` that the model sets. Of the options `given`, refuses those that contradict it."""
    schema = model.schema
    fixed = {"model": model.kind, "rank": model.rank, "task": schema.task}
    for name, value in given.items():
        fault = _contradiction(schema, name, value)
        if name in fixed and value != fixed[name]:
            fault = f"has {name} {fixed[name] or 'none'}"
        if not fault:
            continue
        shown = ",".join(value) if isinstance(value, list) else value
        raise InvalidArgumentError(
            f"--{name} {shown} contradicts the model of {flag}, which {fault}; leave --{name} out, "
            f"or train afresh without {flag}"
        )
    # The rates of a version 1 model were not saved, so they are taken to be the defaults.
    rates = {name: model.settings[name] for name in INHERITED if name in model.settings}
    return rates | {"model": model.kind, "rank": model.rank}


def _contradiction(schema: Schema, name: str, value: Any) -> str | None:
    if name == "positive" and (schema.task != "binary" or identify([value]) != identify(schema.classes[1:])):
        return f"has the positive class {schema.classes[1]}" if schema.task == "binary" else "is not binary"
    if name == "classes" and sorted(identify(value)) != sorted(identify(schema.classes)):
        return f"has the classes {listing(schema.classes)}" if schema.classes else "has no classes"
    if name not in _ROLES:
        return None
    if not schema.columns:
        return "has no columns"
    for wanted in value if isinstance(value, list) else [value]:
        column = schema.columns[find_column(schema.names, wanted, f"--{name}")]
        if column.role not in _ROLES[name]:
            return f"reads column {column.name} as {column.role}"
    return None


def has_state(model: Saved) -> bool:
    return f"{NAMES[model.rank is not None]}.sum" in model.state


def with_state(model: Saved, recipe: Recipe, blocks: Iterable[Examples]) -> Saved:
    """Without its sums of squared gradients, the optimizer's first long steps would undo the model.

    If it lacks them, they are measured on a sample of the new rows, and scaled to the model's own rows.
    """
    if has_state(model):
        return model
    schema, stored, loss = model.schema, model.arrays["keys"], loss_for(model.schema)
    tables = [model.arrays[name] for name in NAMES if name in model.arrays]
    sums = [np.zeros_like(tables[0]), np.zeros(len(stored), np.float32)]  # A row of factors has one sum.
    uses, slots = np.zeros(len(stored), np.float32), np.arange(1, len(stored) + 1)  # 0 is an unknown key.
    rows, size = 0, min(_BATCH_ROWS, largest_batch(schema, model.rank))
    for batch in (each for block in blocks for each in in_order(block, size)):
        *found, places = look_up(stored, batch.keys, *tables, slots)
        uses[places[places > 0] - 1] += np.bincount(batch.slots, minlength=len(places))[places > 0]
        _, gradients = scoring_for(schema)(batch, *found).learn(
            loss, 1 / schema.weight_mean, recipe.factor_l2 or 0
        )
        for total, (keys, values) in zip(sums, gradients, strict=False):
            (places,) = look_up(stored, keys, slots)
            squares = np.square(values[places > 0])
            np.add.at(total, places[places > 0] - 1, squares if total.ndim == 2 else squares.mean(axis=1))
        if (rows := rows + len(batch)) >= _SAMPLE_ROWS:
            break
    # One use in a small sample says little about how common a key is. The bias is in every row.
    times = _ASSUMED_EPOCHS * schema.estimated_rows / max(rows, 1)
    scales = np.where(uses == 1, min(times, _ASSUMED_EPOCHS), times).astype(np.float32)
    state: Arrays = {}
    for name, total in zip(NAMES[: len(tables)], sums, strict=False):
        state |= {f"{name}.keys": stored, f"{name}.sum": (total.T * scales).T}
    return replace(model, state=model.state | state)
