"""A save against real nodes in one process, where the test decides what happens between its steps."""

import asyncio
from types import SimpleNamespace

import pytest

from psrpc.checkpoint import manifest
from psrpc.checkpoint.folder import Folder
from psrpc.checkpoint.reader import read_checkpoint
from psrpc.errors import DeadlineError
from psrpc.scheduler.save import Save
from psrpc.server import checkpoints
from psrpc.spec import TableSpec
from tests.checkpoint.files import files_under
from tests.protocol.rig import Rig, push

KEYS = list(range(400))
SYNC = TableSpec("t", consistency="sync")


class Wiring:
    """Stands for the scheduler's state and its calls to servers."""

    def __init__(self, rig, path):
        self.rig, self.view, self.publish, self.path = rig, rig.cluster.view, rig.publish, path
        self.cluster, self.calls = rig.cluster, []
        self.servers = {
            name: checkpoints.Checkpoints(
                SimpleNamespace(node=node, checkpoint_roots=[str(path)], until=until)
            )
            for name, node in rig.nodes.items()
        }

    def reachable(self):
        return {member.id: member for member in self.view.servers}

    async def ask(self, member, method, request):
        self.calls.append((member.name, method, request))
        server = self.servers[member.name]
        return await {"GetRounds": server.get_rounds, "SaveParts": server.save_parts}[method](request)

    def start(self):
        return asyncio.create_task(Save(self, self, Folder.at(self.path), 60).run())

    def saved(self):
        table = read_checkpoint(self.path)["t"]
        assert table.keys.tolist() == KEYS
        return set(table.values.ravel().tolist())


async def until(condition):
    while not condition():
        await asyncio.sleep(0)


def half_pushed(tmp_path):
    """Server a has closed round 2. The push has yet to reach b, and is returned."""
    rig = Rig("ab")
    session, table = rig.connect(SYNC, workers=1)
    rig.call(session, push(table, KEYS))
    rig.submit(session, push(table, KEYS))
    late = [message for message in rig.wire if message[0].__self__ in rig.nodes["b"].inboxes]
    for message in late:
        rig.wire.remove(message)
    rig.deliver()
    return Wiring(rig, tmp_path), session, table, late


async def test_shards_that_lag_catch_up_and_none_runs_ahead(tmp_path):
    wiring, session, table, late = half_pushed(tmp_path)
    saving = wiring.start()
    await until(lambda: [call[1] for call in wiring.calls].count("SaveParts") == 2)
    wiring.rig.wire.extend(late)
    wiring.rig.call(session, push(table, KEYS))
    await saving
    assert wiring.saved() == {2}
    assert set(wiring.rig.rows(session, table, KEYS)) == {3}


async def test_a_worker_that_stalls_in_a_push_is_named_and_the_ceiling_is_lifted(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "WAIT_S", 0.05)
    wiring, *_ = half_pushed(tmp_path)
    with pytest.raises(DeadlineError, match="rank 0 to finish a push to 't'"):
        await wiring.start()
    assert not wiring.view.tables[0].HasField("ceiling")
    assert manifest.FILE not in files_under(tmp_path)


async def test_a_worker_that_dies_in_a_push_does_not_hold_up_a_save(tmp_path):
    wiring, session, *_ = half_pushed(tmp_path)
    saving = wiring.start()
    await until(lambda: wiring.calls and wiring.calls[-1][1] == "SaveParts")
    wiring.rig.cluster.clients.close(session.id)
    wiring.publish()
    await saving
    assert wiring.saved() == {1, 2}


async def test_a_shard_that_moves_while_it_is_read_is_saved_once_by_its_new_head(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "PART_BYTES", 12 * 5)
    rig = Rig("ab", replicas=2)
    session, table = rig.connect(TableSpec("t"))
    rig.call(session, push(table, KEYS))
    wiring = Wiring(rig, tmp_path)
    saving = wiring.start()
    await until(lambda: files_under(tmp_path))
    rig.cluster.servers.drain("a", False, 0)
    rig.publish()
    assert not rig.nodes["a"].replica.tables[table.id].store.size()
    await saving
    assert wiring.saved() == {1}
    assert sorted(name for name, *_ in wiring.calls) == ["a", "b", "b"]


async def test_parts_and_calls_are_bounded(tmp_path, monkeypatch):
    for limit, value in {"PART_BYTES": 12 * 30, "CALL_BYTES": 12 * 100, "SLICE_KEYS": 7}.items():
        monkeypatch.setattr(checkpoints, limit, value)
    rig = Rig()
    session, table = rig.connect(TableSpec("t"))
    rig.call(session, push(table, KEYS))
    await (wiring := Wiring(rig, tmp_path)).start()
    assert wiring.saved() == {1}
    assert max(part.rows for part in manifest.parts_of(manifest.read(Folder.at(tmp_path)))) == 30
    assert len(wiring.calls) in (3, 4)


async def test_plain_tables_are_saved_before_rounds_are_cut(tmp_path):
    rig = Rig()
    _, weights, journal = rig.connect(SYNC, TableSpec("journal"), workers=1)
    await (wiring := Wiring(rig, tmp_path)).start()
    order = [getattr(request, "table", method) for _, method, request in wiring.calls]
    assert order == [journal.id, "GetRounds", weights.id]
