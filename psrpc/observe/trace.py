"""One timeline across processes, in Chrome's trace format.

While tracing is on, each process appends its events to a file of its own in a shared folder. Nothing is buffered,
so a process that is killed loses none. Times are those of `time.monotonic`.
"""

import contextlib
import itertools
import json
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from psrpc.errors import InvalidArgumentError

FOLDER_VARIABLE = "PSRPC_TRACE_DIR"
MAX_SPANS = 100_000
"""For each process. Later ones are dropped, and the trace says from when."""
MAX_PID = 2**22
_TRACKS = 8
_NO_SPAN = contextlib.nullcontext()
_encode = json.JSONEncoder(separators=(",", ":"), default=str).encode


class _Recorder:
    def __init__(self, write: Callable[[str], None], pid: int) -> None:
        self._write = write
        self._pid = pid
        self._to_wall_s = time.time() - time.monotonic()
        self._numbers = itertools.count(1)
        self._threads: set[int] = set()
        self._tracks = [0] * _TRACKS

    def add(self, name: str, start_s: float, end_s: float, overlaps: bool, args: dict[str, Any]) -> None:
        if (number := next(self._numbers)) > MAX_SPANS + 1:
            return
        thread, start, end = threading.get_native_id(), self._micros(start_s), self._micros(end_s)
        span = {"name": name, "cat": "psrpc", "pid": self._pid, "tid": thread, "ts": start, "args": args}
        events = []
        if thread not in self._threads:
            self._threads.add(thread)
            events += [self.naming("process", _name), self.naming("thread", threading.current_thread().name)]
        if number > MAX_SPANS:
            events.append(span | {"name": "full", "ph": "i", "s": "p", "args": {"spans": MAX_SPANS}})
        elif overlaps and (track := self._free_track(start, end)) is not None:
            span["tid"] = thread = self._pid + (track + 1) * MAX_PID  # No real thread has this id.
            if thread not in self._threads:
                self._threads.add(thread)
                events.append(self.naming("thread", f"in flight {track + 1}") | {"tid": thread})
            events.append(span | {"ph": "X", "dur": end - start})
        elif overlaps:
            span["id2"] = {"local": hex(number)}
            events += [span | {"ph": "b"}, span | {"ph": "e", "ts": end, "args": {}}]
        else:
            events.append(span | {"ph": "X", "dur": end - start})
        self.write(events)

    def naming(self, what: str, name: str) -> dict[str, Any]:
        place = {"pid": self._pid, "tid": threading.get_native_id(), "ts": 0}
        return {"name": f"{what}_name", "ph": "M", **place, "args": {"name": name}}

    def write(self, events: list[dict[str, Any]]) -> None:
        self._write(_encode(events) + "\n")

    def _free_track(self, start: int, end: int) -> int | None:
        """Spans on one track must nest, so each that is in flight needs its own."""
        for track, busy_until in enumerate(self._tracks):
            if busy_until <= start:
                self._tracks[track] = end
                return track
        return None

    def _micros(self, time_s: float) -> int:
        return round((time_s + self._to_wall_s) * 1e6)


class _Span:
    __slots__ = ("_args", "_name", "_start_s")

    def __init__(self, name: str, args: dict[str, Any]) -> None:
        self._name, self._args = name, args

    def __enter__(self) -> None:
        self._start_s = time.monotonic()

    def __exit__(self, *_: object) -> None:
        add(self._name, self._start_s, time.monotonic(), **self._args)


is_on = False
"""Test this first where even a function call would cost too much."""
_recorder: _Recorder | None = None
_name = os.path.basename(sys.argv[0]) if sys.argv else "python"


def span(name: str, /, **args: Any) -> contextlib.AbstractContextManager[None]:
    """Time a block on this thread. Where it awaits, use `add` with `overlaps`."""
    return _Span(name, args) if is_on else _NO_SPAN


def add(name: str, start_s: float, end_s: float, /, *, overlaps: bool = False, **args: Any) -> None:
    """Record a span that has ended. Say `overlaps` unless it nests with this thread's other spans."""
    if recorder := _recorder:
        recorder.add(name, start_s, end_s, overlaps, args)


def name_process(name: str) -> None:
    global _name
    _name = name
    if recorder := _recorder:
        recorder.write([recorder.naming("process", name)])


def record_with(write: Callable[[str], None] | None, pid: int = 0) -> None:
    """Pass this process's events to `write`, as lines that each hold a JSON array. None turns tracing off."""
    global _recorder, is_on
    _recorder, is_on = _Recorder(write, pid) if write else None, write is not None


def include(lines: bytes) -> None:
    """Add another machine's lines to the trace that this process is collecting."""
    if lines and (folder := os.environ.get(FOLDER_VARIABLE)):
        _append(f"{folder}/cluster", lines)


@contextlib.contextmanager
def collect(path: str | os.PathLike[str] | None) -> Iterator[None]:
    """Trace this process and those that it starts, and write `path` on leaving, even after an error."""
    if path is None:
        yield
        return
    with contextlib.ExitStack() as stack:
        try:  # Now, and not after a long job.
            output = stack.enter_context(open(path, "w", encoding="utf-8"))
        except OSError as error:
            raise _unwritable(path, error) from None
        folder = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="psrpc-trace-", ignore_cleanup_errors=True)
        )
        outer = os.environ.get(FOLDER_VARIABLE)
        _record_into(folder)
        try:
            yield
        finally:
            _record_into(outer)
            try:
                with output:
                    _merge(Path(folder), output)
            except OSError as error:
                raise _unwritable(path, error) from None


def _unwritable(path: str | os.PathLike[str], error: OSError) -> InvalidArgumentError:
    return InvalidArgumentError(f"cannot write the trace to {path}: {error.strerror}; name another file")


def _merge(folder: Path, output: TextIO) -> None:
    output.write('{"displayTimeUnit":"ms","traceEvents":[')
    separator = "\n"
    for part in sorted(folder.iterdir()):
        with part.open(encoding="utf-8", errors="replace") as lines:
            for line in lines:
                # A full disk may have cut a line short, and the next may have been written onto its stump.
                if line.endswith("]\n") and line.rfind('[{"name"') == 0:
                    output.write(separator + line[1:-2])
                    separator = ",\n"
    output.write("\n]}\n")


def _append(path: str, lines: bytes) -> None:
    # A full disk, or a collector that has finished, must not fail the work that is being traced.
    with contextlib.suppress(OSError), open(path, "ab", buffering=0) as file:
        file.write(lines)


def _record_into(folder: str | None) -> None:
    if folder:
        path = f"{folder}/{os.getpid()}"
        record_with(lambda line: _append(path, line.encode()), os.getpid())
        os.environ[FOLDER_VARIABLE] = folder
    else:
        record_with(None)
        os.environ.pop(FOLDER_VARIABLE, None)


_record_into(os.environ.get(FOLDER_VARIABLE))
os.register_at_fork(after_in_child=lambda: _record_into(os.environ.get(FOLDER_VARIABLE)))
