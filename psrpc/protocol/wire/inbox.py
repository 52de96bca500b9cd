"""The receiving half of exactly once: hand on one stream's batches in order, and report what is missing."""

from collections.abc import Callable, Iterable
from typing import Protocol

import numpy as np

from psrpc.protocol.wire.failures import ProtocolError
from psrpc.protocol.wire.operation import (
    MAX_KEPT_KEYS,
    NO_KEYS,
    Array,
    Operation,
    Send,
    append_padded,
    decode,
)
from psrpc.v1 import server_pb2 as pb

MAX_UNANSWERED = 2**16
MAX_UNANSWERED_BYTES = 2**30
Room = Callable[[tuple[int, int], np.dtype], Array | None]
"""May lend an array of this shape and dtype, from which the very next payload is sent without a copy."""


class Handler(Protocol):
    @property
    def epoch(self) -> int: ...

    def is_ready_for(self, batch: pb.Batch) -> bool: ...

    def answer_at_once(self, batch: pb.Batch, operation: Operation, room: Room | None) -> Array | bool:
        """A pull's rows, True for a push that is committed, or False to have it handed on as usual."""

    def handle(self, reply: "Reply", batch: pb.Batch, operations: list[Operation], now_s: float) -> None: ...

    def awaited_ranks(self, inbox: "Inbox") -> Iterable[int]: ...


class Reply:
    """An ack in the making. It is sent when the last thing that it waits for calls `release`."""

    __slots__ = ("holds", "inbox", "index", "message", "nbytes", "payload")

    def __init__(self, inbox: "Inbox", index: int) -> None:
        self.inbox = inbox
        self.index = index
        self.message = pb.ExchangeResponse()
        self.payload: list[Array] = []
        self.holds = 1
        self.nbytes = 0

    @property
    def is_wanted(self) -> bool:
        return self.inbox.unanswered.get(self.index) is self

    def reserve(self, nbytes: int) -> None:
        """Count memory that this reply keeps in use against its stream's limit."""
        self.inbox.reserve(nbytes)
        self.nbytes += nbytes

    def release(self) -> None:
        self.holds -= 1
        if not self.holds and self.is_wanted:
            del self.inbox.unanswered[self.index]
            self.inbox.nbytes -= self.nbytes
            self.message.ack.index = self.index
            self.inbox.respond(self.message, self.payload)


