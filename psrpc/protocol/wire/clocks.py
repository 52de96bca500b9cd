"""Workers' clocks in one sync or bounded table, and how far its rounds may close.

A clock is (generation, step). Each barrier starts a generation, which lifts every worker to the same clock
however many pushes each has made.
"""

from psrpc.protocol.wire.shards import Shards, ShardValues, from_bitmap, to_bitmap
from psrpc.v1 import common_pb2, server_pb2

Clock = tuple[int, int]
START: Clock = (0, 0)


def from_proto(clock: common_pb2.Clock) -> Clock:
    return clock.generation, clock.step


def to_proto(clock: Clock) -> common_pb2.Clock:
    return common_pb2.Clock(generation=clock[0], step=clock[1])


def behind(clock: Clock, steps: int) -> Clock:
    return clock[0], max(clock[1] - steps, 0)


class Clocks:
    def __init__(self) -> None:
        self.closed: ShardValues[Clock] = ShardValues(START)
        self._workers: dict[int, ShardValues[Clock]] = {}
        self._floor = START
        self._awaited: list[int] = []

    def set_group(self, group: common_pb2.Group | None, floor: Clock) -> None:
        """Rounds up to `floor` close whatever the workers' clocks."""
        counted = (common_pb2.RANK_STATE_AWAITED, common_pb2.RANK_STATE_ACTIVE)
        self._floor = floor
        self._awaited = [rank for rank, state in enumerate(group.ranks) if state in counted] if group else []

    def worker(self, rank: int) -> ShardValues[Clock]:
        if rank not in self._workers:
            self._workers[rank] = ShardValues(START)
        return self._workers[rank]

    def closable(self, shards: Shards) -> list[tuple[Shards, Clock]]:
        """Shards whose slowest worker is past the closed round, with that worker's clock."""
        found = []
        for same, closed in self.closed.split(shards):
            if closed >= self._floor:
                # Most pushes close nothing, and the first laggard shows it.
                for rank in self._awaited:
                    if not (same := same & ~self.worker(rank).below(same, (closed[0], closed[1] + 1))):
                        break
            if same:
                found += [(part, clock) for part, clock in self._horizon(same) if clock > closed]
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

    def _horizon(self, shards: Shards) -> list[tuple[Shards, Clock]]:
        horizon: ShardValues[Clock] = ShardValues(START)
        horizon.raise_to(shards, self._floor)
        reached = [
            entry for rank in self._awaited or self._workers for entry in self.worker(rank).split(shards)
        ]
        # The lowest clock on each shard counts; with nobody left to wait for, the highest.
        undecided = shards
        for part, clock in sorted(reached, key=lambda entry: entry[1], reverse=not self._awaited):
            horizon.raise_to(part & undecided, clock)
            undecided &= ~part
        return horizon.split(shards)
