"""Naming what a call has waited too long for."""

from psrpc.errors import DeadlineError, Error, UnavailableError
from psrpc.protocol.client.call import Call
from psrpc.protocol.wire.clocks import describe_ranks
from psrpc.protocol.wire.outbox import Outbox
from psrpc.protocol.wire.shard_map import describe
from psrpc.v1 import common_pb2


def explain_wait(call: Call, outbox: Outbox, view: common_pb2.View, timeout_s: float) -> Error:
    # Thousands of queued calls may time out at once, so those must not search.
    parts = outbox.parts() if call.requests_in_flight else ()
    peers = {peer for peer, part in parts if getattr(part.request, "call", None) is call}
    peers = peers or {peer for peer, link in outbox.links.items() if link.parts}  # It is queued behind these.
    links = [(member, outbox.links[member.id]) for member in view.servers if member.id in peers]
    waited = f"for {timeout_s:g} s"
    down = [m for m, link in links if link.send is None or m.state != common_pb2.MEMBER_STATE_LIVE]
    ranks = sorted({rank for _, link in links for rank in link.awaited_ranks})
    error: Error
    if down:
        error = UnavailableError(f"{_names(down)} could not be reached {waited}; see `psrpc status`")
    elif ranks:
        tables = ", ".join(repr(table.spec.name) for table in call.tables)
        error = DeadlineError(f"waited {waited} for {describe_ranks(ranks)} to push to {tables}")
    elif links:
        error = DeadlineError(f"{_names([member for member, _ in links])} did not answer {waited}")
    else:
        error = DeadlineError(f"waited {waited} for this worker's barrier to be released")
    error.applied = "unknown" if call.writes else "none"  # An unsent write may yet be applied.
    return error


def _names(members: list[common_pb2.Member]) -> str:
    return " and ".join(map(describe, members))