class Inbox:
    def __init__(self, handler: Handler, send: Send, room: Room | None = None) -> None:
        self.room = room
        self.unanswered: dict[int, Reply] = {}
        self.nbytes = 0
        self.broken: ProtocolError | None = None
        """Set when the stream must end. The cause may be a batch that had been kept for later."""
        self._handler = handler
        self._send = send
        self._epoch = 0
        self._next_index = 1
        self._highest_index = 0
        self._number = 0
        self._kept = 0, NO_KEYS  # An index, and that batch's keys.
        self._early: dict[int, tuple[pb.Batch, list[Operation]]] = {}
        self._push_answer = pb.ExchangeResponse()
        self._pull_answer = pb.ExchangeResponse(ack=pb.Ack(results=[pb.Result()]))
        self._pull_result = self._pull_answer.ack.results[0]

    def receive(self, request: pb.ExchangeRequest, payload: memoryview, now_s: float) -> None:
        """Take one message. `payload` is only lent."""
        if self.broken:
            return
        epoch = request.epoch
        self.drop_older_than(epoch)
        try:
            if epoch < self._epoch or epoch < self._handler.epoch:
                newest = max(self._epoch, self._handler.epoch)
                self._send(pb.ExchangeResponse(epoch=newest, stale=pb.Stale()).SerializeToString(), [])
            elif request.HasField("batch"):
                self._read_batch(request.batch, payload, now_s)
            elif request.HasField("probe"):
                self._answer_probe(request.probe)
            else:
                raise ProtocolError("a message has neither a batch nor a probe")
        except ProtocolError as error:
            self.broken = error

    def resume(self, now_s: float) -> None:
        """Hand on what waited for the handler's new view."""
        try:
            self._hand_on_early(now_s)
        except ProtocolError as error:
            self.broken = error

    def drop_older_than(self, epoch: int) -> None:
        if epoch > self._epoch:
            self.restart(epoch)

    def restart(self, epoch: int) -> None:
        self._epoch, self._next_index, self._highest_index, self._number, self.nbytes = epoch, 1, 0, 0, 0
        self._kept = 0, NO_KEYS
        self._early.clear()
        self.unanswered.clear()

    def respond(self, response: pb.ExchangeResponse, payload: list[Array]) -> None:
        self._number += 1
        response.epoch, response.number = self._epoch, self._number
        self._send(response.SerializeToString(), payload)

    def reserve(self, nbytes: int) -> None:
        self.nbytes += nbytes
        if self.nbytes > MAX_UNANSWERED_BYTES:
            raise ProtocolError(f"over {MAX_UNANSWERED_BYTES} bytes are unanswered; wait for acks")

    def _read_batch(self, batch: pb.Batch, payload: memoryview, now_s: float) -> None:
        kept_index, kept_keys = self._kept
        if (keys_of := batch.keys_of) and keys_of != kept_index:
            return  # As if it were lost.
        operations = decode(batch, payload, kept_keys if keys_of else None)
        if (is_kept := batch.keep_keys) and not (operations and len(operations[0].keys) <= MAX_KEPT_KEYS):
            raise ProtocolError(f"a stream keeps one operation's keys, at most {MAX_KEPT_KEYS}")
        if not self._answer_at_once(batch, operations):
            self._take_batch(batch, operations, now_s)
        if is_kept and batch.index > kept_index:  # Only now, since the answer need not wait for the copy.
            self._kept = batch.index, operations[0].keys.copy()

    def _answer_at_once(self, batch: pb.Batch, operations: list[Operation]) -> bool:
        index, handler = batch.index, self._handler
        is_idle = not self._early and not self.unanswered and self._epoch == handler.epoch
        if not is_idle or index != self._next_index or len(operations) != 1:
            return False
        if (answer := handler.answer_at_once(batch, operations[0], self.room)) is False:
            return False
        response = self._push_answer
        payload: list[Array] = []
        if answer is not True:
            response, self._pull_result.value_bytes = self._pull_answer, append_padded(payload, answer)
        response.ack.index = self._highest_index = index
        self._next_index += 1
        self.respond(response, payload)
        return True

    def _take_batch(self, batch: pb.Batch, operations: list[Operation], now_s: float) -> None:
        index = batch.index
        if not 0 < index < self._next_index + MAX_UNANSWERED - len(self.unanswered):
            raise ProtocolError(f"index {index} is 0, or leaves over {MAX_UNANSWERED} batches unanswered")
        if index > self._highest_index + 1:
            missing = range(self._highest_index + 1, index)
            self.respond(pb.ExchangeResponse(report=pb.Report(missing=missing)), [])
        self._highest_index = max(index, self._highest_index)
        if index in self.unanswered or index in self._early:
            return
        if index < self._next_index:  # Its ack was lost. The handler knows a duplicate by its marks.
            self._hand_on(batch, operations, now_s)
        elif index == self._next_index and self._is_ready_for(batch):
            self._next_index += 1
            self._hand_on(batch, operations, now_s)
            self._hand_on_early(now_s)
        else:
            self.reserve(_size(batch, operations))
            self._early[index] = batch, [operation.detach() for operation in operations]

    def _is_ready_for(self, batch: pb.Batch) -> bool:
        return self._epoch == self._handler.epoch and self._handler.is_ready_for(batch)

    def _hand_on_early(self, now_s: float) -> None:
        while (
            (early := self._early.get(self._next_index)) and not self.broken and self._is_ready_for(early[0])
        ):
            del self._early[self._next_index]
            self._next_index += 1
            self.nbytes -= _size(*early)
            self._hand_on(*early, now_s)

    def _hand_on(self, batch: pb.Batch, operations: list[Operation], now_s: float) -> None:
        reply = self.unanswered[batch.index] = Reply(self, batch.index)
        self._handler.handle(reply, batch, operations, now_s)
        reply.release()

    def _answer_probe(self, probe: pb.Probe) -> None:
        if len(probe.unanswered) > MAX_UNANSWERED:
            raise ProtocolError(f"a probe lists over {MAX_UNANSWERED} batches")
        missing = [
            index for index in probe.unanswered if index not in self.unanswered and index not in self._early
        ]
        report = pb.Report(
            probe=probe.number, missing=missing, awaited_ranks=self._handler.awaited_ranks(self)
        )
        self.respond(pb.ExchangeResponse(report=report), [])


def _size(batch: pb.Batch, operations: list[Operation]) -> int:
    return batch.ByteSize() + sum(256 + operation.nbytes for operation in operations)
