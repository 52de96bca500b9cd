"""Cutting a checkpoint's rows into entries that are small enough to apply between two requests."""

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise, starmap

import numpy as np

from psrpc.checkpoint import parts
from psrpc.checkpoint.merge import Block
from psrpc.checkpoint.parts import KEYS
from psrpc.protocol.wire.columns import Columns
from psrpc.protocol.wire.operation import DELETE, LOAD, NO_DETAIL, Array, Operation
from psrpc.spec import TableSpec
from psrpc.store.layout import candidates_spec
from psrpc.v1 import server_pb2 as pb

KEY_BYTES = 64
"""Finding a key takes about as long as copying this much."""
_CANDIDATES = pb.Operation(candidates=True)


def loads(block: Block, tables: Sequence[tuple[int, TableSpec]], piece_bytes: int) -> Iterator[Columns]:
    """`tables` are the ids and definitions to load into. They may have fewer columns than were saved.

    The call does the work on whole arrays, which suits another thread. Each step of the result is brief.
    """
    rows = [
        (table_id, columns[KEYS], parts.to_records(columns, spec))
        for (table_id, spec), columns in zip(tables, block.rows, strict=True)
    ]
    pieces = _alone(*rows[0], piece_bytes) if len(rows) == 1 else _together(block.keys, rows, piece_bytes)
    table_id, spec = tables[0]
    if block.candidates and spec.admit_after > 1:
        records = parts.to_records(block.candidates, candidates_spec(spec))
        pieces = chain(pieces, _alone(table_id, block.candidates[KEYS], records, piece_bytes, _CANDIDATES))
    return map(Columns.of, pieces)


def slices(keys: Array, piece_bytes: int) -> Iterator[Array]:
    step = piece_bytes // KEY_BYTES
    return (keys[start : start + step] for start in range(0, len(keys), step))


def _alone(
    table_id: int, keys: Array, records: Array, piece_bytes: int, detail: pb.Operation = NO_DETAIL
) -> Iterator[list[Operation]]:
    step = max(piece_bytes // (KEY_BYTES + records.shape[1]), 1)
    for start in range(0, len(keys), step):
        load = Operation(table_id, LOAD, keys[start : start + step], records[start : start + step])
        load.detail = detail
        yield [load]


def _together(
    every: Array, rows: list[tuple[int, Array, Array]], piece_bytes: int
) -> Iterator[list[Operation]]:
    """A key is written to all of a ragged table's parts, or removed from them, in one entry."""
    every, ordered = np.sort(every), []
    sizes = np.full(len(every), KEY_BYTES * len(rows))
    for table_id, keys, records in rows:
        places = np.searchsorted(every, keys[order := np.argsort(keys)])
        sizes[places] += records.shape[1]
        ordered.append((table_id, places, records[order]))
    starts = np.flatnonzero(np.diff(np.cumsum(sizes) // piece_bytes, prepend=-1))

    def cut(start: int, end: int) -> list[Operation]:
        piece = []
        for table_id, places, records in ordered:
            own = slice(*np.searchsorted(places, [start, end]))
            piece.append(Operation(table_id, DELETE, np.delete(every[start:end], places[own] - start)))
            piece.append(Operation(table_id, LOAD, every[places[own]], records[own]))
        return [operation for operation in piece if len(operation.keys)]

    return starmap(cut, pairwise([*starts, len(every)]))
