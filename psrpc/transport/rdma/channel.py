"""Messages in order between two UCX workers, with a bound on the registered memory that they hold.

A message is its payload and then its header, so a kernel can write the payload before the header is known.
Its tag is the header's size.
"""

import ctypes
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from psrpc.errors import Error, ResourceExhaustedError
from psrpc.kernels.keys import copy_into
from psrpc.protocol.wire.failures import ProtocolError
from psrpc.protocol.wire.inbox import MAX_UNANSWERED
from psrpc.protocol.wire.operation import Buffer
from psrpc.transport.grpc.options import MAX_MESSAGE_BYTES
from psrpc.transport.rdma.context import EAGER_BYTES
from psrpc.transport.rdma.pool import POOL, Registered
from psrpc.transport.rdma.worker import Announcement, Request, Worker

SENDING_BYTES = 2**24
"""With this much on its way out, later messages wait in ordinary memory."""
READ_AHEAD_BYTES = 2**23
"""The device fetches this much while the receiver works on the message before."""
_OVERHEAD_BYTES = 256  # What any message counts for, beside its size.
_HEADER_ROOM = 1024
_TURN_BYTES = 2**17  # Then other lanes get their turn.


class _Transfer(NamedTuple):
    request: Request
    memory: bytes | memoryview
    buffer: Registered | None
    """What `memory` is part of, unless the message is short."""
    header_bytes: int


