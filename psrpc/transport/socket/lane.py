"""The Exchange stream over a socket: TCP, with or without TLS, or a Unix socket beside shared memory.

A frame is four little-endian uint32 (kind, header bytes, payload bytes, place), the protobuf header padded to
8 bytes, and the payload. If place is not 0, the payload lies there in the shared ring instead.
"""

import asyncio
import contextlib
import socket
import struct
import threading
from collections import deque
from itertools import islice
from typing import Any

import numpy as np

from psrpc.errors import Error
from psrpc.protocol.wire import failures
from psrpc.protocol.wire.columns import PADDING
from psrpc.protocol.wire.failures import ProtocolError
from psrpc.protocol.wire.operation import Buffer
from psrpc.runtime import loop
from psrpc.transport.grpc.options import MAX_MESSAGE_BYTES
from psrpc.transport.lane import MAX_UNSENT_BYTES, Receive, parse
from psrpc.transport.readers import Readers
from psrpc.transport.shm.ring import Ring
from psrpc.transport.socket.connections import Connection, is_black_holed
from psrpc.v1 import server_pb2 as pb

PREFIX = struct.Struct("<IIII")
_PREFIX_BYTES = PREFIX.size
MESSAGE, FAILURE = 1, 2
_READ_AHEAD_BYTES = 2**17  # TLS reads nothing into less than a record, which is 16 KiB.
_INLINE_BYTES = 2**14  # Below this, the socket is quicker than the ring.
_MAX_PIECES = 512  # In one system call.
_OVERHEAD_BYTES = 256  # Counted for each waiting piece, so that small ones reach the limit too.
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


