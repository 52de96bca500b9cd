"""The client for ordinary code. Every object here is thread-safe."""
# mypy: disable-error-code="no-any-return"

import concurrent.futures
import os
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from psrpc.client import arrays, handles, ragged
from psrpc.client.connection import Connection, Options
from psrpc.client.driver import MAX_QUEUED_BYTES, Driver
from psrpc.client.outcome import Outcome
from psrpc.init import Initializer
from psrpc.inputs import as_keys
from psrpc.optim import Optimizer
from psrpc.protocol.client.call import Call
from psrpc.protocol.client.steps import Write
from psrpc.protocol.wire.operation import ASSIGN, DELETE, PUSH, READS, Array
from psrpc.runtime import loop
from psrpc.transport.security import Security

_T = TypeVar("_T")


class _Blocking:
    """How this client waits.

    The asyncio client borrows the methods of the classes below. There `_run`, `_on_loop` and `_open` return what
    it awaits, so a method must return their result untouched.
    """

    _driver: Driver
    _run = property(attrgetter("_driver.run"))
    _on_loop = staticmethod(loop.run)

    def _open(self, kind: Callable[[Driver, Any], _T], opening: Coroutine[Any, Any, Any]) -> _T:
        return kind(self._driver, loop.run(opening))

    def _follow(self, script: Iterator[Call | _T]) -> Iterator[_T]:
        """Make a script's calls, and pass on whatever else it yields."""
        for item in script:
            if isinstance(item, Call):
                self._driver.run(item)
            else:
                yield item

    def _start(self, call: Call, copy: bool, priority: int) -> Outcome:
        if priority:
            call.set_priority(priority)
        if self._driver.is_crowded(bool(priority)) and not loop.is_current():
            self._driver.wait_for_room(bool(priority))
        if joined := self._driver.coalesce(call):
            return joined
        if not copy:
            return self._driver.start(call)
        if call.nbytes <= 2 * MAX_QUEUED_BYTES or call.steps[-1].kind in READS or loop.is_current():
            call.detach()
            return self._driver.start(call)
        outcome = self._driver.start(call)  # Too large to copy, so the caller waits instead.
        try:
            concurrent.futures.wait([outcome])
        except BaseException:
            self._driver.abandon(call)
            raise
        return outcome

    _start_pull = _start_push = _start


class Table(_Blocking, handles.TableHandle[Future[Array], Future[None]]):
    """Rows of `dim` numbers by 64-bit key.

    An `_async` call returns at once, unless much is queued. With `copy=False` its arrays must stay as they are
    until its future is done. With a higher `priority` it passes calls that are queued for other tables.
    """

    def pull(self, keys: ArrayLike, out: Any = None) -> Array:
        """The rows, [len(keys), dim], in the order asked. An unknown key gives its initial value."""
        return self._run(self._pull(keys, out))

    def push(self, keys: ArrayLike, values: ArrayLike) -> None:
        """Sum the values of repeated keys, and step the optimizer once. Returns when that is applied."""
        return self._run(self._push((keys, values)))

    def push_pull(self, keys: ArrayLike, values: ArrayLike, out: Any = None) -> Array:
        """Push, then pull the same keys, in one round trip."""
        return self._run(self._push_pull((keys, values), keys, out))

    def assign(self, keys: ArrayLike, values: ArrayLike) -> None:
        """Overwrite rows, and keep their optimizer state. Of a repeated key, the last value stays."""
        keys = as_keys(keys)
        rows = arrays.assignable(arrays.as_rows(values, len(keys), self._spec), self._spec)
        return self._run(Call([self._table], [Write(self._table.id, ASSIGN, keys, rows, self._dtype)]))

    def delete(self, keys: ArrayLike) -> None:
        """Remove rows and their optimizer state."""
        keys = as_keys(keys)
        return self._run(Call([self._table], [Write(self._table.id, DELETE, keys, None, self._dtype)]))

    def set_lr(self, lr: float) -> None:
        return self._run(handles.set_lr(self._driver, [self._table], lr))

    def size(self) -> int:
        """The number of rows stored."""
        return self._run(handles.size(self._table))

    def items(self) -> Iterator[tuple[Array, Array]]:
        """Every stored row, as blocks of (keys, rows) in no set order. It is not a snapshot."""
        yield from self._follow(self._items())


class Tensor(_Blocking, handles.TensorHandle[Future[Array], Future[None]]):
    """A dense array. Its calls are those of a `Table`, on all of it."""

    def pull(self, out: Any = None) -> Array:
        return self._run(self._pull(None, out))

    def push(self, values: ArrayLike) -> None:
        return self._run(self._push(values))

    def push_pull(self, values: ArrayLike, out: Any = None) -> Array:
        return self._run(self._push_pull(values, None, out))

    def assign(self, values: ArrayLike) -> None:
        return self._run(self._assign(values))

    def set_lr(self, lr: float) -> None:
        return self._run(handles.set_lr(self._driver, [self._table], lr))


