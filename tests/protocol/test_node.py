import numpy as np
import pytest

from psrpc import optim
from psrpc.codecs import RowCodec
from psrpc.errors import Error, InvalidArgumentError
from psrpc.kernels.columns import ENCODED
from psrpc.protocol.client.session import Limits
from psrpc.protocol.client.steps import Step
from psrpc.protocol.wire import clocks
from psrpc.protocol.wire.failures import SessionEndedError
from psrpc.protocol.wire.operation import COUNT, SCAN
from psrpc.spec import TableSpec
from psrpc.v1 import server_pb2 as pb
from tests.protocol.rig import Rig, encode, pull, push

SYNC = TableSpec("sync", consistency="sync")
KEYS = list(range(40))


def test_a_push_is_acknowledged_only_when_every_replica_has_it():
    rig = Rig("abc", replicas=3)
    session, table = rig.connect(TableSpec("t"))
    rig.submit(session, push(table, [7]))
    while not session.finished:
        rig.deliver_one()
    assert [node.replica.tables[table.id].store.size() for node in rig.nodes.values()] == [1, 1, 1]


def test_counts_and_scans_see_each_row_once():
    rig = Rig("ab", replicas=2)
    session, table = rig.connect(TableSpec("t"))
    rig.call(session, push(table, KEYS), count := Step(table.id, COUNT))
    assert sum(result.count for result, _ in count.results) == len(KEYS)
    found = []
    for shard in range(rig.cluster.view.shards):
        scan = Step(table.id, SCAN, first_key=10)
        rig.call(session, scan, shards=1 << shard)
        found += np.frombuffer(scan.results[0][1], np.uint64).tolist()
    assert sorted(found) == KEYS[10:]


def test_listed_reads_get_their_results_in_order():
    rig, sent = Rig(), []
    session, table = rig.connect(TableSpec("t"))
    node, reads = rig.nodes["a"], [Step(table.id, COUNT), pull(table, KEYS), Step(table.id, COUNT)]
    request, payload = encode(node.epoch, pb.Batch(index=1, session=session.id, sequence=1), reads, "list")
    node.open_inbox(lambda header, *_: sent.append(header)).receive(request, memoryview(payload), 0)
    assert [result.operation for result in pb.ExchangeResponse.FromString(*sent).ack.results] == [0, 1, 2]


@pytest.mark.parametrize("staleness", [0, 1, 3])
def test_a_worker_leads_a_bounded_table_by_exactly_its_limit(staleness):
    rig, spec = Rig("ab"), TableSpec("t", consistency="bounded", max_staleness=staleness)
    (fast, table), (slow, slow_table) = (rig.connect(spec, workers=2) for _ in range(2))
    calls = [rig.call(fast, push(table, KEYS), pull(table, KEYS)) for _ in range(staleness + 2)]
    assert fast.finished == calls[:staleness]
    rig.call(slow, push(slow_table, []))
    assert fast.finished == calls[: staleness + 1]


def test_a_refused_push_changes_nothing_and_still_ticks_the_clock():
    rig, spec = Rig(), TableSpec("t", optimizer=optim.SGD(lr=1), consistency="sync")
    (first, table), (second, its_table) = (rig.connect(spec, workers=2) for _ in range(2))
    assert isinstance(rig.call(first, push(table, [1], np.nan)).outcome(), InvalidArgumentError)
    rig.call(second, push(its_table, [1], 2))
    assert rig.rows(second, its_table, [1]) == [-2]


def test_no_round_closes_past_a_ceiling():
    rig = Rig()
    session, table = rig.connect(SYNC, workers=1)
    outsider, its_table = rig.connect(SYNC)
    definition = rig.cluster.view.tables[0]
    definition.ceiling.CopyFrom(clocks.to_proto((table.clock[0], 1)))
    rig.cluster.view.version += 1
    rig.publish()
    for _ in range(3):
        rig.call(session, push(table, [1]))
    assert rig.rows(outsider, its_table, [1]) == [1]
    definition.ClearField("ceiling")
    rig.cluster.view.version += 1
    rig.publish()
    assert rig.rows(outsider, its_table, [1]) == [3]


