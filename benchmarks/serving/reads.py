"""Lookups by turns, for any system. A peer's environment loads this too, so it does not import psrpc."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from benchmarks.contenders import workloads
from benchmarks.timing import timed_turn


class Reads(workloads.Driver):
    def __init__(self, load: Any, keys: list[Any], look_up: Callable[[Any], Any]) -> None:
        super().__init__(load)
        self._keys, self._look_up, self._rows = keys, look_up, None

    def step(self, batch: int) -> None:
        self._rows = self._look_up(self._keys[batch])

    def result(self) -> Any:
        return self._rows

    def check(self) -> None:
        """No step has pushed."""
        self.load.verify(self.load.batches[(self.steps - 1) % len(self._keys)], self.result(), [range(0)])


class System(ABC):
    """The calls that `take_turns` makes of a job. All sides read from one server."""

    def __init__(self) -> None:
        self.stack, self._load, self._server_pid = ExitStack(), None, 0
        self._sides: dict[str, Reads] = {}

    @abstractmethod
    def launch(self, load: Any) -> int:
        """Start a server that holds the load's rows, and return its process id."""

    @abstractmethod
    def connect(self, load: Any, lane: str) -> Reads: ...

    def open(self, side: str, workload: dict[str, Any], lane: str, warmup_s: float) -> None:
        if self._load is None:
            self._load = workloads.Load(workloads.Workload(**workload))
            self._server_pid = self.launch(self._load)
        self._sides[side] = self.connect(self._load, lane)
        self._sides[side].measure(warmup_s)

    def turn(self, side: str, seconds: float) -> dict[str, float]:
        timing = timed_turn(self._sides[side], seconds, [self._server_pid])
        self._sides[side].check()
        return timing

    def close(self, side: str) -> None:
        del self._sides[side]
        if not self._sides:
            self.stack.close()