class RaggedTable(_Blocking, ragged.RaggedHandle):
    """Values whose length differs by key. They travel end to end in one flat array, beside their lengths."""

    def pull(self, keys: ArrayLike, lengths: ArrayLike | None = None) -> tuple[Array, Array]:
        """The values and their lengths: by default those last written, and 0 for an unknown key."""
        return next(self._follow(self._pull(keys, lengths)))

    def push(self, keys: ArrayLike, values: ArrayLike, lengths: ArrayLike) -> None:
        """Update the first `lengths[i]` numbers of `keys[i]`, and make that its length."""
        write = partial(self._write, PUSH, keys, values, lengths)
        return self._run(handles.pushing(self._driver, self._tables, write))

    def assign(self, keys: ArrayLike, values: ArrayLike, lengths: ArrayLike) -> None:
        return self._run(self._write(ASSIGN, keys, values, lengths))

    def delete(self, keys: ArrayLike) -> None:
        return self._run(self._delete(keys))

    def set_lr(self, lr: float) -> None:
        return self._run(handles.set_lr(self._driver, self._segments, lr))

    def size(self) -> int:
        return self._run(handles.size(self._lengths))


class Client(_Blocking, handles.ClientHandle[Future[dict[Any, Array]], Future[None]]):
    """One session with a cluster. Get it from `connect`."""

    def table(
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
        storage: str | None = None,
    ) -> Table:
        """Create or open a table. An omitted option matches an existing table.

        A new table defaults to dim 1, float32, pushes that are added, zeros, and "async". With
        `storage="float16"` or `"bfloat16"`, servers keep its values in half the memory.
        """
        options = handles.table_options(locals())
        return self._open(Table, self._connection.open_table(options))

    def tensor(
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
        storage: str | None = None,
    ) -> Tensor:
        """Create or open a dense array, with the options of `table`."""
        options = handles.table_options(locals())
        return self._open(Tensor, self._connection.open_table(options))

    def ragged_table(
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
        storage: str | None = None,
    ) -> RaggedTable:
        """Create or open a table whose keys have up to `max_length` numbers each."""
        definitions = ragged.definitions(handles.table_options(locals()))
        return self._open(RaggedTable, self._connection.open_tables(definitions))

    def open_table(self, name: str) -> Any:
        """An existing `Table`, `Tensor` or `RaggedTable`, whatever its options. It never creates one."""
        return self._open(handles.by_kind(Table, Tensor, RaggedTable), self._connection.find_table(name))

    def pull_many(self, pulls: Mapping[Any, Any]) -> dict[Any, Array]:
        """`{table: keys, tensor: None}` gives `{table: rows, tensor: values}`, in one round trip."""
        return self._run(self._pull_many(pulls))

    def push_many(self, pushes: Mapping[Any, Any]) -> None:
        """Push `{table: (keys, values), tensor: values}` in one round trip."""
        return self._run(self._push_many(pushes))

    def flush(self) -> None:
        """Wait for earlier pushes, and raise if one has failed unseen."""
        return self._on_loop(self._driver.flush())

    def barrier(self) -> None:
        """Flush, then wait for every worker of the group. Later pulls see all their earlier pushes."""
        return self._on_loop(self._connection.barrier())

    def checkpoint(
        self,
        name: str,
        *,
        incremental: bool = False,
        tables: Iterable[str] | None = None,
        files: Mapping[str, bytes] | None = None,
    ) -> str:
        """Flush, then save under the scheduler's --checkpoint-dir. Returns the path.

        Args:
            incremental: Write only what has changed since each table's last save or restore.
            tables: Only the tables with these names. Such a checkpoint is never "latest".
            files: Your own, by name, committed with the tables. `restore` returns them.
        """
        return self._on_loop(self._connection.checkpoint(name, incremental, tables, files))

    def restore(
        self, name: str | os.PathLike[str], *, tables: Iterable[str] | None = None
    ) -> dict[str, bytes]:
        """Flush, then put back a checkpoint, given by name, by path or as "latest". Returns its `files`.

        With `tables`, or if it holds only chosen tables, other tables and every session go on. Otherwise it
        replaces every table and ends every session; this client and read-only ones go on in new sessions.
        """
        return self._on_loop(self._connection.restore(name, tables))  # type: ignore[arg-type]

    def drop_table(self, name: str) -> None:
        """Remove a table or tensor and its rows, if it exists."""
        return self._on_loop(self._connection.drop_table(name))

    def close(self) -> None:
        """Flush, then end the session. Safe to repeat."""
        if not loop.is_forked:  # The session is the parent's.
            loop.run(self._connection.close())

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            self.close()
        elif not loop.is_forked:
            loop.run(self._connection.close_after(error))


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
) -> Client:
    """Open a session with the scheduler at HOST:PORT, by default PSRPC_SCHEDULER.

    Args:
        rank: With `workers`, the place to take in `group`. Both default to what a launcher has set.
        workers: The group's size. 0 joins no group, even under a launcher.
        transport: "auto", "grpc", "tcp", "rdma" or "shm". A lane asked for by name is used or fails.
            "auto" stands for PSRPC_TRANSPORT, if that is set.
        timeout_s: How long any call may go without progress.
        token: By default PSRPC_TOKEN, or the content of PSRPC_TOKEN_FILE; else the same for PSRPC_READ_TOKEN.
        read_only: Create and change nothing, take no rank, and go on through restores and restarts.
            The read token implies it, and so does a follower.
    """
    options = Options(address, rank, workers, group, transport, timeout_s, read_only)
    connection = Connection(options, Security.from_environment(token))
    loop.run(connection.open())
    return Client(connection)
