"""Describing the cluster."""

import asyncio
import contextlib
import copy

import grpc

from psrpc.protocol.membership import LIVE
from psrpc.protocol.shard_map import Duties
from psrpc.scheduler.state import State
from psrpc.v1 import common_pb2, server_pb2
from psrpc.v1 import scheduler_pb2 as pb

STATS_S = 2.0


async def describe_cluster(state: State, skip_rows: bool) -> pb.GetStatusResponse:
    view, problems = copy.copy(state.view), state.cluster.servers.problems()
    if view.restoring:
        problems.append(f"{view.restoring} is being restored")
    status = pb.GetStatusResponse(healthy=not problems, problems=problems, view=view)
    names = {table.id: table.spec.name for table in view.tables}

    async def count(member: common_pb2.Member, server: pb.ServerStatus) -> None:
        with contextlib.suppress(grpc.RpcError):
            stats = await state.stub(member).GetStats(server_pb2.GetStatsRequest(), timeout=STATS_S)
            server.rows = sum(table.rows for table in stats.tables)
            server.memory_bytes = sum(table.memory_bytes for table in stats.tables)
            for table in stats.tables:
                if table.table in names:
                    status.table_rows[names[table.table]] += table.head_rows

    live = [member for member in view.servers if member.state == LIVE]
    for member in live:
        shards = Duties.of(view, member.incarnation).held.bit_count()
        status.servers.add(name=member.name, address=member.address, shards=shards, draining=member.draining)
    if not skip_rows:
        await asyncio.gather(*map(count, live, status.servers))
    return status
