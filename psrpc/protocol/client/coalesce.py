"""Joining small pushes into one request, which costs about as much as one of them."""

import copy
from collections import deque
from collections.abc import Sequence
from typing import Any

from psrpc.errors import Error
from psrpc.protocol.client.call import Call, Fate, OpenTable
from psrpc.protocol.client.steps import Step
from psrpc.protocol.wire.operation import PUSH, Operation

SMALL_BYTES = 2**12
FULL_BYTES = 2**18
FULL_COUNT = 1024

SmallPush = tuple[OpenTable, Step, Any]
"""A push with arrays of its own, and its waiter."""


class Coalesced(Call):
    """Each push stays an operation of its own, so it is applied or refused as if it had gone alone."""

    is_one_request = is_shared = True
    is_lent = False

    def __init__(self, pushes: Sequence[SmallPush]) -> None:
        tables, steps, waiters = zip(*pushes, strict=True)
        super().__init__([tables[0]], steps)
        self.waiters = self._first_waiters = waiters
        self._fates: dict[object, Fate] = {}

    def record(self, operation: Operation, errors: Sequence[Error], is_applied: bool) -> None:
        super().record(operation, [copy.copy(error) for error in errors], is_applied)
        self._fates[self._first_waiters[len(self._fates)]] = fate = Fate()
        fate.record(operation, errors, is_applied)

    def outcome(self, waiter: object = None) -> Error | None:
        return self._fates[waiter].outcome() if waiter in self._fates else super().outcome()


def is_small_push(call: Call) -> bool:
    if len(call.steps) != 1 or call.priority:
        return False
    step, spec = call.steps[0], call.tables[0].spec
    is_plain = step.kind == PUSH and not (spec.clocked or spec.codec)
    return is_plain and step.is_ready and 0 < step.nbytes <= SMALL_BYTES


def take_calls(pushes: deque[SmallPush]) -> list[Call]:
    """Calls for each table, so that none waits in another's queue. Other threads may go on appending."""
    by_table: dict[OpenTable, list[SmallPush]] = {}
    for _ in range(len(pushes)):
        push = pushes.popleft()
        by_table.setdefault(push[0], []).append(push)
    return [
        Coalesced(some[start : start + FULL_COUNT])
        for some in by_table.values()
        for start in range(0, len(some), FULL_COUNT)
    ]
