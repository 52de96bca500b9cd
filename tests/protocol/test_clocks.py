from psrpc.protocol.cluster.sessions import ACTIVE, AWAITED, IN_BARRIER, LEFT
from psrpc.protocol.wire.clocks import Clocks, awaited_ranks
from psrpc.v1 import common_pb2 as pb


def clocks_at(steps, states):
    clocks = Clocks()
    clocks.await_ranks(awaited_ranks(pb.Group(ranks=states)), (5, 0))
    clocks.closed.raise_to(0b11, (5, 0))
    for rank, step in enumerate(steps):
        clocks.worker(rank).raise_to(0b11, (5, step))
    return clocks


def test_each_shard_closes_up_to_its_slowest_worker():
    clocks = clocks_at([4, 2], [ACTIVE, ACTIVE])
    clocks.worker(1).raise_to(0b01, (5, 9))
    assert sorted(clocks.closable(0b11)) == [(0b01, (5, 4)), (0b10, (5, 2))]
    assert clocks.laggards(0b11, (5, 3)) == [1]


def test_a_rank_yet_to_join_holds_every_round():
    assert clocks_at([4], [ACTIVE, AWAITED]).closable(0b11) == []


def test_ranks_that_left_or_wait_in_a_barrier_hold_none():
    assert clocks_at([4, 1, 2], [ACTIVE, LEFT, IN_BARRIER]).closable(0b11) == [(0b11, (5, 4))]


def test_a_new_generation_closes_all_before_it():
    clocks = clocks_at([4, 1], [ACTIVE, ACTIVE])
    clocks.await_ranks(awaited_ranks(pb.Group(ranks=[ACTIVE, ACTIVE])), (9, 0))
    assert clocks.closable(0b11) == [(0b11, (9, 0))]
