"""What is worked out once for a request's keys: their repeats, and which server gets each.

A push usually has the keys of the pull before it, and comparing them is cheaper than doing either again.
"""

from collections.abc import Sequence

from psrpc.kernels.columns import add_repeats
from psrpc.kernels.keys import find_repeats
from psrpc.protocol.wire.columns import Columns
from psrpc.protocol.wire.link import Routing
from psrpc.protocol.wire.operation import PUSH, Array, Operation


class KeyPlan:
    repeats: tuple[Array, Array] | None = None
    """Two selections: the request's keys from the distinct ones, and those from the request's."""
    is_searched = False

    def __init__(self, headers: bytes, keys: bytes | memoryview) -> None:
        self.headers = headers
        self.keys = keys
        self.routing = Routing()
        """Of the keys that are sent."""

    def search(self) -> None:
        self.is_searched = True
        if (count := len(self.keys) // 8) > 1 and (repeats := find_repeats(self.headers, self.keys, count)):
            self.repeats, self.routing = repeats, Routing()


def without_repeats(
    columns: Columns, repeats: tuple[Array, Array], operations: Sequence[Operation]
) -> Columns:
    """Each key once, with the sum of its rows if it is pushed."""
    inverse, firsts = repeats
    distinct = columns.take(firsts.data.cast("B"))
    if operations[0].kind == PUSH or len(operations) > 1:
        types = bytes([ord("x" if each.values is None else each.values.dtype.char) for each in operations])
        add_repeats.run(distinct.headers, inverse, types, columns.values, distinct.values)
    return distinct
