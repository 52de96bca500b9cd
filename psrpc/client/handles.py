"""What the blocking and the asyncio client share: turning a user's arguments into calls."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral, Real
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from psrpc.client import arrays
from psrpc.client.connection import Connection
from psrpc.client.driver import Driver
from psrpc.client.out import open_out
from psrpc.errors import InvalidArgumentError
from psrpc.inputs import as_keys
from psrpc.protocol.client.call import Call, OpenTable
from psrpc.protocol.client.session import tick_call
from psrpc.protocol.client.steps import SLAB_BYTES, Pull, Step, TensorWrite, Write, cuts, tensor_keys
from psrpc.protocol.wire import refusals
from psrpc.protocol.wire.operation import ASSIGN, COUNT, PUSH, SCAN, SET_LR, Array

_Pulled = TypeVar("_Pulled")
_Pushed = TypeVar("_Pushed")


class _Starter(Generic[_Pulled, _Pushed]):
    """The two clients' `_async` calls differ only in how they start, and in the futures that they return."""

    _start_pull: Callable[..., _Pulled]
    _start_push: Callable[..., _Pushed]


class Handle(_Starter[_Pulled, _Pushed]):
    """A table or a tensor."""

    def __init__(self, driver: Driver, table: OpenTable) -> None:
        self._driver = driver
        self._table = table
        self._spec = table.spec
        self._dtype = table.spec.number

    @property
    def name(self) -> str:
        return self._spec.name

    @property
    def dtype(self) -> np.dtype:
        return self._dtype

    @property
    def consistency(self) -> str:
        return self._spec.consistency

    def __repr__(self) -> str:
        return f"<psrpc {type(self).__name__} {self.name!r} {self._spec.shape or self._spec.dim} x {self._dtype}>"

    def _push_step(self, given: Any) -> Write:
        raise NotImplementedError

    def _pull_step(self, keys: Any, out: Any) -> Pull:
        raise NotImplementedError

    def _pull(self, keys: Any, out: Any, *first: Write) -> Call:
        if out is None or isinstance(out, np.ndarray) or not hasattr(out, "__dlpack__"):
            return Call([self._table], [*first, self._pull_step(keys, out)])
        rows, upload = open_out(out, self._dtype)
        call = self._pull(keys, rows, *first)
        call.out, call.upload = out, upload
        return call

    def _push(self, given: Any) -> Call:
        if self._spec.clocked:
            return pushing(self._driver, [self._table], lambda: Call([self._table], [self._push_step(given)]))
        return Call([self._table], [self._push_step(given)])

    def _push_pull(self, given: Any, keys: Any, out: Any) -> Call:
        def make_call() -> Call:
            push = self._push_step(given)  # Its keys are on the host, so they leave a device only once.
            return self._pull(None if keys is None else push.keys, out, push)

        return pushing(self._driver, [self._table], make_call)


class TableHandle(Handle[_Pulled, _Pushed]):
    @property
    def dim(self) -> int:
        return self._spec.dim

    def pull_async(
        self, keys: ArrayLike, out: Any = None, *, copy: bool = True, priority: int = 0
    ) -> _Pulled:
        return self._start_pull(self._pull(keys, out), copy, priority)

    def push_async(
        self, keys: ArrayLike, values: ArrayLike, *, copy: bool = True, priority: int = 0
    ) -> _Pushed:
        return self._start_push(self._push((keys, values)), copy, priority)

    def push_pull_async(
        self, keys: ArrayLike, values: ArrayLike, out: Any = None, *, copy: bool = True, priority: int = 0
    ) -> _Pulled:
        return self._start_pull(self._push_pull((keys, values), keys, out), copy, priority)

    def _pull_step(self, keys: Any, out: Any) -> Pull:
        keys, spec = as_keys(keys), self._spec
        if out is not None:
            arrays.check_out(out, (len(keys), spec.dim), spec)
        return Pull(self._table.id, spec, keys, out)

    def _push_step(self, given: Any) -> Write:
        if not isinstance(given, (tuple, list)) or len(given) != 2:
            raise InvalidArgumentError(f"a push to table {self.name!r} is a pair, (keys, values)")
        keys = as_keys(given[0])
        values = arrays.as_rows(given[1], len(keys), self._spec)
        if self._table.encoder:
            self._table.encoder.check(values)
        return Write(self._table.id, PUSH, keys, values, self._dtype)

    def _items(self) -> Iterator[Call | tuple[Array, Array]]:
        """Calls to make one by one, and between them the blocks of keys and rows."""
        for item in scan(self._driver, self._table):
            if isinstance(item, Call):
                yield item
                continue
            keys = item[0]
            for cut in cuts(len(keys), 8 + self._spec.row_bytes, SLAB_BYTES):
                yield (call := self._pull(keys[cut], None))
                yield keys[cut], call.result()


class TensorHandle(Handle[_Pulled, _Pushed]):
    @property
    def shape(self) -> tuple[int, ...]:
        assert self._spec.shape is not None
        return self._spec.shape

    def pull_async(self, out: Any = None, *, priority: int = 0) -> _Pulled:
        return self._start_pull(self._pull(None, out), False, priority)

    def push_async(self, values: ArrayLike, *, copy: bool = True, priority: int = 0) -> _Pushed:
        return self._start_push(self._push(values), copy, priority)

    def push_pull_async(
        self, values: ArrayLike, out: Any = None, *, copy: bool = True, priority: int = 0
    ) -> _Pulled:
        return self._start_pull(self._push_pull(values, None, out), copy, priority)

    def assign_async(self, values: ArrayLike, *, copy: bool = True, priority: int = 0) -> _Pushed:
        return self._start_push(self._assign(values), copy, priority)

    def _pull_step(self, keys: Any, out: Any) -> Pull:
        if keys is not None:
            raise InvalidArgumentError(f"tensor {self.name!r} is pulled whole; give None for its keys")
        out = np.empty(self.shape, self._dtype) if out is None else out
        arrays.check_out(out, self.shape, self._spec)
        return Pull(self._table.id, self._spec, tensor_keys(out.size, self._spec.dim), out)

    def _push_step(self, given: Any) -> Write:
        values = arrays.as_tensor(given, self._spec)
        if self._table.encoder:
            self._table.encoder.check(values)
        return TensorWrite(self._table.id, PUSH, self._spec, values)

    def _assign(self, values: Any) -> Call:
        values = arrays.assignable(arrays.as_tensor(values, self._spec), self._spec)
        return Call([self._table], [TensorWrite(self._table.id, ASSIGN, self._spec, values)])


