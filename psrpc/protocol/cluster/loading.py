"""Having servers check and load chains of checkpoints, for a restore or for a follower."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from psrpc.checkpoint.chain import Chain, size_of
from psrpc.errors import ResourceExhaustedError
from psrpc.protocol.cluster.heads import UNITS_AT_ONCE, cover
from psrpc.protocol.cluster.shell import SchedulerShell, new_call, reachable
from psrpc.protocol.cluster.state import kind_of
from psrpc.protocol.shell import for_each, share_out
from psrpc.protocol.wire import capacity, features
from psrpc.protocol.wire.shard_map import Duties, describe, head_routes
from psrpc.protocol.wire.shards import Shards, each_shard, every_shard, from_bitmap, to_bitmap, to_flags
from psrpc.spec import TableSpec, empty_bytes
from psrpc.v1 import checkpoint_pb2 as pb
from psrpc.v1 import common_pb2, server_pb2

CALL_BYTES = 2**28
"""About what one call reads, which bounds what a move or failover wastes."""
Needed = NDArray[np.float64]
"""[shards, 2]: what rows take, in each of `capacity.MEASURES`."""


class Source:
    """A unit's chain, and the tables that it goes into. Until they are made, they have no ids."""

    def __init__(self, chain: Chain) -> None:
        self.chain, self.nbytes = chain, size_of(chain)
        self.tables = [common_pb2.Table(spec=table.spec) for table in chain[0].tables]


def nothing_needed(view: common_pb2.View) -> Needed:
    return np.zeros((view.shards, len(capacity.MEASURES)))


async def prepare(shell: SchedulerShell, servers: list[common_pb2.Member], sources: Iterable[Source]) -> None:
    """Have the servers compile for the tables that have no ids. One that lacks a plugin refuses."""
    kinds = {kind_of(table.spec): table.spec for source in sources for table in source.tables if not table.id}
    features.require_for(shell.cluster.view, kinds.values())

    async def prepare_on(server: common_pb2.Member) -> None:
        for spec in kinds.values():
            await shell.ask(server, "PrepareTable", server_pb2.PrepareTableRequest(spec=spec))

    await for_each(shell, servers, prepare_on)


async def check(
    shell: SchedulerShell, sources: Sequence[Source], subject: str, leaving: Iterable[str] = ()
) -> None:
    """Have the heads read every byte, and refuse what cannot fit beside the tables that are not `leaving`."""
    view, needed = shell.cluster.view, nothing_needed(shell.cluster.view)
    await prepare(shell, list(reachable(shell.cluster).values()), sources)
    await share_out(
        shell,
        sources,
        range(UNITS_AT_ONCE),
        lambda _, source: cover(shell, every_shard(view.shards), partial(check_on, shell, source, needed)),
    )
    if not any(member.max_memory_bytes for member in view.servers):
        return
    specs = [table.spec for source in sources for table in source.tables]
    names = {spec.name for spec in specs}.union(leaving)
    others = [table for table in view.tables if table.spec.name not in names]
    await cover(shell, every_shard(view.shards) if others else 0, partial(measure, shell, others, needed))
    check_room(view, [*specs, *(table.spec for table in others)], needed, subject)


async def measure(
    shell: SchedulerShell,
    tables: Iterable[common_pb2.Table],
    needed: Needed,
    head: common_pb2.Member,
    shards: Shards,
) -> Shards:
    """Add what these tables hold now in the shards that a server heads. Returns those."""
    stats = await shell.ask(head, "GetStats", server_pb2.GetStatsRequest())
    rows = {table.table: table.head_rows for table in stats.tables}
    held = sum(
        capacity.both_sizes(TableSpec.from_proto(table.spec), rows[table.id])
        for table in tables
        if rows.get(table.id)
    )
    needed[to_flags(shards, len(needed))] += held / shards.bit_count()
    return shards


async def check_on(
    shell: SchedulerShell, source: Source, needed: Needed, server: common_pb2.Member, shards: Shards
) -> Shards:
    """Have a server check some of the shards. Returns those."""
    request = _request(shell, source, shards)
    request.check_only = True
    response = await shell.ask(server, "LoadShards", request)
    for column, by_shard in enumerate((response.needed_bytes, response.resident_bytes)):
        needed[list(by_shard), column] += list(by_shard.values())
    return from_bitmap(response.shards)


def check_room(
    view: common_pb2.View, definitions: Iterable[common_pb2.TableSpec], needed: Needed, subject: str
) -> None:
    specs = list(map(TableSpec.from_proto, definitions))
    routes, fixed = head_routes(view), sum(empty_bytes(spec, view.shards) for spec in specs)
    for is_resident in capacity.MEASURES:
        for head, (allowed, server) in capacity.shares(view, specs, is_resident=is_resident).items():
            wanted = needed[to_flags(routes.get(head, 0), view.shards), int(is_resident)].sum()
            limit = capacity.limit_of(server, is_resident)
            if head in routes and (wanted > allowed or fixed > limit):
                held = Duties.of(view, server.incarnation).held.bit_count()
                least = fixed + wanted * held / routes[head].bit_count()
                flag, given = capacity.flag_of(server, is_resident)
                room = f" and gives room for {limit // 2**20:,.0f}" if server.spills else ""
                raise ResourceExhaustedError(
                    f"{subject} needs {math.ceil(least / 2**20):,} MiB on {describe(server)}, whose {flag} is "
                    f"{given // 2**20:,} MiB{room}; add servers or raise the limit"
                )


def begin(shell: SchedulerShell, sources: Sequence[Source], path: str = "") -> None:
    """Mark the sources' tables as being restored, and make those that are missing."""
    tables = iter(shell.cluster.begin_restore([t.spec for source in sources for t in source.tables], path))
    for source in sources:
        source.tables = list(islice(tables, len(source.tables)))


async def load(shell: SchedulerShell, source: Source, *, has_rows: bool = False) -> list[pb.Baseline]:
    """With `has_rows` they are there already, and the heads only begin to track changes."""
    baselines = []

    async def ask(head: common_pb2.Member, shards: Shards) -> Shards:
        request = _request(shell, source, shards, has_rows)
        response = await shell.ask(head, "LoadShards", request)
        baselines.append(pb.Baseline(shards=response.shards, call=request.call))
        return from_bitmap(response.shards)

    await cover(shell, every_shard(shell.cluster.view.shards), ask)
    return baselines


def _request(
    shell: SchedulerShell, source: Source, shards: Shards, has_rows: bool = False
) -> pb.LoadShardsRequest:
    view, links = shell.cluster.view, [] if has_rows else source.chain
    # With another number of shards, any part may have keys of any shard, and more calls would only read more.
    if source.nbytes > CALL_BYTES and links and all(link.shards == view.shards for link in links):
        shards = sum(
            1 << at for at in islice(each_shard(shards), CALL_BYTES * view.shards // source.nbytes or 1)
        )
    request = pb.LoadShardsRequest(
        version=view.version, tables=source.tables, shards=to_bitmap(shards), call=new_call(shell)
    )
    for link in links:
        tables = request.links.add(path=link.path, id=link.id, shards=link.shards).tables
        is_alike = link.shards == view.shards
        for table in link.tables:
            tables.add(
                spec=table.spec if link is links[0] else None,
                lr=table.lr if table.HasField("lr") else None,
                parent=table.parent,
                parts=[p for p in table.parts if not is_alike or (from_bitmap(p.shards) or shards) & shards],
            )
    return request
