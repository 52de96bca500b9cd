import contextlib
import subprocess
import sys

import psutil
import pytest

from benchmarks.jobs import Job, JobError, run_job

SLEEPER = [sys.executable, "-c", "import time; time.sleep(60)"]


def leave_a_child():
    return subprocess.Popen(SLEEPER).pid


def test_a_job_leaves_no_process_behind():
    pid = run_job("tests.bench.test_jobs:leave_a_child", timeout_s=60)
    with contextlib.suppress(psutil.NoSuchProcess):
        assert psutil.wait_procs([psutil.Process(pid)], timeout=30)[1] == []


def test_a_failed_job_shows_its_error():
    with pytest.raises(JobError, match="JSONDecodeError"):
        run_job("json:loads", timeout_s=60, s="{")


def test_a_stuck_job_is_ended():
    with pytest.raises(JobError, match="took over"):
        run_job("signal:pause", timeout_s=0.2)


def test_the_callers_cluster_settings_do_not_reach_a_job(monkeypatch):
    monkeypatch.setenv("PS_DROP_MSG", "50")
    assert run_job("os:getenv", timeout_s=60, key="PS_DROP_MSG") is None


def test_a_job_keeps_its_object_between_calls():
    with Job("collections:UserList", timeout_s=60) as job:
        job.call("append", item=7)
        assert job.call("pop") == 7
