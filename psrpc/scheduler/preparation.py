"""Servers compile for a table before it is made, so that no view, which may carry a failover, waits for that.

It is also their one chance to refuse it.
"""

import asyncio
from collections import OrderedDict

import grpc

from psrpc.errors import Error, InvalidArgumentError, ResourceExhaustedError
from psrpc.protocol.cluster.state import kind_of
from psrpc.protocol.wire.shard_map import describe
from psrpc.runtime import loop
from psrpc.scheduler.state import State
from psrpc.v1 import common_pb2, server_pb2

PREPARE_S = 120.0
MAX_KINDS = 256
TABLES_PER_CHECK = 128
"""The memory that a server needs to agree to one table is enough for this many empty ones."""
_REFUSALS = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidArgumentError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: ResourceExhaustedError,
}
_Refusal = tuple[type[Error], str, str]
"""The kind of error, the server and its reason."""


class _Kind:
    def __init__(self) -> None:
        self.ready: set[int] = set()
        self.awaited: dict[int, str] = {}
        self.asking: asyncio.Task[list[_Refusal]] | None = None


class Preparations:
    def __init__(self, state: State) -> None:
        self._state = state
        self._kinds: OrderedDict[bytes, _Kind] = OrderedDict()
        self._checks = 0

    async def prepare(self, spec: common_pb2.TableSpec) -> None:
        """Each server is asked once for a kind of table, however many callers open it, until many more are made."""
        checks, self._checks = self._checks, len(self._state.view.tables) // TABLES_PER_CHECK
        if self._checks > checks:
            for each in self._kinds.values():
                each.ready.clear()
        kind = self._kind_of(spec)
        if kind.ready.issuperset(self._state.live):
            return
        if kind.asking is None or kind.asking.done():
            kind.asking = asyncio.create_task(self._ask_all(kind, spec))
        if refusals := await asyncio.shield(kind.asking):
            error, server, reason = refusals[0]
            raise error(f"{server} cannot hold table {spec.name!r}: {reason}")

    def awaited(self, spec: common_pb2.TableSpec) -> str:
        return " and ".join(list(self._kind_of(spec).awaited.values())[:4]) or "servers"

    def _kind_of(self, spec: common_pb2.TableSpec) -> _Kind:
        kind = self._kinds.setdefault(key := kind_of(spec), _Kind())
        self._kinds.move_to_end(key)
        if len(self._kinds) > MAX_KINDS:
            self._kinds.popitem(last=False)
        return kind

    async def _ask_all(self, kind: _Kind, spec: common_pb2.TableSpec) -> list[_Refusal]:
        state, request = self._state, server_pb2.PrepareTableRequest(spec=spec)
        refusals: list[_Refusal] = []

        async def ask(member_id: int) -> None:
            try:
                await state.stub(live[member_id]).PrepareTable(request, timeout=PREPARE_S)
                kind.ready.add(member_id)
            except grpc.RpcError as error:
                if error.code() in _REFUSALS:
                    refusals.append((_REFUSALS[error.code()], kind.awaited[member_id], error.details() or ""))

        async def ask_while_live(member_id: int) -> None:
            await loop.race(ask(member_id), state.until(lambda: member_id not in state.live))
            del kind.awaited[member_id]

        live = state.live
        kind.ready &= live.keys()
        kind.awaited = {
            member.id: describe(member) for member in live.values() if member.id not in kind.ready
        }
        await asyncio.gather(*map(ask_while_live, kind.awaited))
        return refusals
