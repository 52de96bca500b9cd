"""The client for asyncio. Its calls mean what the blocking client's do, and work on any event loop."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Generator, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from psrpc.client import handles, ragged
from psrpc.client.connection import FAREWELL_S, Connection, Options
from psrpc.client.driver import Driver
from psrpc.client.outcome import Outcome, finished
from psrpc.errors import Error, ResourceExhaustedError
from psrpc.init import Initializer
from psrpc.optim import Optimizer
from psrpc.protocol.client.call import Call
from psrpc.protocol.wire.operation import Array
from psrpc.runtime import loop
from psrpc.transport.security import Security

__all__ = ["Client", "RaggedTable", "Table", "Tensor", "connect"]

_MAX_QUEUED_BYTES = 2**30
_MAX_CALLS = 2**18
_T = TypeVar("_T")


async def _on_shared_loop(coroutine: Coroutine[Any, Any, _T]) -> _T:
    return await asyncio.wrap_future(loop.start(coroutine))


class _Awaitable(asyncio.Future[Any]):
    """A failure counts as seen only when the user takes it from here."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__()
        self._outcome = outcome
        outcome.add_done_callback(self._hand_over)

    def __await__(self) -> Generator[Any, None, Any]:
        try:
            return (yield from super().__await__())
        except Error:
            self._outcome.is_seen = True
            raise

    def result(self) -> Any:
        self._outcome.is_seen |= self.done() and not self.cancelled()
        return super().result()

    def exception(self) -> BaseException | None:
        error = super().exception()
        self._outcome.is_seen = True
        return error

    def _hand_over(self, _: object) -> None:
        if not self.get_loop().is_closed():
            self.get_loop().call_soon_threadsafe(self._settle)

    def _settle(self) -> None:
        if self.done():
            return
        if error := self._outcome.peek():
            self.set_exception(error)
            super().exception()  # `flush` reports it, so asyncio need not.
        else:
            self.set_result(self._outcome.result())


def _start(
    driver: Driver, call: Call | None, copy: bool, priority: int, nothing: Any = None
) -> "asyncio.Future[Any]":
    if call is None:
        return _Awaitable(finished(nothing))
    if driver.session.queued_bytes > _MAX_QUEUED_BYTES or len(driver.session.calls) > _MAX_CALLS:
        raise ResourceExhaustedError(  # An `_async` call cannot wait for room.
            f"over 1 GiB or {_MAX_CALLS} calls are waiting to be sent; await earlier calls, or flush()"
        )
    if priority:
        call.set_priority(priority)
    if joined := driver.coalesce(call):
        return _Awaitable(joined)
    if copy:
        call.detach()
    outcome = driver.start(call)
    future = _Awaitable(outcome)
    future.add_done_callback(lambda _: driver.abandon(call, outcome) if future.cancelled() else None)
    return future


async def _follow(driver: Driver, script: Iterator[Call | _T]) -> AsyncIterator[_T]:
    """Make a script's calls, and pass on whatever else it yields."""
    for item in script:
        if isinstance(item, Call):
            await driver.perform(item)
        else:
            yield item


class Table(handles.TableHandle[asyncio.Future[Array], asyncio.Future[None]]):
    """See `psrpc.Table`. An `_async` call is sent at once, in order, and returns an asyncio future."""

    _start_pull = _start_push = staticmethod(_start)

    async def pull(self, keys: ArrayLike, out: Array | None = None) -> Array:
        rows: Array = await self._driver.perform(self._pull(keys, out))
        return rows

    async def push(self, keys: ArrayLike, values: ArrayLike) -> None:
        joined = self._driver.coalesce(call := self._push((keys, values)))
        await (_Awaitable(joined) if joined else self._driver.perform(call))

    async def push_pull(self, keys: ArrayLike, values: ArrayLike, out: Array | None = None) -> Array:
        rows: Array = await self._driver.perform(self._push_pull((keys, values), keys, out))
        return rows

    async def assign(self, keys: ArrayLike, values: ArrayLike) -> None:
        await self._driver.perform(self._assign(keys, values))

    async def delete(self, keys: ArrayLike) -> None:
        await self._driver.perform(self._delete(keys))

    async def set_lr(self, lr: float) -> None:
        await self._driver.perform(self._set_lr(lr))

    async def size(self) -> int:
        return int(await self._driver.perform(self._size()))

    async def items(self) -> AsyncIterator[tuple[Array, Array]]:
        async for block in _follow(self._driver, self._items()):
            yield block


class Tensor(handles.TensorHandle[asyncio.Future[Array], asyncio.Future[None]]):
    """See `psrpc.Tensor`."""

    _start_pull = _start_push = staticmethod(_start)

    async def pull(self, out: Array | None = None) -> Array:
        values: Array = await self._driver.perform(self._pull(None, out))
        return values

    async def push(self, values: ArrayLike) -> None:
        await self._driver.perform(self._push(values))

    async def push_pull(self, values: ArrayLike, out: Array | None = None) -> Array:
        pulled: Array = await self._driver.perform(self._push_pull(values, None, out))
        return pulled

    async def assign(self, values: ArrayLike) -> None:
        await self._driver.perform(self._assign(values))

    async def set_lr(self, lr: float) -> None:
        await self._driver.perform(self._set_lr(lr))


