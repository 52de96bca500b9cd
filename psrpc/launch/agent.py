"""What `psrpc launch` runs on each host. It starts processes, reports on them, and leaves none behind.

Orders come on stdin and reports go to stdout, so secrets need no command line. The end of stdin, which even
kill -9 of the launcher causes, is the order to clean up.
"""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from typing import Any

import psutil

from psrpc import __version__
from psrpc.launch import remote_trace, tether
from psrpc.runtime.parent import READY_VARIABLE
from psrpc.transport.addresses import reserve_port

MARK = b"\x01psrpc"
"""Starts each report, since a login script may print too."""
GRACE_S = 5.0
"""From SIGTERM to SIGKILL."""
_POLL_MS = 250


class Agent:
    def __init__(self, is_remote: bool) -> None:
        self._spans = remote_trace.Folder() if is_remote else None
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._services: list[subprocess.Popen[bytes]] = []
        self._reporting = threading.Lock()
        self._reservations: list[socket.socket] = []
        self._patience_s: float | None = None

    def run(self) -> None:
        # The third word is this host's address, as the launcher reached it.
        reached_at = os.environ.get("SSH_CONNECTION", "").split()[2:3]
        self._report("hello", version=__version__, address="".join(reached_at), interfaces=_interfaces())
        pending = b""
        while select.select([0], [], [], self._patience_s)[0] and (data := os.read(0, 2**16)):
            *lines, pending = (pending + data).split(b"\n")
            for order in map(json.loads, lines):
                getattr(self, order.pop("kind"))(**order)

    def beat(self, patience_s: float) -> None:
        """With no further order in this time, take the launcher's machine for lost."""
        self._patience_s = patience_s

    def reserve(self, name: str, host: str) -> None:
        try:
            reservation, port = reserve_port(host)
        except OSError as error:
            text = f"cannot listen on {host}: {error.strerror}; give one of its own addresses"
            self._report("failed", name="scheduler", text=text)
        else:
            self._reservations.append(reservation)
            self._report("reserved", name=name, port=port)

    def start(self, name: str, command: list[str], env: dict[str, str], cwd: str, is_service: bool) -> None:
        environment, (ready, announce), (failure, complain) = os.environ | env, os.pipe(), os.pipe()
        if self._spans:
            self._spans.adopt(environment)
        if is_service:
            command = [sys.executable, "-P", "-m", "psrpc", *command]
            environment[READY_VARIABLE] = str(announce)
        try:
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", tether.__file__, str(os.getpid()), str(complain), *command],
                env=environment,
                cwd=cwd,
                bufsize=0,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[complain, announce] if is_service else [complain],
                process_group=0,
            )
        except OSError as error:
            os.close(ready)
            os.close(failure)
            self._report("failed", name=name, text=f"cannot start {name}: {error.filename}: {error.strerror}")
            return
        finally:
            os.close(announce)
            os.close(complain)
        self._processes[name] = process
        if is_service:
            self._services.append(process)
        threading.Thread(target=self._follow, args=(name, process, ready, failure), daemon=True).start()

    def send_signal(self, name: str, number: int) -> None:
        if (process := self._processes.get(name)) and process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, number)

    def clean_up(self) -> None:
        """End every descendant. Users' processes get time to do so themselves."""
        for service in self._services:  # The scheduler is first, or it would report each death.
            service.kill()
        for number in (signal.SIGTERM, signal.SIGKILL, signal.SIGKILL):  # Twice, for any forked meanwhile.
            for process in _descendants():
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)
            deadline_s = time.monotonic() + GRACE_S
            while _descendants() and time.monotonic() < deadline_s:
                time.sleep(0.02)

    def send_spans(self) -> None:
        for text in self._spans.drain() if self._spans else ():
            self._report("spans", text=text)

    def _follow(self, name: str, process: subprocess.Popen[bytes], ready: int, failure: int) -> None:
        """A child that the process leaves may hold its pipes open, so their end is not waited for."""
        with open(failure, errors="replace") as pipe:
            if cause := pipe.read():
                self._report("failed", name=name, text=f"cannot start {name}: {cause}")
        assert process.stdout and process.stderr
        streams = {process.stdout.fileno(): 1, process.stderr.fileno(): 2, ready: 0}
        pipes, is_reported = select.poll(), False
        for descriptor in streams:
            pipes.register(descriptor, select.POLLIN)
        while streams:
            has_exited = process.poll() is not None
            for descriptor, _ in pipes.poll(0 if has_exited and not is_reported else _POLL_MS):
                if not (data := os.read(descriptor, 2**20)):  # All that a pipe can hold.
                    pipes.unregister(descriptor)
                    del streams[descriptor]
                elif stream := streams[descriptor]:
                    self._report("output", name=name, stream=stream, text=data.decode("latin-1"))
                else:
                    self._report("ready", name=name)
            if not is_reported and (has_exited or not streams):
                is_reported = True
                self._report("exited", name=name, status=process.wait())
        os.close(ready)

    def _report(self, kind: str, **fields: Any) -> None:
        line = memoryview(MARK + json.dumps({"kind": kind, **fields}).encode() + b"\n")
        with self._reporting, contextlib.suppress(OSError):
            while line:
                line = line[os.write(1, line) :]


def _interfaces() -> dict[str, str]:
    """This host's interfaces by address, or none if it has chosen one for gloo."""
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return {}
    return {each.address: name for name, own in psutil.net_if_addrs().items() for each in own}


def _descendants() -> list[psutil.Process]:
    living = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                living.append(process)
    return living


def main() -> None:
    # Orphans become this process's children, so that `clean_up` finds them.
    tether.control_process(tether.PR_SET_CHILD_SUBREAPER, 1)
    if is_remote := "--remote" in sys.argv:  # ssh activates no virtual environment.
        os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    agent = Agent(is_remote)
    try:
        agent.run()
    finally:
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        agent.clean_up()
        agent.send_spans()


if __name__ == "__main__":
    main()
