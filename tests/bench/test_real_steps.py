from dataclasses import asdict, replace

import numpy as np
import pytest

from benchmarks import steps, turns
from benchmarks.environments import ROOT, TREE_VARIABLE
from psrpc.bench.drivers import temporary_driver
from psrpc.bench.workloads import REAL_STEPS, SMALL, TABLES, Load, WrongResultError

FEW_TABLES = replace(TABLES, tables=3, rows=600, batch_rows=30, batch_count=4)
FEW_ROWS = replace(SMALL, rows=600, batch_rows=2, batch_count=4)


def timings(*rates):
    return [{"steps_per_s": rate} for rate in rates]


def test_a_batch_has_315_distinct_rows_of_each_table_in_turn():
    batch = Load(TABLES.shrunk(10)).batches[0]
    assert len(set(batch)) == 26 * 315
    assert np.array_equal(batch % 26, np.repeat(np.arange(26), 315))


@pytest.mark.parametrize(
    "workload",
    [
        replace(FEW_ROWS, calls="futures"),
        replace(FEW_ROWS, sync=True),
        FEW_TABLES,
        replace(FEW_TABLES, calls="asyncio"),
    ],
    ids=["futures", "sync", "tables", "asyncio"],
)
def test_each_kind_of_call_takes_exact_steps(cluster, name, monkeypatch, workload):
    monkeypatch.setenv(TREE_VARIABLE, str(ROOT))
    from benchmarks import testbed

    bed = testbed.Testbed()
    bed.use(cluster.address)
    bed.open(name, asdict(workload), "tcp", warmup_s=0)
    assert bed.turn(name, 0.01)["client_cpu_s"] > 0
    bed.close(name)  # Raises on a wrong result.


@pytest.mark.parametrize("workload", [FEW_ROWS, FEW_TABLES], ids=["small", "tables"])
def test_a_doubled_push_shows_even_in_a_batch_that_was_not_pulled_last(ps, workload):
    with temporary_driver(ps, Load(workload)) as driver:
        driver.run(0)
        driver.check_every_batch()
        driver.tables[-1].push(
            *(np.split(a, workload.tables)[-1] for a in (driver.keys[2], driver.load.values))
        )
        with pytest.raises(WrongResultError):
            driver.check_every_batch()


class SlowingMachine:
    """Stands in for a testbed. Every turn is slower than the one before, and `fast` is twice `slow`."""

    def __init__(self):
        self.speed, self.closed = 1000, []

    def call(self, function, side, **_):
        if function == "close":
            self.closed.append(side)
        self.speed *= 0.95
        return {"steps_per_s": self.speed * (2 if side == "fast" else 1)}


def test_a_drift_cancels_out_and_every_side_is_checked():
    machine, taken = SlowingMachine(), {}
    turns.take_turns("", dict.fromkeys(["fast", "slow"], turns.Side(machine, SMALL, "tcp")), 1, taken)
    assert turns.paired_ratio(taken, "fast", "slow") == pytest.approx(2, rel=0.005)
    assert machine.closed == ["fast", "slow"]


def test_each_lane_is_held_to_its_own_target():
    sides = {"present": timings(150, 300, 1), "release": timings(100, 200, 400)}
    cells = {"small": {"tcp": sides, "grpc": sides}, "tiny": {"shm": sides}}
    text = steps.report({"timings": cells, "skipped": ""})
    for verdict in ("1.5x (≥ 2: **missed**)", "1.5x (≥ 1.25: met)", "1.5x (≥ 1: met)"):
        assert verdict in text


def test_without_the_release_there_are_rates_and_no_verdict():
    cells = {name: {"tcp": {"present": timings(1234)}} for name in REAL_STEPS}
    text = steps.report({"timings": cells, "skipped": "No such commit."})
    assert text.count("1,234") == 7
    assert "No such commit." in text
    assert "≥" not in text
