"""The optimizer under DistributedDataParallel. Two real processes run all the cases."""

import json
import os
import secrets
import subprocess
import sys
from pathlib import Path

import pytest

from tests.torch.two_ranks import checks


def run_ranks(cluster, folder, extent, size=2):
    """Each rank's results by case, and what the ranks wrote to stderr."""
    command = [
        sys.executable,
        "-m",
        "tests.torch.two_ranks",
        str(size),
        "t" + secrets.token_hex(6),
        folder,
        extent,
    ]
    env = os.environ | {"PSRPC_SCHEDULER": cluster.address, "GLOO_SOCKET_IFNAME": "lo"}
    ran = subprocess.run(command, cwd=Path(__file__).parents[2], env=env, capture_output=True, text=True)
    files = list(folder.glob("*.out"))
    assert len(files) == size, ran.stderr
    return [dict(map(json.loads, file.read_text().splitlines())) for file in files], ran.stderr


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
