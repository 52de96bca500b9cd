"""Having every shard's head do something, while shards move and fail over."""

import math
from collections.abc import Awaitable, Callable

from psrpc.errors import DataLostError, DeadlineError, UnavailableError
from psrpc.protocol.cluster.shell import SchedulerShell, reachable
from psrpc.protocol.shell import for_each
from psrpc.protocol.wire.shard_map import head_routes, last_holders
from psrpc.protocol.wire.shards import Shards, every_shard
from psrpc.v1 import common_pb2

PATIENCE_S = 20.0
RETRY_S = 0.1
MAX_MOVES = 20
"""How often shards may change heads while none of them gets done."""
UNITS_AT_ONCE = 2
Ask = Callable[[common_pb2.Member, Shards], Awaitable[Shards]]


def lost_shards(view: common_pb2.View) -> Shards:
    return every_shard(view.shards) & ~sum(head_routes(view).values())


async def cover(shell: SchedulerShell, left: Shards, ask: Ask, patience_s: float = PATIENCE_S) -> None:
    """Call `ask` on heads, following moves and failovers, until it has returned all of these shards.

    `patience_s` is how long shards may go without a head that answers.
    """
    view = shell.cluster.view
    give_up_s, moves, trouble = math.inf, 0, ""

    async def try_head(route: tuple[common_pb2.Member, Shards]) -> None:
        nonlocal left, trouble
        try:
            done = await ask(*route)
            left &= ~done
        except UnavailableError as error:
            trouble = f" ({error})"

    while before := left:
        if lost := left & lost_shards(view):
            raise DataLostError(
                f"the last copy of some shards has gone with {last_holders(view, lost)}; "
                "restore a checkpoint or drop every table"
            )
        if shell.now_s() > give_up_s:
            raise DeadlineError(  # A caller would try again for ever after UnavailableError.
                f"{last_holders(view, left)} could not be reached for {patience_s:g} s{trouble}; "
                "see `psrpc status`"
            )
        live, heads = reachable(shell.cluster), head_routes(view)
        routes = [(live[head], heads[head] & left) for head in heads if head in live and heads[head] & left]
        await for_each(shell, routes, try_head)
        if left != before:
            give_up_s, moves = math.inf, 0
            continue
        # A head may have worked for long before it lost its shards. Their next head gets time of its own.
        has_moved = any(left & shards & ~heads.get(head, 0) for head, shards in head_routes(view).items())
        if give_up_s == math.inf or (has_moved and (moves := moves + 1) < MAX_MOVES):
            give_up_s = shell.now_s() + patience_s
        await shell.sleep(RETRY_S)
