"""What the scheduler and a server decide about readers, and what a reader's session does by itself."""

import numpy as np
import pytest

from psrpc.errors import DataLostError, InvalidArgumentError, PermissionDeniedError, UnavailableError
from psrpc.protocol.client.call import Call
from psrpc.protocol.client.session import MAX_REREADS, Limits
from psrpc.protocol.client.steps import Step, Write
from psrpc.protocol.wire.operation import ASSIGN, COUNT, DELETE, ENTER, LOAD, PUSH, SCAN, SET_LR
from psrpc.spec import TableSpec
from psrpc.v1 import server_pb2 as pb
from tests.protocol.rig import FORMS, Rig, encode, make_cluster, open_session, pull, push

KEYS = list(range(40))


def follow(rig):
    rig.cluster.view.following = "folder"
    rig.cluster.view.version += 1
    rig.publish()


def writes(table):
    keys, rows = np.array(KEYS, np.uint64), np.ones((len(KEYS), 1), np.float32)
    yield from (Write(table.id, kind, keys, rows, rows.dtype) for kind in (PUSH, ASSIGN, LOAD))
    yield Write(table.id, DELETE, keys, None, rows.dtype)
    yield Step(table.id, SET_LR, lr=1.0)
    yield Step(table.id, ENTER)


@pytest.mark.parametrize("is_follower", [False, True])
def test_servers_refuse_a_readers_writes(is_follower):
    rig = Rig("ab", replicas=2)
    writer, table = rig.connect(TableSpec("t"))
    rig.call(writer, push(table, KEYS, 5))
    reader, table = rig.connect(TableSpec("t"), read_only=not is_follower)
    if is_follower:
        follow(rig)
    for step in writes(table):
        error = rig.call(reader, step).outcome()
        assert isinstance(error, PermissionDeniedError) and error.applied == "none"
        assert ("follower" in str(error)) == is_follower
    assert rig.rows(reader, table, KEYS) == [5] * len(KEYS)


@pytest.mark.parametrize("form", FORMS)
def test_the_read_token_changes_nothing_in_a_writers_name(form):
    rig = Rig()
    writer, table = rig.connect(TableSpec("t", consistency="sync"), workers=1)
    node, answers = rig.nodes["a"], []

    def send(step, **fields):
        inbox = node.open_inbox(lambda header, *_: answers.append(header), read_only=True)
        inbox.restart(node.epoch)  # The role outlasts an epoch.
        step.clock = table.clock[0], 7
        batch = pb.Batch(index=1, session=writer.id, sequence=99, settled=98, **fields)
        request, payload = encode(node.epoch, batch, [step], form)
        inbox.receive(request, memoryview(payload), 0)
        return inbox.broken

    for step in (*writes(table), Step(table.id, PUSH), pull(table, KEYS)):
        assert send(step) is None
        assert pb.ExchangeResponse.FromString(answers.pop()).ack.results[0].failure.code == 7
    assert "read token" in str(send(push(table, KEYS), stamp={"epoch": node.epoch, "count": 1}))
    rig.call(writer, push(table, KEYS, 2))  # Its sequence and its round are still free.
    assert rig.rows(writer, table, KEYS) == [2] * len(KEYS)


def test_a_reader_is_no_worker_and_finds_no_writers_session():
    cluster = make_cluster()
    writer = open_session(cluster, nonce="same")
    reader = open_session(cluster, nonce="same", read_only=True)
    assert reader.session != writer.session and reader.read_only and not writer.read_only
    assert open_session(cluster, nonce="same", read_only=True).session == reader.session
    assert cluster.clients.client_count == 1
    for asked in ({"workers": 2}, {"rank": 0}, {"restorer": True}):
        with pytest.raises(PermissionDeniedError, match="no rank"):
            open_session(cluster, read_only=True, **asked)


