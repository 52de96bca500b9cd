from collections import Counter

import pytest

from tests.simulator.plan import CHECKPOINT_EVENTS, FAULTS
from tests.simulator.planted import PLANTED, find_seed
from tests.simulator.simulation import simulate

SEEDS_SEARCHED = 2000


def test_every_invariant_holds_through_every_kind_of_fault():
    counts = sum(map(simulate, range(300)), Counter())
    seen = *FAULTS, "duplicates", "models matched", "DataLostError", "ResourceExhaustedError"
    seen += "evicted", "expired", "candidates", "pushes coalesced", "exhaust_system", "memory half full"
    seen += *CHECKPOINT_EVENTS, "saves", "automatic saves", "restores", "saves and restores failed"
    assert [name for name in seen if counts[name] < 10] == []


def test_a_seed_repeats():
    assert [simulate(seed) for seed in range(3)] == [simulate(seed) for seed in range(3)]


@pytest.mark.parametrize("name", PLANTED)
def test_a_seed_fails_with_a_planted_fault_and_passes_without_it(name):
    planted = PLANTED[name]
    assert find_seed(planted, planted.first_seed, SEEDS_SEARCHED) is not None
