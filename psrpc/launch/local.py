"""A cluster of real processes on this machine."""

import atexit
import contextlib
import itertools
import os
import select
import subprocess
import sys
import time
from collections.abc import Sequence

from psrpc.client.ranks import RANK_VARIABLES
from psrpc.errors import DeadlineError, InvalidArgumentError, UnavailableError
from psrpc.runtime.parent import PARENT_VARIABLE, READY_VARIABLE
from psrpc.transport.addresses import reserve_port

START_S = 300.0
"""A first start compiles kernels."""
LAST_CHECKPOINT_S = 600.0
MAX_PROCESSES = 256
_INHERITED = (
    "PSRPC_TOKEN",
    "PSRPC_TLS_",
    "PSRPC_LOG_",
    "PSRPC_TRACE",
    "PSRPC_PLUGIN",
    "PSRPC_MAX_MEMORY",
    "PSRPC_TRANSPORT",
)

Process = subprocess.Popen[bytes]
Path = str | os.PathLike[str]


class LocalCluster:
    """A scheduler and servers on free loopback ports. They end with `close`, or with this process.

    Args:
        workers: Worker services to start, for `psrpc.train`.
        checkpoint_dir: Where checkpoints go. With it, `close` writes a last one.
        scheduler_args: More flags for `psrpc scheduler`; `server_args` and `worker_args` likewise.
        token: What every caller must present. By default PSRPC_TOKEN, or none.
        wait: Return only when the servers and workers have joined.

    Attributes:
        address: The scheduler's HOST:PORT.
        scheduler: Its process.
        servers: Their processes, by name; `workers` likewise.
    """

    def __init__(
        self,
        servers: int = 2,
        replicas: int = 1,
        *,
        workers: int = 0,
        checkpoint_dir: Path | None = None,
        state_dir: Path | None = None,
        scheduler_args: Sequence[str] = (),
        server_args: Sequence[str] = (),
        worker_args: Sequence[str] = (),
        token: str | None = None,
        wait: bool = True,
    ) -> None:
        for what, count, low in (("servers", servers, 1), ("replicas", replicas, 1), ("workers", workers, 0)):
            if not hasattr(count, "__index__") or not low <= count <= MAX_PROCESSES:
                raise InvalidArgumentError(f"{what} must be from {low} to {MAX_PROCESSES}, not {count!r}")
        if replicas > servers:
            raise InvalidArgumentError(f"{replicas} replicas need at least {replicas} servers, not {servers}")
        self.servers: dict[str, Process] = {}
        self.workers: dict[str, Process] = {}
        self._owner = os.getpid()
        self._processes: list[Process] = []
        self._starting: dict[int, tuple[str, Process]] = {}
        self._saves_at_close = self._is_closed = False
        self._server_args, self._token = list(server_args), token
        self._reservation, port = reserve_port("127.0.0.1")
        self.address = f"127.0.0.1:{port}"
        self._scheduler_args = [f"--listen={self.address}", f"--servers={servers}", f"--replicas={replicas}"]
        for flag, path in (("checkpoint-dir", checkpoint_dir), ("state-dir", state_dir)):
            self._scheduler_args += [] if path is None else [f"--{flag}={os.fspath(path)}"]
        self._scheduler_args += scheduler_args
        atexit.register(self.close)
        try:
            self.scheduler = self._start("the scheduler", "scheduler", self._scheduler_args)
            for _ in range(servers):
                self._start_server(None)
            for name in (f"worker-{index}" for index in range(workers)):
                flags = [f"--scheduler={self.address}", f"--name={name}", "--data-root=/", *worker_args]
                self.workers[name] = self._start(name, "worker", flags)
            if wait:
                self.wait_until_ready()
        except BaseException:
            self.close()
            raise
        self._saves_at_close = checkpoint_dir is not None

    def wait_until_ready(self) -> None:
        """Return when every process has joined. Only needed after `wait=False`."""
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

    def add_server(self, name: str | None = None) -> str:
        """Start a server, new or in the place of one that has ended. Returns its name once it has joined."""
        if name in self.servers and self.servers[name].poll() is None:
            raise InvalidArgumentError(f"server {name} is still running; end it first")
        name = self._start_server(name)
        self.wait_until_ready()
        return name

    def restart_scheduler(self) -> None:
        """Kill the scheduler if it runs, and start another. With `state_dir`, the cluster goes on."""
        self.scheduler.kill()
        self.scheduler.wait()
        self.scheduler = self._start("the scheduler", "scheduler", self._scheduler_args)
        self.wait_until_ready()

    def close(self) -> None:
        atexit.unregister(self.close)
        if os.getpid() != self._owner:
            return
        self._is_closed = True
        try:
            if self._saves_at_close:
                self._saves_at_close = False
                self.scheduler.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.scheduler.wait(LAST_CHECKPOINT_S)
        finally:
            if hasattr(self, "scheduler"):  # First, or it would report each death.
                self.scheduler.kill()
            for process in self._processes:
                process.kill()
            while self._processes:
                self._processes.pop().wait()
            while self._starting:
                os.close(self._starting.popitem()[0])
            self._reservation.close()

    def __enter__(self) -> "LocalCluster":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start_server(self, name: str | None) -> str:
        numbered = (f"server-{number}" for number in itertools.count(len(self.servers)))
        name = name or next(free for free in numbered if free not in self.servers)
        flags = [f"--scheduler={self.address}", f"--name={name}", *self._server_args]
        self.servers[name] = self._start(name, "server", flags)
        return name

    def _start(self, name: str, role: str, flags: list[str]) -> Process:
        if self._is_closed:
            raise InvalidArgumentError("this LocalCluster is closed; make another")
        environment = {
            "PSRPC_LOG_LEVEL": "error",
            "OPENBLAS_NUM_THREADS": "1",
            **{name: value for name, value in os.environ.items() if _is_inherited(name)},
            # The same psrpc, and the same plugins.
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            PARENT_VARIABLE: str(self._owner),
            **({"PSRPC_TOKEN": self._token} if self._token else {}),
        }
        reader, writer = os.pipe()
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "psrpc", role, *flags],
                env=environment | {READY_VARIABLE: str(writer)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[writer],
                # Ctrl-C in a notebook must not end the cluster. A group, not a session, so that the kernel
                # hangs up on a frozen process whose parent has died.
                process_group=0,
            )
        except BaseException:
            os.close(reader)
            raise
        finally:
            os.close(writer)
        self._processes = [*(other for other in self._processes if other.poll() is None), process]
        self._starting[reader] = name, process
        return process


def _is_inherited(variable: str) -> bool:
    """A service must not take the rank or the cluster of a launcher that its parent runs under."""
    is_launchers = variable.startswith("PSRPC_") or variable in (*RANK_VARIABLES, "DMLC_ROLE")
    return variable.startswith(_INHERITED) or not is_launchers
