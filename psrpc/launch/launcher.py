"""One run of `psrpc launch`: a cluster, copies of a command, and how they end."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from psrpc import __version__
from psrpc.errors import Error
from psrpc.launch import remote_trace
from psrpc.launch.agent import GRACE_S
from psrpc.launch.environment import Environments
from psrpc.launch.hosts import Host, local_ranks, place_servers, place_workers
from psrpc.launch.link import Link, agent_command
from psrpc.launch.output import Output
from psrpc.launch.services import LAST_CHECKPOINT_S, START_S
from psrpc.transport import addresses

SCHEDULER = "scheduler"
RENDEZVOUS = "rendezvous"
"""Where PyTorch's ranks meet. Rank 0 listens there, on the first host."""


@dataclass(frozen=True)
class Launch:
    command: Sequence[str]
    servers: int
    workers: int
    replicas: int
    hosts: Sequence[Host]
    port: int
    ssh: Sequence[str]
    python: str
    environments: Environments
    scheduler_args: Sequence[str]
    server_args: Sequence[str]


class Launcher:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._servers = _named("server", place_servers(launch.hosts, launch.servers))
        self._workers = _named("worker", place_workers(launch.hosts, launch.workers))
        self._places = {SCHEDULER: launch.hosts[0], **self._servers, **self._workers}
        self._output = Output()
        self._links: dict[Host, Link] = {}
        self._addresses: dict[Host, str] = {}
        self._interfaces: dict[Host, dict[str, str]] = {}  # By address.
        self._ports = {SCHEDULER: launch.port, RENDEZVOUS: 0}
        self._running: set[str] = set()
        self._ready: set[str] = set()
        self._statuses: dict[str, int] = {}
        self._muted: set[str] = set()  # Services that would only log that the others have gone.
        self._stop_signal = signal.SIGTERM
        self._changed = asyncio.Event()
        self._failure: tuple[int, str] | None = None
        self._is_serving = self._is_stopping = self._is_hurried = False
        self._may_save = False  # A failed job's rows would become the latest, and push good ones out.

    async def run(self) -> tuple[int, str]:
        """The exit status, and the first thing that went wrong."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        followers = []
        try:
            for host in dict.fromkeys(self._places.values()):
                command = agent_command(host, self._launch.ssh, self._launch.python)
                self._links[host] = await Link.open(host, command, self._launch.environments.agent)
                followers.append(asyncio.create_task(self._follow(host)))
            if await self._start_cluster():
                self._start_workers()
                await self._until(lambda: self._failure or not self._has_workers, None)
            await self._stop()
        except Error as error:
            self._fail(1, str(error))
        finally:
            self._is_stopping = True
            self._muted |= self._running - self._workers.keys()
            await asyncio.gather(*(link.close() for link in self._links.values()))
        await asyncio.gather(*followers)
        with contextlib.suppress(OSError):
            await self._output.finish()
        return self._failure or (0, "")

    @property
    def _scheduler(self) -> str:
        return addresses.join(self._addresses[self._places[SCHEDULER]], self._ports[SCHEDULER])

    @property
    def _has_workers(self) -> bool:
        return not self._running.isdisjoint(self._workers)

    async def _start_cluster(self) -> bool:
        launch, first = self._launch, self._places[SCHEDULER]
        if not await self._await_start(lambda: [str(h) for h in self._links if h not in self._addresses]):
            return False
        near = [host for host, address in self._addresses.items() if addresses.is_spelled_loopback(address)]
        if 0 < len(near) < len(self._links):
            raise Error(f"other hosts cannot reach {near[0]} on loopback; add address=IP to its line")
        for name in [name for name, port in self._ports.items() if not port]:
            self._links[first].order("reserve", name=name, host=self._addresses[first])
        if not await self._await_start(lambda: [] if all(self._ports.values()) else [str(first)]):
            return False
        flags = [
            f"--listen={self._scheduler}",
            f"--servers={launch.servers}",
            f"--replicas={launch.replicas}",
        ]
        self._start(SCHEDULER, ["scheduler", *flags, *launch.scheduler_args], launch.environments.service)
        for name, host in self._servers.items():
            listen = addresses.join(self._addresses[host], 0)
            flags = [f"--scheduler={self._scheduler}", f"--name={name}", f"--listen={listen}"]
            self._start(name, ["server", *flags, *launch.server_args], launch.environments.service)
        self._is_serving = await self._await_start(lambda: sorted(self._running - self._ready))
        self._may_save = self._is_serving
        return self._is_serving

    def _start_workers(self) -> None:
        hosts = list(self._workers.values())
        is_spread, on_host = len(set(hosts)) > 1, local_ranks(hosts)
        for rank, (name, host) in enumerate(self._workers.items()):
            local_rank, local_workers = on_host[rank]
            place = {
                "PSRPC_SCHEDULER": self._scheduler,
                "PSRPC_RANK": str(rank),
                "PSRPC_WORKERS": str(len(hosts)),
                "PSRPC_LOCAL_RANK": str(local_rank),
            }
            for_torch = {
                "RANK": place["PSRPC_RANK"],
                "WORLD_SIZE": place["PSRPC_WORKERS"],
                "LOCAL_RANK": place["PSRPC_LOCAL_RANK"],
                "LOCAL_WORLD_SIZE": str(local_workers),
                "MASTER_ADDR": self._addresses[hosts[0]],
                "MASTER_PORT": str(self._ports[RENDEZVOUS]),
            }
            if not host.target:  # The user's choice stands, as the command may start ranks elsewhere.
                for_torch |= {
                    key: os.environ[key] for key in ("MASTER_ADDR", "MASTER_PORT") if key in os.environ
                }
            # Gloo would listen on the address of the host's name, which is often loopback.
            if is_spread and (interface := self._interfaces[host].get(self._addresses[host])):
                for_torch["GLOO_SOCKET_IFNAME"] = interface
            self._start(name, self._launch.command, for_torch | self._launch.environments.worker | place)

    def _start(self, name: str, command: Sequence[str], environment: dict[str, str]) -> None:
        self._running.add(name)
        self._links[self._places[name]].order(
            "start",
            name=name,
            command=command,
            env=environment,
            cwd=os.getcwd(),
            is_service=name not in self._workers,
        )

    async def _stop(self) -> None:
        """The workers first, so that they can flush."""
        await self._end(self._workers, self._stop_signal, GRACE_S)
        await self._end(self._workers, signal.SIGKILL, GRACE_S)
        self._muted = set(self._servers) & self._running if self._is_serving else set()
        if not self._may_save or self._is_hurried:
            has_folder = any(flag.startswith("--checkpoint-dir") for flag in self._launch.scheduler_args)
            if self._is_serving and has_folder:
                await self._print("launch", 2, b"the job did not finish, so no last checkpoint is saved\n")
            return  # The agents kill the services.
        earlier = f"{self._failure[1]}, and " if self._failure else ""
        await self._end([SCHEDULER], signal.SIGTERM, LAST_CHECKPOINT_S)
        if self._statuses.get(SCHEDULER) != 0 and not self._is_hurried:
            # In place of a signal's status, which a supervisor takes for a clean stop.
            self._failure = 1, f"{earlier}the last checkpoint was not saved"

    async def _end(self, names: Iterable[str], number: int, patience_s: float) -> None:
        for name in self._running.intersection(names):
            self._links[self._places[name]].order("send_signal", name=name, number=number)
        await self._until(lambda: self._is_hurried or self._running.isdisjoint(names), patience_s)

    async def _await_start(self, missing: Callable[[], list[str]]) -> bool:
        await self._until(lambda: self._failure or not missing(), START_S)
        if missing():
            self._fail(1, f"{', '.join(missing())} did not start within {START_S:g} s")
        return not self._failure

    async def _until(self, condition: Callable[[], object], patience_s: float | None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience_s):
                while not condition():
                    self._changed.clear()
                    await self._changed.wait()

    async def _follow(self, host: Host) -> None:
        async def relay_complaints() -> None:
            while data := await self._links[host].complaints.read(2**16):
                await self._print(str(host), 2, data)

        complaints = asyncio.create_task(relay_complaints())
        try:
            async for report in self._links[host].reports():
                await self._on_report(host, report)
                self._changed.set()
        finally:
            await asyncio.wait([complaints], timeout=1)  # A shared ssh connection keeps stderr open.
            if host not in self._addresses:
                python = self._launch.python
                advice = f"; check that ssh logs in without a prompt, and that {python} has psrpc there"
                self._fail(1, f"cannot start on {host}{advice if host.target else ''}")
            for name, place in self._places.items():
                if name in self._running and place == host:
                    await self._on_exit(name, 255, f"was lost with the connection to {host}")
            self._changed.set()

    async def _on_report(self, host: Host, report: dict[str, Any]) -> None:
        match report:
            case {"kind": "hello", "version": version} if version != __version__:
                self._fail(1, f"{host} has psrpc {version}, not {__version__}; install the same one")
            case {"kind": "hello", "address": address}:
                found = (address or host.target.rpartition("@")[2]) if host.target else "127.0.0.1"
                self._addresses[host] = host.address or found
                self._interfaces[host] = report.get("interfaces", {})
            case {"kind": "reserved", "name": name, "port": port}:
                self._ports[name] = port
            case {"kind": "failed", "name": name, "text": text}:
                self._running.discard(name)
                self._may_save = False
                self._fail(127 if name in self._workers else 1, f"on {host}, {text}")
            case {"kind": "ready", "name": name}:
                self._ready.add(name)
            case {"kind": "output", "name": name, "stream": stream, "text": text} if name not in self._muted:
                await self._print(name, stream, text.encode("latin-1"))
            case {"kind": "spans", "text": text}:
                remote_trace.store(text, list(self._links).index(host))
            case {"kind": "exited", "name": name, "status": status}:
                how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
                await self._on_exit(name, 128 - status if status < 0 else status, how)

    async def _on_exit(self, name: str, status: int, how: str) -> None:
        with contextlib.suppress(OSError):
            await self._output.finish(name)
        self._running.discard(name)
        self._statuses[name] = status
        is_expected = name in self._workers or (name == SCHEDULER and not self._has_workers)
        if self._is_stopping or (not status and is_expected and self._is_serving):
            return
        has_others = self._is_serving and not self._running.isdisjoint(self._servers)
        # A server that exits with 0 has handed its shards over.
        if name in self._servers and has_others and (self._launch.replicas > 1 or not status):
            await self._print("launch", 2, f"{name} {how}; going on with the other servers\n".encode())
            return
        if not (name in self._workers and self._failure):  # A worker that was told to stop has not failed.
            self._may_save = False
        self._fail(status or 1, f"{name} {how}")

    async def _print(self, name: str, stream: int, data: bytes) -> None:
        try:
            await self._output.add(name, stream, data)
        except OSError as error:
            self._fail(1, f"cannot write the output: {error.strerror}")

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGINT:  # A second Ctrl-C waits for nothing.
            self._is_hurried, self._stop_signal = self._stop_signal == number, signal.SIGINT
        self._fail(128 + number, f"stopped by {signal.Signals(number).name}")

    def _fail(self, status: int, cause: str) -> None:
        self._failure = self._failure or (status, cause)
        self._changed.set()


def _named(role: str, hosts: list[Host]) -> dict[str, Host]:
    return {f"{role}-{index}": host for index, host in enumerate(hosts)}
