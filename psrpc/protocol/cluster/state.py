"""The scheduler's decisions as a whole. All that must survive a restart is in one `View`."""

from collections.abc import Mapping

from psrpc.errors import ResourceExhaustedError
from psrpc.protocol.cluster.membership import LIVE, RESTART_GRACE_S, SILENT, Membership
from psrpc.protocol.cluster.sessions import Sessions
from psrpc.protocol.wire.clocks import Clock
from psrpc.spec import TableSpec
from psrpc.v1 import common_pb2 as pb

MAX_TABLES = 4096


class Cluster:
    def __init__(self, view: pb.View, first_servers: int, timeout_s: float, now_s: float) -> None:
        self.view = view
        self.servers = Membership(view, first_servers, timeout_s, now_s)
        self.clients = Sessions(view, timeout_s, now_s)
        self._timeout_s = timeout_s
        self._ticked_s = now_s
        self._alone_until_s = now_s

    def tick(self, now_s: float) -> None:
        """Call several times a second."""
        if (pause_s := now_s - self._ticked_s) > max(self._timeout_s / 4, 0.25):
            self.servers.forgive(pause_s)
            self.clients.forgive(pause_s)
        elif now_s < self._alone_until_s:
            self.clients.forgive(pause_s)
        self._ticked_s = now_s
        self.servers.tick(now_s)
        states = {member.state for member in self.view.servers}
        if SILENT in states and LIVE not in states:  # It may be the scheduler that is cut off.
            self._alone_until_s = now_s + RESTART_GRACE_S
        self.clients.tick(now_s)

    def open_table(self, asked: pb.TableSpec, session_id: int = 0) -> pb.Table:
        group = self.clients.session(session_id).group if session_id else 0
        table = next((table for table in self.view.tables if table.spec.name == asked.name), None)
        spec = TableSpec.from_proto(asked if table is None else table.spec)
        if table is not None:
            spec.check_matches(asked)
        elif len(self.view.tables) >= MAX_TABLES:
            raise ResourceExhaustedError(f"a cluster has at most {MAX_TABLES} tables; drop some")
        else:
            self.view.version += 1
            table = self.view.tables.add(id=self.view.version, spec=spec.to_proto())
        if spec.clocked and group and not table.group:
            self._claim(table, group)
        return table

    def drop_table(self, name: str, now_s: float) -> None:
        for table in self.view.tables:
            if table.spec.name == name:
                self.view.tables.remove(table)
                self.view.version += 1
                self.servers.settle(now_s)
                return

    def set_ceilings(self, ceilings: Mapping[int, Clock]) -> None:
        """Give these tables these ceilings, and the others none."""
        if ceilings or any(table.HasField("ceiling") for table in self.view.tables):
            for table in self.view.tables:
                table.ClearField("ceiling")
                if table.id in ceilings:
                    table.ceiling.SetInParent()
                    table.ceiling.generation, table.ceiling.step = ceilings[table.id]
            self.view.version += 1

    def clear(self, restoring: str, now_s: float) -> None:
        """Drop every table and end every session. `restoring` is stored in the same step, to outlive a crash."""
        self.view.restoring = restoring
        del self.view.tables[:]
        self.view.version += 1
        self.clients.close_all()
        self.servers.settle(now_s)

    def end_restore(self) -> None:
        self.view.restoring = ""
        self.view.version += 1

    def _claim(self, table: pb.Table, group: int) -> None:
        self.view.version += 1
        table.group = group
        table.claimed = self.view.version


def for_clients(view: pb.View) -> pb.View:
    """What a client routes by."""
    return pb.View(
        cluster_id=view.cluster_id,
        version=view.version,
        epoch=view.epoch,
        shards=view.shards,
        replicas=view.replicas,
        servers=view.servers,
        chains=view.chains,
    )
