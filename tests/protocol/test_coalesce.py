"""Small pushes that share a request. Each has the fate that it would have had alone."""

import numpy as np
import pytest

from psrpc import optim
from psrpc.errors import DataLostError, Error, InvalidArgumentError, ResourceExhaustedError
from psrpc.kernels.keys import mix64
from psrpc.protocol.client.coalesce import Coalesced
from psrpc.protocol.wire.shards import to_flags
from psrpc.spec import TableSpec
from psrpc.v1 import server_pb2 as pb
from tests.protocol.rig import Rig, push
from tests.protocol.test_limits import kill

SPEC = TableSpec("t", optimizer=optim.SGD(lr=1))


def keys_of(rig, name):
    keys, shards = np.arange(100, dtype=np.uint64), rig.cluster.view.shards
    return keys[to_flags(rig.nodes[name].duties.headed, shards)[mix64(keys) % np.uint64(shards)]].tolist()


def join(session, table, *pushes):
    session.submit(call := Coalesced([(table, step, at) for at, step in enumerate(pushes)]), 0)
    return call


def fates(session, call):
    assert call in session.finished
    return [(error := call.outcome(waiter)) and (type(error), error.applied) for waiter in call.waiters]


def lose_acks(rig, session):
    """And let the timer repair that."""
    while isinstance(rig.wire[0][1], pb.ExchangeRequest):
        rig.deliver_one()
    rig.wire.clear()
    session.tick(1)


@pytest.mark.parametrize("are_acks_lost", [False, True])
def test_a_push_past_the_memory_limit_fails_alone(are_acks_lost):
    rig = Rig("ab")
    session, table = rig.connect(SPEC)
    (old, new, *_), (elsewhere, *_) = keys_of(rig, "a"), keys_of(rig, "b")
    rig.call(session, push(table, [old]))
    rig.members["a"].max_memory_bytes = 1
    call = join(session, table, *[push(table, keys) for keys in ([old], [new], [new, elsewhere], [old, old])])
    assert len(rig.wire) == 2
    if are_acks_lost:
        lose_acks(rig, session)
    rig.deliver()
    assert fates(session, call) == [
        None,
        (ResourceExhaustedError, "none"),
        (ResourceExhaustedError, "some"),
        None,
    ]
    assert rig.rows(session, table, [old, new, elsewhere]) == [-4, 0, -1]
    assert session.outbox.resends == 2 * are_acks_lost


def test_a_push_that_is_not_finite_fails_alone():
    rig = Rig("ab")
    session, table = rig.connect(SPEC)
    (here, *_), (there, *_) = keys_of(rig, "a"), keys_of(rig, "b")
    half = push(table, [here, there], 10)
    half.values[0] = np.inf
    call = join(session, table, push(table, [here, there], np.nan), push(table, [here, there]), half)
    rig.deliver()
    assert fates(session, call) == [(InvalidArgumentError, "none"), None, (Error, "some")]
    assert rig.rows(session, table, [here, there]) == [-1, -11]


@pytest.mark.parametrize("was_sent", [False, True])
def test_a_push_to_a_lost_shard_fails_alone(was_sent):
    rig = Rig("ab")
    session, table = rig.connect(SPEC)
    (kept, *_), (lost, *_) = keys_of(rig, "a"), keys_of(rig, "b")
    if not was_sent:
        kill(rig, "b")
    call = join(session, table, *[push(table, keys) for keys in ([kept], [lost], [lost, kept], [kept])])
    if was_sent:
        rig.wire.clear()
        kill(rig, "b")
    rig.deliver()
    wholly = DataLostError, "unknown" if was_sent else "none"
    assert fates(session, call) == [None, wholly, (DataLostError, "some"), None]
    assert rig.rows(session, table, [kept]) == [-3]
