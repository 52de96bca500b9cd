import pytest

from benchmarks import scheduler
from benchmarks.sections import Settings


@pytest.mark.slow
def test_every_event_is_measured_and_reported():
    rounds = scheduler.measure(Settings(rounds=1, shrink=20))
    assert rounds[0].keys() == scheduler.EVENTS.keys()
    assert "(≤ 1: met)" in scheduler.report(rounds)
