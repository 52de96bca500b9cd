import random

from psrpc.protocol.server.dedup import Dedup
from psrpc.protocol.wire.shards import each_shard
from psrpc.v1 import server_pb2 as pb


def test_marks_match_one_number_per_shard():
    rng, marks, plain = random.Random(0), Dedup(), [0] * 10
    for step in range(2000):
        shards, sequence = rng.getrandbits(10), step + rng.randint(1, 8)
        assert marks.unseen(1, sequence, shards) == sum(
            1 << s for s in each_shard(shards) if plain[s] < sequence
        )
        is_forgotten = rng.random() < 0.1
        marks.forget(shards) if is_forgotten else marks.record(1, sequence, shards)
        for shard in each_shard(shards):
            plain[shard] = 0 if is_forgotten else max(plain[shard], sequence)


def test_marks_and_refusals_move_with_their_shards():
    source, target, state, refusal = Dedup(), Dedup(), pb.ShardState(), pb.Result(operation=2)
    source.record(1, 5, 0b111)
    source.record_refusal(1, 5, 0b110, refusal)
    source.export(0b011, state)
    target.install(0b011, state)
    assert target.unseen(1, 5, 0b111) == 0b100
    assert target.refusals(1, 5, 0b111) == [(0b010, refusal)]


def test_a_refusal_is_kept_until_it_is_settled_or_its_session_ends():
    marks = Dedup()
    for sequence in (1, 2):
        marks.record(7, sequence, 1)
        marks.record_refusal(7, sequence, 1, pb.Result())
    marks.settle(7, 1)
    assert not marks.refusals(7, 1, 1) and marks.refusals(7, 2, 1)
    marks.keep_only({8})
    assert len(marks) == 0
