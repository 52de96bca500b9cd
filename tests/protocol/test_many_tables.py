"""A step over many tables: what crosses the wire, and how much Python a server runs for it."""

import sys

import numpy as np
import pytest

from psrpc import optim
from psrpc.errors import ResourceExhaustedError
from psrpc.kernels.columns import HEADER_BYTES
from psrpc.protocol.client.session import Limits
from psrpc.protocol.server.budget import Budget
from psrpc.protocol.wire.operation import PULL, PUSH, Operation
from psrpc.spec import TableSpec
from psrpc.v1 import server_pb2 as pb
from tests.protocol.rig import FORMS, Rig, encode, pull, push


def specs(count):
    return [TableSpec(f"t{at}", dim=2, optimizer=optim.SGD(lr=1)) for at in range(count)]


@pytest.mark.parametrize("names", ["a", "abc"])
@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("is_same", [True, False])
def test_a_push_to_many_tables_leaves_out_the_keys_of_the_pull_before_it(names, repeats, is_same):
    rig, rng = Rig(names, replicas=min(len(names), 2)), np.random.default_rng(0)
    session, *tables = rig.connect(*specs(26))
    for step in range(2):  # A client looks for a pull's repeats before sending only if the last had some.
        keys = {table: 1000 * step + rng.choice(200, 60, replace=repeats) for table in tables}
        rig.call(session, *[pull(table, keys[table]) for table in tables])
        keys[tables[-1]][-1] += 0 if is_same else 500
        rig.submit(session, *[push(table, keys[table]) for table in tables])
        sizes = [len(payload) for _, _, payload in rig.wire]
        rig.deliver()
    distinct = sum(len(set(each)) for each in keys.values())
    assert sum(sizes) == len(names) * 26 * HEADER_BYTES + distinct * (8 if is_same else 16)
    for table in tables:
        pushed, counts = np.unique(keys[table], return_counts=True)
        assert rig.rows(session, table, pushed) == (-counts).tolist()
    assert session.outbox.resends == 0


class Stream:
    """A client of another make, which may name kept keys for whatever it likes."""

    def __init__(self, rig, session):
        self.node, self.session, self.index = rig.nodes["a"], session, 0
        self.inbox = self.node.open_inbox(lambda *_: None)

    def send(self, kind, parts, form="columns", **fields):
        self.index += 1
        batch = pb.Batch(index=self.index, session=self.session.id, sequence=100 + self.index, **fields)
        operations = [
            Operation(
                table.id,
                kind,
                np.array(keys, np.uint64),
                np.ones((len(keys), 2), "f4") if kind == PUSH else None,
            )
            for table, keys in parts
        ]
        request, payload = encode(self.node.epoch, batch, operations, form)
        self.inbox.receive(request, memoryview(payload), 0)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("cuts", [[], [2], [3], [1, 4]])
def test_kept_keys_may_go_to_other_tables_in_other_counts(cuts, form):
    rig, keys = Rig(), np.arange(6)
    session, *tables = rig.connect(*specs(3))
    rig.call(session, *[push(table, keys) for table in tables])
    stream, parts = Stream(rig, session), list(zip(tables[::-1], np.split(keys, cuts), strict=False))
    stream.send(PULL, [(tables[0], keys[:3]), (tables[1], keys[3:])], keep_keys=True)
    stream.send(PUSH, parts, form, keys_of=1)
    is_valid = form == "columns" or not cuts  # A list names kept keys for its first operation alone.
    assert (stream.inbox.broken is None) == is_valid
    for table in tables:
        pushed = dict(parts).get(table, []) if is_valid else []
        assert rig.rows(session, table, keys) == [-1 - (key in pushed) for key in keys]


def test_a_kept_lookup_does_not_reach_a_table_that_was_dropped_and_opened_again():
    rig, keys = Rig(), np.arange(6)
    session, old, other = rig.connect(*specs(2))
    rig.call(session, push(old, keys), push(other, keys))
    (stream := Stream(rig, session)).send(PULL, [(old, keys), (other, keys)], keep_keys=True)
    rig.cluster.drop_table(old.spec.name, 0)
    reader, new = rig.connect(old.spec)
    rig.call(reader, push(new, keys[::-1]))
    for table in (old, new):
        stream.send(PUSH, [(table, keys), (other, keys)], keys_of=1)
    assert (rig.rows(reader, new, keys), rig.rows(session, other, keys)) == ([-2] * 6, [-3] * 6)


def calls_on_servers(count, names, **options):
    """Of Python's functions and C's, for one pull and one push."""
    rig, keys, calls = Rig(names, replicas=len(names), **options), np.arange(1000), []
    session, *tables = rig.connect(*specs(count))
    for _ in range(2):  # The first step stores the rows.
        calls.clear()
        for step in (pull, push):
            call = rig.submit(session, *[step(table, keys) for table in tables])
            while rig.wire:
                is_request = isinstance(rig.wire[0][1], pb.ExchangeRequest)
                sys.setprofile((lambda _, event, __: calls.append(event)) if is_request else None)
                try:
                    rig.deliver_one()
                finally:
                    sys.setprofile(None)
            assert call in session.finished and call.error is None
    return calls.count("call"), calls.count("c_call")


@pytest.mark.parametrize("names", ["a", "ab"])
@pytest.mark.parametrize("max_memory_bytes", [0, 2**30])
def test_a_server_runs_no_more_python_for_fifty_tables_than_for_one(names, max_memory_bytes):
    one, fifty = (calls_on_servers(count, names, max_memory_bytes=max_memory_bytes) for count in (1, 50))
    assert one == fifty and one[0] > 10


@pytest.mark.parametrize("step", [push, pull])
def test_a_call_that_waits_for_the_window_costs_work_in_proportion_to_its_tables(step):
    def calls(count):
        rig, events = Rig(), []
        session, *tables = rig.connect(*specs(count), limits=Limits(chunk_bytes=16 * count // 8))
        steps = [step(table, [1]) for table in tables]
        sys.setprofile(lambda _, event, __: events.append(event))
        try:
            call = rig.call(session, *steps)
        finally:
            sys.setprofile(None)
        assert call in session.finished and call.error is None
        return events.count("call")

    calls(8)  # Kernels are loaded on first use.
    assert calls(256) < 5 * calls(64)


def test_a_full_server_adds_up_its_tables_once_for_a_batch(monkeypatch):
    rig, sums, recount = Rig(max_memory_bytes=1), [], Budget.recount
    session, *tables = rig.connect(*specs(20))
    monkeypatch.setattr(Budget, "recount", lambda budget: sums.append(1) or recount(budget))
    call = rig.call(session, *[push(table, [1]) for table in tables])
    assert isinstance(call.error, ResourceExhaustedError) and len(sums) == 1
