import numpy as np
import pytest

from benchmarks.sections import Settings
from benchmarks.serving import section
from benchmarks.serving.versions import Versions, check_whole
from psrpc.bench.drivers import keys_of
from psrpc.bench.workloads import WrongResultError


def test_an_old_a_torn_and_a_missing_row_each_fail_the_run(ps, name):
    versions = Versions(ps, 1000, name)
    changed = keys_of(versions.change(10))
    versions.verify(versions.table)
    check_whole(rows := versions.table.pull(changed))
    versions.table.assign(changed[:1], rows[:1] - 1)
    with pytest.raises(WrongResultError):
        versions.verify(versions.table)
    for wrong in (rows + np.eye(*rows.shape), rows * 0):
        with pytest.raises(WrongResultError):
            check_whole(wrong)


def test_figures_are_held_to_their_targets_and_a_skipped_valkey_says_why():
    pulls = {"pulls": 100, "p99_ms": 0.2, "longest_ms": 1}
    timing = {"steps_per_s": 9000, "p99_ms": 0.2, "server_cpu_s": 1e-5}
    text = section.report(
        {
            "increments": {
                "rows": 1000,
                "full": {"bytes": [1000], "seconds": [2]},
                "increment": {"bytes": [5], "seconds": [0.3]},
            },
            "freshness": {"rows": 1000, "delays_s": [1, 2.5], "during_full_s": [9]},
            "loading": {"10": {"load_ms": 5, "idle": pulls, "loading": pulls | {"p99_ms": 0.5}}},
            "lookups": {"turns": {"tcp": [timing]}, "skipped": "it is absent"},
        }
    )
    for verdict in ("0.5% (≤ 1: met)", "15% (≤ 10: **missed**)", "2.5 (≤ 3: met)", "2.5x (≤ 2: **missed**)"):
        assert verdict in text
    assert "Valkey was skipped: it is absent." in text


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_every_part_runs(monkeypatch):
    monkeypatch.setattr(section, "peer_python", lambda _: None)  # A test installs nothing.
    data = section.measure(Settings(rounds=1, seconds=0.05, shrink=100))
    assert data.keys() == section.PARTS.keys()
    assert section.report(data).count("\n| ---") == len(section.PARTS)
    assert all(run["loading"]["pulls"] for run in data["loading"].values())