class SocketLane:
    read_only = False

    def __init__(
        self,
        connection: Connection,
        incoming: Any,
        rings: tuple[Ring, Ring] | None,
        *,
        is_server: bool,
        readers: Readers | None = None,
        name: str = "tcp",
    ) -> None:
        self.name = name
        self._socket = connection
        self._incoming = incoming
        self._is_server = is_server
        self._ring_out = rings[is_server] if rings else None
        self._ring_in = rings[not is_server] if rings else None
        self._loop = asyncio.get_running_loop()
        self._readers: Readers | asyncio.AbstractEventLoop = self._loop if readers is None else readers
        self._reading = threading.RLock()  # So that nothing is delivered once `close` has returned.
        self._closed: asyncio.Future[Exception | None] = self._loop.create_future()
        self._receive: Receive | None = None
        self._buffer = _new_buffer(_READ_AHEAD_BYTES)
        self._filled = 0
        self._room = self._buffer[:_READ_AHEAD_BYTES]
        self._is_paused = False
        self._writing = threading.Lock()
        self._unsent: deque[memoryview] = deque()
        self._unsent_bytes = 0

    def send(self, header: bytes, payload: list[Buffer], size: int) -> None:
        place = self._ring_out.write(payload, size) if size > _INLINE_BYTES and self._ring_out else 0
        head = PREFIX.pack(MESSAGE, len(header), size, place) + header + PADDING[len(header) % 8]
        pieces, total = ([head], len(head)) if place else ([head, *payload], len(head) + size)
        with self._writing:
            was_idle = not self._unsent
            sent = self._write(pieces) if was_idle and len(pieces) <= _MAX_PIECES else 0
            if sent == total or self._closed.done():
                return
            self._unsent.extend(view.cast("B") for piece in pieces if (view := memoryview(piece)).nbytes)  # type: ignore[arg-type]
            self._unsent_bytes += total
            self._consume(sent)
        if was_idle:
            loop.call(self._watch_writable)

    def reserve(self, size: int) -> memoryview | None:
        return self._ring_out.lend(size) if self._ring_out and size > _INLINE_BYTES else None

    def detach(self) -> None:
        if self._unsent:
            with self._writing:
                self._unsent = deque(
                    piece if isinstance(piece.obj, bytes) else memoryview(bytes(piece))
                    for piece in self._unsent
                )

    async def run(self, receive: Receive) -> None:
        self._receive = receive
        try:
            if not self._closed.done():
                self._readers.add_reader(self._socket.fileno(), self._on_readable)
            if error := await asyncio.shield(self._closed):
                raise error
        finally:
            self.close()

    def close(self, error: Exception | None = None) -> None:
        with self._reading, self._writing:
            if self._closed.done():
                return
            self._closed.set_result(error)
            if self._is_server and isinstance(error, Error) and not self._unsent:
                reason = failures.refusal(0, error).failure.SerializeToString()
                self._write([PREFIX.pack(FAILURE, len(reason), 0, 0), reason, PADDING[len(reason) % 8]])
            self._readers.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            with contextlib.suppress(OSError):  # A forked child may hold the descriptor too.
                self._socket.shutdown(socket.SHUT_RDWR)
            self._socket.close()
            self._unsent.clear()
            self._receive, self._readers = None, self._loop

    def is_black_holed(self) -> bool:
        return is_black_holed(self._socket)

    def _write(self, pieces: list[Any]) -> int:
        try:
            return self._socket.sendmsg(pieces, (), _NO_SIGNAL)
        except BlockingIOError:
            return 0
        except OSError:
            self._loop.call_soon_threadsafe(self.close)
            return 0

    def _consume(self, sent: int) -> None:
        self._unsent_bytes -= sent
        while sent:
            piece = self._unsent.popleft()
            if sent < len(piece):
                self._unsent.appendleft(piece[sent:])
            sent = max(sent - len(piece), 0)

    def _watch_writable(self) -> None:
        if not self._closed.done():
            try:
                self._loop.add_writer(self._socket.fileno(), self._on_writable)
            except RuntimeError:  # uvloop refuses a socket that it has seen reset.
                self._loop.call_soon(self.close)

    def _on_writable(self) -> None:
        with self._writing:
            self._consume(self._write(list(islice(self._unsent, _MAX_PIECES))))
            if self._unsent:
                return
            self._loop.remove_writer(self._socket.fileno())
        if self._is_paused:
            self._is_paused = False
            self._loop.add_reader(self._socket.fileno(), self._on_readable)
            self._on_readable()

    def _on_readable(self) -> None:
        with self._reading:
            try:
                if self._receive:
                    try:
                        count = self._socket.recv_into(self._room) if self._room else None
                    except BlockingIOError:
                        count = None
                    except OSError:
                        count = 0
                    if count == 0:
                        self._stop(None)
                    else:
                        self._deliver(self._filled + (count or 0))
            except Exception as error:  # It is raised by `run`.
                self._stop(error)
            except BaseException:  # After Ctrl-C, the place in the stream is lost.
                self._stop(None)
                raise

    def _stop(self, error: Exception | None) -> None:
        self._receive = None
        self._loop.call_soon_threadsafe(self.close, error)

    def _deliver(self, filled: int) -> None:
        """Hand on the whole frames among the bytes that have been read."""
        buffer, start, frame_bytes = self._buffer, 0, 0
        while filled - start >= _PREFIX_BYTES and (receive := self._receive):
            if self._unsent and self._pause_if_backed_up():
                break
            kind, header_bytes, size, place = PREFIX.unpack_from(buffer, start)
            if kind not in (MESSAGE, FAILURE) or header_bytes + size > MAX_MESSAGE_BYTES or size % 8:
                raise ProtocolError(f"a frame of kind {kind} claims {header_bytes} + {size} bytes")
            header_end = start + _PREFIX_BYTES + header_bytes
            payload_start = (header_end + 7) & -8
            if (end := payload_start if place else payload_start + size) > filled:
                frame_bytes = end - start
                break
            header, start = buffer[start + _PREFIX_BYTES : header_end], end
            if kind == FAILURE:
                raise failures.to_error(parse(pb.Failure, header))
            if not place:
                receive(parse(self._incoming, header), buffer[payload_start:end])
            elif self._ring_in:
                receive(parse(self._incoming, header), self._ring_in.read(place, size))
                self._ring_in.release()
            else:
                raise ProtocolError("a frame names shared memory on a lane that has none")
        if start < filled or self._filled:
            self._keep(start, filled, frame_bytes)

    def _keep(self, start: int, filled: int, frame_bytes: int) -> None:
        """Move the undelivered bytes to the buffer's start. That is cheap, since a read goes little past a frame."""
        rest, self._filled = self._buffer[start:filled], filled - start
        if len(self._buffer) < frame_bytes + _READ_AHEAD_BYTES:
            self._buffer = _new_buffer(frame_bytes * 5 // 4 + _READ_AHEAD_BYTES)
        if rest.obj is not self._buffer.obj or start:
            self._buffer[: len(rest)] = rest
        self._room = self._buffer[self._filled : frame_bytes + _READ_AHEAD_BYTES]
        # uvloop reports a reset socket only once, and half a frame brings no answer whose write would fail.
        if rest and self._receive and self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self._stop(None)

    def _pause_if_backed_up(self) -> bool:
        if self._is_server and self._unsent_bytes + _OVERHEAD_BYTES * len(self._unsent) > MAX_UNSENT_BYTES:
            self._is_paused = True
            self._loop.remove_reader(self._socket.fileno())
        return self._is_paused


def _new_buffer(size: int) -> memoryview:
    """Not zeroed, so a size that is only claimed takes no memory."""
    return np.empty(size, np.uint8).data
