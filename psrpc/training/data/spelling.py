"""Finding a file's decimal mark, and its order of day and month."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from psrpc.training.data.cells import Cells
from psrpc.training.data.jit import Array
from psrpc.training.data.values import COMMA, DAY_FIRST, EITHER, MONTH_FIRST, POINT


def settle_spelling(looks: Iterable[list[Cells]], usual_mark: int) -> tuple[int, int]:
    """Take both from cells that read only one way. A further look is taken only while there is doubt."""
    votes = np.zeros((2, 3), np.int64)
    for blocks in looks:
        votes += sum(map(_count_spellings, blocks))
        if not any(both and not (one or other) for one, other, both in votes):
            break
    (points, commas, _), (day_first, month_first, _) = votes
    mark = usual_mark if bool(points) == bool(commas) else POINT if points else COMMA
    return mark, EITHER if bool(day_first) == bool(month_first) else DAY_FIRST if day_first else MONTH_FIRST


def _count_spellings(cells: Cells) -> Array:
    """For numbers, then dates: how many cells read only one way, only the other, and both ways."""
    flat = replace(cells, starts=cells.starts.reshape(-1, 1), stops=cells.stops.reshape(-1, 1))
    one = replace(flat, mark=POINT, order=DAY_FIRST).survey(0)
    other = replace(flat, mark=COMMA, order=MONTH_FIRST).survey(0)
    votes = []
    for a, b in (one.numbers, other.numbers), (one.dates, other.dates):
        has_a, has_b = ~np.isnan(a), ~np.isnan(b)
        votes.append([(has_a & ~has_b).sum(), (has_b & ~has_a).sum(), (has_a & has_b & (a != b)).sum()])
    return np.array(votes)
