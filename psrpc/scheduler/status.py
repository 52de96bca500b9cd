"""Describing the cluster."""

import asyncio
import contextlib
import copy
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable

import grpc

from psrpc.protocol.cluster.membership import LIVE
from psrpc.protocol.wire.shard_map import holders
from psrpc.protocol.wire.shards import from_bitmap
from psrpc.scheduler.meter import Meter
from psrpc.scheduler.pace import Pace
from psrpc.scheduler.state import State
from psrpc.transport.grpc.errors import unavailable_if_cancelled
from psrpc.v1 import common_pb2, server_pb2
from psrpc.v1 import scheduler_pb2 as pb

STATS_S = 2.0


class Statuses:
    """Every worker of a job may ask at once. A description that has not begun serves all who wait for it."""

    def __init__(self, describe: Callable[[bool], Awaitable[pb.GetStatusResponse]]) -> None:
        self._describe = describe
        self._next: dict[bool, asyncio.Task[pb.GetStatusResponse]] = {}
        self._turns: defaultdict[bool, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._pace = Pace(4)

    async def get(self, skip_rows: bool) -> pb.GetStatusResponse:
        if skip_rows not in self._next:
            self._next[skip_rows] = asyncio.create_task(self._describe_next(skip_rows))
        return await asyncio.shield(self._next[skip_rows])

    async def _describe_next(self, skip_rows: bool) -> pb.GetStatusResponse:
        async with self._turns[skip_rows]:
            await self._pace.turn()
            del self._next[skip_rows]
            return await self._describe(skip_rows)


def problems(state: State) -> list[str]:
    restoring = state.view.restoring and f"{state.view.restoring} is being restored"
    return state.cluster.servers.problems() + list(filter(None, [restoring or state.cluster.awaited_restore]))


def describe_briefly(state: State, session: int) -> pb.GetStatusResponse:
    state.flush()
    clients = state.cluster.clients
    view = common_pb2.View(cluster_id=state.view.cluster_id, version=state.view.version)
    if session and (group := clients.group(clients.session(session).group)):
        view.groups.append(group)
    return pb.GetStatusResponse(view=view)


async def describe_cluster(state: State, meter: Meter, skip_rows: bool) -> pb.GetStatusResponse:
    state.flush()
    view, found = copy.copy(state.view), problems(state)
    for at in reversed([at for at, session in enumerate(view.sessions) if session.of_server]):
        del view.sessions[at]
    status = pb.GetStatusResponse(healthy=not found, problems=found, view=view, ranks=meter.ranks())
    status.warnings.extend(state.cluster.servers.warnings())
    ranks = {rank.session: (rank, rank.waited_s) for rank in status.ranks}
    names = {table.id: table.spec.name for table in view.tables}

    async def count(member: common_pb2.Member, server: pb.ServerStatus) -> None:
        call = state.stub(member).GetStats(server_pb2.GetStatsRequest(), timeout=STATS_S)
        with contextlib.suppress(grpc.RpcError), unavailable_if_cancelled("it has left the cluster"):
            stats = await call
            server.rows = sum(table.rows for table in stats.tables)
            server.memory_bytes = sum(table.memory_bytes for table in stats.tables)
            if member.spills:
                server.disk_rows = sum(table.disk_rows for table in stats.tables)
                server.disk_bytes = sum(table.disk_bytes for table in stats.tables)
            server.load.CopyFrom(stats.load)
            if stats.HasField("lanes"):
                server.lanes.CopyFrom(stats.lanes)
            for seen in stats.ranks:  # A rank pushes to, and waits on, all servers at once.
                if seen.session in ranks:
                    rank, in_barriers_s = ranks[seen.session]
                    rank.pushes = max(rank.pushes, seen.pushes)
                    rank.waited_s = max(rank.waited_s, in_barriers_s + seen.waited_s)
            for table in stats.tables:
                if table.table in names:
                    status.table_rows[names[table.table]] += table.head_rows

    live = [member for member in view.servers if member.state == LIVE]
    held: Counter[int] = Counter()
    for chain in view.chains:
        held.update(dict.fromkeys(holders(chain), from_bitmap(chain.shards).bit_count()))
    for each in live:
        server = status.servers.add(name=each.name, address=each.address, shards=held[each.id])
        server.draining, server.zone, server.host_name = each.draining, each.zone, each.host_name
    if not skip_rows:
        await asyncio.gather(*map(count, live, status.servers))
    return status
