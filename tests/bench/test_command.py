import json

import pytest
from click.testing import CliRunner

from psrpc.cli.bench import command
from psrpc.client.control import ask
from psrpc.v1.scheduler_pb2 import GetStatusRequest


def test_it_prints_one_object_and_leaves_no_table(cluster):
    def tables():
        return {t.spec.name for t in ask(cluster.address, "GetStatus", GetStatusRequest(), 30).view.tables}

    before = tables()
    flags = [f"--scheduler={cluster.address}", "--workload=tiny", "--seconds=0.05", "--json"]
    result = CliRunner().invoke(command, flags, catch_exceptions=False)
    assert json.loads(result.stdout)["workloads"]["tiny"]["steps_per_s"] > 0
    assert tables() == before


@pytest.mark.parametrize("seconds", ["nan", "inf", "0"])
def test_a_time_that_cannot_be_kept_is_refused(cluster, seconds):
    result = CliRunner().invoke(command, [f"--scheduler={cluster.address}", f"--seconds={seconds}"])
    assert result.exit_code == 2
    assert "--seconds" in result.stderr
