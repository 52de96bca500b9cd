"""Finding a file's decimal mark, and its order of day and month."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from psrpc.data.cells import Cells
from psrpc.data.jit import Array
from psrpc.data.values import COMMA, DAY_FIRST, EITHER, MONTH_FIRST, POINT


def settle_spelling(looks: Iterable[list[Cells]], usual_mark: int) -> tuple[int, int]:
    """Take both from cells that read only one way. A further look is taken only while there is doubt."""
    votes = np.zeros((2, 4), np.int64)
    for blocks in looks:
        votes += sum(map(_count_spellings, blocks))
        if not any(both and not (one or other) for one, other, both, _ in votes):
            break
    (points, commas, _, thousands), (day_first, month_first, _, _) = votes
    if thousands >= 10 and not points:
        usual_mark = EITHER
    mark = usual_mark if bool(points) == bool(commas) else POINT if points else COMMA
    return mark, EITHER if bool(day_first) == bool(month_first) else DAY_FIRST if day_first else MONTH_FIRST


def _count_spellings(cells: Cells) -> Array:
    """For numbers, then dates: how many cells read only one way, only the other, and both ways.

    A fourth count is of cells like 1.234 among whole numbers, where the point may mark thousands.
    """
    flat = cells.flattened()
    one = replace(flat, mark=POINT, order=DAY_FIRST).survey(0)
    other = replace(flat, mark=COMMA, order=MONTH_FIRST).survey(0)
    votes = []
    for a, b in (one.numbers, other.numbers), (one.dates, other.dates):
        a, b = a.reshape(cells.starts.shape), b.reshape(cells.starts.shape)
        has_a, has_b = ~np.isnan(a), ~np.isnan(b)
        dotted, whole = (abs(a) < abs(b)).sum(axis=0), ((a == b) & (a != 0)).sum(axis=0)
        ways = has_a & ~has_b, has_b & ~has_a, has_a & has_b & (a != b), np.minimum(dotted, whole)
        votes.append([way.sum() for way in ways])
    return np.array(votes)
