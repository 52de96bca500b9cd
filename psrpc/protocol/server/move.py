"""A head's part in changing a chain: give a joining server its copy, or come to rest for a reordering.

A copy travels down the chain as ordinary entries, between the live ones. The joining server applies both,
so each row is right from the moment that its copy arrives, and no write waits for the move.
"""

from collections.abc import Callable, Iterator

from psrpc.protocol.server.replica import Entry, Replica, Warnings
from psrpc.protocol.wire.columns import Columns
from psrpc.protocol.wire.operation import LOAD, Operation
from psrpc.protocol.wire.shards import Shards, from_bitmap
from psrpc.v1 import common_pb2, server_pb2

PIECE_BYTES = 2**19
PIECES_IN_FLIGHT = 2  # Live writes queue behind these.
RETRY_S = 0.5
"""Between tries, for a server that is out of memory."""


class Move:
    def __init__(
        self,
        chain: common_pb2.Chain,
        replica: Replica,
        order: Callable[[Entry, float, int], None],
        is_brief: bool,
        now_s: float,
    ) -> None:
        self.chain = chain
        self._shards = from_bitmap(chain.shards)
        self._order = order
        self._in_flight = 0
        self._warnings = Warnings()
        self._sent_s = now_s
        self._pieces: Iterator[Operation | None] | None = None
        if not chain.joining:
            self._send(self._shards, Columns.of([]), now_s)  # Once this is committed, so is all before it.
            return
        for state in replica.export(self._shards, is_brief):
            self._send(self._shards, state, now_s)
        for table in replica.tables.values():
            for shards, held in table.rounds.export(self._shards):
                self._send(shards, held, now_s)
        self._pieces = _row_pieces(replica, self._shards)

    @property
    def is_finished(self) -> bool:
        return self._pieces is None and not self._in_flight

    def advance(self, now_s: float) -> None:
        if self._warnings and not self._in_flight and now_s >= self._sent_s + RETRY_S:
            self._send(self._shards, Columns.of([]), now_s)  # Its ack says whether there is memory again.
        while self._pieces is not None and not self._warnings and self._in_flight < PIECES_IN_FLIGHT:
            # Rows are read as they are sent, so that no write falls between the two.
            operations, size = [], 0
            for operation in self._pieces:
                if operation is None:
                    break
                operations.append(operation)
                if (size := size + operation.nbytes + 512) >= PIECE_BYTES:
                    break
            else:
                self._pieces = None
            if not operations:
                return
            self._send(self._shards, Columns.of(operations), now_s)

    def _send(self, shards: Shards, columns: Columns, now_s: float) -> None:
        entry = Entry(shards, columns)
        entry.on_commit, entry.warnings, self._sent_s = self._committed, self._warnings, now_s
        self._in_flight += 1
        self._order(entry, now_s, self.chain.joining)

    def _committed(self) -> None:
        self._in_flight -= 1


def _row_pieces(replica: Replica, shards: Shards) -> Iterator[Operation | None]:
    """None while the next one waits for the disk."""
    for table_id in list(replica.tables):
        if (table := replica.tables.get(table_id)) is None:
            continue
        for store in table.stores():
            for keys in store.key_runs(table.flags(shards), max(PIECE_BYTES // (8 + store.record_bytes), 1)):
                while table_id in replica.tables and (fetch := store.fetch(keys)):
                    while not fetch.is_done:
                        yield None
                if table_id not in replica.tables:
                    break
                load = Operation(table_id, LOAD, *store.export(keys))
                if store is not table.store:
                    load.detail = server_pb2.Operation(candidates=True)
                yield load
