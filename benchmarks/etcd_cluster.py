"""Real etcd members, schedulers and servers, on loopback or on any host with `Loopback`'s methods."""

import contextlib
import os
import subprocess
import sys
import time

import grpc
from aetcd import rpc

import psrpc
from psrpc.chaos.faults import wait_until_healed
from psrpc.client.control import ask
from psrpc.runtime.parent import PARENT_VARIABLE
from psrpc.transport.addresses import reserve_port
from psrpc.transport.grpc.channels import open_blocking_channel
from psrpc.transport.security import Security
from psrpc.v1.scheduler_pb2 import GetStatusRequest, WatchLeaderRequest
from psrpc.v1.scheduler_pb2_grpc import SchedulerStub

PATIENCE_S = 300
"""A first start compiles kernels."""


def _until(condition):
    deadline_s = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        if time.monotonic() > deadline_s:
            raise TimeoutError(f"the cluster did not settle within {PATIENCE_S} s")
        time.sleep(0.03)
    return result


class Loopback:
    address = "127.0.0.1"

    def __init__(self, stack):
        self._stack = stack

    def port(self):
        holder, port = reserve_port(self.address)
        self._stack.enter_context(holder)
        return port

    def start(self, *command, **options):
        process = self._stack.enter_context(subprocess.Popen(command, **options))
        self._stack.callback(process.kill)
        return process


class Service:
    """A process that can be started again with the same command."""

    def __init__(self, host, address, *command, **options):
        self.host, self.address, self._command, self._options = host, address, command, options
        self.start()

    def start(self):
        environment = os.environ | {PARENT_VARIABLE: str(os.getpid())}
        self.process = self.host.start(*map(str, self._command), env=environment, **self._options)

    def revive(self):
        if self.process.poll() is not None:
            self.start()


def psrpc_service(host, role, *flags, **options):
    address = f"{host.address}:{host.port()}"
    return Service(
        host, address, sys.executable, "-m", "psrpc", role, f"--listen={address}", *flags, **options
    )


class Etcd:
    def __init__(self, hosts, folder, *flags, scheme="http"):
        peers = [f"http://{host.address}:{host.port()}" for host in hosts]
        founders = ",".join(f"m{index}={peer}" for index, peer in enumerate(peers))
        self.members = []
        for index, (host, peer) in enumerate(zip(hosts, peers, strict=True)):
            url = f"{scheme}://{host.address}:{host.port()}"
            own = [f"--name=m{index}", f"--data-dir={folder}/m{index}", f"--initial-cluster={founders}"]
            own += [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"]
            own += [f"--listen-client-urls={url}", f"--advertise-client-urls={url}"]
            self.members.append(Service(host, url, "etcd", *own, *flags, stderr=subprocess.DEVNULL))
        self.urls = ",".join(member.address for member in self.members)

    def move_leader(self, index):
        """Make that member etcd's own leader. It speaks no TLS."""

        def call(member, method, request):
            with grpc.insecure_channel(member.address.removeprefix("http://")) as channel:
                return getattr(rpc.MaintenanceStub(channel), method)(request, timeout=3, wait_for_ready=True)

        def has_moved():
            with contextlib.suppress(grpc.RpcError):
                statuses = [call(member, "Status", rpc.StatusRequest()) for member in self.members]
                wanted = statuses[index].header.member_id
                for member, status in zip(self.members, statuses, strict=True):
                    if status.leader == status.header.member_id != wanted:
                        call(member, "MoveLeader", rpc.MoveLeaderRequest(targetID=wanted))
                return all(status.leader == wanted for status in statuses)

        _until(has_moved)


class Cluster:
    """A scheduler on each of `hosts`, and a server on each of `server_hosts`."""

    def __init__(self, hosts, server_hosts, *flags, server_flags=lambda index: ()):
        self.schedulers = [
            psrpc_service(host, "scheduler", f"--servers={len(server_hosts) or 1}", *flags) for host in hosts
        ]
        self.address = ",".join(scheduler.address for scheduler in self.schedulers)
        self.servers = {
            f"server-{index}": psrpc_service(
                host, "server", f"--scheduler={self.address}", f"--name=server-{index}", *server_flags(index)
            )
            for index, host in enumerate(server_hosts)
        }

    def status(self):
        def read():
            try:
                return ask(self.address, "GetStatus", GetStatusRequest(skip_rows=True), PATIENCE_S)
            except psrpc.UnavailableError:
                return None

        return _until(read)

    def leader(self):
        address = self.status().leadership.leader
        return next(scheduler for scheduler in self.schedulers if scheduler.address == address)

    def standbys(self):
        leader = self.leader()
        return [scheduler for scheduler in self.schedulers if scheduler is not leader]

    def heal(self, check=lambda: None):
        """Start what has ended, and wait until all schedulers agree on a leader."""
        for service in [*self.schedulers, *self.servers.values()]:
            service.revive()

        def agree():
            news = [news_of(scheduler) for scheduler in self.schedulers]
            return sum(each.leads for each in news) == 1 and all(
                each.leadership == news[0].leadership and len(each.leadership.schedulers) == len(news)
                for each in news
            )

        _until(lambda: agree() and self.status().view.epoch)
        return wait_until_healed(self.address, set(self.servers), check)


class Zones(Cluster):
    """Each host is a zone, with an etcd member, a scheduler and a server. Every shard has two replicas."""

    def __init__(self, hosts, folder, *flags):
        self.etcd = Etcd(hosts, folder)
        flags = f"--etcd={self.etcd.urls}", "--replicas=2", *flags
        super().__init__(hosts, hosts, *flags, server_flags=lambda zone: [f"--zone={zone}", "--tcp-port=0"])

    def of(self, zone):
        return [self.etcd.members[zone], self.schedulers[zone], self.servers[f"server-{zone}"]]

    def heal(self, check=lambda: None):
        for member in self.etcd.members:
            member.revive()
        return super().heal(check)


def news_of(scheduler):
    channel = open_blocking_channel(scheduler.address, Security.from_environment())
    try:
        return next(
            SchedulerStub(channel).WatchLeader(WatchLeaderRequest(), timeout=PATIENCE_S, wait_for_ready=True)
        )
    finally:
        channel.close()
