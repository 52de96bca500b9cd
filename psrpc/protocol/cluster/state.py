"""The scheduler's decisions as a whole. All that must survive a restart is in one `View`."""

import copy
from collections.abc import Iterable, Mapping

from psrpc.errors import ResourceExhaustedError
from psrpc.protocol.cluster.changes import Journal
from psrpc.protocol.cluster.membership import LIVE, RESTART_GRACE_S, SILENT, Membership
from psrpc.protocol.cluster.origin import Origin
from psrpc.protocol.cluster.sessions import Sessions
from psrpc.protocol.wire import features
from psrpc.protocol.wire.clocks import Clock
from psrpc.protocol.wire.failures import SessionEndedError
from psrpc.spec import TableSpec, units
from psrpc.v1 import common_pb2 as pb

MAX_TABLES = 4096


class Cluster:
    def __init__(self, view: pb.View, first_servers: int, timeout_s: float, now_s: float) -> None:
        self.view = view
        self.servers = Membership(view, first_servers, timeout_s, now_s)
        self.journal = Journal(view)
        self.clients = Sessions(view, self.journal, timeout_s, now_s)
        self._tables = {table.spec.name: table for table in view.tables}
        self.calls = 0
        """See `shell.new_call`."""
        self.awaited_restore = ""
        """For status: why a cluster that has lost all its servers is not back yet."""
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

    def check(self, origin: Origin, *, outlives_restores: bool = False) -> None:
        """Refuse a call whose cluster, session or tables have ended since it began."""
        if origin.cluster_id not in ("", self.view.cluster_id):
            raise SessionEndedError(
                "the scheduler has restarted without its state, and now runs a new cluster; connect again"
            )
        if origin.session:
            self.clients.session(origin.session)
        if origin.predates(self.view.cleared) and not outlives_restores:
            raise SessionEndedError(
                "a restore has dropped the tables since this call began; see `psrpc status`, and call again"
            )

    def table(self, name: str) -> pb.Table | None:
        return self._tables.get(name)

    def open_table(self, asked: pb.TableSpec, session_id: int = 0) -> pb.Table:
        group = self.clients.session(session_id).group if session_id else 0
        table = self.table(asked.name)
        spec = TableSpec.from_proto(asked if table is None else table.spec)
        if table is not None:
            spec.check_matches(asked)
        elif len(self._tables) >= MAX_TABLES:
            raise ResourceExhaustedError(f"a cluster has at most {MAX_TABLES} tables; drop some")
        else:
            features.require_for(self.view, [definition := spec.to_proto()])
            table = self._tables[spec.name] = self.journal.add("tables", spec=definition)
        if spec.clocked and group and not table.group:
            self.clients.claim(table, group)
        return table

    def drop_table(self, name: str, now_s: float) -> None:
        self.drop_tables([name], now_s)

    def drop_tables(self, names: Iterable[str], now_s: float) -> None:
        """Those that exist. A ragged table takes its segments with it."""
        if not (leaving := [name for name in names if name in self._tables]):
            return
        if ragged := [name for name in leaving if self._tables[name].spec.max_length]:
            leaving += [table.spec.name for unit in units(self.view.tables, ragged) for table in unit]
        for name in dict.fromkeys(leaving):
            self.clients.release(table := self._tables.pop(name))
            self.journal.remove("tables", table.id)
        if not self._tables:
            self.view.emptied = self.view.version = self.view.version + 1
            self.servers.settle(now_s)  # Lost shards can start afresh.

    def set_ceilings(self, ceilings: Mapping[int, Clock]) -> None:
        """Give these tables these ceilings, and the others none."""
        for table in self.view.tables:
            if table.id in ceilings or table.HasField("ceiling"):
                self.journal.note("tables", table.id)
                table.ClearField("ceiling")
            if table.id in ceilings:
                table.ceiling.SetInParent()
                table.ceiling.generation, table.ceiling.step = ceilings[table.id]

    def clear(self, restoring: str, now_s: float) -> None:
        """Drop every table and end every session. `restoring` is stored in the same step, to outlive a crash."""
        view = self.view
        self.clients.close_all()
        self.journal.remove_all("tables")
        self._tables.clear()
        view.version += 1
        view.cleared, view.restoring, view.restored = view.version, restoring, ""
        self.servers.settle(now_s)

    def begin_restore(self, specs: Iterable[pb.TableSpec], source: str = "") -> list[pb.Table]:
        """Mark these tables as being restored, and make those that are missing. Returns copies."""
        tables = [self.table(spec.name) or self.open_table(spec) for spec in specs]
        since = self.view.version + 1
        for table in tables:
            self.journal.note("tables", table.id)
            table.restoring, table.source = since, source
        return [copy.copy(table) for table in tables]

    def end_restore(self) -> None:
        view = self.view
        restored = [table for table in view.tables if table.restoring]
        for table in restored:
            self.journal.note("tables", table.id)
            table.restoring, table.source = 0, ""
        view.version += 1
        for dropped in view.reloads.keys() - {table.id for table in view.tables}:
            del view.reloads[dropped]
        if view.restoring:
            view.restored, view.restoring = view.restoring, ""
        else:
            view.reloaded = view.version
            view.reloads.update({table.id: view.version for table in restored if table.spec.codec})


def kind_of(spec: pb.TableSpec) -> bytes:
    """Equal for tables that need the same compiled code."""
    rest = copy.copy(spec)
    rest.ClearField("name")
    rest.ClearField("shape")
    return rest.SerializeToString(deterministic=True)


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
        reloads=view.reloads,
    )
