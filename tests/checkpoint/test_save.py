"""A save against real nodes in one process, where the test decides what happens between its steps."""

import asyncio

import numpy as np
import pytest

from psrpc.checkpoint import manifest
from psrpc.checkpoint.folder import Folder
from psrpc.checkpoint.reader import read_checkpoint
from psrpc.errors import DeadlineError, UnavailableError
from psrpc.protocol.cluster.saving import Save
from psrpc.protocol.server import saving
from psrpc.spec import TableSpec, segment_name
from tests.checkpoint.files import files_under
from tests.checkpoint.wiring import Wiring, until
from tests.protocol.rig import Rig, push

KEYS = list(range(400))
SYNC = TableSpec("t", consistency="sync")


class SaveWiring(Wiring):
    def start(self, patience_s=60):
        return asyncio.create_task(Save(self, Folder.at(self.path), patience_s).run())

    def saved(self):
        table = read_checkpoint(self.path)["t"]
        assert table.keys.tolist() == KEYS
        return set(table.values.ravel().tolist())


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
    return SaveWiring(rig, tmp_path), session, table, late


async def test_shards_that_lag_catch_up_and_none_runs_ahead(tmp_path):
    wiring, session, table, late = half_pushed(tmp_path)
    save = wiring.start()
    await until(lambda: [call[1] for call in wiring.calls].count("SaveParts") == 2)
    wiring.rig.wire.extend(late)
    wiring.rig.call(session, push(table, KEYS))
    await save
    assert wiring.saved() == {2}
    assert set(wiring.rig.rows(session, table, KEYS)) == {3}


async def test_a_worker_that_stalls_in_a_push_is_named_and_the_ceiling_is_lifted(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "WAIT_S", 0.05)
    wiring, *_ = half_pushed(tmp_path)
    with pytest.raises(DeadlineError, match="rank 0 to finish a push to 't'"):
        await wiring.start()
    assert not wiring.view.tables[0].HasField("ceiling")
    assert manifest.FILE not in files_under(tmp_path)


async def test_a_worker_that_dies_in_a_push_does_not_hold_up_a_save(tmp_path):
    wiring, session, *_ = half_pushed(tmp_path)
    save = wiring.start()
    await until(lambda: wiring.calls and wiring.calls[-1][1] == "SaveParts")
    wiring.rig.cluster.clients.close(session.id)
    wiring.publish()
    await save
    assert wiring.saved() == {1, 2}


async def test_a_shard_that_moves_while_it_is_read_is_saved_once_by_its_new_head(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "PART_BYTES", 0)
    monkeypatch.setattr(saving, "SLICE_KEYS", 5)
    rig = Rig("ab", replicas=2)
    session, table = rig.connect(TableSpec("t"))
    rig.call(session, push(table, KEYS))
    wiring = SaveWiring(rig, tmp_path)
    save = wiring.start()
    await until(lambda: files_under(tmp_path))
    rig.cluster.servers.drain("a", False, 0)
    rig.publish()
    assert not rig.nodes["a"].replica.tables[table.id].store.size()
    await save
    assert wiring.saved() == {1}
    assert sorted(name for name, *_ in wiring.calls) == ["a", "b", "b"]


async def test_parts_and_calls_are_bounded(tmp_path, monkeypatch):
    for limit, value in {"PART_BYTES": 12 * 30, "CALL_BYTES": 12 * 100, "SLICE_BYTES": 12 * 7}.items():
        monkeypatch.setattr(saving, limit, value)
    rig = Rig()
    session, table = rig.connect(TableSpec("t"))
    rig.call(session, push(table, KEYS))
    await (wiring := SaveWiring(rig, tmp_path)).start()
    assert wiring.saved() == {1}
    assert max(part.rows for part in manifest.parts_of(manifest.read(Folder.at(tmp_path)))) in range(24, 31)
    assert len(wiring.calls) in (3, 4)