def test_nothing_stays_held_when_the_last_worker_dies_midway_through_a_push():
    rig = Rig()
    session, table = rig.connect(SYNC, workers=1, limits=Limits(chunk_bytes=100))
    rig.submit(session, push(table, KEYS))
    rig.deliver_one()
    rig.wire.clear()
    replica = rig.nodes["a"].replica.tables[table.id]
    assert replica.rounds.nbytes
    rig.cluster.clients.close(session.id)
    rig.publish()
    assert not replica.rounds.nbytes


def test_a_call_that_waits_in_one_table_does_not_shut_out_another():
    rig, other = Rig(), TableSpec("other", consistency="sync")
    workers = [rig.connect(SYNC, other, workers=2, limits=Limits(window_requests=1)) for _ in range(2)]
    for (session, *tables), order in zip(workers, (1, -1), strict=True):
        for table in tables[::order]:
            rig.call(session, push(table, [1]), pull(table, [1]))
    assert [len(session.finished) for session, *_ in workers] == [2, 2]


def test_an_optimizers_fault_reaches_the_pusher_even_if_the_first_ack_is_lost(monkeypatch):
    rig = Rig()
    # A kernel leaves the writes of a table with candidates to its store, as it does those of a plugin.
    session, healthy, faulty = rig.connect(TableSpec("healthy"), TableSpec("faulty", admit_after=2))
    monkeypatch.setattr(rig.nodes["a"].replica.tables[faulty.id].store, "push", lambda *_: "it raised")
    call = rig.submit(session, pull(healthy, [1]), push(healthy, [1]), push(faulty, [1]))
    rig.deliver_one()
    assert [result.operation for result in rig.wire.pop()[1].ack.results if result.HasField("failure")] == [2]
    session.tick(1)
    rig.deliver()
    assert (type(call.error), str(call.error), call.error.applied) == (Error, "it raised", "unknown")


def encode_as_fp16(table):
    def encoder(operation):
        operation.values = RowCodec("fp16", table.spec.dim, "float32").encode(operation.values)
        operation.width, operation.flags = operation.values[0].nbytes, operation.flags | ENCODED

    table.encoder = encoder


@pytest.mark.parametrize("consistency", ["async", "sync"])
def test_an_encoded_push_reaches_every_replica_decoded(consistency):
    rig = Rig("abc", replicas=2)
    session, table = rig.connect(TableSpec("t", dim=4, codec="fp16", consistency=consistency), workers=1)
    encode_as_fp16(table)
    assert rig.call(session, push(table, [7], 0.1)).error is None
    stores = [node.replica.tables[table.id].store for node in rig.nodes.values()]
    held = [store.pull(np.array([7], np.uint64))[0, 0] for store in stores if store.size()]
    assert held == [np.float32(np.float16(0.1))] * 2


def test_an_encoded_push_to_a_table_with_no_codec_is_refused():
    rig = Rig()
    session, table = rig.connect(TableSpec("t", dim=4))
    encode_as_fp16(table)
    assert "with a codec" in str(rig.call(session, push(table, [7])).error)
    assert rig.rows(session, table, [7]) == [0]


def test_the_limit_on_a_batch_counts_decoded_bytes(monkeypatch):
    monkeypatch.setattr("psrpc.protocol.server.validation.MAX_BATCH_BYTES", 300)
    rig = Rig()
    session, table = rig.connect(TableSpec("t", dim=100, codec="fp16"))
    encode_as_fp16(table)
    rig.call(session, push(table, [7]))
    assert "over 300 bytes" in str(next(iter(rig.nodes["a"].inboxes)).broken)


def test_a_pull_that_waits_for_a_round_hears_that_a_restore_ended_its_session():
    rig = Rig()
    session, table = rig.connect(TableSpec("t", consistency="sync"), workers=2)
    rig.call(session, push(table, [1]))
    waiting = rig.call(session, pull(table, [1]))
    rig.cluster.clear("", 0)
    rig.publish()
    assert isinstance(waiting.error, SessionEndedError)
