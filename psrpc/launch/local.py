"""A cluster of real processes on this machine."""

import itertools
import os
import weakref
from collections.abc import Sequence

from psrpc.errors import InvalidArgumentError
from psrpc.launch.services import Process, Services
from psrpc.runtime import exits

MAX_PROCESSES = 256

Location = str | os.PathLike[str]


class _Address(str):
    """A string that a weak reference can watch. The cluster lives while a program keeps even just its address."""

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


class LocalCluster:
    """A scheduler and servers on free loopback ports.

    They end with `close` or with this process, or once nothing refers to the cluster or is connected to it.

    Args:
        workers: Worker services to start, for `psrpc.train`.
        checkpoint_dir: Where checkpoints go. With it, a last one is written unless the program has failed.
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
        checkpoint_dir: Location | None = None,
        state_dir: Location | None = None,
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
        self._server_args = list(server_args)
        self._services = Services(token, replicas)
        self.address: str = _Address(f"127.0.0.1:{self._services.port}")
        weakref.finalize(self.address, self._services.abandon).atexit = False
        self._scheduler_args = [f"--listen={self.address}", f"--servers={servers}", f"--replicas={replicas}"]
        for flag, path in (("checkpoint-dir", checkpoint_dir), ("state-dir", state_dir)):
            if path is not None:
                self._scheduler_args.append(f"--{flag}={os.fspath(path)}")
        self._scheduler_args += scheduler_args
        try:
            self.scheduler = self._services.start("the scheduler", "scheduler", self._scheduler_args)
            for _ in range(servers):
                self._start_server(None)
            for name in (f"worker-{index}" for index in range(workers)):
                flags = [f"--scheduler={self.address}", f"--name={name}", "--data-root=/", *worker_args]
                self.workers[name] = self._services.start(name, "worker", flags)
            if wait:
                self.wait_until_ready()
        except BaseException:
            self.close()
            raise
        self._services.saves_at_close = checkpoint_dir is not None

    def wait_until_ready(self) -> None:
        """Return when every process has joined. Only needed after `wait=False`."""
        self._services.wait_until_ready()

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
        self.scheduler = self._services.start("the scheduler", "scheduler", self._scheduler_args)
        self.wait_until_ready()

    def close(self) -> None:
        """End the processes. Raises DataLostError if the last checkpoint fails."""
        self._services.close()

    def __enter__(self) -> "LocalCluster":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None or (isinstance(error, SystemExit) and not exits.is_failure(error)):
            self.close()
        else:
            self._services.close_quietly(exits.is_failure(error))

    def _start_server(self, name: str | None) -> str:
        numbered = (f"server-{number}" for number in itertools.count(len(self.servers)))
        name = name or next(free for free in numbered if free not in self.servers)
        flags = [f"--scheduler={self.address}", f"--name={name}", *self._server_args]
        self.servers[name] = self._services.start(name, "server", flags)
        return name
