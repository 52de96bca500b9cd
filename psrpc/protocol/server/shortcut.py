"""A head's shortcut for the commonest batch: one pull or push that nothing holds back and nothing refuses.

It declines any other before changing anything, and leaves the rules and the errors to the node.
"""

from psrpc import optim
from psrpc.kernels.keys import all_finite, all_within
from psrpc.protocol.server.replica import Replica
from psrpc.protocol.server.table_replica import TableReplica
from psrpc.protocol.wire.inbox import Room
from psrpc.protocol.wire.operation import MAX_BATCH_BYTES, PULL, PUSH, Array, Operation
from psrpc.protocol.wire.shard_map import Duties
from psrpc.protocol.wire.shards import every_shard, to_bitmap, to_flags
from psrpc.v1 import common_pb2
from psrpc.v1 import server_pb2 as pb


class Shortcut:
    """It holds for one view."""

    def __init__(
        self, replica: Replica, view: common_pb2.View, duties: Duties, me: common_pb2.Member
    ) -> None:
        self._marks, self._sessions = replica.dedup, replica.sessions
        self._version = view.version
        self._shards, self._bitmap = duties.headed, to_bitmap(duties.headed)
        self._allowed = (
            None if duties.headed == every_shard(view.shards) else to_flags(duties.headed, view.shards)
        )
        self._me = me
        tables = replica.tables if duties.headed and not duties.paused else {}
        self._tables = {(PULL, table_id): table for table_id, table in tables.items()}
        if not duties.headed & duties.forwarded:
            self._tables |= {
                (PUSH, table_id): table for table_id, table in tables.items() if _is_plain(table)
            }

    def answer(self, batch: pb.Batch, operation: Operation, room: Room | None) -> Array | bool:
        """A pull's rows, True for a push that is now applied, or False."""
        header, keys, values = operation.header, operation.keys, operation.values
        kind, session, sequence = header.kind, batch.session, batch.sequence
        table = self._tables.get((kind, header.table))
        if (
            table is None
            or not sequence
            or session not in self._sessions
            or batch.version > self._version
            or batch.shards != self._bitmap
            or batch.HasField("stamp")
            or header.HasField("clock")
            or header.encoded
            or not 0 < len(keys) * (8 + table.spec.row_bytes) <= MAX_BATCH_BYTES
            or (self._allowed is not None and not all_within(keys, self._allowed))
        ):
            return False
        spec, store = table.spec, table.store
        if kind == PULL and values is None:
            return store.pull(keys, room((len(keys), spec.dim), table.dtype) if room else None)
        if kind == PULL or values is None or values.shape[1] != spec.row_bytes:
            return False
        values = values.view(table.dtype)
        if (
            (spec.optimizer and not all_finite(values))
            or (self._me.max_memory_bytes and store.growth_bytes(keys))
            or self._marks.unseen(session, sequence, self._shards) != self._shards
        ):
            return False
        self._marks.record(session, sequence, self._shards)
        self._marks.settle(session, batch.settled)
        store.push(keys, values)
        return True


def _is_plain(table: TableReplica) -> bool:
    """Whether a sound push to it only steps rows. A user's optimizer may raise, which is a refusal."""
    spec = table.spec
    return not (spec.clocked or spec.has_limits or isinstance(spec.optimizer, optim.Custom))
