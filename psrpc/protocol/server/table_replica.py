"""One table on one server: its rows, its clocks, and the writes that wait for a round."""

from typing import Any, NamedTuple

import numpy as np

from psrpc.codecs import RowCodec
from psrpc.errors import ResourceExhaustedError
from psrpc.protocol.server.changes import Changes
from psrpc.protocol.server.rounds import Held, Rounds
from psrpc.protocol.wire.clocks import Clock, Clocks
from psrpc.protocol.wire.operation import ASSIGN, CLOSE, DELETE, LOAD, PUSH, RESET, SET_LR, Array, Operation
from psrpc.protocol.wire.shards import Shards, every_shard, to_flags
from psrpc.spec import TableSpec, empty_bytes
from psrpc.store.limited import LimitedStore
from psrpc.store.table import TableStore
from psrpc.v1 import server_pb2 as pb


class Group(NamedTuple):
    generation: int
    size: int
    awaited: list[int]


class TableReplica:
    """Its state depends only on the writes applied and their order, so replicas agree."""

    def __init__(self, spec: TableSpec, shard_count: int) -> None:
        self.spec = spec
        self.group, self.claimed, self.restoring = 0, -1, 0  # As in the view, once one has come.
        self.limited = LimitedStore(spec, shard_count) if spec.has_limits else None
        self.store = self.limited or TableStore(spec, shard_count)
        self.clocks = Clocks()
        self.rounds = Rounds(spec, shard_count)
        self.dtype = spec.number
        self.codec = RowCodec(spec.codec, spec.dim, spec.dtype) if spec.codec else None
        self.changes = Changes(self.stores(), shard_count)
        self.surveys: dict[Shards, tuple[object, Array]] = {}
        """On a follower: what a check has read for these shards, and the keys that its load is to remove."""
        self._shard_count = shard_count

    @property
    def nbytes(self) -> int:
        """What it counts against --max-memory."""
        return empty_bytes(self.spec, self._shard_count) + self.store.held_bytes + self.rounds.nbytes

    def reserve(self, count: int, is_ahead: bool) -> None:
        """Map the memory for `count` new keys and for those of the held writes, or raise."""
        try:
            self.store.reserve(count + self.rounds.keys, is_ahead)
        except ResourceExhaustedError:  # Only now is it worth finding which of those are new.
            _, keys = self.rounds.measure(every_shard(self._shard_count))
            self.store.reserve(count + self.store.missing(keys), is_ahead)

    def flags(self, shards: Shards) -> Array:
        return to_flags(shards, self._shard_count)

    def stores(self) -> list[TableStore]:
        """Any candidates, then the rows. A copy made in this order misses no key that is admitted meanwhile."""
        candidates = self.limited.candidates if self.limited else None
        return [candidates, self.store] if candidates else [self.store]

    def sizes(self) -> Array:
        """The keys in each shard, candidates included."""
        return np.sum([store.sizes for store in self.stores()], axis=0)  # type: ignore[no-any-return]

    def restart_changes(self, shards: Shards, call: Clock) -> Array:
        return self.changes.restart(shards, call, self.limited.times.state[0] if self.limited else None)

    def record_bytes(self, load: Operation) -> int:
        """What a LOAD carries for each key."""
        return (self.stores()[0] if load.detail.candidates else self.store).record_bytes

    def follow(self, group: Group | None) -> None:
        if group:
            self.clocks.await_ranks(group.awaited, (max(group.generation, self.claimed), 0))
        else:  # Nothing else would close a round that a dead worker left half pushed.
            self.clocks.await_ranks([], self.rounds.last_held)

    def apply(self, operation: Operation, shards: Shards, rank: int, workers: int) -> str | None:
        """Apply a write that the head has checked. Its arrays are only lent.

        If it was applied now and a user's optimizer raised, the result says why.
        """
        kind, clock = operation.kind, operation.clock
        if self.limited and operation.detail.HasField("time"):
            time = operation.detail.time  # A head's id is unsigned on the wire, and is kept as int64.
            self.limited.times.advance(self.flags(shards), time.head % 2**63, time.ns)
        if clock and kind == CLOSE:
            self._run_held(self.clocks.closed.raise_to(shards, clock), clock)
        elif kind == RESET:
            self.store.drop(self.flags(shards))
            self.rounds.forget(shards)
        elif not clock or self.spec.consistency != "sync":
            return self._write(operation, shards)
        elif len(operation.keys) or kind == SET_LR:
            operation.detach()
            self.rounds.hold(Held(clock, kind != PUSH, rank, workers, shards, operation))
            if due := shards & ~self.clocks.closed.below(shards, clock):
                self._run_held(due, clock)
        self.store.expect(self.rounds.keys)
        return None

    def forget(self, shards: Shards) -> None:
        self.store.abandon(self.flags(shards))
        self.changes.forget(shards)
        self.clocks.forget(shards)
        self.rounds.forget(shards)

    def export(self, shards: Shards, state: pb.TableState, is_brief: bool) -> bool:
        """Returns False, and may leave `state` unfinished, if these shards are as when the table was made.

        With `is_brief`, a value that all the shards share is listed once.
        """
        chosen, lr = self.flags(shards), self.spec.optimizer.lr if self.spec.optimizer else 0.0
        if self.spec.clocked:
            self.clocks.export(shards, state)
        elif not self.limited and (self.store.rates[chosen] == lr).all():
            return False

        def listed(by_shard: Array) -> list[Any]:
            first = (own := by_shard[..., chosen])[..., :1]
            return list((first if is_brief and (own == first).all() else by_shard).ravel().tolist())

        state.rates.extend(listed(self.store.rates))
        state.times.extend(listed(self.limited.times.state) if self.limited else ())
        return True

    def install(self, shards: Shards, state: pb.TableState) -> None:
        np.copyto(self.store.rates, list(state.rates), where=self.flags(shards))
        self.clocks.install(shards, state)
        if self.limited and state.times:
            np.copyto(self.limited.times.state, np.reshape(state.times, (3, -1)), where=self.flags(shards))

    def _write(self, operation: Operation, shards: Shards) -> str | None:
        kind, keys, values = operation.kind, operation.keys, operation.values
        if kind == SET_LR:
            self.store.rates[self.flags(shards)] = operation.detail.lr
        elif kind == DELETE:
            self.store.delete(keys)
            self.changes.note_removal(keys)
        elif values is None:
            return None
        elif kind == PUSH:
            return self.store.push(keys, values.view(self.dtype))
        elif kind == ASSIGN:
            self.store.assign(keys, values.view(self.dtype))
        elif kind == LOAD and not operation.detail.candidates:
            self.store.load(keys, values)
        elif kind == LOAD and self.limited:
            self.limited.load_candidates(keys, values)
        return None

    def _run_held(self, shards: Shards, clock: Clock) -> None:
        for part, write in self.rounds.close(shards, clock):
            self._write(write, part)
