"""One call of the user's, from its first chunk to its last ack."""

from collections import Counter, deque
from collections.abc import Iterator
from typing import Any

from psrpc.errors import Applied, Error, InvalidArgumentError
from psrpc.protocol.client.chunks import Chunk, Pull, Step
from psrpc.protocol.wire.clocks import Clock
from psrpc.protocol.wire.operation import WRITES
from psrpc.protocol.wire.shards import Shards
from psrpc.spec import TableSpec


class OpenTable:
    """A session's state in one table."""

    def __init__(self, table_id: int, spec: TableSpec) -> None:
        self.id = table_id
        self.spec = spec
        self.clock: Clock | None = None
        """None unless the table is sync or bounded and belongs to this session's group."""
        self.queue: deque[Call] = deque()
        self.reads_in_flight = 0
        self.priorities: Counter[int] = Counter()
        """Of the queued calls. A call cannot pass those before it, so they take on its priority."""
        self.encoder: Any = None
        """If set, it is called on each chunk of a write."""

    def urgency(self) -> int:
        return max(self.priorities, default=0)


class Call:
    """Steps on one or more tables, the writes first."""

    shards: Shards = 0
    """If set, only these shards are asked."""
    identity: tuple[int, int] | None = None
    """Another session and its sequence, for a call that is sent on its behalf, as one request."""
    clock: Clock | None = None
    """If set, the clock to send in place of the session's own."""
    priority = 0
    started_s = 0.0
    is_shared = False
    """It carries several callers' pushes."""

    def __init__(self, tables: list[OpenTable], steps: list[Step]) -> None:
        self.tables = tables
        self.steps = steps
        self.writes = steps[0].kind in WRITES
        self.nbytes = sum([step.nbytes for step in steps])
        self.waiters: list[Any] = []
        self.pending: list[Any] = []
        """Waiters with no deadline."""
        self.deadline_s = 0.0
        self.chunks: Iterator[Chunk] | None = None
        self.next_chunk: Chunk | None = None
        self.is_issued = False
        self.requests_in_flight = 0
        self.was_sent = False
        self.some_applied = False
        self.error: Error | None = None
        self.is_lent = True

    def result(self) -> Any:
        """What a finished call returns: its last step's rows, if it pulls."""
        last = self.steps[-1]
        return last.finish() if isinstance(last, Pull) else None

    def fail(self, error: Error) -> None:
        if self.error is None:
            self.error = error
        elif error.applied == "unknown":
            self.error.applied = "unknown"

    def outcome(self) -> Error | None:
        """The error of a finished call, saying how much was applied."""
        error = self.error
        if error is not None and self.some_applied:
            if isinstance(error, InvalidArgumentError):  # That kind promises that nothing changed.
                error = Error(f"{error} (the rest of the call was applied)")
            error.applied = "unknown" if self.is_shared else "some"
        return error

    def applied_so_far(self) -> Applied:
        """For a call that goes on, so that even an unsent write may yet be applied."""
        return "unknown" if self.writes else "none"

    def detach(self) -> None:
        """Stop reading the caller's arrays."""
        if self.is_lent:
            self.is_lent = False
            for step in self.steps:
                step.detach()
            if self.next_chunk:
                self.next_chunk[0].detach()

    def abandon_out(self) -> None:
        for step in self.steps:
            if isinstance(step, Pull):
                step.abandon_out()
