"""A plugin for a follower's server. It notes when a load runs, which a client cannot tell."""

import json
import time
from typing import Any

from psrpc import commands
from psrpc.server.checkpoints import Checkpoints

QUIET_S = 0.1
"""A load is several calls. It has ended once there has been none for this long."""
_load_shards = Checkpoints.load_shards
_began_s: list[float] = []
_ended_s: list[float] = []


async def _timed(self: Checkpoints, request: Any) -> Any:
    _began_s.append(time.monotonic())
    try:
        return await _load_shards(self, request)
    finally:
        _ended_s.append(time.monotonic())


Checkpoints.load_shards = _timed


@commands.handler("load-time")
def _take(_: commands.Node, __: bytes) -> bytes:
    if not _ended_s or len(_ended_s) < len(_began_s) or time.monotonic() < _ended_s[-1] + QUIET_S:
        return b"null"
    times_s = _began_s[0], _ended_s[-1]
    _began_s.clear()
    _ended_s.clear()
    return json.dumps(times_s).encode()
