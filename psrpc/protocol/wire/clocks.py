"""Workers' clocks in one sync or bounded table, and how far its rounds may close.

A clock is (generation, step). Each barrier starts a generation, which lifts every worker to the same clock
however many pushes each has made.
"""

from psrpc.protocol.wire.shards import Shards, ShardValues, from_bitmap, to_bitmap
from psrpc.v1 import common_pb2, server_pb2

Clock = tuple[int, int]
START: Clock = (0, 0)
_NEVER: Clock = (2**64, 0)


def from_proto(clock: common_pb2.Clock) -> Clock:
    return clock.generation, clock.step


def to_proto(clock: Clock) -> common_pb2.Clock:
    return common_pb2.Clock(generation=clock[0], step=clock[1])


def behind(clock: Clock, steps: int) -> Clock:
    return (clock[0], max(clock[1] - steps, 0)) if steps else clock


def describe_ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 16} more" if len(ranks) > 16 else ""
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {', '.join(map(str, ranks[:16]))}{more}"


def awaited_ranks(group: common_pb2.Group) -> list[int]:
    counted = (common_pb2.RANK_STATE_AWAITED, common_pb2.RANK_STATE_ACTIVE)
    return [rank for rank, state in enumerate(group.ranks) if state in counted]


class Clocks:
    def __init__(self) -> None:
        self.closed: ShardValues[Clock] = ShardValues(START)
        self._workers: dict[int, ShardValues[Clock]] = {}
        self._floor = START
        self._awaited: list[int] = []

    def await_ranks(self, ranks: list[int], floor: Clock) -> None:
        """Rounds up to `floor` close whatever the workers' clocks. The tables of a group share `ranks`."""
        self._awaited, self._floor = ranks, floor

    def worker(self, rank: int) -> ShardValues[Clock]:
        if rank not in self._workers:
            self._workers[rank] = ShardValues(START)
        return self._workers[rank]

    def closable(self, shards: Shards) -> list[tuple[Shards, Clock]]:
        """Shards whose slowest worker is past the closed round, with that worker's clock."""
        found = []
        for same, closed in self.closed.split(shards):
            for part, clock in self._slowest(same, closed) if self._awaited else self._fastest(same):
                if (clock := max(clock, self._floor)) > closed:
                    found.append((part, clock))
        return found

    def laggards(self, shards: Shards, clock: Clock) -> list[int]:
        return [rank for rank in self._awaited if self.worker(rank).below(shards, clock)]

    def forget(self, shards: Shards) -> None:
        for clocks in (self.closed, *self._workers.values()):
            clocks.reset(shards)

    def export(self, shards: Shards, state: server_pb2.TableState) -> None:
        for part, clock in self.closed.split(shards):
            state.closed.add(shards=to_bitmap(part), clock=to_proto(clock))
        for rank, clocks in self._workers.items():
            for part, clock in clocks.split(shards):
                state.workers.add(shards=to_bitmap(part), rank=rank, clock=to_proto(clock))

    def install(self, shards: Shards, state: server_pb2.TableState) -> None:
        for entry in state.closed:
            self.closed.raise_to(from_bitmap(entry.shards) & shards, from_proto(entry.clock))
        for entry in state.workers:
            self.worker(entry.rank).raise_to(from_bitmap(entry.shards) & shards, from_proto(entry.clock))

    def _slowest(self, shards: Shards, closed: Clock) -> list[tuple[Shards, Clock]]:
        """The lowest awaited clock on each shard, or any that is no later than `closed`."""
        ahead = [(shards, _NEVER)]
        behind: list[tuple[Shards, Clock]] = []
        for rank in self._awaited:
            clocks, parts, ahead = self.worker(rank), ahead, []
            for part, lowest in parts:
                for same, clock in clocks.split(part):
                    (ahead if clock > closed else behind).append((same, min(clock, lowest)))
            if not ahead:  # Most pushes close nothing, and the first laggard shows it.
                break
        return ahead + behind

    def _fastest(self, shards: Shards) -> list[tuple[Shards, Clock]]:
        """With nobody left to wait for, the highest clock on each shard counts."""
        highest: ShardValues[Clock] = ShardValues(START)
        for clocks in self._workers.values():
            for part, clock in clocks.split(shards):
                highest.raise_to(part, clock)
        return highest.split(shards)
