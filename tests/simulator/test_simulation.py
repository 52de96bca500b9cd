from collections import Counter

import pytest

from tests.simulator.plan import FAULTS
from tests.simulator.planted import PLANTED
from tests.simulator.simulation import simulate

LAST_COPY_RESTARTS = {
    "faults": ["partition_server", "crash_server", "crash_server"],
    "replicas": 1,
    "servers": 1,
    "workers": 1,
    "loss": 0,
}


def test_every_invariant_holds_through_every_kind_of_fault():
    counts = sum(map(simulate, range(300)), Counter())
    seen = *FAULTS, "duplicates", "models matched", "DataLostError", "ResourceExhaustedError"
    seen += "evicted", "expired", "candidates", "lone calls answered", "lone calls adopted"
    assert [name for name in seen if counts[name] < 10] == []


def test_a_seed_repeats():
    assert [simulate(seed) for seed in range(3)] == [simulate(seed) for seed in range(3)]


@pytest.mark.parametrize("seed", [82, 160, 191])
def test_a_server_revived_by_its_own_late_message_is_found_gone(seed):
    assert simulate(seed, **LAST_COPY_RESTARTS)["DataLostError"]


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_found(name):
    plant, symptom, overrides = PLANTED[name]
    with plant, pytest.raises(AssertionError, match=symptom):
        for seed in range(300):
            simulate(seed, **overrides)


def test_a_copy_is_given_up_when_its_source_is_lost():
    simulate(1993)


@pytest.mark.parametrize("seed", [5039, 5374])
def test_a_head_that_gives_up_paused_shards_keeps_to_its_smaller_share(seed):
    simulate(seed)


def test_keys_are_always_sent_where_nothing_is_resent():
    simulate(2986)


def test_a_pull_waits_for_a_refusal_that_a_new_head_could_overturn():
    simulate(12785)


def test_a_drained_server_whose_stream_broke_still_leaves():
    simulate(16320)


def test_work_ends_at_one_chunk_a_time_under_heavy_loss():
    simulate(2814)
