"""Programs to launch, and a look at what is left of them."""

import time

import psutil

SUMMING = """
import os, psrpc
with psrpc.connect() as ps:
    table = ps.table("sums", consistency="sync")
    table.push(range(100), [10**ps.rank] * 100)
    print(f"rank {ps.rank} of {ps.workers} sees {set(table.pull(range(100)).flat) == {(10**ps.workers - 1) // 9}}")
"""

# Its child has left its process group, and has no parent either.
LINGERING = """
import os, signal, subprocess, sys
subprocess.run([sys.executable, "-c", "import os, signal; os.setsid(); os.fork() or signal.pause()"])
print("token", os.environ["PSRPC_TOKEN"], os.environ["PSRPC_SCHEDULER"])
signal.pause()
"""


def marked(mark):
    return [
        p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("PS_TEST_MARK") == mark
    ]


def _comes_true(condition):
    deadline_s = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline_s:
        time.sleep(0.05)
    return condition()


def survivors(mark):
    _comes_true(lambda: not marked(mark))
    return marked(mark)


def has_ended(process):
    def is_over():
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return _comes_true(is_over)


def command_lines_with(text):
    lines = (" ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))
    return [line for line in lines if text in line]


def finish(process, status=0):
    """The sorted lines of stdout, and stderr."""
    output, errors = process.communicate(timeout=150)
    assert process.returncode == status, errors
    return sorted(output.splitlines()), errors
