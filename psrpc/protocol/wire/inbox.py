"""The receiving half of exactly once: hand on one stream's batches in order, and report what is missing."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from psrpc.kernels.columns import HEADER
from psrpc.protocol.wire.batch import decode_columns, decode_list
from psrpc.protocol.wire.columns import Columns
from psrpc.protocol.wire.failures import ProtocolError
from psrpc.protocol.wire.operation import MAX_KEPT_KEYS, Buffer, Reserve, Send
from psrpc.v1 import server_pb2 as pb

MAX_UNANSWERED = 2**16
MAX_UNANSWERED_BYTES = 2**30


class Handler(Protocol):
    epoch: int

    def is_ready_for(self, epoch: int, batch: pb.Batch, columns: Columns) -> bool: ...

    def handle(self, reply: "Reply", batch: pb.Batch, columns: Columns, now_s: float) -> None:
        """It must release the reply once."""

    def awaited_ranks(self, stream: "Stream") -> Iterable[int]: ...


class Reply:
    """An ack in the making. It is sent when the last thing that it waits for calls `release`."""

    holds = 1
    nbytes = 0
    """Memory that stays in use until it is sent."""
    results: Sequence[pb.Result] = ()
    payload: Sequence[Buffer] = ()
    payload_bytes = 0
    reloaded = 0

    def __init__(self, stream: "Stream", index: int) -> None:
        self.stream = stream
        self.index = index

    def release(self) -> None:
        self.holds -= 1
        stream = self.stream
        if self.holds or not stream.is_open:
            return
        message = stream.bare_ack
        if self.results:
            ack = pb.Ack(index=self.index, results=self.results, reloaded=self.reloaded)
            message = stream.response(ack=ack)
        else:  # Changing a message is quicker than making one.
            if self.reloaded != stream.reloaded:
                stream.ack.reloaded = stream.reloaded = self.reloaded
            stream.ack.index = self.index
            message.number = stream.number = stream.number + 1
        stream.send(message.SerializeToString(), self.payload, self.payload_bytes)  # type: ignore[arg-type]
        if self.index in stream.unanswered:
            del stream.unanswered[self.index]
            stream.nbytes -= self.nbytes


class Stream:
    """What an inbox knows in one epoch."""

    def __init__(self, epoch: int, send: Send, reserve: Reserve | None, read_only: bool) -> None:
        self.epoch, self.send, self.reserve = epoch, send, reserve
        self.read_only = read_only
        """It was opened with the read token."""
        self.is_open = True
        self.next_index, self.highest_index, self.number = 1, 0, 0
        self.early: dict[int, tuple[pb.Batch, Columns]] = {}
        self.kept_index, self.kept_keys = 0, b""
        self.kept_lookup: tuple[int, bytearray | None] = 0, None  # With the number of its operations.
        self.unanswered: dict[int, Reply] = {}
        self.nbytes = 0
        self.bare_ack = pb.ExchangeResponse(epoch=epoch, takes_columns=True)
        self.ack, self.reloaded = self.bare_ack.ack, 0

    def response(self, **kind: Any) -> pb.ExchangeResponse:
        self.number += 1
        return pb.ExchangeResponse(epoch=self.epoch, number=self.number, takes_columns=True, **kind)

    def report(self, **fields: Any) -> None:
        self.send(self.response(report=pb.Report(**fields)).SerializeToString(), [], 0)


class Inbox:
    def __init__(
        self, handler: Handler, send: Send, reserve: Reserve | None = None, read_only: bool = False
    ) -> None:
        self.broken: ProtocolError | None = None
        """Set when the stream must end. The cause may be a batch that had been kept for later."""
        self._handler = handler
        self._stream = Stream(handler.epoch, send, reserve, read_only)

    @property
    def nbytes(self) -> int:
        """Of the batches that wait for their turn, or for their answer."""
        return self._stream.nbytes

    def receive(self, request: pb.ExchangeRequest, payload: memoryview, now_s: float) -> None:
        """Take one message. `payload` is only lent."""
        if self.broken:
            return
        if request.epoch != (stream := self._stream).epoch:
            self.drop_older_than(request.epoch)
            if request.epoch < (stream := self._stream).epoch:
                stale = pb.ExchangeResponse(epoch=stream.epoch, stale=pb.Stale())
                stream.send(stale.SerializeToString(), [], 0)
                return
        try:
            batch, kept = request.batch, None
            if not (index := batch.index):
                self._answer_probe(request)
                return
            if keys_of := batch.keys_of:
                if keys_of != stream.kept_index:
                    return  # As if it were lost.
                kept = stream.kept_keys
            if count := batch.columns:
                columns = decode_columns(batch, count, payload, kept)
                if kept and count == stream.kept_lookup[0]:
                    columns.lookup = stream.kept_lookup[1]
            else:
                columns = decode_list(batch, payload, kept)
            kept_bytes = _bytes_to_keep(columns) if batch.keep_keys else -1
            self._take_batch(index, batch, columns, now_s)
            if kept_bytes >= 0 and index > stream.kept_index:  # Now, so that the answer has not waited.
                stream.kept_index, stream.kept_keys = index, bytes(columns.keys[:kept_bytes])
                stream.kept_lookup = count, columns.lookup
        except ProtocolError as error:
            self.broken = error

    def resume(self, now_s: float) -> None:
        """Hand on what waited for the handler's new view, or for its disk."""
        try:
            self._hand_on_early(now_s)
        except ProtocolError as error:
            self.broken = error

    def drop_older_than(self, epoch: int) -> None:
        """The handler must call this on each of its new epochs."""
        if epoch > self._stream.epoch:
            self.restart(epoch)

    def restart(self, epoch: int) -> None:
        self._stream.is_open = False
        self._stream.unanswered.clear()
        self._stream.early.clear()
        self._stream = Stream(epoch, self._stream.send, self._stream.reserve, self._stream.read_only)

    def _take_batch(self, index: int, batch: pb.Batch, columns: Columns, now_s: float) -> None:
        stream = self._stream
        if stream.unanswered or index != stream.next_index:
            if index >= stream.next_index + MAX_UNANSWERED - len(stream.unanswered):
                raise ProtocolError(f"index {index} leaves over {MAX_UNANSWERED} batches unanswered")
            if stream.nbytes > MAX_UNANSWERED_BYTES:
                raise ProtocolError(f"over {MAX_UNANSWERED_BYTES} bytes are unanswered; wait for acks")
            if index > stream.highest_index + 1:
                stream.report(missing=range(stream.highest_index + 1, index))
        if index > stream.highest_index:
            stream.highest_index = index
        elif index in stream.unanswered or index in stream.early:
            return
        if index == stream.next_index and self._handler.is_ready_for(stream.epoch, batch, columns):
            stream.next_index += 1
            self._hand_on(index, batch, columns, now_s)
            if stream.early:
                self._hand_on_early(now_s)
        elif index < stream.next_index:  # Its ack was lost. The handler knows a duplicate by its sequence.
            self._hand_on(index, batch, columns, now_s)
        else:
            stream.nbytes += _size(batch, columns)
            columns.detach()
            stream.early[index] = batch, columns

    def _hand_on_early(self, now_s: float) -> None:
        stream = self._stream
        while (
            (early := stream.early.get(index := stream.next_index))
            and not self.broken
            and self._handler.is_ready_for(stream.epoch, *early)
        ):
            del stream.early[index]
            stream.next_index += 1
            stream.nbytes -= _size(*early)
            self._hand_on(index, *early, now_s)

    def _hand_on(self, index: int, batch: pb.Batch, columns: Columns, now_s: float) -> None:
        self._handler.handle(reply := Reply(self._stream, index), batch, columns, now_s)
        if reply.holds:
            reply.stream.unanswered[index] = reply
            reply.stream.nbytes += reply.nbytes

    def _answer_probe(self, request: pb.ExchangeRequest) -> None:
        if not request.HasField("probe"):
            raise ProtocolError("a message has neither a probe nor a batch; index 0 is not allowed")
        probe, stream = request.probe, self._stream
        if len(probe.unanswered) > MAX_UNANSWERED:
            raise ProtocolError(f"a probe lists over {MAX_UNANSWERED} batches")
        missing = [at for at in probe.unanswered if at not in stream.unanswered and at not in stream.early]
        stream.report(probe=probe.number, missing=missing, awaited_ranks=self._handler.awaited_ranks(stream))


def _bytes_to_keep(columns: Columns) -> int:
    """A batch that lists its operations means only the first one's keys."""
    size = 8 * HEADER.unpack_from(columns.headers)[3] if columns.was_listed and columns else len(columns.keys)
    if not columns.headers or size > 8 * MAX_KEPT_KEYS:
        raise ProtocolError(f"a stream keeps one batch's keys, at most {MAX_KEPT_KEYS}")
    return size


def _size(batch: pb.Batch, columns: Columns) -> int:
    return 256 + batch.ByteSize() + columns.nbytes
