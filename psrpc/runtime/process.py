"""The life of a service's process: its signals, its memory and its metrics port."""

import asyncio
import concurrent.futures
import contextlib
import ctypes
import gc
import os
import platform
import resource
import signal
from collections.abc import Callable, Coroutine
from typing import Any

from psrpc.observe import metrics
from psrpc.runtime import handlers, loop, tracing

_POLL_S = 0.25
_SCRAPE_S = 8.0
_MOST_FILES = 2**20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def run_service(
    main: Callable[[asyncio.Event], Coroutine[Any, Any, None]], metrics_at: tuple[str, int] | None = None
) -> None:
    """Run `main(stop)` on the shared loop. SIGTERM or Ctrl-C sets `stop`; a second Ctrl-C exits at once."""
    stop = asyncio.Event()

    def on_signal(number: int, _: object) -> None:
        if stop.is_set() and number == signal.SIGINT:
            os._exit(128 + number)
        loop.call(stop.set)

    _keep_freed_memory()
    _allow_many_connections()
    handlers.add(tracing.COMMAND, tracing.Recording())
    with contextlib.ExitStack() as stack:
        if metrics_at:
            from psrpc.observe.exporter import exporting

            stack.enter_context(exporting(*metrics_at, _scrape))
        gc.freeze()  # A full collection of all that was imported would pause every client.
        gc.set_threshold(2000)  # Raised for the imports. From now on, garbage may hold large arrays.
        loop.shared()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, on_signal)
        running = loop.start(main(stop))
        while not running.done():  # With a timeout, since a signal may land on another thread.
            concurrent.futures.wait([running], _POLL_S)
        running.result()


def _scrape() -> list[metrics.Metric]:
    """Read on the loop, where nothing is half changed. If the loop is stuck, the scrape fails."""

    async def read() -> list[metrics.Metric]:
        return metrics.read()

    return loop.start(read()).result(_SCRAPE_S)


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 open files is too few for a thousand workers."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = _MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_FILES)
    if 0 <= soft < most:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))


def _keep_freed_memory() -> None:
    """Touching fresh pages costs more than all else that a large message needs."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**24)
        mallopt(_M_TRIM_THRESHOLD, 2**25)
