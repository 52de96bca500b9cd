"""One call of the user's, from its first chunk to its last ack."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from psrpc.errors import Error, InvalidArgumentError
from psrpc.protocol.client.key_plan import KeyPlan
from psrpc.protocol.client.steps import Pull, Step
from psrpc.protocol.wire.clocks import Clock
from psrpc.protocol.wire.operation import PULL, WRITES, Operation
from psrpc.protocol.wire.shards import Shards
from psrpc.spec import TableSpec, check_count

MAX_PRIORITY = 2**31
Chunk = Sequence[Operation]
"""What one request carries."""


class TableId(int):
    """It knows its table, which may have another id by the time that a step is sent."""

    table: "OpenTable"


class OpenTable:
    """A session's state in one table."""

    def __init__(self, table_id: int, spec: TableSpec) -> None:
        self.bind(table_id)
        self.spec = spec
        self.clock: Clock | None = None
        """None unless the table is sync or bounded and belongs to this session's group."""
        self.queue: deque[Call] = deque()
        self.reads_in_flight = 0
        self.priorities: Counter[int] = Counter()
        """Of the queued calls. A call cannot pass those before it, so they take on its priority."""
        self.encoder: Any = None
        """If set, it is called on each chunk of a write."""
        self.key_plan = KeyPlan(b"", b"")
        """Of the last request that began with this table."""

    def bind(self, table_id: int) -> None:
        bound = TableId(table_id)
        bound.table = self
        self.id = bound

    def urgency(self) -> int:
        return max(self.priorities, default=0)


class Fate:
    """The first error of some operations, and whether any of them was applied."""

    error: Error | None = None
    some_applied = False
    is_shared = False
    """The operations belong to several callers."""

    def fail(self, error: Error) -> None:
        if self.error is None:
            self.error = error
        elif error.applied == "unknown":
            self.error.applied = "unknown"

    def record(self, operation: Operation, errors: Sequence[Error], is_applied: bool) -> None:
        """For each operation of a request that has had an error."""
        self.some_applied |= is_applied
        for error in errors:
            self.fail(error)

    def outcome(self, waiter: object = None) -> Error | None:
        """The error of a finished call, saying how much was applied."""
        error = self.error
        if error is None or (error.applied == "none" and not self.some_applied):
            return error
        applied = ("unknown" if self.is_shared else "some") if self.some_applied else error.applied
        if isinstance(error, InvalidArgumentError):  # That kind promises that nothing changed.
            what = "the rest of the call was" if self.some_applied else "the call may have been"
            error = Error(f"{error} ({what} applied)")
        error.applied = applied
        return error


class Call(Fate):
    """Steps on one or more tables, the writes first."""

    shards: Shards = 0
    """If set, only these shards are asked."""
    shard_count = 0
    """If set, the number of shards that `shards` was chosen from."""
    identity: tuple[int, int] | None = None
    """Another session and its sequence, for a call that is sent on its behalf."""
    is_one_request = False
    """It is never cut."""
    own_chunks: Sequence[Chunk] = ()
    """If set, its steps as they must be cut."""
    clock: Clock | None = None
    """If set, the clock to send in place of the session's own."""
    priority = queued_bytes = requests_in_flight = 0
    started_s = deadline_s = 0.0
    chunks: Iterator[Chunk] | None = None
    next_chunk: Chunk | None = None
    is_issued = was_sent = False
    is_lent = True
    reloaded = -1
    """The highest Ack.reloaded of its reads."""
    is_torn = False
    """Its reads have come from before a restore and from after it."""
    rereads = 0
    waiters: Sequence[Any] = ()
    pending: Any = None
    """A waiter with no deadline."""
    gather: Callable[[], Any] | None = None
    """If set, it makes the result."""
    out: Any = None
    """If set, the result: the caller's own array, of which the pull has only a view or a stand-in."""
    upload: Callable[[], None] | None = None
    """If set, it copies that stand-in to the caller's device. It may block."""

    def __init__(self, tables: list[OpenTable], steps: Sequence[Step]) -> None:
        self.tables = tables
        self.steps = steps
        self.writes = steps[0].kind in WRITES if steps else False

    @property
    def nbytes(self) -> int:
        """Of what it sends."""
        return sum([step.keys.nbytes if step.kind == PULL else step.nbytes for step in self.steps])

    def set_priority(self, priority: int) -> None:
        check_count("priority", priority, 0, MAX_PRIORITY)
        self.priority = priority

    def result(self) -> Any:
        """What a finished call returns: by default its last step's rows, if it pulls."""
        if self.gather:
            return self.gather()
        if self.out is not None:
            return self.out
        return last.finish() if self.steps and isinstance(last := self.steps[-1], Pull) else None

    def detach(self) -> None:
        """Stop reading the caller's arrays."""
        if self.is_lent:
            self.is_lent = False
            for step in self.steps:
                step.detach()
            for operation in () if self.next_chunk is self.steps else self.next_chunk or ():
                operation.detach()

    def abandon_out(self) -> None:
        """The call has raised, so later rows go to arrays of our own."""
        self.out = self.upload = None
        for step in self.steps:
            if isinstance(step, Pull) and step.out is not None:
                step.out = step.out.copy()
