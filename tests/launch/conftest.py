import contextlib
import os
import subprocess
import sys
import textwrap

import psutil
import pytest

from tests.launch.programs import marked


@pytest.fixture
def spawn(tmp_path, name):
    """Start a command in `tmp_path`. It and all that it starts carry a mark, by which they are found."""
    started = []

    def start(*command, env=None):
        started.append(
            subprocess.Popen(
                list(map(str, command)),
                cwd=tmp_path,
                env=os.environ | {"PS_TEST_MARK": name} | (env or {}),
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
        )
        return started[-1]

    yield start
    for process in marked(name):
        with contextlib.suppress(psutil.Error):
            process.kill()
    for process in started:
        process.communicate()


@pytest.fixture
def launch(spawn, tmp_path):
    """Start `psrpc launch` on Python source. `through` is a launcher to put in between."""

    def start(source, *flags, through=(), arguments=(), env=None):
        (tmp_path / "job.py").write_text(textwrap.dedent(source))
        program = [*through, sys.executable, "job.py", *arguments]
        return spawn(sys.executable, "-m", "psrpc", "launch", *flags, "--", *program, env=env)

    return start