class ClientHandle(_Starter[_Pulled, _Pushed]):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._driver = connection.driver

    @property
    def rank(self) -> int | None:
        """This worker's place in its group, or None outside any."""
        return self._connection.rank

    @property
    def workers(self) -> int | None:
        return self._connection.workers

    def pull_many_async(self, pulls: Mapping[Any, Any], *, copy: bool = True, priority: int = 0) -> _Pulled:
        return self._start_pull(self._pull_many(pulls), copy, priority)

    def push_many_async(self, pushes: Mapping[Any, Any], *, copy: bool = True, priority: int = 0) -> _Pushed:
        return self._start_push(self._push_many(pushes), copy, priority)

    def _pull_many(self, pulls: Mapping[Any, Any]) -> Call:
        tables, asked = self._tables_of(pulls), list(pulls)
        call = Call(tables, steps := [each._pull_step(keys, None) for each, keys in pulls.items()])
        call.gather = lambda: dict(zip(asked, map(Pull.finish, steps), strict=True))
        return call

    def _push_many(self, pushes: Mapping[Any, Any]) -> Call:
        tables = self._tables_of(pushes)
        steps = (each._push_step(given) for each, given in pushes.items())
        return pushing(self._driver, tables, lambda: Call(tables, list(steps)))

    def _tables_of(self, given: Mapping[Any, Any]) -> list[OpenTable]:
        handles = given if isinstance(given, Mapping) else [None]
        tables = [
            each._table for each in handles if isinstance(each, Handle) and each._driver is self._driver
        ]
        if len(tables) < len(handles):
            raise InvalidArgumentError("pass a dict whose keys are this client's tables, as in {users: keys}")
        if len(set(tables)) < len(tables):
            raise InvalidArgumentError("a table appears twice; join its keys into one array")
        return tables


def by_kind(table: type, tensor: type, ragged: type) -> Callable[[Driver, list[OpenTable]], Any]:
    """Returns a function that makes a handle of whichever of these classes fits."""

    def make(driver: Driver, tables: list[OpenTable]) -> Any:
        if tables[0].spec.max_length:
            return ragged(driver, tables)
        return (table if tables[0].spec.shape is None else tensor)(driver, tables[0])

    return make


def set_lr(driver: Driver, tables: list[OpenTable], lr: float) -> Call:
    driver.check_writable()
    if isinstance(lr, bool) or not isinstance(lr, Real):
        raise InvalidArgumentError(f"lr must be a number, not {lr!r}")
    refusals.check_lr(float(lr), tables[0].spec.name, tables[0].spec.optimizer is not None)
    return Call(tables, [Step(table.id, SET_LR, lr=float(lr)) for table in tables])


def size(table: OpenTable) -> Call:
    call = Call([table], [count := Step(table.id, COUNT)])
    call.gather = lambda: sum(result.count for result, _ in count.results)
    return call


def scan(driver: Driver, table: OpenTable, with_state: bool = False) -> Iterator[Call | tuple[Array, Array]]:
    """Calls to make one by one, and between them blocks of stored keys, with the bytes of any records."""
    shard_count = driver.session.view.shards
    scans = [(shard, 0) for shard in range(shard_count)]
    while scans:
        shard, first_key = scans.pop()
        call = Call([table], [step := Step(table.id, SCAN, first_key=first_key, with_state=with_state)])
        call.shards, call.shard_count = 1 << shard, shard_count
        yield call
        ((result, data),) = step.results
        keys = np.frombuffer(data, np.uint64, len(data) // (8 + result.record_bytes))
        scans += [(shard, int(keys[-1]) + 1)] if result.count else []
        if len(keys):
            yield keys, np.frombuffer(data, np.uint8, len(keys) * result.record_bytes, keys.nbytes)


def table_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `table` or `tensor`, as a definition's options."""
    options = {option: value for option, value in arguments.items() if option != "self"}
    if options["dtype"] is not None:
        with contextlib.suppress(TypeError, ValueError, SyntaxError):  # A later check names the choices.
            options["dtype"] = np.dtype(options["dtype"]).name
    if "shape" in options:
        shape = options["shape"]
        shape = shape.tolist() if isinstance(shape, np.ndarray) else shape
        if not isinstance(shape, Integral | Iterable):
            raise InvalidArgumentError(f"shape must be whole numbers, such as (3, 4), not {shape!r}")
        options["shape"] = (shape,) if isinstance(shape, Integral) else tuple(shape)
    return options


def pushing(driver: Driver, tables: list[OpenTable], make_call: Callable[[], Call]) -> Call:
    """A push that is refused here still ticks its clocks, so that the other workers do not wait for it."""
    try:
        for table in tables:
            if table.clock is None and table.spec.clocked:
                driver.check_writable()
                raise refusals.outsider_error(table.spec.name, table.spec.consistency)
        return make_call()
    except InvalidArgumentError:
        for table in tables:
            if table.clock is not None:
                driver.start(tick_call(table))
        raise
