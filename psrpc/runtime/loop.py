"""The process's one event loop. grpc.aio misbehaves with several, so every client and service shares it."""

import asyncio
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import uvloop

from psrpc.errors import Error

T = TypeVar("T")

_starting = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None
_thread_id = 0
is_forked = False
"""This process was forked from one that had started the loop, and has neither its thread nor a usable gRPC."""


class _Loop(uvloop.Loop):
    async def getaddrinfo(self, *arguments: Any, **options: Any) -> Any:
        """Not in libuv's threads, which a forked child would crash in joining at its exit."""
        return await asyncio.to_thread(socket.getaddrinfo, *arguments, **options)


def shared() -> asyncio.AbstractEventLoop:
    global _loop, _thread_id
    check_not_forked()
    with _starting:
        if _loop is None:
            _loop = _Loop()
            thread = threading.Thread(target=_loop.run_forever, name="psrpc-loop", daemon=True)
            thread.start()
            _thread_id = thread.ident or 0
    return _loop


def is_current() -> bool:
    return threading.get_ident() == _thread_id


def start(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    try:
        return asyncio.run_coroutine_threadsafe(coroutine, shared())
    except Error:
        coroutine.close()
        raise


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on the loop, from another thread."""
    if is_current() and not is_forked:
        coroutine.close()
        raise blocked_error()
    future = start(coroutine)
    try:
        return future.result()
    finally:
        future.cancel()


def call(callback: Callable[..., object], *arguments: object) -> None:
    """Call on the loop: now, if this is its thread."""
    if is_current():
        callback(*arguments)
    elif _loop:
        _loop.call_soon_threadsafe(callback, *arguments)


def call_soon(callback: Callable[[], object]) -> None:
    """Call on the loop's next turn."""
    if _loop:
        _loop.call_soon_threadsafe(callback)


async def cancel(*tasks: "asyncio.Future[Any]") -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def race(*coroutines: Coroutine[Any, Any, Any]) -> None:
    """Run until the first returns or raises, then cancel the rest."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel(*tasks)
    for task in done:
        task.result()


def blocked_error() -> Error:
    return Error("a callback cannot wait for psrpc, whose thread it runs on; use the _async calls in it")


def check_not_forked() -> None:
    if is_forked:
        raise Error(
            "psrpc cannot be used in a process forked from one that has connected, since gRPC does not "
            'survive a fork; use multiprocessing.get_context("spawn"), or connect only after forking'
        )


class Alarm:
    """Calls `ring` on the loop by the earliest time asked for. Asking for a later one costs nothing."""

    def __init__(self, ring: Callable[[], None]) -> None:
        self._ring = ring
        self.due_s = math.inf
        self._timer: asyncio.TimerHandle | None = None

    def set(self, due_s: float) -> None:
        if due_s < self.due_s:
            self.due_s = due_s
            call(self._arm)

    def _arm(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self.due_s < math.inf:  # The loop's timers count whole milliseconds.
            self._timer = shared().call_later(max(self.due_s - time.monotonic(), 0.001), self._fire)

    def _fire(self) -> None:
        self.due_s, self._timer = math.inf, None
        self._ring()


class Changes:
    """Lets tasks wait for a condition that is checked again at each `notify`."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._event.wait()


def _after_fork() -> None:
    global is_forked
    is_forked = _loop is not None


os.register_at_fork(after_in_child=_after_fork)
