"""Workers that join, leave and die while a job runs."""

import os
import signal
import subprocess
import sys
import threading

import pytest

import psrpc
from psrpc.launch.local import LocalCluster
from psrpc.launch.training import run_training
from psrpc.runtime.parent import PARENT_VARIABLE, READY_VARIABLE
from psrpc.training import opening
from psrpc.training.clicklog import write_click_log
from psrpc.training.result import Watcher
from tests.training.test_train import tables_on

ROWS = 3000


class Crew:
    """Workers by name, on a cluster that has none of its own."""

    def __init__(self, address, folder):
        self.address, self.folder, self.processes = address, folder, {}
        self.best = write_click_log(folder / "train.csv", folder / "test.csv", ROWS, 1000, seed=0)

    def keep(self, *names):
        """Make these the only workers, and wait until they have joined."""
        for name, process in list(self.processes.items()):
            if name not in names or process.poll() is not None:
                process.kill()
                self.processes.pop(name).wait()
        for pipe in [self._start(name) for name in names if name not in self.processes]:
            with pipe:
                assert pipe.read(1)

    def train(self, watcher=None, data=None, **options):
        # Small batches make a task long enough to be interrupted.
        options = {"batch_size": 4, "workers": len(self.processes)} | options
        fixed = {
            "servers": None,
            "scheduler": self.address,
            "checkpoint_dir": None,
            "resume": False,
            "out": None,
        }
        files = data or self.folder / "train.csv", self.folder / "test.csv"
        return run_training(*files, watcher=watcher, **fixed, **options)

    def _start(self, name):
        reading, writing = os.pipe()
        options = ["--scheduler", self.address, "--name", name, "--data-root", self.folder]
        self.processes[name] = subprocess.Popen(
            [sys.executable, "-m", "psrpc", "worker", *options],
            env=os.environ | {PARENT_VARIABLE: str(os.getpid()), READY_VARIABLE: str(writing)},
            pass_fds=[writing],
        )
        os.close(writing)
        return open(reading, "rb")


class Meddler(Watcher):
    """Acts once, at the first progress of the first pass."""

    def __init__(self, action):
        self.actions, self.lines = [action], []

    def say(self, line):
        self.lines.append(line)

    def advance(self, examples, loss):
        if self.actions:
            self.actions.pop()()


@pytest.fixture(scope="module")
def crew(tmp_path_factory):
    with LocalCluster(servers=1) as cluster:
        crew = Crew(cluster.address, tmp_path_factory.mktemp("data"))
        yield crew
        crew.keep()


@pytest.mark.parametrize(
    ("consistency", "how"),
    [
        ("sync", signal.SIGKILL),
        pytest.param("async", signal.SIGKILL, marks=pytest.mark.slow),
        pytest.param("bounded", signal.SIGKILL, marks=pytest.mark.slow),
        pytest.param("sync", signal.SIGSTOP, marks=pytest.mark.slow),
    ],
)
def test_a_dead_workers_rows_go_to_another(crew, consistency, how):
    crew.keep("a", "b")
    meddler = Meddler(lambda: crew.processes["b"].send_signal(how))
    result = crew.train(meddler, epochs=1, consistency=consistency)
    crew.keep("a")
    assert any(line.startswith("Lost b") for line in meddler.lines)
    assert result.workers["a"]["examples"] == result.examples == ROWS
    assert result.test["logloss"] < crew.best + 0.07


def test_one_worker_joins_and_another_leaves(crew):
    def swap():
        crew.processes["a"].terminate()
        assert crew.processes["a"].wait() == 0
        crew.keep("c")

    crew.keep("a")
    result = crew.train(Meddler(swap), epochs=2, batch_size=16, consistency="bounded")
    assert result.examples == 2 * ROWS
    assert result.workers["c"]["examples"] >= ROWS


def test_a_shift_waits_for_the_group_of_an_earlier_one_to_end(crew):
    class Squatter(Watcher):
        def begin_pass(self, title, rows):
            if title == "Epoch 1":
                ps = psrpc.connect(crew.address, rank=0, workers=1, group="earlier")
                ps.table(next(name for name in tables_on(crew) if name.endswith("/weights")))
                threading.Timer(0.5, ps.close).start()

    crew.keep("c")
    assert crew.train(Squatter(), epochs=1, batch_size=500, consistency="sync").examples == ROWS


def test_a_worker_reads_nothing_outside_its_data_root(crew, tmp_path):
    crew.keep("c")
    (tmp_path / "secret.csv").write_bytes((crew.folder / "train.csv").read_bytes())
    (crew.folder / "link.csv").symlink_to(tmp_path / "secret.csv")
    for path in (tmp_path / "secret.csv", crew.folder / "link.csv"):
        with pytest.raises(psrpc.PermissionDeniedError, match="--data-root"):
            crew.train(data=path, epochs=1)


def test_losing_every_worker_is_an_error_that_names_it(crew, monkeypatch):
    crew.keep("c")
    monkeypatch.setattr(opening, "_START_S", 1.0)
    with pytest.raises(psrpc.UnavailableError, match=r"lost c .*psrpc worker"):
        crew.train(Meddler(crew.processes["c"].kill), epochs=1, batch_size=1)
