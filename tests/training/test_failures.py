"""A job outlives a server and its scheduler."""

import pytest

import psrpc
from psrpc.launch.training import run_training
from tests.worker.test_workers import Meddler


@pytest.mark.slow
@pytest.mark.parametrize("consistency", ["async", "sync"])
def test_a_job_goes_on(click_log, tmp_path, consistency):
    train, test, best = click_log
    options = {"servers": None, "workers": 2, "checkpoint_dir": None, "resume": False, "out": None}
    options |= {"epochs": 2, "batch_size": 32, "consistency": consistency}
    with psrpc.LocalCluster(2, replicas=2, workers=2, state_dir=tmp_path) as cluster:
        for fault in (cluster.restart_scheduler, cluster.servers["server-0"].kill):
            meddler = Meddler(fault)
            result = run_training(train, test, scheduler=cluster.address, watcher=meddler, **options)
            assert not meddler.actions
            assert result.examples == 2 * 8000
            assert result.test["logloss"] < best + 0.05
