from collections import Counter

import pytest

from tests.simulator.plan import CHECKPOINT_EVENTS, FAULTS, INCREMENT_EVENTS
from tests.simulator.planted import PLANTED, find_seed
from tests.simulator.simulation import simulate

SEEDS_SEARCHED = 2000
RARE = (
    *INCREMENT_EVENTS,
    "stop_removals",
    "increments of every shard",
    "increments with some shards whole",
    "increments with removals",
    "increments with candidates",
    "increments with ages",
    "increments after a restore",
    "increments on a replaced name",
    "increments on other shards",
    "chains of 3 links or more",
    "chains equal to a full save",
    "chains restored",
    "shards saved at rest",
    "restores of chosen tables",
    "pulls that met a restore",
    "pulls of restored rows",
    "tables followed anew",
    "tables followed by increments",
    "tables followed in place from a base",
    "follower pulls during a load",
    "crash_server of a follower",
    "damage_file of a follower",
)
"""One seed in 12 has increments, and half of those have a follower."""


def test_every_invariant_holds_through_every_kind_of_fault():
    counts = sum(map(simulate, range(240)), Counter())
    seen = *FAULTS, "duplicates", "models matched", "DataLostError", "ResourceExhaustedError"
    seen += "evicted", "expired", "candidates", "pushes coalesced", "exhaust_system", "memory half full"
    seen += *CHECKPOINT_EVENTS, "saves", "automatic saves", "restores", "saves and restores failed"
    assert [name for name in seen if counts[name] < 10] == []
    assert [name for name in RARE if not counts[name]] == []


def test_a_seed_repeats():
    assert [simulate(seed) for seed in (0, 1, 4)] == [simulate(seed) for seed in (0, 1, 4)]


@pytest.mark.parametrize("name", PLANTED)
def test_a_seed_fails_with_a_planted_fault_and_passes_without_it(name):
    planted = PLANTED[name]
    assert find_seed(planted, planted.first_seed, SEEDS_SEARCHED) is not None
