"""The processes of a LocalCluster. They may outlast it, so nothing here refers to it."""

import _thread
import atexit
import logging
import os
import select
import signal
import subprocess
import sys
import threading
import time

from psrpc.client.ranks import RANK_VARIABLES
from psrpc.errors import DataLostError, DeadlineError, InvalidArgumentError, UnavailableError
from psrpc.runtime import exits
from psrpc.runtime.parent import OWNER_VARIABLE, PARENT_VARIABLE, READY_VARIABLE
from psrpc.transport.addresses import reserve_port

START_S = 300.0
"""A first start compiles kernels."""
LAST_CHECKPOINT_S = 600.0
_INHERITED = (
    "PSRPC_TOKEN",
    "PSRPC_READ_TOKEN",
    "PSRPC_TLS_",
    "PSRPC_LOG_",
    "PSRPC_TRACE",
    "PSRPC_PLUGIN",
    "PSRPC_MAX_MEMORY",
    "PSRPC_SPILL_DIR",
    "PSRPC_MAX_DISK",
    "PSRPC_THREADS",
    "PSRPC_TRANSPORT",
    "PSRPC_RDMA",
)

Process = subprocess.Popen[bytes]
log = logging.getLogger(__name__)


class Services:
    def __init__(self, token: str | None, replicas: int) -> None:
        self.saves_at_close = False
        self._token, self._replicas, self._parent = token, replicas, os.getpid()
        self._reservation, self.port = reserve_port("127.0.0.1")
        reader, writer = os.pipe()
        self._owner_reader, self._owner_writer = open(reader, "rb"), open(writer, "wb")  # noqa: SIM115
        self._scheduler: Process | None = None
        self._servers: list[Process] = []
        self._running: list[Process] = []
        self._starting: dict[int, tuple[str, Process]] = {}
        self._closing = threading.RLock()
        self._is_closed = False
        atexit.register(self._close_at_exit)

    def start(self, name: str, role: str, flags: list[str]) -> Process:
        if self._is_closed:
            raise InvalidArgumentError("this LocalCluster is closed; make another")
        reader, writer = os.pipe()
        pipes = {READY_VARIABLE: writer}
        if role == "scheduler":
            pipes[OWNER_VARIABLE] = self._owner_reader.fileno()
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "psrpc", role, *flags],
                env=self._environment() | {variable: str(pipe) for variable, pipe in pipes.items()},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=list(pipes.values()),
                # Ctrl-C in a notebook must not end the cluster. A group, not a session, so that the kernel
                # hangs up on a frozen process whose parent has died.
                process_group=0,
            )
        except BaseException:
            os.close(reader)
            raise
        finally:
            os.close(writer)
        self._running = [*(other for other in self._running if other.poll() is None), process]
        self._starting[reader] = name, process
        if role == "scheduler":
            self._scheduler = process
        elif role == "server":
            self._servers = [*(other for other in self._servers if other.returncode is None), process]
        return process

    def wait_until_ready(self) -> None:
        deadline_s, pipes = time.monotonic() + START_S, select.poll()
        for reader in self._starting:
            pipes.register(reader, select.POLLIN)
        while self._starting:
            if not (events := pipes.poll(max(deadline_s - time.monotonic(), 0) * 1000)):
                names = ", ".join(name for name, _ in self._starting.values())
                raise DeadlineError(f"{names} did not start within {START_S:g} s")
            for reader, _ in events:
                name, process = self._starting.pop(reader)
                pipes.unregister(reader)
                with open(reader, "rb") as pipe:
                    if not pipe.read(1):
                        raise UnavailableError(
                            f"{name} exited with status {process.wait()}; its message is on stderr"
                        )

    def close(self) -> None:
        atexit.unregister(self._close_at_exit)
        if os.getpid() != self._parent:
            return
        with self._closing:
            self._is_closed = True
            try:
                if self.saves_at_close and self._scheduler:
                    self.saves_at_close = False
                    self._save(self._scheduler)
            finally:
                self._kill()

    def close_quietly(self, has_failed: bool) -> None:
        """For when an error cannot be raised, or would hide another."""
        if has_failed and self.saves_at_close and os.getpid() == self._parent:
            self.saves_at_close = False  # The rows would become the latest, and push good ones out.
            log.warning("no last checkpoint is saved, as the program has failed")
        try:
            self.close()
        except DataLostError as error:
            log.error("%s", error)

    def abandon(self) -> None:
        """Have the scheduler stop once it has no clients, and then end the rest."""

        def follow(scheduler: Process) -> None:
            if not scheduler.wait():
                self.saves_at_close = False  # The scheduler has saved as it stopped.
            self.close_quietly(has_failed=False)

        self._owner_writer.close()
        if self._scheduler and not self._is_closed and os.getpid() == self._parent:
            # The collector may call this while its thread holds a lock that `threading` needs.
            _thread.start_new_thread(follow, (self._scheduler,))

    def _close_at_exit(self) -> None:
        self.close_quietly(exits.has_crashed())

    def _save(self, scheduler: Process) -> None:
        """Stop the scheduler, which saves. A failed save raises, but is only logged if a process had died."""
        was_running = scheduler.poll() is None
        scheduler.terminate()
        try:
            status = scheduler.wait(LAST_CHECKPOINT_S)
        except subprocess.TimeoutExpired:
            raise DataLostError(f"the last checkpoint was not saved within {LAST_CHECKPOINT_S:g} s") from None
        if status in (0, -signal.SIGTERM):  # SIGTERM ends one that has not finished starting.
            return
        message = f"the last checkpoint was not saved: the scheduler exited with status {status}"
        servers = [server.poll() for server in self._servers]
        has_rows = None in servers and sum(map(bool, servers)) < self._replicas
        if was_running and has_rows and status != -signal.SIGKILL:
            raise DataLostError(f"{message}; its message is on stderr")
        log.warning("%s", message)

    def _kill(self) -> None:
        if self._scheduler:  # First, or it would report each death.
            self._scheduler.kill()
        for process in self._running:
            process.kill()
        while self._running:
            self._running.pop().wait()
        while self._starting:
            os.close(self._starting.popitem()[0])
        for held in (self._reservation, self._owner_reader, self._owner_writer):
            held.close()

    def _environment(self) -> dict[str, str]:
        return {
            "PSRPC_LOG_LEVEL": "error",
            "OPENBLAS_NUM_THREADS": "1",
            **{name: value for name, value in os.environ.items() if _is_inherited(name)},
            # The same psrpc, and the same plugins.
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            PARENT_VARIABLE: str(self._parent),
            **({"PSRPC_TOKEN": self._token} if self._token else {}),
        }


def _is_inherited(variable: str) -> bool:
    """A service must not take the rank or the cluster of a launcher that its parent runs under."""
    is_launchers = variable.startswith("PSRPC_") or variable in (*RANK_VARIABLES, "DMLC_ROLE")
    return variable.startswith(_INHERITED) or not is_launchers
