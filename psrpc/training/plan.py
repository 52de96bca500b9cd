"""What every worker is told about a pass."""

import json
from dataclasses import asdict, dataclass

from psrpc.data import Schema
from psrpc.errors import InvalidArgumentError
from psrpc.training.recipe import Recipe
from psrpc.training.shuffle import Rows

VERSION = 2
_LEAST_PACE = 0.05


@dataclass(frozen=True)
class Plan:
    """Sent to each worker as JSON.

    Attributes:
        tables: Names: the weights, then the factors if there are any.
        epoch: Counted from 1. 0 evaluates, and pushes nothing.
        spill: Shuffle by way of a temporary file.
        pace: Multiplies every gradient.
        fading_task: In this task and later ones the pace fades out, by the end of their `task_rows` or so.
    """

    schema: Schema
    recipe: Recipe
    tables: list[str]
    rows: Rows
    epoch: int = 0
    spill: bool = False
    pace: float = 1.0
    fading_task: int | None = None
    task_rows: float = 1.0

    def pace_at(self, task: int, rows: int) -> float:
        """After so many rows of a task."""
        if self.fading_task is None or task < self.fading_task:
            return self.pace
        return self.pace * max(1 - rows / self.task_rows, _LEAST_PACE)

    def to_bytes(self) -> bytes:
        fields = {**vars(self), "schema": self.schema.to_json(), "recipe": asdict(self.recipe)}
        return json.dumps({"version": VERSION, **fields}).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Plan":
        try:
            fields = json.loads(data)
            if fields.pop("version") in (1, VERSION):
                fields.update(schema=Schema.from_json(fields["schema"]), recipe=Recipe(**fields["recipe"]))
                return cls(**fields)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            pass
        raise InvalidArgumentError("the job's plan is damaged or of a newer release; upgrade every worker")
