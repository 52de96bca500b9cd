"""Run a measurement in a process of its own, and leave nothing of it behind."""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import psutil

from benchmarks.environments import ROOT, TREE_VARIABLE

# A caller's own cluster settings must not reach the clusters under test.
FOREIGN_PREFIXES = ("PSRPC_", "DMLC_", "PS_")


class JobError(Exception):
    """A measurement crashed, gave a wrong result or ran out of time."""


class Job:
    """A process that answers calls, with arguments and results passed as JSON.

    Args:
        subject: What has the functions to call: a module, or `module:Class` for one object of that class.
        tree: The folder that `psrpc` is imported from.
        wrapper: A command that runs the interpreter in its own place, such as `taskset -c 0`.
        timeout_s: The limit of each call.
    """

    def __init__(
        self,
        subject: str,
        *,
        timeout_s: float,
        python: Path | str = sys.executable,
        tree: Path = ROOT,
        wrapper: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._subject, self._timeout_s = subject, timeout_s
        self._folder = tempfile.TemporaryDirectory(prefix="bench-")
        self._log = Path(self._folder.name, "log")
        self._pipe, theirs = Pipe()
        kept = {name: value for name, value in os.environ.items() if not name.startswith(FOREIGN_PREFIXES)}
        paths = {
            "TMPDIR": self._folder.name,
            "PYTHONPATH": f"{tree}{os.pathsep}{ROOT}",
            TREE_VARIABLE: str(tree),
        }
        with theirs, self._log.open("w") as output:
            self._process = subprocess.Popen(
                # Without -P, the working directory would come before `tree`.
                [*wrapper, python, "-P", "-m", "benchmarks.jobs", subject, str(theirs.fileno())],
                cwd=ROOT,
                env={**kept, **paths, **(env or {})},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.pid = self._process.pid

    def call(self, function: str, /, **arguments: Any) -> Any:
        what = f"{self._subject}:{function} {arguments}"
        try:
            self._pipe.send_bytes(json.dumps([function, arguments]).encode())
            if self._pipe.poll(self._timeout_s):
                return json.loads(self._pipe.recv_bytes())
        except (EOFError, ConnectionError):
            raise self._error(f"{what} failed") from None
        raise self._error(f"{what} took over {self._timeout_s:.0f} s")

    def finish(self) -> None:
        """Let the process exit by itself, and raise if that goes wrong."""
        self._pipe.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(self._timeout_s)
        if self._process.returncode != 0:
            raise self._error(f"{self._subject} did not exit cleanly (status {self._process.returncode})")

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_: object) -> None:
        with self._folder, self._pipe, self._process:
            _kill_family(self.pid)

    def _error(self, what: str) -> JobError:
        return JobError(f"{what}:\n{self._log.read_text(errors='replace')[-4000:]}")


def run_job(function: str, *, timeout_s: float, python: Path | str = sys.executable, **arguments: Any) -> Any:
    """Call `module:function` once, under `python`."""
    module, name = function.split(":")
    with Job(module, timeout_s=timeout_s, python=python) as job:
        result = job.call(name, **arguments)
        job.finish()
        return result


def _kill_family(pid: int) -> None:
    # Descendants may have left the group, and members of the group may have lost their parent.
    with contextlib.suppress(psutil.NoSuchProcess):
        for descendant in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                descendant.kill()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def _die_with_parent() -> None:
    os.read(0, 1)  # Nothing is ever written: this returns when the parent is gone, even after kill -9.
    _kill_family(os.getpid())


def _answer_calls(name: str, pipe: Connection) -> None:
    module, _, kind = name.partition(":")
    subject = importlib.import_module(module)
    subject = getattr(subject, kind)() if kind else subject
    while True:
        try:
            function, arguments = json.loads(pipe.recv_bytes())
        except EOFError:
            return
        pipe.send_bytes(json.dumps(getattr(subject, function)(**arguments)).encode())


if __name__ == "__main__":
    threading.Thread(target=_die_with_parent, daemon=True).start()
    os.set_inheritable(descriptor := int(sys.argv[2]), False)
    with Connection(descriptor) as calls:
        try:
            _answer_calls(sys.argv[1], calls)
        except Exception:
            traceback.print_exc()  # Before the pipe closes, which is when the parent reads the log.
            sys.exit(1)
