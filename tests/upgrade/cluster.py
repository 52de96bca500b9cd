"""A cluster on loopback in which each process has a version of its own."""

import subprocess

from psrpc.chaos.faults import wait_until_healed
from psrpc.transport.addresses import reserve_port
from tests.upgrade import versions

EXIT_S = 60
SCHEDULER = "scheduler"


class Cluster:
    """`servers` lists the versions of server-0, server-1 and so on."""

    def __init__(self, folder, scheduler, servers, replicas=1, server_flags=()):
        self.versions = {SCHEDULER: scheduler} | {f"server-{at}": each for at, each in enumerate(servers)}
        self._reservation, port = reserve_port("127.0.0.1")
        self.address = f"127.0.0.1:{port}"
        self._log = folder / "log"
        self._processes = {}
        self._server_flags = [f"--scheduler={self.address}", "--listen=127.0.0.1:0", "--tcp-port=0"]
        self._server_flags += server_flags
        self._scheduler_flags = [
            f"--listen={self.address}",
            f"--servers={len(servers)}",
            f"--replicas={replicas}",
            f"--state-dir={folder / 'state'}",
            f"--checkpoint-dir={folder / 'checkpoints'}",
        ]

    def __enter__(self):
        try:
            for name, version in self.versions.items():
                self.start(name, version)
            self.wait_until_healthy()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        print(log := self._log.read_text())
        for name in list(self._processes):
            self.kill(name)
        self._reservation.close()
        # A redial can hide a server's exception from every client.
        assert "Traceback" not in log, log

    def start(self, name, version):
        self.versions[name] = version
        if name == SCHEDULER:
            arguments = ["scheduler", *self._scheduler_flags]
        else:
            arguments = ["server", f"--name={name}", *self._server_flags]
        with self._log.open("a") as log:
            print(f"starting the {version} {name}", file=log, flush=True)
            self._processes[name] = versions.start(
                version, "psrpc", *arguments, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def stop(self, name):
        """With SIGTERM, so a server first hands its shards over."""
        self._processes[name].terminate()
        assert self._processes[name].wait(EXIT_S) == 0, f"{name} did not stop cleanly"
        del self._processes[name]

    def kill(self, name):
        process = self._processes.pop(name)
        process.kill()
        process.wait()

    def wait_until_healthy(self):
        """Return the status, once every running server has joined and every shard has its replicas."""
        return wait_until_healed(self.address, self._processes.keys() - {SCHEDULER}, self._check_processes)

    def _check_processes(self):
        for name, process in self._processes.items():
            assert process.poll() is None, f"{name} exited with status {process.returncode}"