class Channel:
    """One thread may send while another delivers. A failure is raised by `deliver`."""

    def __init__(self, worker: Worker, max_unsent_bytes: float) -> None:
        """While more than `max_unsent_bytes` wait for the peer to read them, nothing is received."""
        self._worker = worker
        self._max_unsent_bytes = max_unsent_bytes
        self._lock = threading.Lock()
        self._failure: Exception | None = None
        self._lent: tuple[memoryview, Registered] | None = None
        self._unsent: deque[tuple[bytes, int]] = deque()
        self._sending: deque[_Transfer] = deque()
        self._announced: deque[Announcement] = deque()
        self._arriving: deque[_Transfer] = deque()
        self._unsent_bytes = self._sending_bytes = self._arriving_bytes = 0

    def fileno(self) -> int:
        return self._worker.descriptor

    def reserve(self, size: int) -> memoryview | None:
        if size < EAGER_BYTES:
            return None
        with self._lock:
            if self._failure or self._lent or self._unsent or self._sending_bytes >= SENDING_BYTES:
                return None
            try:
                buffer = POOL.take(size + _HEADER_ROOM)
            except ResourceExhaustedError:  # `send` will find the same, and report it.
                return None
            self._lent = (memory := buffer.memory[:size]), buffer
            return memory

    def send(self, header: bytes, payload: list[Buffer], size: int) -> None:
        """It keeps none of the arrays."""
        with self._lock:
            if self._failure:
                return
            (lent, buffer), self._lent = self._lent or (None, None), None
            total = size + len(header)
            try:
                if buffer and len(payload) == 1 and payload[0] is lent and total <= buffer.size:
                    buffer.memory[size:total] = header
                    packed, buffer = buffer, None
                    self._send_registered(packed, total, len(header))
                elif self._unsent or self._sending_bytes >= SENDING_BYTES:
                    self._unsent.append((b"".join([*payload, header]), len(header)))  # type: ignore[list-item]
                    self._unsent_bytes += total + _OVERHEAD_BYTES
                else:
                    self._send_copy([*payload, header], total, len(header))
            except (OSError, Error) as error:
                self._failure = error
            finally:
                if buffer:
                    POOL.give(buffer)
            # A worker that has more to do since it was armed says nothing.
            if self._sending or self._failure:
                self._worker.wake()

    def deliver(self, take: Callable[[memoryview, memoryview], bool]) -> None:
        """Lend whole messages to `take`, as a header and a payload, for as long as it returns True.

        Call it at the start, and then whenever the descriptor is readable.
        """
        left_bytes = _TURN_BYTES
        while left_bytes > 0:
            with self._lock:
                if self._failure:
                    raise self._failure
                try:
                    has_moved = self._worker.progress()
                    if self._sending:
                        self._finish_sends()
                    arrived = self._next_arrival()
                    if not (arrived or has_moved) and self._worker.arm():
                        return
                except (OSError, Error) as error:
                    self._failure = error  # So that a request which is gone is not looked at again.
                    raise
            left_bytes -= 16 * _OVERHEAD_BYTES
            if arrived:
                _, memory, buffer, header_bytes = arrived
                size = len(memory) - header_bytes
                try:
                    wants_more = take(memory[size:], memory[:size])  # type: ignore[arg-type]
                finally:
                    if buffer:
                        POOL.give(buffer)
                left_bytes = left_bytes - size if wants_more else 0
        with self._lock:
            if not self._failure:  # The rest is for the next turn.
                self._worker.wake()

    def stop(self) -> None:
        """Nothing is sent or delivered once this has returned."""
        with self._lock:
            self._failure = ConnectionAbortedError("the lane is closed")
            self._unsent.clear()

    def release(self) -> None:
        """After `stop`. It may block."""
        self._worker.close()
        for transfer in (*self._sending, *self._arriving):
            if transfer.buffer:
                POOL.give(transfer.buffer)
        if self._lent:  # Not for the pool, since a kernel may still be writing to it.
            self._lent[1].unregister()
        self._sending, self._arriving, self._lent = deque(), deque(), None

    def _send_copy(self, pieces: list[Buffer], total: int, header_bytes: int) -> None:
        if total >= EAGER_BYTES:
            buffer, end = POOL.take(total), 0
            for piece in pieces:
                end = copy_into.run(buffer.memory, end, piece)
            self._send_registered(buffer, total, header_bytes)
        elif request := self._worker.send(data := b"".join(pieces), total, header_bytes):  # type: ignore[arg-type]
            self._sending.append(_Transfer(request, data, None, header_bytes))
            self._sending_bytes += total + _OVERHEAD_BYTES

    def _send_registered(self, buffer: Registered, total: int, header_bytes: int) -> None:
        try:
            request = self._worker.send(buffer.address, total, header_bytes, buffer.options)
        except OSError:
            POOL.give(buffer)
            raise
        self._sending.append(_Transfer(request, buffer.memory[:total], buffer, header_bytes))
        self._sending_bytes += total + _OVERHEAD_BYTES

    def _finish_sends(self) -> None:
        while self._sending and self._worker.has_ended(self._sending[0].request):
            _, memory, buffer, _ = self._sending.popleft()
            self._sending_bytes -= len(memory) + _OVERHEAD_BYTES
            if buffer:
                POOL.give(buffer)
        while self._unsent and self._sending_bytes < SENDING_BYTES:
            data, header_bytes = self._unsent.popleft()
            self._unsent_bytes -= len(data) + _OVERHEAD_BYTES
            self._send_copy([data], len(data), header_bytes)

    def _next_arrival(self) -> _Transfer | None:
        """The oldest message, if it is whole. The fetches of those behind it have then been started."""
        while announcement := self._worker.probe():
            self._announced.append(announcement)
        if len(self._announced) > MAX_UNANSWERED:
            raise ResourceExhaustedError(f"over {MAX_UNANSWERED} messages were sent while no answer was read")
        if self._unsent_bytes > self._max_unsent_bytes:
            return None
        self._start_fetches()
        if not (self._arriving and self._worker.has_ended(self._arriving[0].request)):
            return None
        self._arriving_bytes -= len(self._arriving[0].memory) + _OVERHEAD_BYTES
        self._start_fetches()
        return self._arriving.popleft()

    def _start_fetches(self) -> None:
        while self._announced and self._arriving_bytes < READ_AHEAD_BYTES:
            handle, header_bytes, total = self._announced.popleft()
            if not 0 < header_bytes <= total <= MAX_MESSAGE_BYTES or (total - header_bytes) % 8:
                raise ProtocolError(f"a message of {total} bytes claims a header of {header_bytes}")
            if total < EAGER_BYTES:
                buffer, memory = None, memoryview(bytearray(total))
                request = self._worker.receive(handle, ctypes.byref(ctypes.c_char.from_buffer(memory)), total)
            else:
                memory = (buffer := POOL.take(total)).memory[:total]
                try:
                    request = self._worker.receive(handle, buffer.address, total, buffer.options)
                except OSError:
                    POOL.give(buffer)
                    raise
            self._arriving.append(_Transfer(request, memory, buffer, header_bytes))
            self._arriving_bytes += total + _OVERHEAD_BYTES
