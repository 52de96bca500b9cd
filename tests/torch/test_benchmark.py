import pytest

from benchmarks.click_model import section as click_model
from benchmarks.jobs import JobError
from benchmarks.sections import Settings


def timings(rates, losses):
    return {
        name: {
            layout: [{"steps_per_s": rate, "loss": losses.get(name, 0.5)}] for layout in click_model.LAYOUTS
        }
        for name, rate in rates.items()
    }


def test_psrpc_is_judged_against_the_faster_peer():
    report = click_model.report(timings({"shm": 50, "grpc": 30, "torch": 10, "torch-tcp": 20}, {}))
    assert "2.5x (≥ 2: met)" in report and "1.5x (≥ 2: **missed**)" in report


def test_a_table_per_field_is_judged_against_one_table():
    measured = timings({"shm": 50, "torchrec": 40}, {})
    measured["shm"]["fields"][0]["steps_per_s"] = 44
    report = click_model.report(measured)
    assert "88% (≥ 90: **missed**)" in report and report.count("≥") == 1


def test_a_contender_that_learns_something_else_fails_the_run():
    rates = dict.fromkeys(["local", "stale", "torch"], 1)
    click_model.check(timings(rates, {"stale": 0.505}))
    with pytest.raises(JobError, match="PyTorch RPC ended"):
        click_model.check(timings(rates, {"torch": 0.505}))


@pytest.mark.slow
def test_every_system_trains_the_same_model():
    measured = click_model.measure(Settings(contenders=("grpc", "torch"), rounds=1, seconds=0.1, shrink=1000))
    assert set(measured) == {"grpc", "local", "torch"}
