"""Collecting gradients until a backward pass or a step ends, and pushing them in one call."""

import math
import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from numbers import Real
from typing import Any, Protocol
from weakref import WeakSet, WeakValueDictionary

import numpy as np

from psrpc.client.blocking import Client, Table
from psrpc.client.handles import set_lr
from psrpc.errors import InvalidArgumentError, UnavailableError
from psrpc.protocol.client.call import OpenTable
from psrpc.protocol.wire.operation import NO_KEYS, Array
from psrpc.torch.gradients import Part, Rows, joined
from psrpc.torch.private import Passes
from psrpc.torch.pulls import Pulls

_lock = threading.Lock()
_updaters: WeakValueDictionary[int, "Updater"] = WeakValueDictionary()


class DenseParameters(Protocol):
    """What a push needs of a `Parameters`."""

    table: Table
    _keys: Array
    _recorder: Callable[..., None] | None

    def pull(self) -> None: ...
    def _gradients(self) -> Part | None: ...
    def _drop_gradients(self) -> None: ...
    def _load(self, values: Array) -> None: ...


class Update:
    """The gradients of one push."""

    def __init__(self) -> None:
        self.rows: dict[Table, list[Part]] = {}
        self.parameters: set[DenseParameters] = set()

    def add(self, table: Table, part: Part) -> None:
        self.rows.setdefault(table, []).append(part)

    def pushes(self, scale: float) -> dict[Table, Rows]:
        for parameters in self.parameters:
            if part := parameters._gradients():
                self.add(parameters.table, part)
            parameters._drop_gradients()
        pushes = {}
        for table, parts in self.rows.items():
            _, values = pushes[table] = joined(parts)
            if scale != 1:
                values *= scale
        return pushes


class Updater:
    """What the modules of one client share. It lives as long as they do."""

    def __init__(self, ps: Client) -> None:
        self.ps = ps
        self.pulls = Pulls(ps)
        self.modules: WeakSet[Any] = WeakSet()
        self.parameters: WeakSet[DenseParameters] = WeakSet()
        self.step: Update | None = None
        self.recorders: WeakValueDictionary[Table, Callable[..., None]] = WeakValueDictionary()
        """What takes the gradients of each table that an `Optimizer` steps. Its model's modules keep it alive."""
        self.rates: dict[int, float] = {}
        """Those that the servers are known to have, by table id."""
        self._tables: WeakValueDictionary[str, Table] = WeakValueDictionary()
        self._passes: Passes[Update] = Passes()
        self._unawaited: Future[None] | None = None

    def adopt(self, table: Table) -> Table:
        """The one handle that all modules on this table use, so that their gradients join."""
        with _lock:
            known = self._tables.get(table.name)
            if known is None or known._table is not table._table:
                known = self._tables[table.name] = table
            return known

    def tables(self) -> list[Table]:
        with _lock:
            return list(self._tables.values())

    def after_restore(self) -> None:
        """Forget what was known of the tables."""
        self.pulls = Pulls(self.ps)
        self.rates.clear()
        for parameters in self.parameters:
            parameters.pull()

    def record(self, parts: list[tuple[Any, Part]]) -> None:
        """Take modules' gradients from the running backward pass."""
        update = None
        for module, part in parts:
            if recorder := module._recorder or (self.recorders.get(module.table) if self.recorders else None):
                recorder(part)
            else:
                (update := update or self.current()).add(module.table, part)

    def current(self) -> Update:
        """Where the running backward pass leaves its gradients."""
        return self.step or self._passes.current(Update, lambda u: self.send(u.pushes(1), u.parameters, {})())

    def send(
        self,
        pushes: dict[Table, Rows],
        parameters: Collection[DenseParameters],
        rates: dict[Table, float],
        wait: bool = True,
    ) -> Callable[[], None]:
        """Set the rates, push, and ask for what that changes. Returns what waits, and loads `parameters`."""
        rates = {table: rate for table, rate in rates.items() if self.rates.get(table._table.id) != rate}
        rated = self._set_rates(rates)
        try:
            sent = self.ps.push_many_async(pushes, copy=False)
        except InvalidArgumentError:  # A refused push still ends a sync round, which changes the rows.
            self.pulls.after_push(pushes)
            for each in parameters:
                each.pull()
            raise
        wanted = {each.table: each._keys for each in parameters}
        dense = self.ps.pull_many_async(wanted, copy=False) if wanted else None
        self.pulls.after_push(pushes)
        earlier, self._unawaited = self._unawaited, None if wait else sent

        def finish() -> None:
            for outcome in (earlier, sent if wait else None):
                if outcome:
                    outcome.result()
            # A table that is being restored refuses its rate, so the next step sends that again.
            # If the cluster is out of reach, the push fails too.
            failures = [error for outcome in rated if (error := outcome.exception())]
            for error in failures:
                if not isinstance(error, UnavailableError):
                    raise error
            if not failures:
                self.rates.update((table._table.id, rate) for table, rate in rates.items())
            if dense:
                for each in parameters:
                    each._load(dense.result()[each.table])

        return finish

    def _set_rates(self, rates: dict[Table, float]) -> list[Future[None]]:
        changed: dict[float, list[OpenTable]] = {}
        for table, rate in rates.items():
            self.rates.pop(table._table.id, None)
            changed.setdefault(rate, []).append(table._table)
        calls = [set_lr(self.ps._driver, tables, rate) for rate, tables in changed.items()]
        return [self.ps._driver.start(call) for call in calls]


def no_rows(table: Table) -> Rows:
    return NO_KEYS, np.empty((0, table.dim), table.dtype)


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
    Tables that an `Optimizer` steps are left to it.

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
            if not parameters._recorder:
                parameters._drop_gradients()
        raise
    finally:
        updater.step = None
    update.parameters.update(each for each in updater.parameters if not each._recorder)
    # Other workers wait for this one in the tables that have a clock.
    ticks = {t: no_rows(t) for t in updater.tables() if t._table.clock and t not in updater.recorders}
    updater.send(ticks | update.pushes(float(grad_scale)), update.parameters, {}, wait)()
