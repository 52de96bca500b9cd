"""One table on one server: its rows, its clocks, and the writes held for a round."""

from bisect import bisect_right, insort
from itertools import groupby
from typing import NamedTuple

import numpy as np

from psrpc.codecs import RowCodec
from psrpc.kernels.keys import add_rows, unique
from psrpc.protocol.wire import clocks
from psrpc.protocol.wire.clocks import Clock, Clocks
from psrpc.protocol.wire.operation import ASSIGN, CLOSE, DELETE, LOAD, PUSH, REFUSE, SET_LR, Array, Operation
from psrpc.protocol.wire.shards import Shards, to_flags
from psrpc.spec import TableSpec
from psrpc.store.limited import LimitedStore
from psrpc.store.table import TableStore
from psrpc.v1 import common_pb2
from psrpc.v1 import server_pb2 as pb

_HELD_OVERHEAD_BYTES = 1024


class Held(NamedTuple):
    """A round's pushes come first, in rank order; then the edits made after it."""

    clock: Clock
    is_edit: bool
    rank: int
    shards: Shards
    operation: Operation


class TableReplica:
    """Its state depends only on the writes applied and their order, so replicas agree."""

    def __init__(self, spec: TableSpec, shard_count: int) -> None:
        self.spec = spec
        self.limited = LimitedStore(spec, shard_count) if spec.has_limits else None
        self.store = self.limited or TableStore(spec, shard_count)
        self.clocks = Clocks()
        self.held_bytes = 0
        self.dtype = np.dtype(spec.dtype)
        self.codec = RowCodec(spec.codec, spec.dim, spec.dtype) if spec.codec else None
        self._held: list[Held] = []
        self._shard_count = shard_count

    def flags(self, shards: Shards) -> Array:
        return to_flags(shards, self._shard_count)

    def stores(self) -> list[TableStore]:
        """Any candidates, then the rows. A copy made in this order misses no key that is admitted meanwhile."""
        candidates = self.limited.candidates if self.limited else None
        return [candidates, self.store] if candidates else [self.store]

    def record_bytes(self, header: pb.Operation) -> int:
        """What a LOAD carries for each key."""
        return (self.stores()[0] if header.candidates else self.store).record_bytes

    def set_group(self, group: common_pb2.Group | None, claimed: int) -> None:
        # Once the group has ended, nothing else would close a round that a dead worker left half pushed.
        last_held = self._held[-1].clock if self._held else clocks.START
        self.clocks.set_group(group, (max(group.generation, claimed), 0) if group else last_held)

    def apply(self, operation: Operation, shards: Shards) -> str | None:
        """Apply a write that the head has checked. Its arrays are only lent.

        If it was applied now and a user's optimizer raised, the result says why.
        """
        header, fault = operation.header, None
        if self.limited and header.HasField("time"):
            self.limited.times.advance(self.flags(shards), header.time.head, header.time.ns)
        if not header.HasField("clock"):
            return self._write(operation, shards)
        clock, kind = clocks.from_proto(header.clock), header.kind
        if kind == CLOSE:
            self._run_held(self.clocks.closed.raise_to(shards, clock), clock)
            return None
        if self.spec.consistency != "sync":
            fault = self._write(operation, shards)
        elif len(operation.keys) or kind == SET_LR:
            self._hold(Held(clock, kind != PUSH, header.rank, shards, operation.detach()))
            if due := shards & ~self.clocks.closed.below(shards, clock):
                self._run_held(due, clock)
        if kind in (PUSH, REFUSE) and not header.partial:
            self.clocks.worker(header.rank).raise_to(shards, clock)
        return fault

    def held_operations(self, shards: Shards) -> list[tuple[Shards, Operation]]:
        parts = (self._part(held, shards) for held in self._held if held.shards & shards)
        return [(part.shards, _undated(part.operation)) for part in parts]

    def forget(self, shards: Shards) -> None:
        self.store.abandon(self.flags(shards))
        self.clocks.forget(shards)
        self._take_held(len(self._held), shards)

    def export(self, shards: Shards, state: pb.TableState) -> None:
        state.rates.extend(self.store.rates.tolist())
        self.clocks.export(shards, state)
        if self.limited:
            state.times.extend(self.limited.times.state.ravel().tolist())

    def install(self, shards: Shards, state: pb.TableState) -> None:
        np.copyto(self.store.rates, list(state.rates), where=self.flags(shards))
        self.clocks.install(shards, state)
        if self.limited and state.times:
            np.copyto(self.limited.times.state, np.reshape(state.times, (3, -1)), where=self.flags(shards))

    def _write(self, operation: Operation, shards: Shards) -> str | None:
        kind, keys, values = operation.header.kind, operation.keys, operation.values
        if kind == SET_LR:
            self.store.rates[self.flags(shards)] = operation.header.lr
        elif kind == DELETE:
            self.store.delete(keys)
        elif values is None:
            return None
        elif kind == PUSH:
            return self.store.push(keys, values.view(self.dtype))
        elif kind == ASSIGN:
            self.store.assign(keys, values.view(self.dtype))
        elif kind == LOAD and not operation.header.candidates:
            self.store.load(keys, values)
        elif kind == LOAD and self.limited:
            self.limited.load_candidates(keys, values)
        return None

    def _hold(self, held: Held) -> None:
        insort(self._held, held, key=lambda entry: entry[:3])
        self.held_bytes += _size(held)

    def _part(self, held: Held, shards: Shards) -> Held:
        if not held.shards & ~shards:
            return held
        return held._replace(
            shards=held.shards & shards, operation=held.operation.within(shards, self._shard_count)
        )

    def _take_held(self, stop: int, shards: Shards) -> list[Held]:
        """Remove and return what the first `stop` held writes have in `shards`."""
        first = self._held[:stop]
        self._held[:stop] = kept = [
            self._part(held, held.shards & ~shards) for held in first if held.shards & ~shards
        ]
        self.held_bytes += sum(map(_size, kept)) - sum(map(_size, first))
        return [self._part(held, shards) for held in first if held.shards & shards]

    def _run_held(self, shards: Shards, clock: Clock) -> None:
        due = self._take_held(bisect_right(self._held, clock, key=lambda held: held.clock), shards)
        for (_, is_edit), writes in groupby(due, key=lambda held: held[:2]):
            if is_edit:
                for held in writes:
                    self._write(held.operation, held.shards)
            else:
                self._step([held.operation for held in writes])

    def _step(self, pushes: list[Operation]) -> None:
        """Sum a round's pushes in the order given, and step the optimizer once."""
        keys, inverse = unique(np.concatenate([push.keys for push in pushes]))
        if inverse is None:
            inverse = np.arange(len(keys), dtype=np.uint32)
        total = np.zeros((len(keys), self.spec.dim), self.dtype)
        start = 0
        for push in pushes:
            if push.values is not None:
                add_rows(total, inverse[start : start + len(push.keys)], push.values.view(self.dtype))
            start += len(push.keys)
        if self.spec.reduce == "mean":
            total /= max(1, *[push.header.workers for push in pushes])
        self.store.push(keys, total)


def _undated(operation: Operation) -> Operation:
    """Its time has passed, and would set a copy's back."""
    header = pb.Operation()
    header.CopyFrom(operation.header)
    header.ClearField("time")
    return Operation(header, operation.keys, operation.values)


def _size(held: Held) -> int:
    return held.operation.nbytes + _HELD_OVERHEAD_BYTES
