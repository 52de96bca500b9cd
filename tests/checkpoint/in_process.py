"""A whole cluster in one thread, with its real queue of saves and restores."""

import asyncio

import numpy as np

from psrpc.checkpoint import manifest, parts
from psrpc.checkpoint.folder import Folder
from psrpc.errors import UnavailableError
from psrpc.protocol.client.call import OpenTable
from psrpc.protocol.client.steps import Write
from psrpc.protocol.cluster.checkpoints import CheckpointQueue
from psrpc.protocol.cluster.following import Follower
from psrpc.protocol.cluster.saving import Wanted
from psrpc.protocol.wire.operation import ASSIGN, DELETE
from psrpc.spec import TableSpec
from tests.checkpoint.wiring import Wiring, until
from tests.protocol.rig import Rig, push


class InProcess(Wiring):
    def __init__(self, path, names="ab", replicas=1, keep=3, **options):
        super().__init__(Rig(names, replicas, **options), path)
        self.server_shell, self.between_steps = self, lambda: None
        self.queue = CheckpointQueue(
            self, Folder.at(path), [str(path)], first=None, every_s=None, keep=keep, incremental=True
        )
        self.publish()

    async def blocking(self, function, *arguments):
        return function(*arguments)

    async def sleep(self, delay_s):
        self.rig.now_s += delay_s
        self.rig.deliver()
        self.between_steps()
        await asyncio.sleep(0)

    async def ask(self, member, method, request):
        name, call = member.name, asyncio.ensure_future(super().ask(member, method, request))
        try:
            await until(lambda: call.done() or name not in self.rig.nodes)
        finally:
            is_cut = call.cancel()
        if is_cut:
            raise UnavailableError(f"{name} stopped answering")
        return call.result()

    async def do(self, work):
        running = asyncio.create_task(self.queue.run())
        try:
            return await work
        finally:
            running.cancel()

    async def save(self, name, incremental=True, **wanted):
        await self.do(self.queue.save(name, Wanted(incremental, **wanted)))
        return {table.spec.name: table for table in manifest.read(Folder.at(self.path / name)).tables}

    async def restore(self, name, tables=None, **options):
        return await self.do(self.queue.restore(name, tables, **options))

    def open(self, spec):
        """A session and a table. A name opens one that exists."""
        if isinstance(spec, str):
            spec = TableSpec.from_proto(self.cluster.table(spec).spec)
        if not (self.rig.sessions and self.cluster.clients.is_live(self.rig.sessions[-1].id)):
            self.rig.connect()
        session, definition = self.rig.sessions[-1], self.cluster.open_table(spec.to_proto())
        self.publish()
        return session, session.tables.setdefault(definition.id, OpenTable(definition.id, spec))

    def push(self, spec, keys, value=1):
        session, table = self.open(spec)
        assert self.rig.call(session, push(table, list(keys), value)).outcome() is None

    def assign(self, spec, keys, value):
        session, table = self.open(spec)
        values = np.full((len(keys), table.spec.dim), value, table.spec.dtype)
        self.rig.call(session, Write(table.id, ASSIGN, np.array(keys, np.uint64), values, values.dtype))

    def delete(self, spec, keys):
        session, table = self.open(spec)
        self.rig.call(session, Write(table.id, DELETE, np.array(keys, np.uint64), None, table.spec.number))

    def state(self):
        """By table, every key's columns, straight from the stores. All replicas must agree."""
        found = {}
        for definition in self.view.tables:
            rows = found[definition.spec.name] = {}
            for node in self.rig.nodes.values():
                table = node.replica.tables.get(definition.id)
                for store in table.stores() if table else ():
                    for keys in store.key_runs(table.flags(node.duties.held), 2**20):
                        columns = parts.to_columns(store.spec, [store.export(keys)])
                        for at, key in enumerate(columns.pop("keys").tolist()):
                            row = {name: column[at].tolist() for name, column in columns.items()}
                            assert rows.setdefault(key, row) == row
        return found

    def values(self):
        """The same for the values alone, without candidates."""
        return {
            name: {
                key: row["values"]
                for key, row in rows.items()
                if "idle-ns" not in row or not isinstance(row["values"][0], int)
            }
            for name, rows in self.state().items()
        }

    def kill(self, name):
        self.cluster.servers.detach(name, self.rig.now_s)
        self.cluster.servers.found_gone(name, self.rig.now_s)
        del self.rig.nodes[name]
        self.publish()


class Following(InProcess):
    def __init__(self, path, names="xyz", replicas=1, **options):
        super().__init__(path, names, replicas, **options)
        self.view.following, self.view.version = str(path), self.view.version + 1
        self.publish()
        self.follower = Follower(self, Folder.at(path))

    async def poll(self):
        """Returns the checkpoint's name and the problem."""
        await self.follower.poll()
        status = self.follower.status()
        return status.checkpoint.rpartition("/")[2], status.problem


def rows_in(table, **kind):
    kind = {"removed": False, "candidates": False} | kind
    return sum(part.rows for part in table.parts if all(getattr(part, k) == v for k, v in kind.items()))