async def test_plain_tables_are_saved_before_rounds_are_cut(tmp_path):
    rig = Rig()
    _, weights, journal = rig.connect(SYNC, TableSpec("journal"), workers=1)
    await (wiring := SaveWiring(rig, tmp_path)).start()
    order = [getattr(request, "table", method) for _, method, request in wiring.calls]
    assert order == [journal.id, "GetRounds", weights.id]


async def test_rounds_that_go_on_without_the_scheduler_are_cut_again(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "SLICE_KEYS", 50)
    rig = Rig()
    session, table = rig.connect(SYNC, workers=1)
    rig.call(session, push(table, KEYS))
    save = (wiring := SaveWiring(rig, tmp_path)).start()
    await until(lambda: wiring.calls and wiring.calls[-1][1] == "SaveParts")
    rig.call(session, push(table, KEYS))
    rig.nodes["a"].heed_ceilings(False, 0)
    await save
    assert wiring.saved() == {2}
    assert [call[1] for call in wiring.calls].count("GetRounds") == 2


async def test_the_time_that_a_head_spent_writing_does_not_count_against_the_next(tmp_path):
    rig = Rig("ab", replicas=2)
    session, table = rig.connect(TableSpec("t"))
    rig.call(session, push(table, KEYS))
    ask = (wiring := SaveWiring(rig, tmp_path)).ask

    async def lose_shards_late(member, method, request):
        if len(wiring.calls) >= 2:
            return await ask(member, method, request)
        wiring.calls.append(None)
        rig.now_s += 100
        rig.cluster.servers.drain("a", False, 0)
        rig.publish()
        raise UnavailableError("the shards moved")

    wiring.ask = lose_shards_late
    await wiring.start(patience_s=3)
    assert wiring.saved() == {1}


def ragged(consistency="async"):
    lengths = TableSpec("r", dtype="int32", max_length=8, consistency=consistency)
    return lengths, TableSpec(segment_name("r", 0), 8, "int32", consistency=consistency)


@pytest.mark.parametrize("consistency", ["async", "sync"])
async def test_each_key_of_a_ragged_table_is_saved_at_one_instant(tmp_path, monkeypatch, consistency):
    monkeypatch.setattr(saving, "SLICE_KEYS", 20)
    rig = Rig("ab")
    session, *tables = rig.connect(*ragged(consistency), workers=1)
    save = (SaveWiring(rig, tmp_path)).start()
    while not save.done():
        rig.call(session, *[push(table, KEYS) for table in tables])
        await asyncio.sleep(0)
    await save
    lengths, numbers = read_checkpoint(tmp_path).values()
    assert lengths.keys.tolist() == numbers.keys.tolist() == KEYS
    assert (lengths.values == numbers.values).all()
    assert (len(np.unique(lengths.values)) == 1) == (consistency == "sync")


async def test_a_segment_that_is_created_during_a_save_is_not_left_out(tmp_path):
    rig = Rig()
    lengths, segment = ragged()
    rig.connect(lengths)
    save = (wiring := SaveWiring(rig, tmp_path)).start()
    await until(lambda: wiring.calls)
    session, *tables = rig.connect(lengths, segment)
    rig.call(session, *[push(table, KEYS) for table in tables])
    await save
    assert [table.keys.tolist() for table in read_checkpoint(tmp_path).values()] == [KEYS, KEYS]


async def test_a_server_that_knows_no_companions_is_asked_for_each_table(tmp_path):
    rig = Rig("ab")
    session, *tables = rig.connect(*ragged())
    rig.call(session, *[push(table, KEYS) for table in tables])
    wiring = SaveWiring(rig, tmp_path)
    ask = wiring.ask

    async def ask_released(member, method, request):
        if member.name == "a":
            request.ClearField("companions")
        return await ask(member, method, request)

    wiring.ask = ask_released
    await wiring.start()
    assert [table.keys.tolist() for table in read_checkpoint(tmp_path).values()] == [KEYS, KEYS]
    assert sorted(name for name, *_ in wiring.calls) == ["a", "a", "b"]
