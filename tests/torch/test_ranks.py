"""The optimizer under DistributedDataParallel. Two real processes run all the cases."""

import json
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.torch.two_ranks import checks


def run_ranks(cluster, folder, extent, workers=2):
    """Each rank's results by case, and what the ranks wrote to stderr."""
    command = [
        sys.executable,
        "-m",
        "tests.torch.two_ranks",
        "t" + secrets.token_hex(6),
        folder / "store",
        extent,
    ]
    env = os.environ | {
        "PSRPC_SCHEDULER": cluster.address,
        "PSRPC_WORKERS": str(workers),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    ranks = []
    try:
        for rank in range(workers):
            with (folder / f"{rank}.out").open("w") as out, (folder / "err").open("a") as err:
                own = env | {"PSRPC_RANK": str(rank)}
                ranks.append(
                    subprocess.Popen(command, cwd=Path(__file__).parents[2], env=own, stdout=out, stderr=err)
                )
        while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
            time.sleep(0.05)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    lines = [(folder / f"{rank}.out").read_text().splitlines() for rank in range(workers)]
    return [dict(json.loads(line) for line in own if line.startswith('["')) for own in lines], (
        folder / "err"
    ).read_text()


def assert_passed(outcome, labels):
    results, stderr = outcome
    for own in results:
        for label in labels:
            assert label in own, stderr
            assert not own[label], f"{label}: {own[label]}"


@pytest.fixture(scope="module")
def outcome(cluster, tmp_path_factory):
    return run_ranks(cluster, tmp_path_factory.mktemp("ranks"), "brief")


@pytest.mark.parametrize("label", checks(is_full=False))
def test_two_ranks_equal_their_twin(outcome, label):
    assert_passed(outcome, [label])


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_every_combination_on_two_ranks(cluster, tmp_path):
    assert_passed(run_ranks(cluster, tmp_path, "full"), checks(is_full=True))


@pytest.mark.slow
def test_three_ranks_equal_their_twin(cluster, tmp_path):
    assert_passed(
        run_ranks(cluster, tmp_path, "brief", 3), [label for label in checks(False) if "=" in label]
    )
