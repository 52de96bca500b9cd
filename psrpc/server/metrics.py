"""What a scrape reads of a server."""

import math
import time
from collections.abc import Callable, Iterator

from psrpc.observe.metrics import Metric, Value
from psrpc.protocol.server.node import Node
from psrpc.protocol.server.table_replica import TableReplica
from psrpc.protocol.wire import capacity, clocks
from psrpc.protocol.wire.shards import Shards
from psrpc.server.host import Host
from psrpc.server.meter import Meter
from psrpc.store.disk.spill import SpillingTables
from psrpc.v1 import server_pb2


def report(host: Host) -> Iterator[Metric]:
    yield from _tables(host.node)
    yield from _traffic(host.meter)
    if isinstance(stores := host.node.replica.stores, SpillingTables):
        yield from _disk(stores, host.me.max_disk_bytes)
    yield from _replication(host.node)
    is_short = len(host.node.budget.shortage)
    yield Metric(
        "memory_refused", "1 while the system or the container refuses this server memory or disk.", is_short
    )
    if (limit := capacity.limit_of(host.me, host.me.spills)) < math.inf:
        yield Metric("memory_limit_bytes", "What memory_bytes may reach in all.", limit)


def _tables(node: Node) -> Iterator[Metric]:
    headed, followed = node.duties.headed, node.duties.held & ~node.duties.headed

    def by_table(name: str, text: str, read: Callable[[TableReplica], Value | None]) -> Metric:
        values = {(table.spec.name,): read(table) for table in node.replica.tables.values()}
        return Metric(
            name, text, {key: value for key, value in values.items() if value is not None}, ("table",)
        )

    yield by_table(
        "rows", "Rows in the shards that this server heads.", lambda t: t.store.size(t.flags(headed))
    )
    yield by_table(
        "replica_rows", "Copies of other servers' rows.", lambda t: t.store.size(t.flags(followed))
    )
    yield by_table(
        "memory_bytes",
        "Held by rows, optimizer state, the index and sync rounds.",
        lambda t: t.nbytes - (t.store.tier.cached_bytes if t.store.tier else 0),
    )
    yield by_table(
        "evicted_rows_total",
        "Rows removed to stay within max_rows.",
        lambda t: t.limited.evicted if t.limited else None,
    )
    yield by_table(
        "expired_rows_total",
        "Rows removed by expire_after_s.",
        lambda t: t.limited.expired if t.limited else None,
    )
    yield by_table(
        "staleness_steps",
        "How far the fastest rank is ahead of the slowest, in a sync or bounded table.",
        lambda table: _lead(table, headed) if table.spec.clocked else None,
    )


def _disk(stores: SpillingTables, limit: int) -> Iterator[Metric]:
    for name, attribute, text in (
        ("cached_bytes", "cached_bytes", "Held by rows that could go to disk, besides memory_bytes."),
        ("disk_rows", "cold_rows", "Rows that are only on disk, replicas included."),
        ("disk_bytes", "disk_bytes", "The size of the table's file."),
        ("disk_read_rows_total", "rows_read", "Rows brought into memory."),
        ("disk_written_rows_total", "rows_written", "Rows written to make room in memory."),
    ):
        yield Metric(
            name, text, {(c.name,): getattr(c, attribute) for c in stores.caches.values()}, ("table",)
        )
    yield Metric("disk_stalls_total", "Reads of the disk that held up other requests.", stores.blocking_reads)
    if limit:
        yield Metric("disk_limit_bytes", "The server's --max-disk.", limit)


def _lead(table: TableReplica, shards: Shards) -> int:
    table.clocks.export(shards, state := server_pb2.TableState())
    closed = min((clocks.from_proto(entry.clock) for entry in state.closed), default=clocks.START)
    generation, step = max([closed, *(clocks.from_proto(entry.clock) for entry in state.workers)])
    return step - closed[1] if generation == closed[0] else step


def _traffic(meter: Meter) -> Iterator[Metric]:
    keys: dict[tuple[str, ...], Value] = {}
    sizes: dict[tuple[str, ...], Value] = {}
    tables = meter.tables()
    for table in tables:
        keys |= {(table.name, "push"): table.keys_pushed, (table.name, "pull"): table.keys_pulled}
        sizes |= {(table.name, "push"): table.bytes_pushed, (table.name, "pull"): table.bytes_pulled}
    yield Metric("keys_total", "Keys that clients have written or pulled.", keys, ("table", "direction"))
    yield Metric("bytes_total", "The bytes of those keys and their values.", sizes, ("table", "direction"))
    yield Metric(
        "message_seconds",
        "Time spent on one message. The sum is the server's busy time.",
        meter.seconds.read(),
        is_histogram=True,
    )
    yield Metric(
        "staleness_pushes",
        "For each push to an async or bounded table: others' pushes since its client last pulled.",
        {(table.name,): table.staleness for table in tables if table.staleness},
        ("table",),
        is_histogram=True,
    )
    ranks = {(rank.group, str(rank.rank)): rank for rank in meter.ranks()}
    yield Metric(
        "rank_pushes_total",
        "Batches with a push in them.",
        {labels: rank.pushes for labels, rank in ranks.items()},
        ("group", "rank"),
    )
    yield Metric(
        "round_wait_seconds_total",
        "Time that a rank has waited here for slower ones to push.",
        {labels: rank.waited_s for labels, rank in ranks.items()},
        ("group", "rank"),
    )


def _replication(node: Node) -> Iterator[Metric]:
    unanswered, now_s = node.outbox.requests, time.monotonic()
    yield Metric("duplicates_total", "Writes that came again and were skipped.", node.duplicates)
    yield Metric(
        "resends_total", "Batches sent again because they or their acks were lost.", node.outbox.resends
    )
    yield Metric("replica_lag_writes", "Writes that the next replica has not acknowledged.", len(unanswered))
    yield Metric(
        "replica_lag_seconds",
        "The age of the oldest of those.",
        now_s - next(iter(unanswered.values()), now_s),
    )
