"""What a step costs the client and the servers in processor time, fitted to measured steps."""

from itertools import combinations
from typing import NamedTuple

import numpy as np


class Shape(NamedTuple):
    """A step: one pull and one push of `rows` rows in all."""

    servers: int
    tables: int
    rows: int


# A part is one table's rows in one message. A message stands for a request and its answer.
TERMS = {"client": ("call", "table", "message", "part", "row"), "server": ("message", "part", "row")}


def counts(shape: Shape) -> dict[str, float]:
    """Return how many of each term a step has, on average, when keys fall on servers at random."""

    def servers_reached(rows: float) -> float:
        return shape.servers * (1 - (1 - 1 / shape.servers) ** rows)

    per_call = {
        "call": 1,
        "table": shape.tables,
        "message": servers_reached(shape.rows),
        "part": shape.tables * servers_reached(shape.rows / shape.tables),
        "row": shape.rows,
    }
    return {term: 2 * count for term, count in per_call.items()}


def step_s(costs_s: dict[str, float], shape: Shape) -> float:
    return sum(cost_s * counts(shape)[term] for term, cost_s in costs_s.items())


def fit(terms: tuple[str, ...], measured_s: dict[Shape, float]) -> dict[str, float]:
    """Return the cost of each term, by least squares of relative errors. No cost is negative."""
    matrix = np.array([[counts(shape)[term] / s for term in terms] for shape, s in measured_s.items()])
    fits = []
    # With so few terms, every choice of those to leave at zero can be tried.
    for size in range(1, len(terms) + 1):
        for kept in map(list, combinations(range(len(terms)), size)):
            costs_s = np.zeros(len(terms))
            costs_s[kept] = np.linalg.lstsq(matrix[:, kept], np.ones(len(matrix)), rcond=None)[0]
            if costs_s.min() >= 0:
                fits.append((np.square(matrix @ costs_s - 1).sum(), costs_s.tolist()))
    return dict(zip(terms, min(fits)[1], strict=True))
