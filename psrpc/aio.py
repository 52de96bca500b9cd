"""The client for asyncio. Its calls mean what the blocking client's do, and work on any event loop."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterator
from operator import attrgetter
from typing import Any, Concatenate, ParamSpec, TypeVar

from numpy.typing import ArrayLike

from psrpc.client import blocking, handles, ragged
from psrpc.client.connection import Connection, Options
from psrpc.client.driver import Driver
from psrpc.client.outcome import Outcome
from psrpc.errors import Error, ResourceExhaustedError
from psrpc.protocol.client.call import Call
from psrpc.protocol.wire.operation import Array
from psrpc.runtime import loop
from psrpc.transport.security import Security

__all__ = ["Client", "RaggedTable", "Table", "Tensor", "connect"]

_MAX_QUEUED_BYTES = 2**30
_MAX_CALLS = 2**18
_T = TypeVar("_T")
_P = ParamSpec("_P")
_Method = Callable[Concatenate[Any, _P], _T]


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


def _awaited(method: _Method[_P, _T]) -> _Method[_P, Coroutine[Any, Any, _T]]:
    """A method of the blocking client, as a coroutine function."""

    @functools.wraps(method)
    async def awaited(*arguments: Any, **options: Any) -> Any:
        return await method(*arguments, **options)  # type: ignore[misc]

    return awaited


def _opening(kind: Callable[..., _T], method: _Method[_P, Any]) -> _Method[_P, Coroutine[Any, Any, _T]]:
    """Like `_awaited`, for a method that opens a table."""

    @functools.wraps(method)
    async def opening(self: Any, /, *arguments: Any, **options: Any) -> _T:
        return kind(self._driver, await method(self, *arguments, **options))

    return opening


class _Async:
    """How this client waits. See `blocking._Blocking`."""

    _driver: Driver
    _run = property(attrgetter("_driver.perform"))
    _on_loop = staticmethod(_on_shared_loop)

    def _open(self, _: object, opening: Coroutine[Any, Any, _T]) -> Coroutine[Any, Any, _T]:
        return _on_shared_loop(opening)

    async def _follow(self, script: Iterator[Call | _T]) -> AsyncIterator[_T]:
        """Make a script's calls, and pass on whatever else it yields."""
        for item in script:
            if isinstance(item, Call):
                await self._driver.perform(item)
            else:
                yield item

    def _start(self, call: Call, copy: bool, priority: int) -> _Awaitable:
        driver = self._driver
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
        future = _Awaitable(driver.start(call))
        future.add_done_callback(lambda _: driver.abandon(call) if future.cancelled() else None)
        return future

    _start_pull = _start_push = _start


class Table(_Async, handles.TableHandle[asyncio.Future[Array], asyncio.Future[None]]):
    """See `psrpc.Table`. An `_async` call is sent at once, in order, and returns an asyncio future."""

    pull = _awaited(blocking.Table.pull)
    push_pull = _awaited(blocking.Table.push_pull)
    assign = _awaited(blocking.Table.assign)
    delete = _awaited(blocking.Table.delete)
    set_lr = _awaited(blocking.Table.set_lr)
    size = _awaited(blocking.Table.size)

    async def push(self, keys: ArrayLike, values: ArrayLike) -> None:
        joined = self._driver.coalesce(call := self._push((keys, values)))
        await (_Awaitable(joined) if joined else self._driver.perform(call))

    async def items(self) -> AsyncIterator[tuple[Array, Array]]:
        async for block in self._follow(self._items()):
            yield block


class Tensor(_Async, handles.TensorHandle[asyncio.Future[Array], asyncio.Future[None]]):
    """See `psrpc.Tensor`."""

    pull = _awaited(blocking.Tensor.pull)
    push = _awaited(blocking.Tensor.push)
    push_pull = _awaited(blocking.Tensor.push_pull)
    assign = _awaited(blocking.Tensor.assign)
    set_lr = _awaited(blocking.Tensor.set_lr)


class RaggedTable(_Async, ragged.RaggedHandle):
    """See `psrpc.RaggedTable`."""

    push = _awaited(blocking.RaggedTable.push)
    assign = _awaited(blocking.RaggedTable.assign)
    delete = _awaited(blocking.RaggedTable.delete)
    set_lr = _awaited(blocking.RaggedTable.set_lr)
    size = _awaited(blocking.RaggedTable.size)

    async def pull(self, keys: ArrayLike, lengths: ArrayLike | None = None) -> tuple[Array, Array]:
        (pulled,) = [each async for each in self._follow(self._pull(keys, lengths))]
        return pulled


class Client(_Async, handles.ClientHandle[asyncio.Future[dict[Any, Array]], asyncio.Future[None]]):
    """See `psrpc.Client`."""

    table = _opening(Table, blocking.Client.table)
    tensor = _opening(Tensor, blocking.Client.tensor)
    ragged_table = _opening(RaggedTable, blocking.Client.ragged_table)
    open_table = _opening(handles.by_kind(Table, Tensor, RaggedTable), blocking.Client.open_table)
    pull_many = _awaited(blocking.Client.pull_many)
    push_many = _awaited(blocking.Client.push_many)
    flush = _awaited(blocking.Client.flush)
    barrier = _awaited(blocking.Client.barrier)
    checkpoint = _awaited(blocking.Client.checkpoint)
    restore = _awaited(blocking.Client.restore)
    drop_table = _awaited(blocking.Client.drop_table)

    async def close(self) -> None:
        await asyncio.shield(_on_shared_loop(self._connection.close()))

    async def __aenter__(self) -> "Client":
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            await self.close()
        else:
            await asyncio.shield(_on_shared_loop(self._connection.close_after(error)))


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
    read_only: bool = False,
) -> _Connecting:
    """See `psrpc.connect`. Await it, or use it with `async with`."""

    async def open_client() -> Client:
        options = Options(address, rank, workers, group, transport, timeout_s, read_only)
        connection = Connection(options, Security.from_environment(token))
        await _on_shared_loop(connection.open())
        return Client(connection)

    return _Connecting(open_client())
