"""Run one measurement in a process of its own, and leave nothing of it behind."""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

import psutil

from benchmarks.environments import ROOT

# A caller's own cluster settings must not reach the clusters under test.
FOREIGN_PREFIXES = ("PSRPC_", "DMLC_", "PS_")


class JobError(Exception):
    """A measurement crashed, gave a wrong result or ran out of time."""


def run_job(function: str, *, timeout_s: float, python: Path | str = sys.executable, **arguments: Any) -> Any:
    """Call `module:function` under `python`, with arguments and result passed as JSON."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(FOREIGN_PREFIXES)}
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        result, log = Path(folder, "result"), Path(folder, "log")
        with log.open("w") as output:
            job = subprocess.Popen(
                [python, "-m", "benchmarks.jobs", function, json.dumps(arguments), result],
                cwd=ROOT,
                env=env | {"TMPDIR": folder},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        with job:
            try:
                outcome = f"exited with status {job.wait(timeout_s)}"
            except subprocess.TimeoutExpired:
                outcome = f"took over {timeout_s:.0f} s"
            finally:
                _kill_family(job.pid)
        if job.returncode != 0:
            raise JobError(f"{function} {arguments} {outcome}:\n{log.read_text(errors='replace')[-4000:]}")
        return json.loads(result.read_text())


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


if __name__ == "__main__":
    target, encoded, result_path = sys.argv[1:]
    threading.Thread(target=_die_with_parent, daemon=True).start()
    module, name = target.split(":")
    value = getattr(importlib.import_module(module), name)(**json.loads(encoded))
    Path(result_path).write_text(json.dumps(value))
