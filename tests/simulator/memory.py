"""Limits on memory in a seed's plan, and the check that no server holds more than its limit.

The check adds up the arrays themselves, and asks nothing of the accounting that it checks.
"""

from dataclasses import replace
from unittest.mock import patch

from psrpc.errors import ResourceExhaustedError
from psrpc.protocol.server import budget
from psrpc.protocol.server.rounds import Rounds
from psrpc.protocol.wire.operation import LOAD, NO_KEYS
from psrpc.spec import empty_bytes


def limit_memory(plan, rng):
    """Leave each server room for a few rows, and let the system refuse it memory for a while."""
    faults = [fault for fault in plan.faults if fault != "squeeze_memory"]
    faults.insert(rng.randint(0, len(faults)), "exhaust_system")
    return replace(plan, faults=faults, room_bytes=rng.choice([0, 1500, 3000, 8000]))


def may_refuse(plan):
    return bool(plan.room_bytes or {"squeeze_memory", "exhaust_system"} & set(plan.faults))


def max_memory_bytes(plan):
    return plan.room_bytes and plan.room_bytes + sum(empty_bytes(spec, plan.shards) for spec in plan.tables)


def without_allowance(plan):
    """What may wait past the limit is far more than a simulation sends."""
    return patch.object(budget, "LEAST_QUEUE_BYTES", 0 if plan.room_bytes else budget.LEAST_QUEUE_BYTES)


def exhaust_system(server, is_headroom_gone):
    """Returns what ends it. With no headroom, a replica cannot even store what its head has ordered."""

    def refuse(*_):
        raise ResourceExhaustedError("the simulated system refused")

    kept = server.node.budget
    kept.check_system, kept._unchecked = refuse, budget.CHECK_BYTES
    if is_headroom_gone:
        kept._map = refuse

    def end():
        kept.check_system = budget.check_headroom
        vars(kept).pop("_map", None)

    return end


class MemoryCheck:
    """Rows that a move, a failover or a new table finds are never refused, so those are allowed for."""

    def __init__(self, server):
        self._server = server
        self._carried_bytes = 0

    def __call__(self):
        server, world = self._server, self._server.world
        if not world.plan.room_bytes:
            return
        node, view = server.node, world.scheduler.view
        nodes = [each.node for each in world.servers.values() if each.is_alive]
        held_bytes = _stored_bytes(node) + _queued_bytes(node)
        if any(chain.since for chain in view.chains) or any(_layout(n.view) != _layout(view) for n in nodes):
            # Twice, since a push becomes a row and its optimizer's state.
            self._carried_bytes = 2 * (held_bytes + sum(map(_queued_bytes, nodes)))
        empty = sum(empty_bytes(table.spec, view.shards) for table in node.replica.tables.values())
        limit = server.me.max_memory_bytes - empty + self._carried_bytes
        assert held_bytes <= limit, f"{server.host} holds {held_bytes} bytes, past its limit of {limit}"
        world.counts["memory half full"] += held_bytes > limit / 2


def _layout(view):
    return view.epoch, [table.id for table in view.tables]


def _stored_bytes(node):
    total = 0
    for table in node.replica.tables.values():
        total += sum((8 + store.record_bytes) * store.size() for store in table.stores())
        writes = [held.operation for held in table.rounds._held]
        total += sum(write.keys.nbytes + write.values.nbytes for write in writes if write.values is not None)
    return total


def _queued_bytes(node):
    """An entry that is sent again on a new stream counts once. A restore's parts on their way do not count."""
    entries = [*node.outbox.requests, *(entry for _, entry in node._stalled)]
    entries = [entry for entry in entries if not _is_restored_part(entry)]
    return sum({(entry.stamp, entry.shards): entry.columns.values.nbytes for entry in entries}.values())


def _is_restored_part(entry):
    """A move's pieces are loads too, but for one server."""
    return not entry.stamp[2] and any(header[1] == LOAD for header in entry.columns.each_header())


ROUNDS_NOT_COUNTED = patch.object(Rounds, "measure", lambda *_: (0, NO_KEYS))
