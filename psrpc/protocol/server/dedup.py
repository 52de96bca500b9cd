"""Duplicate detection: one number per session and shard, and the refusals that a client may not have seen."""

from collections.abc import Container

from psrpc.protocol.wire.operation import MAX_UNSETTLED
from psrpc.protocol.wire.shards import Shards, ShardValues, from_bitmap, to_bitmap
from psrpc.v1 import server_pb2 as pb


class Dedup:
    def __init__(self) -> None:
        self._applied: dict[int, ShardValues[int]] = {}
        self._refusals: dict[int, dict[int, list[tuple[Shards, pb.Result]]]] = {}

    def __len__(self) -> int:
        return len(self._applied) + sum(map(len, self._refusals.values()))

    def unseen(self, session: int, sequence: int, shards: Shards) -> Shards:
        """Those of `shards` that the request has not reached before."""
        applied = self._applied.get(session)
        return shards if applied is None else applied.below(shards, sequence)

    def record(self, session: int, sequence: int, shards: Shards) -> None:
        if (applied := self._applied.get(session)) is None:
            applied = self._applied[session] = ShardValues(0)
        applied.raise_to(shards, sequence)

    def record_refusal(self, session: int, sequence: int, shards: Shards, refusal: pb.Result) -> None:
        refusals = self._refusals.setdefault(session, {})
        kept = pb.Result()
        kept.CopyFrom(refusal)
        refusals.setdefault(sequence, []).append((shards, kept))
        if len(refusals) > MAX_UNSETTLED:
            del refusals[min(refusals)]

    def refusals(self, session: int, sequence: int, shards: Shards) -> list[tuple[Shards, pb.Result]]:
        kept = self._refusals.get(session, {}).get(sequence, [])
        return [(refused & shards, refusal) for refused, refusal in kept if refused & shards]

    def settle(self, session: int, settled: int) -> None:
        refusals = self._refusals.get(session)
        while refusals and (oldest := next(iter(refusals))) <= settled:
            del refusals[oldest]

    def keep_only(self, live_sessions: Container[int]) -> None:
        self._applied = {session: kept for session, kept in self._applied.items() if session in live_sessions}
        self._refusals = {
            session: kept for session, kept in self._refusals.items() if session in live_sessions
        }

    def forget(self, shards: Shards) -> None:
        for applied in self._applied.values():
            applied.reset(shards)
        for refusals in self._refusals.values():
            for kept in refusals.values():
                kept[:] = [(refused & ~shards, refusal) for refused, refusal in kept if refused & ~shards]

    def export(self, shards: Shards, state: pb.ShardState) -> None:
        for session, applied in self._applied.items():
            for some, sequence in applied.split(shards):
                state.marks.add(shards=to_bitmap(some), session=session, sequence=sequence)
        for session, refusals in self._refusals.items():
            for sequence in refusals:
                for refused, refusal in self.refusals(session, sequence, shards):
                    state.refusals.add(
                        shards=to_bitmap(refused), session=session, sequence=sequence, refusal=refusal
                    )

    def install(self, shards: Shards, state: pb.ShardState) -> None:
        for each in state.marks:
            self.record(each.session, each.sequence, from_bitmap(each.shards) & shards)
        for each in state.refusals:
            self.record_refusal(each.session, each.sequence, from_bitmap(each.shards) & shards, each.refusal)
