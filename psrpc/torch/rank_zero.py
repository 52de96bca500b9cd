"""A call that every rank makes, and that rank 0 answers for all."""

import itertools
import time
from collections.abc import Callable, Iterable

import numpy as np
from torch import distributed

from psrpc.client.blocking import Client, Table
from psrpc.errors import DeadlineError, UnavailableError
from psrpc.protocol.wire.clocks import describe_ranks
from psrpc.torch.ranks import is_distributed

Serve = Callable[[list[bytes]], list[bytes]]
"""Turns every rank's request into its reply. It must not raise."""
_ROW_NUMBERS = 1024
_RETRY_S = 0.1


def ask(ps: Client, request: bytes, serve: Serve) -> bytes:
    """`serve` runs once every rank has come, with their pushes applied and their clocks equal."""
    if is_distributed():
        return _ask_over_torch(ps, request, serve)
    if (ps.workers or 1) > 1:
        return _ask_over_table(ps, request, serve)
    _settle(ps, 1)
    return serve([request])[0]


def _settle(ps: Client, ranks: int) -> None:
    if ps.workers == ranks:
        ps.barrier()
    else:
        ps.flush()


def _ask_over_torch(ps: Client, request: bytes, serve: Serve) -> bytes:
    size, reply = distributed.get_world_size(), [b""]
    distributed.barrier()  # psrpc's does not wait for a rank that has died and is yet to return.
    _settle(ps, size)
    requests = [b""] * size if distributed.get_rank() == 0 else None
    distributed.gather_object(request, requests)
    distributed.scatter_object_list(reply, serve(requests) if requests else None)
    return reply[0]


def _ask_over_table(ps: Client, request: bytes, serve: Serve) -> bytes:
    """With no process group, the ranks' requests and replies pass through boxes in a table."""
    assert ps.workers and ps.rank is not None
    ps.barrier()  # Rank 0 has dropped the last call's table.
    boxes, size, tag = _meet(ps, request)
    if ps.rank == 0:
        for rank, reply in enumerate(serve([_read(boxes, rank) for rank in range(size)])):
            _write(boxes, size + rank, tag, reply)
    try:
        ps.barrier()
    except DeadlineError as error:  # A checkpoint may take longer. Its own waits have deadlines.
        if not error.pending:
            raise
        error.pending.result()
    if _tags(boxes, [size + ps.rank]) != [tag]:
        raise UnavailableError("rank 0 left before it had answered; start every rank again")
    reply = _read(boxes, size + ps.rank)
    ps.barrier()
    if ps.rank == 0:
        ps.drop_table(boxes.name)
    return reply


def _meet(ps: Client, request: bytes) -> tuple[Table, int, int]:
    """A barrier passes without a rank that has died, so each shows that it is there by the barrier's number."""
    assert ps.workers and ps.rank is not None
    boxes = ps.table(f"psrpc.torch/{ps._connection._opened.group}", _ROW_NUMBERS, dtype="int64")
    deadline_s = time.monotonic() + ps._driver.timeout_s
    for attempt in itertools.count():
        _write(boxes, ps.rank, tag := ps._connection._opened.generation, request, is_known=attempt > 0)
        ps.barrier()
        missing = [rank for rank, seen in enumerate(_tags(boxes, range(ps.workers))) if seen != tag]
        if not missing:
            break
        if time.monotonic() > deadline_s:
            raise DeadlineError(
                f"waited {ps._driver.timeout_s:g} s for {describe_ranks(missing)}; every rank must call"
            )
        time.sleep(_RETRY_S)
    return boxes, ps.workers, tag


def _write(boxes: Table, box: int, tag: int, content: bytes, is_known: bool = False) -> None:
    """A box is a row with its tag and size, and then rows of content."""
    rows = np.zeros((1 if is_known else _rows_for(len(content)), _ROW_NUMBERS), np.int64)
    rows[0, :2] = tag, len(content)
    if not is_known:
        rows[1:].reshape(-1).view(np.uint8)[: len(content)] = np.frombuffer(content, np.uint8)
    boxes.assign((box << 32) + np.arange(len(rows)), rows)


def _read(boxes: Table, box: int) -> bytes:
    size = int(boxes.pull([box << 32])[0, 1])
    return boxes.pull((box << 32) + np.arange(1, _rows_for(size))).tobytes()[:size]


def _tags(boxes: Table, numbers: Iterable[int]) -> list[int]:
    return boxes.pull([box << 32 for box in numbers])[:, 0].tolist()  # type: ignore[no-any-return]


def _rows_for(size: int) -> int:
    return 1 - (-size // (8 * _ROW_NUMBERS))
