"""What every worker is told about a pass."""

import json
from dataclasses import asdict, dataclass

from psrpc.data import Schema
from psrpc.errors import InvalidArgumentError
from psrpc.training.recipe import Recipe
from psrpc.training.shuffle import Rows

VERSION = 1


@dataclass(frozen=True)
class Plan:
    """
    Attributes:
        tables: Names: the weights, then the factors if there are any.
        epoch: Counted from 1. 0 evaluates, and pushes nothing.
        spill: Shuffle by way of a temporary file.
        pace: Multiplies every gradient.
    """

    schema: Schema
    recipe: Recipe
    tables: list[str]
    rows: Rows
    epoch: int = 0
    spill: bool = False
    pace: float = 1.0

    def to_bytes(self) -> bytes:
        fields = {**vars(self), "schema": self.schema.to_json(), "recipe": asdict(self.recipe)}
        return json.dumps({"version": VERSION, **fields}).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Plan":
        try:
            fields = json.loads(data)
            if fields.pop("version") == VERSION:
                fields.update(schema=Schema.from_json(fields["schema"]), recipe=Recipe(**fields["recipe"]))
                return cls(**fields)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            pass
        raise InvalidArgumentError("the job's plan cannot be read; run the same psrpc release everywhere")
