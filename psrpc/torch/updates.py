"""Gathering gradients until a backward pass or a step ends, and pushing them in one call."""

import math
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from numbers import Real
from typing import Protocol
from weakref import WeakSet, WeakValueDictionary

import numpy as np
import torch

from psrpc.client.blocking import Client, Table
from psrpc.errors import InvalidArgumentError
from psrpc.protocol.wire.operation import NO_KEYS, Array
from psrpc.torch.devices import Download
from psrpc.torch.pulls import Pulls

_lock = threading.Lock()
_updaters: WeakValueDictionary[int, "Updater"] = WeakValueDictionary()


class DenseParameters(Protocol):
    """What a push needs of a `Parameters`."""

    table: Table
    _keys: Array

    def pull(self) -> None: ...
    def _take_gradients(self) -> tuple[Array, Download] | None: ...
    def _drop_gradients(self) -> None: ...
    def _load(self, values: Array) -> None: ...


class Update:
    """The gradients of one push."""

    def __init__(self) -> None:
        self.rows: dict[Table, list[tuple[Array, Download]]] = {}
        self.parameters: set[DenseParameters] = set()

    def add(self, table: Table, keys: Array, gradients: Download) -> None:
        self.rows.setdefault(table, []).append((keys, gradients))

    def pushes(self, scale: float) -> dict[Table, tuple[Array, Array]]:
        for parameters in self.parameters:
            if taken := parameters._take_gradients():
                self.add(parameters.table, *taken)
        pushes = {}
        for table, parts in self.rows.items():
            values = _join([gradients.result() for _, gradients in parts])
            if scale != 1:
                values *= scale
            pushes[table] = _join([keys for keys, _ in parts]), values
        return pushes


class Updater:
    """What the modules of one client share. It lives as long as they do."""

    def __init__(self, ps: Client) -> None:
        self.ps = ps
        self.pulls = Pulls(ps)
        self.parameters: WeakSet[DenseParameters] = WeakSet()
        self.step: Update | None = None
        self._tables: WeakValueDictionary[str, Table] = WeakValueDictionary()
        self._passes: WeakValueDictionary[int, Update] = WeakValueDictionary()
        self._unawaited: Future[None] | None = None

    def adopt(self, table: Table) -> Table:
        """The one handle that all modules on this table use, so that their gradients join."""
        with _lock:
            known = self._tables.get(table.name)
            if known is None or known._table is not table._table:
                known = self._tables[table.name] = table
            return known

    def current(self) -> Update:
        """Where the running backward pass leaves its gradients."""
        if self.step is not None:
            return self.step
        task = torch._C._current_graph_task_id()
        with _lock:
            if (update := self._passes.get(task)) is None:
                # Only the callback holds the update, so a pass that fails takes its gradients with it.
                update = self._passes[task] = Update()
                torch.autograd.Variable._execution_engine.queue_callback(lambda: self.push(update))
            return update

    def clocked_tables(self) -> list[Table]:
        """Those in which other workers wait for this one."""
        with _lock:
            return [table for table in self._tables.values() if table._table.clock is not None]

    def push(
        self, update: Update, scale: float = 1, wait: bool = True, ticks: tuple[Table, ...] = ()
    ) -> None:
        pushes = {table: (NO_KEYS, np.empty((0, table.dim), table.dtype)) for table in ticks}
        pushes |= update.pushes(scale)
        try:
            sent = self.ps.push_many_async(pushes, copy=False)
        except InvalidArgumentError:  # A refused push still ends a sync round, which changes the rows.
            self.pulls.after_push(pushes)
            for each in update.parameters:
                each.pull()
            raise
        dense = self.ps.pull_many_async({each.table: each._keys for each in update.parameters}, copy=False)
        self.pulls.after_push(pushes)
        earlier, self._unawaited = self._unawaited, None if wait else sent
        if earlier:
            earlier.result()
        if wait:
            sent.result()
        for each in update.parameters:
            each._load(dense.result()[each.table])


def updater_of(ps: Client) -> Updater:
    if not isinstance(ps, Client):
        raise InvalidArgumentError(f"psrpc.torch needs the client from psrpc.connect(), not {ps!r}")
    with _lock:
        if (updater := _updaters.get(id(ps))) is None:
            updater = _updaters[id(ps)] = Updater(ps)
        return updater


@contextmanager
def step(ps: Client, grad_scale: float = 1, *, wait: bool = True) -> Iterator[None]:
    """Accumulate gradients, and on leaving push them once to the table of every module of `ps`.

    A sync or bounded table that was not used gets an empty push. If the block raises, nothing is pushed.

    Args:
        grad_scale: Multiplies what is pushed.
        wait: If False, leave once the push is on its way. The next step, or `ps.flush`, raises its failure.
    """
    if not isinstance(grad_scale, Real) or not math.isfinite(grad_scale):
        raise InvalidArgumentError(f"grad_scale must be a finite number, not {grad_scale!r}")
    updater, update = updater_of(ps), Update()
    with _lock:
        if updater.step is not None:
            raise InvalidArgumentError(
                "this client is in a step already; give each thread a client of its own"
            )
        updater.step = update
    try:
        yield
    except BaseException:
        for parameters in updater.parameters:
            parameters._drop_gradients()
        raise
    finally:
        updater.step = None
    update.parameters.update(updater.parameters)
    updater.push(update, float(grad_scale), wait, tuple(updater.clocked_tables()))


def _join(arrays: list[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
