"""What saves, restores, drains and followers ask of the scheduler."""

from typing import Any, Protocol

from psrpc.protocol.cluster.membership import LIVE
from psrpc.protocol.cluster.state import Cluster
from psrpc.protocol.shell import Shell
from psrpc.v1 import common_pb2 as pb


class SchedulerShell(Shell, Protocol):
    cluster: Cluster

    def unix_time(self) -> float: ...

    def publish(self) -> None:
        """Store and send out any change to the cluster, and have `until` look again."""

    async def ask(self, member: pb.Member, method: str, request: Any) -> Any:
        """Call a server. Errors name it. The call ends with UnavailableError once it is no longer live."""


def reachable(cluster: Cluster) -> dict[int, pb.Member]:
    """By id, the live servers that are connected, rather than only remembered from before a restart."""
    detached = {member.id for member in cluster.servers.detached()}
    return {m.id: m for m in cluster.view.servers if m.state == LIVE and m.id not in detached}


def ready_count(cluster: Cluster) -> int:
    """How many servers could take shards now."""
    return len(reachable(cluster).keys() & cluster.servers.eligible())


def new_call(shell: SchedulerShell) -> pb.Clock:
    """A name for a call that is above those of all earlier calls, also after a restart."""
    cluster = shell.cluster
    cluster.calls = max(cluster.calls + 1, int(shell.unix_time() * 1e6))
    return pb.Clock(generation=cluster.view.version, step=cluster.calls)
