"""The Exchange stream over gRPC.

Messages are valid protobuf, but the payload is put first, behind a prefix of 8 bytes. So it is aligned, and is
copied once on the way out and not at all on the way in.
"""

import asyncio
import contextlib
from collections import deque
from functools import lru_cache
from typing import Any

import grpc

from psrpc.errors import Error
from psrpc.protocol.wire.operation import Buffer
from psrpc.runtime import loop
from psrpc.transport.lane import MAX_UNSENT_BYTES, Receive, parse
from psrpc.v1 import server_pb2 as pb

EXCHANGE = "/psrpc.v1.Server/Exchange"
INCARNATION_KEY = "psrpc-incarnation"
OFFER_KEY = "psrpc-lanes"
_TAGS = b"\x72\x00\x7a"  # An empty field 14, then field 15's tag.
_OVERHEAD_BYTES = 64  # Counted for each waiting message, so that small ones reach the limit too.


@lru_cache(maxsize=1024)
def _prefix(size: int) -> bytes:
    varint = (size & 127 | 128, size >> 7 & 127 | 128, size >> 14 & 127 | 128, size >> 21 & 127 | 128, 0)
    return _TAGS + bytes(varint)


def pack(header: bytes, payload: list[Buffer], size: int) -> bytes:
    return b"".join([_prefix(size), *payload, header]) if size else header  # type: ignore[list-item]


def unpack(message_type: Any, data: bytes) -> tuple[Any, memoryview]:
    if data.startswith(_TAGS) and len(data) >= 8:
        size = data[3] & 127 | (data[4] & 127) << 7 | (data[5] & 127) << 14 | (data[6] & 127) << 21
        if data[:8] == _prefix(size) and 8 + size <= len(data):
            view = memoryview(data)
            return parse(message_type, view[8 + size :]), view[8 : 8 + size]
    message = parse(message_type, data)
    return message, memoryview(message.payload)


class GrpcLane:
    """`stream` is a client's call or a server's context, opened with no serializers."""

    name = "grpc"
    read_only = False

    def __init__(self, stream: Any, incoming: Any, *, is_server: bool) -> None:
        self._stream = stream
        self._incoming = incoming
        self._is_server = is_server
        self._unsent: deque[bytes] = deque()
        self._has_unsent = asyncio.Event()
        self._queued_bytes = self._sent_bytes = 0  # One writer each, so they need no lock.
        self._drained = loop.Changes()
        self._closed = asyncio.Event()
        self._error: Error | None = None

    def send(self, header: bytes, payload: list[Buffer], size: int) -> None:
        data = pack(header, payload, size)
        self._queued_bytes += len(data) + _OVERHEAD_BYTES
        self._unsent.append(data)
        if len(self._unsent) == 1:
            loop.call(self._has_unsent.set)

    def reserve(self, size: int) -> None:
        pass

    def detach(self) -> None:
        pass

    async def run(self, receive: Receive) -> None:
        await loop.race(self._read(receive), self._write(), self._closed.wait())
        if self._error:
            raise self._error

    def close(self, error: Error | None = None) -> None:
        self._error = self._error or error
        self._closed.set()

    def is_black_holed(self) -> bool:
        return False  # gRPC's pings end such a stream.

    async def _read(self, receive: Receive) -> None:
        while (data := await self._stream.read()) is not grpc.aio.EOF and not self._closed.is_set():
            receive(*unpack(self._incoming, data))
            if self._is_server and self._unsent:
                await asyncio.sleep(0)  # The answer leaves before the next read is set up.
            if self._is_server and self._queued_bytes - self._sent_bytes > MAX_UNSENT_BYTES:
                await self._drained.until(lambda: not self._unsent)
        if self._is_server:  # A client may half-close and still read its answers.
            await self._drained.until(lambda: self._queued_bytes == self._sent_bytes)

    async def _write(self) -> None:
        with contextlib.suppress(grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
            while await self._has_unsent.wait():
                self._has_unsent.clear()
                while self._unsent:
                    data = self._unsent.popleft()
                    await self._stream.write(data)
                    self._sent_bytes += len(data) + _OVERHEAD_BYTES
                self._drained.notify()
        if not self._is_server:  # A failed write hides the stream's status, which the read gets.
            await self._closed.wait()


async def accept(context: Any, offered: list[str]) -> GrpcLane:
    """`offered` names the direct lanes that the operator offers to `auto`."""
    await context.send_initial_metadata(((OFFER_KEY, ",".join(offered)),) if offered else ())
    return GrpcLane(context, pb.ExchangeRequest, is_server=True)


async def dial(channel: grpc.aio.Channel) -> tuple[GrpcLane, list[str]]:
    """A stream, and the direct lanes that its server offers."""
    call: grpc.aio.StreamStreamCall[bytes, bytes] = channel.stream_stream(EXCHANGE)()
    await call.wait_for_connection()
    offered = (await call.initial_metadata()).get(OFFER_KEY) or ""
    return GrpcLane(call, pb.ExchangeResponse, is_server=False), str(offered).split(",")
