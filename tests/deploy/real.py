"""What the runs on a real Docker engine and a real Kubernetes cluster share."""

import os
import re
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
LOAD = Path(__file__).with_name("load.py")
# The shell's own PSRPC_* and COMPOSE_* could point at a cluster, a project or a folder that is in use.
ENVIRONMENT = {
    name: value for name, value in os.environ.items() if not name.startswith(("PSRPC_", "COMPOSE_"))
}

# Only /tmp can be written, so that is where a kernel compiled at run time goes.
COMPILED_SINCE_START = ["find", "/tmp", "-name", "*.kernel"]
# At the container's own address, where a scraper would ask.
READ_METRICS = [
    "python",
    "-c",
    "import http.client, socket; page = http.client.HTTPConnection(socket.gethostname(), 9400); "
    "page.request('GET', '/metrics'); print(page.getresponse().read().decode())",
]
METRIC_OF = {
    "scheduler": "psrpc_healthy",
    "server": "psrpc_memory_bytes",
    "worker": "process_cpu_seconds_total",
}


def run(*command, env=None, stdin="", timeout_s=900):
    """The command's stdout. If it fails, so does the test."""
    done = subprocess.run(
        command, env=ENVIRONMENT | (env or {}), input=stdin, capture_output=True, text=True, timeout=timeout_s
    )
    shown = " ".join(map(str, command))[:300]
    assert done.returncode == 0, (
        f"{shown} exited {done.returncode}\n{done.stdout[-4000:]}{done.stderr[-4000:]}"
    )
    return done.stdout


def until(what, condition, timeout_s=300):
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline_s, f"waited {timeout_s} s for {what}"
        time.sleep(1)
    return result


def build_image(name):
    """BASE_IMAGE is passed on if it is set."""
    dockerfile = ROOT / "deploy/Dockerfile"
    run("docker", "build", "-f", dockerfile, "-t", name, "--build-arg", "BASE_IMAGE", ROOT, timeout_s=2400)


def streams_take_tcp(read_status):
    """Under load, each server has streams from the client and from a replica. All start on gRPC, then move."""
    lanes = {}

    def moved():
        lanes.clear()
        lanes.update({server["name"]: server["lanes"] or {} for server in read_status()["servers"]})
        return lanes and all(each.keys() == {"tcp"} and each["tcp"] >= 2 for each in lanes.values())

    try:
        until("every stream to take the tcp lane", moved, timeout_s=60)
    finally:
        print(f"streams by lane: {lanes}")


class Load:
    """Follows `load.py push` by its log."""

    def __init__(self, read_log):
        self._read_log = read_log

    def rounds(self):
        log = self._read_log()
        assert "Traceback" not in log and "wrong" not in log, log[-4000:]
        return max(map(int, re.findall(r"^rounds (\d+)", log, re.MULTILINE)), default=0)

    def goes_on(self):
        before = self.rounds()
        until("more pushes", lambda: self.rounds() > before)

    def ends_exact(self):
        until("the last sums", lambda: self.rounds() and self._read_log().endswith("exact\n"))
        print(self._read_log().splitlines()[-2])
        return self.rounds()