def test_every_session_of_a_follower_is_a_reader():
    cluster = make_cluster()
    cluster.view.following = "folder"
    opened = open_session(cluster, workers=2, rank=1)
    assert opened.read_only and opened.follower and not opened.group


def test_readers_are_refused_beside_an_old_server():
    cluster = make_cluster("ab")
    cluster.view.servers[1].ClearField("features")
    with pytest.raises(InvalidArgumentError, match=r"server b .* too old for read-only"):
        open_session(cluster, read_only=True)


def found(rig):
    return {table.spec.name: table for table in rig.cluster.view.tables}


def remake(rig, spec, value):
    """Drop a table, and make another of its name."""
    rig.cluster.drop_table(spec.name, 0)
    writer, table = rig.connect(spec)
    rig.call(writer, push(table, KEYS, value))


def end_a_restore(rig, *names):
    """The servers hear of it, or only those named."""
    view = rig.cluster.view
    view.reloaded = view.version = view.version + 1
    for name in names or rig.nodes:
        rig.nodes[name].set_view(type(view).FromString(view.SerializeToString()), 0)


def overwrite(rig, table, value):
    for node in rig.nodes.values():
        store = node.replica.tables[table.id].store
        store.assign(np.array(KEYS, np.uint64), np.full((len(KEYS), 1), value, np.float32))


@pytest.mark.parametrize(("names", "chunk_bytes"), [("ab", 2**20), ("a", 64)])
def test_a_pull_that_straddles_a_restore_is_read_again(names, chunk_bytes):
    rig = Rig(names)
    session, table = rig.connect(TableSpec("t"), limits=Limits(chunk_bytes=chunk_bytes))
    call = rig.submit(session, step := pull(table, KEYS))
    rig.deliver_one()
    overwrite(rig, table, 9)
    end_a_restore(rig)
    rig.deliver()
    assert call in session.finished and call.rereads == 1 and (step.finish() == 9).all()
    assert rig.call(session, pull(table, KEYS)).rereads == 0
    assert not session.unanswered_bytes and not table.reads_in_flight


def test_only_the_reads_are_repeated_and_before_the_next_round():
    rig = Rig("ab")
    session, table = rig.connect(TableSpec("t", consistency="sync"), workers=1)
    call = rig.submit(session, push(table, KEYS), step := pull(table, KEYS))
    rig.submit(session, push(table, KEYS, 10))
    rig.deliver_one()
    end_a_restore(rig)
    rig.deliver()
    assert call.rereads == 1 and (step.finish() == 1).all()
    assert rig.rows(session, table, KEYS) == [11] * len(KEYS)


def test_a_repeat_waits_for_a_server_whose_view_is_late():
    rig = Rig("ab")
    session, table = rig.connect(TableSpec("t"))
    rig.call(session, push(table, KEYS))
    end_a_restore(rig, "a")
    call = rig.call(session, count := Step(table.id, COUNT))
    assert call in session.calls and call.rereads == 1
    rig.publish()
    assert call.rereads == 1 and sum(result.count for result, _ in count.results) == len(KEYS)


def test_repeats_have_a_bound():
    rig = Rig("ab")
    session, table = rig.connect(TableSpec("t"))
    call = rig.submit(session, pull(table, KEYS))
    while rig.wire:
        rig.deliver_one()
        end_a_restore(rig)
    assert call.rereads == MAX_REREADS and "restores in a row" in str(call.outcome())


def test_rows_may_overwrite_their_keys_and_still_be_read_again():
    rig = Rig("ab")
    session, table = rig.connect(TableSpec("t", dtype="int64"))
    rig.call(session, push(table, KEYS, 77))
    keys = np.array(KEYS, np.uint64)
    rig.submit(session, type(pull(table, []))(table.id, table.spec, keys, keys.view(np.int64)[:, None]))
    rig.deliver_one()
    end_a_restore(rig)
    rig.deliver()
    assert (keys == 77).all()


