"""A read-only client's session. A read is safe to repeat, so one that meets a restore or a restart is held.

Its owner asks the scheduler what has become of the tables, or opens a new session, and the held calls go again.
"""

import math
from collections.abc import Callable, Iterable, Mapping

from psrpc.errors import DataLostError, Error, InvalidArgumentError, UnavailableError
from psrpc.protocol.client.call import Call, OpenTable
from psrpc.protocol.client.session import Limits, Session
from psrpc.protocol.wire.failures import SessionEndedError
from psrpc.protocol.wire.resend import ResendPolicy
from psrpc.protocol.wire.shard_map import head_routes
from psrpc.spec import TableSpec
from psrpc.v1 import common_pb2

_MAY_PASS = (SessionEndedError, DataLostError, InvalidArgumentError)
"""Servers give the last for a table that was dropped."""


class ReaderSession(Session):
    """Its `id` is 0 between two sessions."""

    def __init__(self, session_id: int, limits: Limits, policy: ResendPolicy) -> None:
        super().__init__(session_id, limits, policy)
        self.held: dict[Call, None] = {}
        self.on_hold: Callable[[], None] = lambda: None
        """It must not call back."""
        self.obstacle: Error | None = None
        """Why the owner's last attempt failed."""
        self._by_form: dict[object, OpenTable] = {}

    def adopt(self, table_id: int, spec: TableSpec) -> OpenTable:
        if table_id not in self.tables and (earlier := self._by_form.get(_form(spec))):
            self._rebind(earlier, table_id)
        return self._by_form.setdefault(_form(spec), super().adopt(table_id, spec))

    def submit(self, call: Call, now_s: float) -> None:
        if self.ended or not call.tables or (self.id and not call.shard_count):
            super().submit(call, now_s)
            return
        self.calls[call], call.started_s = None, now_s
        self.start_waiting(call, now_s)
        self.held[call] = None
        if self.id:
            self._release([call], now_s)

    def lapse(self) -> None:
        """The scheduler has ended the session."""
        self.id = 0
        self._forget_requests()
        for call in list(self.calls):
            self._hold(call)

    def reopen(
        self, session_id: int, view: common_pb2.View, found: Mapping[str, common_pb2.Table], now_s: float
    ) -> None:
        super().reopen(session_id, view, found, now_s)
        self._release(list(self.held), now_s)

    def retry(self, calls: Iterable[Call], found: Mapping[str, common_pb2.Table], now_s: float) -> None:
        """`found` has those of the calls' tables that the cluster has now."""
        calls = [call for call in calls if call in self.held]
        for table in {table for call in calls for table in call.tables}:
            if (now := found.get(table.spec.name)) and self._fits(table, now):
                if now.id != table.id:
                    self._rebind(table, now.id)
                continue
            for call in calls:
                if call in self.held and table in call.tables:
                    self._give_up(call, _replaced_error(table.spec, now))
        is_whole = sum(head_routes(self.view).values()) == self._every_shard
        due = (call for call in calls if is_whole or not isinstance(call.error, DataLostError))
        self._release([call for call in due if call in self.held], now_s)

    def tick(self, now_s: float) -> float:
        for call in [call for call in self.held if call.deadline_s <= now_s]:
            self._give_up(call, self.explain_wait(call))
        return super().tick(now_s)

    def explain_wait(self, call: Call) -> Error:
        return self.explain_outage(call.error) if call in self.held else super().explain_wait(call)

    def explain_outage(self, refusal: Error | None = None) -> Error:
        cause = self.obstacle or (refusal if isinstance(refusal, DataLostError) else None)
        waited = f"waited {self._limits.timeout_s:g} s for the cluster to serve again"
        return type(cause)(f"{waited}: {cause}") if cause else UnavailableError(waited)

    def end(self, error: Error) -> None:
        for call in self.held:
            call.error = None
        self.held.clear()
        super().end(error)

    def _fits(self, table: OpenTable, definition: common_pb2.Table) -> bool:
        return _form(table.spec) == _form(TableSpec.from_proto(definition.spec))

    def _finish(self, call: Call, now_s: float) -> None:
        if isinstance(call.error, _MAY_PASS):
            self._hold(call)
            self.on_hold()
        else:
            super()._finish(call, now_s)

    def _hold(self, call: Call) -> None:
        self.held[call] = None
        if call.deadline_s == math.inf:  # Its caller has been told already.
            self._give_up(call, self.explain_wait(call))

    def _give_up(self, call: Call, error: Error) -> None:
        del self.held[call], self.calls[call]
        call.error = None
        self._fail(call, error)

    def _release(self, calls: list[Call], now_s: float) -> None:
        for call in reversed(calls):
            if call.shard_count not in (0, self.view.shards):
                message = "the cluster has restarted with another number of shards; call items() again"
                self._give_up(call, UnavailableError(message))
            else:
                del self.held[call]
                self._read_again(call)
        self._issue(now_s)


def _form(spec: TableSpec) -> object:
    """What a handle, and the arrays of its calls, depend on."""
    return spec.name, spec.dim, spec.dtype, spec.shape, spec.max_length


def _replaced_error(spec: TableSpec, now: common_pb2.Table | None) -> InvalidArgumentError:
    if now is None:
        return InvalidArgumentError(
            f"table {spec.name!r} has been dropped, or the cluster was restored or restarted without it"
        )
    return InvalidArgumentError(
        f"table {spec.name!r} was opened with {_describe(spec)}, and now has "
        f"{_describe(TableSpec.from_proto(now.spec))}; open it again"
    )


def _describe(spec: TableSpec) -> str:
    size = "shape" if spec.shape is not None else "max_length" if spec.max_length else "dim"
    return f"{size}={getattr(spec, size)} and dtype={spec.dtype}"
