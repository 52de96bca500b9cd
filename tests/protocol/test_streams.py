"""An `Outbox` and an `Inbox`, with chosen messages lost between them."""

from unittest.mock import Mock

import pytest

from psrpc.kernels.columns import HEADER_BYTES
from psrpc.protocol.client.session import Limits
from psrpc.protocol.wire.inbox import MAX_UNANSWERED
from psrpc.protocol.wire.resend import QUIET_FLOOR_S
from psrpc.spec import TableSpec
from psrpc.v1 import server_pb2 as pb
from tests.protocol.rig import Rig, pull, push


@pytest.fixture
def rig():
    return Rig()


@pytest.fixture
def client(rig):
    return rig.connect(TableSpec("t"))


def test_a_gap_holds_later_batches_and_is_repaired_without_a_timer(rig, client):
    session, table = client
    calls = [rig.submit(session, push(table, [key])) for key in (1, 2)]
    rig.wire.popleft()
    rig.deliver_one()
    assert rig.nodes["a"].replica.tables[table.id].store.size() == 0
    rig.deliver()
    assert session.finished == calls and session.outbox.resends == 1


@pytest.mark.parametrize("lost", ["batch", "ack"])
def test_the_timer_repairs_a_last_loss_and_the_push_counts_once(rig, client, lost):
    session, table = client
    call = rig.submit(session, push(table, [1]))
    if lost == "ack":
        rig.deliver_one()
    rig.wire.clear()
    assert session.tick(0) == QUIET_FLOOR_S and not rig.wire
    session.tick(QUIET_FLOOR_S)
    rig.deliver()
    assert session.finished == [call]
    assert rig.rows(session, table, [1]) == [1]


def test_a_slow_server_is_probed_but_sent_nothing_twice(rig, client):
    session, table = client
    rig.submit(session, push(table, [1]))
    session.tick(1)
    rig.deliver()
    assert session.finished and session.outbox.resends == 0


def test_a_batch_waits_for_the_view_that_its_sender_had(rig, client):
    session, table = client
    rig.cluster.open_table(TableSpec("other").to_proto())
    session.set_view(rig.cluster.view, 0)
    call = rig.call(session, push(table, [1]))
    assert not session.finished
    rig.publish()
    assert session.finished == [call]


def test_an_old_epoch_is_answered_as_stale(rig, client):
    node, sent = rig.nodes["a"], []
    inbox = node.open_inbox(lambda header, *_: sent.append(pb.ExchangeResponse.FromString(header)))
    inbox.receive(pb.ExchangeRequest(epoch=node.epoch - 1, batch=pb.Batch(index=1)), memoryview(b""), 0)
    assert sent == [pb.ExchangeResponse(epoch=node.epoch, stale=pb.Stale())]


@pytest.mark.parametrize("index", [0, MAX_UNANSWERED + 1])
def test_an_index_out_of_bounds_ends_the_stream(rig, client, index):
    node = rig.nodes["a"]
    inbox = node.open_inbox(lambda *_: None)
    inbox.receive(pb.ExchangeRequest(epoch=node.epoch, batch=pb.Batch(index=index)), memoryview(b""), 0)
    assert f"index {index}" in str(inbox.broken)


MANY, OTHERS = list(range(2000)), list(range(1, 2001))


@pytest.mark.parametrize(("keys", "payload_bytes"), [(MANY, 4 * 2000), (OTHERS, 12 * 2000)])
def test_a_push_leaves_out_the_keys_of_the_pull_before_it(rig, client, keys, payload_bytes):
    session, table = client
    rig.call(session, step := pull(table, MANY))
    step.keys[:] = OTHERS  # The caller has its array back.
    rig.submit(session, push(table, keys))
    assert len(rig.wire[0][2]) == HEADER_BYTES + payload_bytes
    rig.deliver()
    assert rig.rows(session, table, keys) == [1] * 2000


def test_a_push_whose_kept_keys_were_replaced_is_sent_again_with_them(rig, client):
    session, table = client
    rig.call(session, pull(table, MANY))
    rig.submit(session, push(table, MANY))
    rig.submit(session, pull(table, OTHERS))
    rig.wire.reverse()
    rig.deliver()
    assert session.outbox.resends == 1
    assert rig.rows(session, table, [0, 1, 2000]) == [1, 1, 0]


def test_keys_whose_pull_was_lost_are_not_taken_for_kept(rig, client):
    session, table = client
    rig.submit(session, pull(table, MANY))
    rig.wire.clear()
    session.tick(QUIET_FLOOR_S)
    rig.deliver()
    call = rig.call(session, push(table, MANY))
    assert call in session.finished and session.outbox.resends == 1


def test_queued_calls_that_time_out_do_not_each_search_the_batches_in_flight(rig, monkeypatch):
    session, table = rig.connect(TableSpec("t"), limits=Limits(window_requests=2))
    calls = [rig.submit(session, push(table, [key])) for key in range(50)]
    monkeypatch.setattr(session.outbox, "parts", parts := Mock(wraps=session.outbox.parts))
    session.tick(Limits().timeout_s)
    assert [call for call, _ in session.overdue] == calls
    assert {str(error) for _, error in session.overdue} == {"server a (a:1) did not answer for 60 s"}
    assert parts.call_count == 2
