"""Cutting a call into requests of limited size."""

from collections.abc import Iterator, Mapping, Sequence

from psrpc.kernels.columns import PARTIAL
from psrpc.protocol.client.call import Chunk, OpenTable
from psrpc.protocol.client.steps import Step
from psrpc.protocol.wire.operation import MAX_OPERATIONS, PUSH, WRITES, Operation


def cut(steps: Sequence[Step], tables: Mapping[int, OpenTable], chunk_bytes: int) -> Iterator[Chunk]:
    """Small steps share a chunk, and a large one gets several. None is made before it is asked for."""
    shared: list[Operation] = []
    shared_bytes = 0
    for step in steps:
        is_large = step.nbytes > chunk_bytes
        if shared and (
            is_large or shared_bytes + step.nbytes > 3 * chunk_bytes // 2 or len(shared) == MAX_OPERATIONS
        ):
            yield shared
            shared, shared_bytes = [], 0
        advances_clock = step.clock and step.kind == PUSH
        encoder = tables[step.table].encoder if step.kind in WRITES and step.nbytes else None
        for piece in [step] if step.is_ready and not is_large else step.pieces(chunk_bytes):
            if encoder:
                encoder(piece)
            if is_large:
                piece.flags |= PARTIAL if advances_clock else 0
                yield [piece]
            else:
                shared.append(piece)
                shared_bytes += step.nbytes
        if advances_clock and (is_large or not step.nbytes):  # Only once all of the push is there.
            shared.append(tick := Operation(step.table, PUSH))
            tick.clock = step.clock
    if shared:
        yield shared
