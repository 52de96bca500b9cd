"""The shells of a scheduler and its servers around a `Rig`, joined by plain function calls."""

import asyncio
import time

from psrpc.checkpoint import manifest
from psrpc.checkpoint.folder import Folder
from psrpc.protocol.client.call import OpenTable
from psrpc.protocol.cluster.restoring import Restore
from psrpc.runtime.shell import AsyncioShell
from psrpc.server.checkpoints import Checkpoints
from psrpc.spec import TableSpec
from psrpc.v1 import server_pb2

_METHODS = {
    "GetRounds": "get_rounds",
    "SaveParts": "save_parts",
    "LoadParts": "load_parts",
    "LoadShards": "load_shards",
}


async def until(condition):
    while not condition():
        await asyncio.sleep(0)


class Wiring(AsyncioShell):
    server_shell = None

    def __init__(self, rig, path):
        super().__init__(until)
        self.rig, self.cluster, self.publish, self.path = rig, rig.cluster, rig.publish, path
        self.view, self.calls, self.unix_time = rig.cluster.view, [], time.time
        self.hosts = {name: _Host(rig, node, path) for name, node in rig.nodes.items()}

    def now_s(self):
        return self.rig.now_s

    async def restore(self):
        folder = Folder.at(self.path)
        await Restore(self, folder, manifest.read_complete(folder), is_tracked=True).run()

    async def ask(self, member, method, request):
        self.calls.append((member.name, method, request))
        if method == "GetStats":
            node = self.hosts[member.name].node
            rows = {at: t.store.size(t.flags(node.duties.headed)) for at, t in node.replica.tables.items()}
            return server_pb2.GetStatsResponse(tables=[{"table": at, "head_rows": rows[at]} for at in rows])
        if method != "PrepareTable":
            return await getattr(Checkpoints(self.hosts[member.name], self.server_shell), _METHODS[method])(
                request
            )


class _Host:
    def __init__(self, rig, node, path):
        self.node, self.checkpoint_roots, self.until = node, [str(path)], until
        self._rig, self._session, self.wake = rig, None, rig.deliver

    async def client(self):
        """All servers share a session, since each of a thousand would have a thousand streams."""
        rig = self._rig
        if not (rig.sessions and rig.cluster.clients.is_live(rig.sessions[-1].id)):
            rig.connect()
        self._session = rig.sessions[-1]
        return self

    def adopt(self, definition):
        table = OpenTable(definition.id, TableSpec.from_proto(definition.spec))
        return self._session.tables.setdefault(table.id, table)

    async def perform(self, call):
        if error := self._rig.call(self._session, *call.steps).outcome():
            raise error
