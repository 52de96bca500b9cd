"""The ways in which a LocalCluster ends."""

import contextlib
import gc
import pickle
import subprocess
import sys

import psutil
import pytest

import psrpc
from psrpc.runtime import exits
from psrpc.scheduler.ephemeral import IDLE_S
from tests.launch.programs import finish, has_ended


def write(address):
    with psrpc.connect(address) as ps:
        ps.table("t").push([1], [1])


def saved(folder):
    return [psrpc.read_checkpoint(file.parent)["t"].values.item() for file in folder.glob("*/manifest.json")]


def spoil(folder):
    folder.rmdir()
    folder.touch()


def test_only_an_error_or_a_bad_status_is_a_failure():
    failures = [ValueError(), SystemExit(254), SystemExit("no data"), BaseExceptionGroup("", [SystemExit(1)])]
    others = [None, SystemExit(), SystemExit(0), KeyboardInterrupt(), GeneratorExit()]
    assert list(filter(exits.is_failure, failures + others)) == failures


@pytest.mark.parametrize(
    ("ending", "has_crashed"),
    [("1 / 0", True), ("raise KeyboardInterrupt", False), ("code.InteractiveConsole().push('1 / 0')", False)],
)
def test_a_crash_is_known_at_exit(ending, has_crashed):
    watch = "atexit.register(lambda: print(exits.has_crashed()))"
    source = f"import atexit, code; from psrpc.runtime import exits; {watch}; {ending}"
    assert subprocess.run([sys.executable, "-c", source], capture_output=True).stdout == b"%r\n" % has_crashed


@pytest.mark.parametrize(
    ("error", "values"), [(ValueError, []), pytest.param(KeyboardInterrupt, [1], marks=pytest.mark.slow)]
)
def test_a_block_that_fails_saves_nothing(tmp_path, error, values):
    with pytest.raises(error), psrpc.LocalCluster(1, checkpoint_dir=tmp_path) as cluster:
        write(cluster.address)
        raise error
    assert saved(tmp_path) == values


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "status", "values"), [("", 0, [1]), ("1 / 0", 1, [])])
def test_a_program_that_never_closes_saves_unless_it_crashes(spawn, tmp_path, ending, status, values):
    source = (
        "import psrpc; c = psrpc.LocalCluster(1, checkpoint_dir='.'); t = psrpc.connect(c.address).table('t')"
    )
    finish(spawn(sys.executable, "-c", f"{source}; t.push_async([1], [1]); {ending}"), status)
    assert saved(tmp_path) == values


def test_close_raises_if_the_last_save_fails(tmp_path):
    cluster = psrpc.LocalCluster(1, checkpoint_dir=tmp_path / "saved")
    write(cluster.address)
    spoil(tmp_path / "saved")
    with pytest.raises(psrpc.DataLostError, match="last checkpoint was not saved"):
        cluster.close()
    assert cluster.scheduler.returncode == 1
    assert cluster.servers["server-0"].returncode is not None
    cluster.close()


@pytest.mark.slow
def test_a_last_save_that_fails_hides_no_other_exception(tmp_path, caplog):
    with (
        pytest.raises(KeyboardInterrupt),
        psrpc.LocalCluster(1, checkpoint_dir=tmp_path / "saved") as cluster,
    ):
        write(cluster.address)
        spoil(tmp_path / "saved")
        raise KeyboardInterrupt
    assert "last checkpoint was not saved" in caplog.text


@pytest.mark.slow
def test_a_cluster_ends_once_nothing_refers_to_it_or_is_connected(tmp_path):
    cluster = psrpc.LocalCluster(1, checkpoint_dir=tmp_path)
    processes = [psutil.Process(process.pid) for process in (cluster.scheduler, *cluster.servers.values())]
    address = cluster.address
    assert type(pickle.loads(pickle.dumps(address))) is str

    def lasts():
        gc.collect()
        with pytest.raises(subprocess.TimeoutExpired):
            scheduler.wait(IDLE_S + 1)
        return True

    scheduler = cluster.scheduler
    del cluster
    assert lasts()
    with psrpc.connect(address) as ps:
        del address
        assert lasts()
        ps.table("t").push([1], [1])
    assert all(map(has_ended, processes))
    assert saved(tmp_path) == [1]


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 2])
def test_close_raises_only_for_rows_that_it_could_have_saved(tmp_path, replicas):
    cluster = psrpc.LocalCluster(2, replicas, checkpoint_dir=tmp_path / "saved")
    write(cluster.address)
    spoil(tmp_path / "saved")
    cluster.servers["server-0"].kill()
    with pytest.raises(psrpc.DataLostError) if replicas > 1 else contextlib.nullcontext():
        cluster.close()
    assert cluster.servers["server-1"].returncode is not None
