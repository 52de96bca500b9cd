"""Moving a list of entries between memory and files, with many requests at the disk at once.

It uses Linux's native asynchronous I/O, which containers allow where they forbid io_uring. Without that, it uses pread
and pwrite. Neighbours in a file share one request, called an extent. A write reads its extents first, since other
entries lie between its own.
"""

import ctypes
import errno
import mmap
import os
import platform
import sys
import weakref
from typing import Any

import numpy as np

from psrpc.kernels.jit import INT, Array, called, helper, kernel
from psrpc.kernels.memory import LIBC, call, copy, libc_addresses, on_stack, pointer
from psrpc.kernels.span import IN, OUT, Span
from psrpc.store.disk import entries
from psrpc.store.disk.entries import COPY, WHERE

PAGE = 4096
_DEPTH, _EXTENTS = 256, 1024
_READ_GAP, _WRITE_GAP = PAGE, 8 * PAGE  # One request more takes about as long as these bytes.
_SYSCALLS = {"x86_64": (206, 207, 209, 208), "aarch64": (0, 1, 2, 4)}  # Set up, destroy, submit, get events.

# A channel's state, as int64. The last three are addresses of functions.
_CONTEXT, _SUBMIT, _GET_EVENTS, _ERRNO, _SYSCALL, _PREAD, _PWRITE = range(7)
# An extent is Linux's `struct iocb`, as int64. Its first word is ours.
_IS_DONE, _, _KIND_AND_FILE, _ADDRESS, _SIZE, _OFFSET = range(6)
_EXTENT_BYTES = 64
_PLAN_BYTES, _QUEUE_BYTES, _EVENTS_BYTES = _EXTENT_BYTES * _EXTENTS, 8 * _EXTENTS, 32 * _DEPTH


class Channel:
    """A buffer and a queue at the disk. For one thread at a time."""

    def __init__(self, buffer_bytes: int, may_queue: bool = True) -> None:
        self._buffer = mmap.mmap(-1, buffer_bytes, flags=mmap.MAP_PRIVATE)
        self._state = state = np.zeros(_PWRITE + 1, np.int64)
        state[_SYSCALL:] = libc_addresses("syscall", "pread", "pwrite")
        if may_queue and sys.platform == "linux" and (numbers := _SYSCALLS.get(platform.machine())):
            set_up, destroy, state[_SUBMIT], state[_GET_EVENTS] = numbers
            if not LIBC.syscall(set_up, ctypes.c_long(_DEPTH), ctypes.c_void_p(state.ctypes.data)):
                weakref.finalize(self, LIBC.syscall, destroy, ctypes.c_long(state[_CONTEXT])).atexit = False

    @property
    def is_queued(self) -> bool:
        return bool(self._state[_CONTEXT])

    def transfer(self, listed: Array, is_write: bool, alignment: int) -> OSError | None:
        """`listed` is in order. After an error a write stops, and a read goes on with zeros for what it lacks."""
        if len(self._buffer) < (largest := entries.largest.run(listed)) + 2 * PAGE:
            self._buffer = mmap.mmap(-1, largest + 2 * PAGE, flags=mmap.MAP_PRIVATE)
        locate = LIBC["__error" if sys.platform == "darwin" else "__errno_location"]
        locate.restype = ctypes.c_void_p
        self._state[_ERRNO] = locate()
        number = transfer.run(self._state, listed, self._buffer, is_write, alignment)
        return OSError(number, os.strerror(number)) if number else None


@helper
def _extent(plan: int, number: int) -> Any:
    return pointer(plan + _EXTENT_BYTES * number, np.int64)


