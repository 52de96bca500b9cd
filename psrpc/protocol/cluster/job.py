"""Which worker gets which task of a pass, and how a pass fails."""

from collections import Counter, deque
from collections.abc import Iterable

from psrpc.errors import Error
from psrpc.protocol.wire.failures import code_of, kind_of
from psrpc.v1.job_pb2 import PassFailure

HAND = 2
"""How many tasks a worker holds: one to compute, and one to read meanwhile."""
MAX_LOSSES = 3
"""A task that has outlived this many workers is probably what kills them."""


class Dealer:
    """Deals tasks, in shifts, until each has been finished once.

    Within a shift, workers are known by rank. Once a rank is `dismissed` it is dealt nothing more, so that it
    can leave its group; tasks that come back after that wait for the next shift.
    """

    def __init__(self, tasks: Iterable[int], by_turns: bool) -> None:
        self._order = {task: place for place, task in enumerate(tasks)}
        self._unfinished = set(self._order)
        self._by_turns = by_turns
        self._losses: Counter[int] = Counter()
        self._piles: list[deque[int]] = []
        self._hands: list[list[int]] = []
        self._dismissed: set[int] = set()

    @property
    def done(self) -> bool:
        return not self._unfinished

    def begin_shift(self, workers: int) -> int:
        """Returns how many of the workers are needed. Each of those already holds a task: see `hand`."""
        assert not any(self._hands), "the last shift has not ended"
        tasks = sorted(self._unfinished, key=self._order.__getitem__)
        ranks = min(workers, len(tasks))
        self._hands = [[task] for task in tasks[:ranks]]
        if self._by_turns:
            self._piles = [deque(tasks[ranks + rank :: ranks]) for rank in range(ranks)]
        else:
            self._piles = [deque(tasks[ranks:])] * ranks
        self._dismissed = set()
        return ranks

    def end_shift(self) -> None:
        """Deal no more, so that the next shift can take in a new worker."""
        for pile in self._piles:
            pile.clear()

    def hand(self, rank: int) -> list[int]:
        return list(self._hands[rank])

    def deal(self, rank: int) -> list[int]:
        """Fill a rank's hand, and return what was added."""
        hand, pile = self._hands[rank], self._piles[rank]
        held = len(hand)
        while rank not in self._dismissed and len(hand) < HAND:
            if pile:
                hand.append(pile.popleft())
            else:
                self._dismissed.add(rank)
        return hand[held:]

    def dismissed(self, rank: int) -> bool:
        return rank in self._dismissed

    def finish(self, rank: int, task: int) -> bool:
        """Returns False, and changes nothing, if the rank does not hold the task."""
        if task not in self._hands[rank]:
            return False
        self._hands[rank].remove(task)
        self._unfinished.remove(task)
        return True

    def lose(self, rank: int) -> list[int]:
        """Take back a rank's tasks, and return them."""
        tasks, self._hands[rank] = self._hands[rank], []
        self._dismissed.add(rank)
        self._piles[rank].extendleft(reversed(tasks))
        self._losses.update(tasks[:1])
        return tasks

    def hopeless(self, task: int) -> bool:
        return self._losses[task] >= MAX_LOSSES


def to_failure(error: Error) -> PassFailure:
    return PassFailure(code=code_of(error), message=str(error))


def from_failure(failure: PassFailure, suffix: str = "") -> Error:
    return (kind_of(failure.code) or Error)(failure.message + suffix)
