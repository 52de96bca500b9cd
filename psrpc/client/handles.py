"""What the blocking and the asyncio client share: turning a user's arguments into calls."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from psrpc.client import arrays
from psrpc.client.driver import Driver
from psrpc.errors import InvalidArgumentError
from psrpc.protocol.client.call import Call, OpenTable
from psrpc.protocol.client.session import tick_call
from psrpc.protocol.client.steps import SLAB_BYTES, Pull, Step, TensorWrite, Write, cuts, tensor_keys
from psrpc.protocol.wire import refusals
from psrpc.protocol.wire.operation import ASSIGN, COUNT, DELETE, PUSH, SCAN, SET_LR, Array


class Handle:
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

    def _pull(self, keys: Any, out: Any) -> Call:
        return Call([self._table], [self._pull_step(keys, out)])

    def _push(self, given: Any) -> Call:
        if self._spec.clocked:
            return pushing([self], lambda: [self._push_step(given)])
        return Call([self._table], [self._push_step(given)])

    def _push_pull(self, given: Any, keys: Any, out: Any) -> Call:
        return pushing([self], lambda: [self._push_step(given), self._pull_step(keys, out)])

    def _set_lr(self, lr: float) -> Call:
        if isinstance(lr, bool) or not isinstance(lr, Real):
            raise InvalidArgumentError(f"lr must be a number, not {lr!r}")
        refusals.check_lr(float(lr), self.name, self._spec.optimizer is not None)
        return Call([self._table], [Step(self._table.id, SET_LR, lr=float(lr))])


class TableHandle(Handle):
    @property
    def dim(self) -> int:
        return self._spec.dim

    def _pull_step(self, keys: Any, out: Any) -> Pull:
        keys, spec = arrays.as_keys(keys), self._spec
        if out is not None:
            arrays.check_out(out, (len(keys), spec.dim), spec)
        return Pull(self._table.id, spec, keys, out)

    def _push_step(self, given: Any) -> Write:
        if not isinstance(given, (tuple, list)) or len(given) != 2:
            raise InvalidArgumentError(f"a push to table {self.name!r} is a pair, (keys, values)")
        keys = arrays.as_keys(given[0])
        values = arrays.as_rows(given[1], len(keys), self._spec)
        if self._table.encoder:
            self._table.encoder.check(values)
        return Write(self._table.id, PUSH, keys, values, self._dtype)

    def _assign(self, keys: Any, values: Any) -> Call:
        keys = arrays.as_keys(keys)
        values = arrays.as_rows(values, len(keys), self._spec)
        return Call([self._table], [Write(self._table.id, ASSIGN, keys, values, self._dtype)])

    def _delete(self, keys: Any) -> Call:
        return Call([self._table], [Write(self._table.id, DELETE, arrays.as_keys(keys), None, self._dtype)])

    def _size(self) -> Call:
        return _Count([self._table], [Step(self._table.id, COUNT)])

    def _scans(self) -> list["Scan"]:
        return [Scan(self._table, shard, 0) for shard in range(self._driver.session.view.shards)]

    def _blocks(self, keys: Array) -> list[Array]:
        return [keys[cut] for cut in cuts(len(keys), 8 + self._spec.row_bytes, SLAB_BYTES)]


class TensorHandle(Handle):
    @property
    def shape(self) -> tuple[int, ...]:
        assert self._spec.shape is not None
        return self._spec.shape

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
        values = arrays.as_tensor(values, self._spec)
        return Call([self._table], [TensorWrite(self._table.id, ASSIGN, self._spec, values)])


class _Count(Call):
    def result(self) -> int:
        return sum(result.count for result, _ in self.steps[0].results)


class Scan(Call):
    """Its result is some of a shard's keys, and the scan for the rest, if any."""

    def __init__(self, table: OpenTable, shard: int, first_key: int) -> None:
        super().__init__([table], [Step(table.id, SCAN, first_key=first_key)])
        self.shards = 1 << shard

    def result(self) -> tuple[Array, "Scan | None"]:
        ((result, data),) = self.steps[0].results
        keys = np.frombuffer(data, np.uint64)
        shard = self.shards.bit_length() - 1
        return keys, Scan(self.tables[0], shard, int(keys[-1]) + 1) if result.count else None


class _PullMany(Call):
    asked: list[Any]

    def result(self) -> dict[Any, Array]:
        return {table: step.finish() for table, step in zip(self.asked, self.steps, strict=True)}  # type: ignore[attr-defined]


def pull_many(driver: Driver, pulls: Mapping[Any, Any]) -> Call | None:
    if not (handles := _handles(driver, pulls)):
        return None
    steps: list[Step] = [handle._pull_step(keys, None) for handle, keys in pulls.items()]
    call = _PullMany([handle._table for handle in handles], steps)
    call.asked = handles
    return call


def push_many(driver: Driver, pushes: Mapping[Any, Any]) -> Call | None:
    if not (handles := _handles(driver, pushes)):
        return None
    return pushing(handles, lambda: [handle._push_step(given) for handle, given in pushes.items()])


def table_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `table` or `tensor`, as a definition's options."""
    options = {option: value for option, value in arguments.items() if option != "self"}
    if options["dtype"] is not None:
        with contextlib.suppress(
            TypeError, ValueError, SyntaxError
        ):  # The definition's own check names the choices.
            options["dtype"] = np.dtype(options["dtype"]).name
    if "shape" in options:
        shape = options["shape"]
        shape = shape.tolist() if isinstance(shape, np.ndarray) else shape
        if not isinstance(shape, Integral | Iterable):
            raise InvalidArgumentError(f"shape must be whole numbers, such as (3, 4), not {shape!r}")
        options["shape"] = (shape,) if isinstance(shape, Integral) else tuple(shape)
    return options


def _handles(driver: Driver, given: Mapping[Any, Any]) -> list[Handle]:
    if not isinstance(given, Mapping) or not all(
        isinstance(h, Handle) and h._driver is driver for h in given
    ):
        raise InvalidArgumentError("pass a dict whose keys are this client's tables, as in {users: keys}")
    if len({handle._table for handle in given}) < len(given):
        raise InvalidArgumentError("a table appears twice; join its keys into one array")
    return list(given)


def pushing(handles: list[Handle], make_steps: Callable[[], list[Step]]) -> Call:
    try:
        for handle in handles:
            if handle._table.clock is None and handle._spec.clocked:
                raise refusals.outsider_error(handle.name, handle.consistency)
        return Call([handle._table for handle in handles], make_steps())
    except InvalidArgumentError:
        for handle in handles:
            if handle._table.clock is not None:  # The others must not wait for a batch that is skipped.
                handle._driver.start(tick_call(handle._table))
        raise
