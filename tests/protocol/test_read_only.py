"""What the scheduler and a server decide about readers, and what a reader's session does by itself."""

import numpy as np
import pytest

from psrpc.errors import InvalidArgumentError, PermissionDeniedError
from psrpc.protocol.client.steps import Step, Write
from psrpc.protocol.wire.operation import ASSIGN, DELETE, ENTER, LOAD, PUSH, SET_LR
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