class RaggedTable(ragged.RaggedHandle):
    """See `psrpc.RaggedTable`."""

    async def pull(self, keys: ArrayLike, lengths: ArrayLike | None = None) -> tuple[Array, Array]:
        (pulled,) = [each async for each in _follow(self._driver, self._pull(keys, lengths))]
        return pulled

    async def push(self, keys: ArrayLike, values: ArrayLike, lengths: ArrayLike) -> None:
        await self._driver.perform(self._push(keys, values, lengths))

    async def assign(self, keys: ArrayLike, values: ArrayLike, lengths: ArrayLike) -> None:
        await self._driver.perform(self._assign(keys, values, lengths))

    async def delete(self, keys: ArrayLike) -> None:
        await self._driver.perform(self._delete(keys))

    async def set_lr(self, lr: float) -> None:
        await self._driver.perform(self._set_lr(lr))

    async def size(self) -> int:
        return int(await self._driver.perform(self._size()))


class Client(handles.ClientHandle[asyncio.Future[dict[Any, Array]], asyncio.Future[None]]):
    """See `psrpc.Client`."""

    _start_pull = _start_push = staticmethod(_start)

    async def table(
        self,
        name: str,
        dim: int | None = None,
        *,
        dtype: Any = None,
        optimizer: Optimizer | None = None,
        init: Initializer | None = None,
        consistency: str | None = None,
        max_staleness: int | None = None,
        reduce: str | None = None,
        codec: str | None = None,
        admit_after: int | None = None,
        expire_after_s: float | None = None,
        max_rows: int | None = None,
    ) -> Table:
        options = handles.table_options(locals())
        return Table(self._driver, await _on_shared_loop(self._connection.open_table(options)))

    async def tensor(
        self,
        name: str,
        shape: int | Sequence[int],
        *,
        dtype: Any = None,
        optimizer: Optimizer | None = None,
        init: Initializer | None = None,
        consistency: str | None = None,
        max_staleness: int | None = None,
        reduce: str | None = None,
        codec: str | None = None,
    ) -> Tensor:
        options = handles.table_options(locals())
        return Tensor(self._driver, await _on_shared_loop(self._connection.open_table(options)))

    async def ragged_table(
        self,
        name: str,
        max_length: int,
        *,
        dtype: Any = None,
        optimizer: Optimizer | None = None,
        init: Initializer | None = None,
        consistency: str | None = None,
        max_staleness: int | None = None,
        reduce: str | None = None,
    ) -> RaggedTable:
        definitions = ragged.definitions(handles.table_options(locals()))
        return RaggedTable(self._driver, await _on_shared_loop(self._connection.open_tables(definitions)))

    async def pull_many(self, pulls: Mapping[Any, Any]) -> dict[Any, Array]:
        call = self._pull_many(pulls)
        return await self._driver.perform(call) if call else {}

    async def push_many(self, pushes: Mapping[Any, Any]) -> None:
        if call := self._push_many(pushes):
            await self._driver.perform(call)

    async def flush(self) -> None:
        await _on_shared_loop(self._driver.flush())

    async def barrier(self) -> None:
        await _on_shared_loop(self._connection.barrier())

    async def checkpoint(self, name: str) -> str:
        return await _on_shared_loop(self._connection.checkpoint(name))

    async def drop_table(self, name: str) -> None:
        await _on_shared_loop(self._connection.drop_table(name))

    async def close(self) -> None:
        await asyncio.shield(_on_shared_loop(self._connection.close()))

    async def __aenter__(self) -> "Client":
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            await self.close()
        else:
            await asyncio.shield(_on_shared_loop(self._connection.close_quietly(FAREWELL_S)))


class _Connecting(Coroutine[Any, Any, Client]):
    """A coroutine that also works with `async with`."""

    def __init__(self, opening: Coroutine[Any, Any, Client]) -> None:
        self._opening = opening

    def __await__(self) -> Generator[Any, None, Client]:
        return self._opening.__await__()

    def send(self, value: Any) -> Any:
        return self._opening.send(value)

    def throw(self, *error: Any) -> Any:
        return self._opening.throw(*error)

    def close(self) -> None:
        self._opening.close()

    async def __aenter__(self) -> Client:
        self._client = await self._opening
        return self._client

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await self._client.__aexit__(kind, error, trace)


def connect(
    address: str | None = None,
    *,
    rank: int | None = None,
    workers: int | None = None,
    group: str = "default",
    transport: str = "auto",
    timeout_s: float = 60,
    token: str | None = None,
) -> _Connecting:
    """See `psrpc.connect`. Await it, or use it with `async with`."""

    async def open_client() -> Client:
        options = Options(address, rank, workers, group, transport, timeout_s)
        connection = Connection(options, Security.from_environment(token))
        await _on_shared_loop(connection.open())
        return Client(connection)

    return _Connecting(open_client())