@helper
def _plan(listed: Span, first: int, buffer: Span, plan: int, gap: int, alignment: int) -> tuple[int, int]:
    """Lay extents in the buffer while they fit. Returns how many, and the first entry that is left over."""
    count, used, extent = 0, 0, _extent(plan, 0)
    for position in range(first, entries.length(listed)):
        entry = entries.item(listed, position)
        file, offset = entry[WHERE] & -(2**32), entries.slot_of(entry) * entries.size_of(entry)
        start, end = offset & -alignment, offset + entries.size_of(entry) + alignment - 1 & -alignment
        reached = extent[_OFFSET] + extent[_SIZE] if count and extent[_KIND_AND_FILE] == file else -gap - 1
        is_joined = start <= reached + gap
        more = end - (reached if is_joined else start)
        if used + more > buffer.size or (count == _EXTENTS and not is_joined):
            return count, position
        if not is_joined:
            extent, count = _extent(plan, count), count + 1
            for word in range(_EXTENT_BYTES // 8):
                extent[word] = 0
            extent[_KIND_AND_FILE], extent[_ADDRESS], extent[_OFFSET] = file, buffer.address + used, start
        extent[_SIZE] += more
        used += more
    return count, entries.length(listed)


@called
def _queue(state: Any, plan: int, count: int) -> None:
    """Keep the disk's queue full until it has answered. An extent that it refuses or fails is left undone."""
    queue, events = on_stack(_QUEUE_BYTES), on_stack(_EVENTS_BYTES)
    sent = answered = 0
    for number in range(count):
        pointer(queue, np.int64)[number] = plan + _EXTENT_BYTES * number
    syscall, context = state[_SYSCALL], state[_CONTEXT]
    while answered < count:
        room = min(count - sent, _DEPTH - sent + answered)
        if room:
            sent += max(call(syscall, (state[_SUBMIT], context, room, queue + 8 * sent)), 0)
        if sent == answered:
            return
        least = max((sent - answered) // (1 if sent == count else 4), 1)
        arguments = state[_GET_EVENTS], context, least, _DEPTH, events, 0
        for number in range(call(syscall, arguments)):  # It fails only for a signal.
            event = pointer(events + 32 * number, np.int64)
            extent = pointer(event[1], np.int64)
            extent[_IS_DONE], answered = event[2] == extent[_SIZE], answered + 1


@called
def _run(state: Any, plan: int, count: int, is_write: Any) -> int:
    """Returns the last error's number, or 0."""
    failure = 0
    for number in range(count):
        extent = _extent(plan, number)
        extent[_IS_DONE], extent[_KIND_AND_FILE] = 0, extent[_KIND_AND_FILE] | is_write
    if state[_CONTEXT]:
        _queue(state, plan, count)
    for number in range(count):
        extent = _extent(plan, number)
        address, size = extent[_ADDRESS], extent[_SIZE]
        done = size * extent[_IS_DONE]
        while done < size:
            arguments = extent[_KIND_AND_FILE] >> 32, address + done, size - done, extent[_OFFSET] + done
            moved = call(state[_PWRITE if is_write else _PREAD], arguments)
            cause = pointer(state[_ERRNO], np.int32)[0] if moved < 0 else errno.EIO
            if moved <= 0 and cause != errno.EINTR:
                failure = cause
                for offset in range(done, size):
                    pointer(address, np.uint8)[offset] = 0
                break
            done += max(moved, 0)
    return failure


@kernel(IN, IN, OUT, INT, INT)
def transfer(channel: Span, listed: Span, buffer: Span, is_write: int, alignment: int) -> int:
    state, plan, first, failure = pointer(channel.address, np.int64), on_stack(_PLAN_BYTES), 0, 0
    while first < entries.length(listed) and not (is_write and failure):
        count, end = _plan(listed, first, buffer, plan, _WRITE_GAP if is_write else _READ_GAP, alignment)
        failure, number = _run(state, plan, count, np.int64(0)) or failure, 0
        for position in range(first, end):
            entry, extent = entries.item(listed, position), _extent(plan, number)
            size = entries.size_of(entry)
            offset = entries.slot_of(entry) * size
            if (
                extent[_KIND_AND_FILE] != entry[WHERE] & -(2**32)
                or offset + size > extent[_OFFSET] + extent[_SIZE]
            ):
                number += 1
                extent = _extent(plan, number)
            buffered = extent[_ADDRESS] + offset - extent[_OFFSET]
            target, source = (buffered, entry[COPY]) if is_write else (entry[COPY], buffered)
            copy(target, source, size)
        if is_write and not failure:
            failure = _run(state, plan, count, is_write)
        first = end
    return failure
