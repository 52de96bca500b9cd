import random

import pytest

from psrpc.protocol.cluster.job import MAX_LOSSES, Dealer


@pytest.mark.parametrize("by_turns", [False, True])
def test_every_task_is_finished_once_through_losses_and_joins(by_turns):
    for seed in range(200):
        lots, finished = random.Random(seed), []
        tasks = list(range(lots.randint(1, 20)))
        dealer = Dealer(tasks, by_turns)
        for _ in range(100):
            ranks = range(dealer.begin_shift(lots.randint(1, 5)))
            for rank in ranks:
                dealer.deal(rank)
            while busy := [rank for rank in ranks if dealer.hand(rank)]:
                rank, event = lots.choice(busy), lots.random()
                task = dealer.hand(rank)[0]
                if event < 0.1:
                    dealer.lose(rank)
                    assert not dealer.finish(rank, task)
                elif event < 0.2:
                    dealer.end_shift()
                else:
                    assert dealer.finish(rank, task)
                    finished.append(task)
                    dealer.deal(rank)
                # A worker with nothing to do must be let go, or its group would wait for it.
                assert dealer.hand(rank) or dealer.dismissed(rank)
            if dealer.done:
                break
        assert sorted(finished) == tasks, seed


def test_by_turns_a_fast_worker_takes_only_its_own_tasks():
    dealer, taken = Dealer(range(6), by_turns=True), []
    dealer.begin_shift(2)
    while dealer.deal(0) or dealer.hand(0):
        taken.append(dealer.hand(0)[0])
        dealer.finish(0, taken[-1])
    assert taken == [0, 2, 4]


def test_only_the_task_that_workers_die_on_becomes_hopeless():
    dealer = Dealer(range(2), by_turns=False)
    for _ in range(MAX_LOSSES):
        assert not dealer.hopeless(0)
        dealer.begin_shift(1)
        dealer.deal(0)
        assert dealer.lose(0) == [0, 1]
    assert dealer.hopeless(0) and not dealer.hopeless(1)
