"""The order in which a session sends, seen on a link that answers one batch at a time."""

import numpy as np

from psrpc.protocol.client.call import Call, OpenTable
from psrpc.protocol.client.session import Limits, Session
from psrpc.protocol.client.steps import Write
from psrpc.protocol.wire.operation import PUSH
from psrpc.protocol.wire.resend import ResendPolicy
from psrpc.spec import TableSpec
from psrpc.v1 import common_pb2, server_pb2


def sent_order(calls):
    session, sent = Session(1, Limits(window_requests=4), ResendPolicy()), []
    chain = common_pb2.Chain(shards=b"\1", servers=[1])
    session.set_view(common_pb2.View(version=1, epoch=1, shards=1, chains=[chain]), 0)
    session.outbox.connect(1, lambda _, payload, size: size and sent.append(int(payload[0][0])), 0)
    for key, (table_id, priority) in enumerate(calls):
        table = session.tables.setdefault(table_id, OpenTable(table_id, TableSpec("t")))
        call = Call(
            [table], [Write(table_id, PUSH, np.array([key], np.uint64), np.ones((1, 1)), np.dtype("f4"))]
        )
        call.priority = priority
        session.submit(call, 0)
    for index in range(1, len(calls) + 1):
        ack = server_pb2.ExchangeResponse(epoch=1, number=index, ack={"index": index})
        session.outbox.receive(1, ack, memoryview(b""), 0)
    return sent


def test_urgent_calls_pass_other_tables_but_not_their_own():
    plain, urgent = (sent_order([(1, 0)] * 20 + [(2, 0)] * 9 + [(2, last)]) for last in (0, 9))
    assert urgent.index(29) < plain.index(29) - 3
    assert [key for key in urgent if key >= 20] == list(range(20, 30))
    assert [key for key in urgent if key < 20] == list(range(20))


def test_priority_is_taken_by_the_async_calls(ps, name):
    table = ps.table(name)
    table.push_async([1], [1])
    table.push_async([1], [2], priority=5)
    assert table.pull_async([1], priority=9).result().item() == 3
