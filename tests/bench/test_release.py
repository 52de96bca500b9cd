import pytest

from benchmarks import release
from benchmarks.environments import ROOT
from benchmarks.jobs import Job, JobError


def test_a_missing_commit_is_skipped_with_the_reason():
    trees, reason = release.versions("0000000")
    assert trees == {"present": ROOT}
    assert "commit 0000000 cannot be exported" in reason


def test_a_job_runs_the_released_code_and_the_present_workloads():
    trees, reason = release.versions()
    if reason:
        pytest.skip(reason)
    with Job("pydoc", timeout_s=60, tree=trees["release"]) as job:
        assert job.call("locate", path="psrpc.__file__") == str(trees["release"] / "psrpc" / "__init__.py")
        assert job.call("locate", path="psrpc.bench.workloads.TABLES.tables") == 26


def test_a_job_that_imports_another_psrpc_fails(tmp_path):
    with (
        Job("benchmarks.origin", timeout_s=60, tree=tmp_path) as job,
        pytest.raises(JobError, match="is to measure"),
    ):
        job.call("anything")