def test_a_reader_follows_a_table_that_is_made_again():
    rig = Rig("ab")
    reader, table, other = rig.connect(TableSpec("t"), TableSpec("other"), read_only=True)
    remake(rig, TableSpec("t"), 3)
    call = rig.call(reader, pull(other, KEYS), step := pull(table, KEYS))
    assert list(reader.held) == [call] and rig.rows(reader, other, [1]) == [0]
    reader.retry([call], found(rig), 0)
    rig.deliver()
    assert call.outcome() is None and (step.finish() == 3).all()


@pytest.mark.parametrize(
    ("spec", "text"),
    [
        (None, "has been dropped"),
        (TableSpec("t", dim=2), "opened with dim=1 .* now has dim=2"),
        (TableSpec("t", dtype="int32"), "dtype=float32.* dtype=int32"),
        (TableSpec("t", shape=(1,)), r"now has shape=\(1,\)"),
    ],
)
def test_a_reader_is_told_of_a_table_that_no_longer_fits(spec, text):
    rig = Rig()
    reader, table = rig.connect(TableSpec("t"), read_only=True)
    rig.cluster.drop_table("t", 0)
    rig.connect(*filter(None, [spec]))
    call = rig.call(reader, pull(table, KEYS))
    reader.retry([call], found(rig), 0)
    with pytest.raises(InvalidArgumentError, match=text):
        raise call.outcome()
    remake(rig, TableSpec("t"), 4)  # The handle works again once the table is back.
    assert reader.adopt(found(rig)["t"].id, TableSpec("t")) is table
    assert rig.rows(reader, table, [1]) == [4]


def test_a_reader_moves_to_a_cluster_where_its_tables_have_each_others_ids():
    old, new = Rig(), Rig()
    reader, a, b = old.connect(TableSpec("a"), TableSpec("b"), read_only=True)
    writer, new_b, new_a = new.connect(TableSpec("b"), TableSpec("a"))
    assert (a.id, b.id) == (new_b.id, new_a.id)
    new.call(writer, push(new_a, KEYS, 1), push(new_b, KEYS, 2))
    in_flight, meanwhile, made_before = (pull(a, KEYS) for _ in range(3))
    old.submit(reader, in_flight)
    reader.lapse()
    old.submit(reader, meanwhile)
    reader.reopen(open_session(new.cluster, read_only=True).session, new.cluster.view, found(new), 0)
    new.sessions.append(reader)
    new.publish()
    new.call(reader, made_before)
    assert not reader.calls
    assert all((step.finish() == 1).all() for step in (in_flight, meanwhile, made_before))
    assert new.rows(reader, b, [1]) == [2]


def test_a_scan_does_not_go_on_among_other_shards():
    rig = Rig()
    reader, table = rig.connect(TableSpec("t"), read_only=True)
    call = Call([table], [Step(table.id, SCAN)])
    call.shards, call.shard_count = 1 << 20, 32
    reader.submit(call, 0)
    assert "call items() again" in str(call.outcome())


def test_a_held_call_ends_at_its_deadline_with_the_cause():
    rig = Rig("ab")
    reader, table = rig.connect(TableSpec("t"), limits=Limits(timeout_s=5), read_only=True)
    rig.cluster.servers.detach("b", 0)
    rig.cluster.servers.found_gone("b", 0)
    rig.publish()
    lost = rig.call(reader, pull(table, KEYS))
    reader.retry([lost], found(rig), 0)
    assert lost in reader.held and not rig.wire  # The other server is not asked again in vain.
    reader.tick(5)
    assert isinstance(lost.outcome(), DataLostError) and "waited 5 s" in str(lost.outcome())
    reader.lapse()
    reader.obstacle = UnavailableError("the scheduler cannot be reached")
    call = rig.submit(reader, pull(table, KEYS))
    reader.tick(5)
    assert "scheduler cannot be reached" in str(call.outcome()) and not reader.calls
