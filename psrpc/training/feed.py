"""Reads a worker's tasks ahead of its training loop, on two threads: one parses, the other makes batches."""

import itertools
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from psrpc.data import Examples
from psrpc.observe import trace
from psrpc.training import shuffle
from psrpc.training.batches import Batch, in_order, shuffled
from psrpc.training.plan import Plan
from psrpc.training.recipe import largest_batch
from psrpc.training.tasks import Piece
from psrpc.v1 import job_pb2

_BATCHES_AHEAD = 3
_T = TypeVar("_T")


class Cancelled(Exception):
    """The worker was told to give up its tasks."""


@dataclass(frozen=True)
class Item(Generic[_T]):
    """Part of a task. A task ends with one whose `content` is None."""

    task: int
    content: _T | None


def feed(plan: Plan, tasks: Iterable[job_pb2.Task], cancelled: threading.Event) -> Iterator[Item[Batch]]:
    buffers = itertools.chain.from_iterable(_ahead(_parse(plan, tasks, cancelled), 1, "parse"))
    return _ahead(_batch(plan, buffers), _BATCHES_AHEAD, "batch")


def _parse(
    plan: Plan, tasks: Iterable[job_pb2.Task], cancelled: threading.Event
) -> Iterator[list[Item[Examples]]]:
    """A task's end comes with its last rows, so that the next task is read while those are trained."""

    def until_cancelled(blocks: Iterator[Examples]) -> Iterator[Examples]:
        for block in blocks:
            if cancelled.is_set():
                raise Cancelled
            yield block

    buffers = shuffle.Buffers(2)
    for task in tasks:
        random = np.random.default_rng([plan.recipe.seed, plan.epoch, task.id])
        pieces = [Piece.from_json(split) for split in task.splits]
        streams = [
            shuffle.select(pieces[index], plan.schema, plan.rows, task.part, task.parts, plan.recipe.seed)
            for index in shuffle.spread(len(pieces), random)
        ]
        blocks = until_cancelled(shuffle.interleave(streams, shuffle.most_open(pieces)))
        if plan.spill:
            blocks = shuffle.spilled(blocks, random)
        with trace.span("read", task=task.id):
            block = next(blocks, None)
        items: list[Item[Examples]] = []
        while block is not None:
            with trace.span("read", task=task.id):
                rows = buffers.fill(itertools.chain([block], blocks)) if plan.epoch else block
                items, block = [Item(task.id, rows)], next(blocks, None)
            if block is not None:
                yield items
        yield [*items, Item(task.id, None)]


def _batch(plan: Plan, buffers: Iterator[Item[Examples]]) -> Iterator[Item[Batch]]:
    assert plan.recipe.batch_size is not None
    number = 0
    for buffer in buffers:
        number += 1
        if buffer.content is None:
            yield Item(buffer.task, None)
            number = 0
            continue
        if plan.epoch:
            random = np.random.default_rng([plan.recipe.seed, plan.epoch, buffer.task, number])
            batches = shuffled(buffer.content, plan.recipe.batch_size, random)
        else:
            batches = in_order(buffer.content, largest_batch(plan.schema, plan.recipe.rank))
        yield from _traced(buffer.task, batches)


def _traced(task: int, batches: Iterator[Batch]) -> Iterator[Item[Batch]]:
    while True:
        with trace.span("batch", task=task):
            batch = next(batches, None)
        if batch is None:
            return
        yield Item(task, batch)


def _ahead(items: Iterator[_T], depth: int, name: str) -> Iterator[_T]:
    """The same items, or the same exception, made on a thread of their own up to `depth` early."""
    thread = ThreadPoolExecutor(1, f"psrpc-{name}")
    try:
        coming = deque(thread.submit(next, items, None) for _ in range(depth))
        while (item := coming.popleft().result()) is not None:
            coming.append(thread.submit(next, items, None))
            yield item
    finally:
        thread.shutdown(wait=False, cancel_futures=True)
