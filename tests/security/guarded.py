"""A cluster with security settings, and ways to call it with those or with others."""

import contextlib
import os
from pathlib import Path
from unittest import mock

import grpc
from google.protobuf.message_factory import GetMessageClass

import psrpc
from psrpc.client.control import ask
from psrpc.runtime import loop
from psrpc.transport.grpc.channels import open_blocking_channel
from psrpc.transport.security import Security
from psrpc.v1 import scheduler_pb2, server_pb2, worker_pb2

TOKEN = "a-token-for-tests-8f3c"
READ_TOKEN = "a-read-token-for-tests-51d7"
SERVICES = {
    name: service
    for module in (scheduler_pb2, server_pb2, worker_pb2)
    for name, service in module.DESCRIPTOR.services_by_name.items()
}


def security(variables):
    with mock.patch.dict(os.environ, variables):
        return Security.from_environment()


def run(coroutine):
    """On psrpc's own loop, since lanes hand work to that one."""
    return loop.start(coroutine).result(60)


def call(address, settings, path, request=b""):
    """The status and details of a call of any kind that sends one message."""
    with contextlib.closing(open_blocking_channel(address, settings)) as channel:
        responses = channel.stream_stream(path)(iter([request]), timeout=30)
        with contextlib.suppress(grpc.RpcError):
            list(responses)
        return responses.code(), responses.details()


def path_of(method):
    return f"/{method.containing_service.full_name}/{method.name}"


class Guarded:
    def __init__(self, cluster, variables, folder, log):
        self.cluster, self.variables, self.folder, self.log = cluster, variables, folder, Path(log)
        self.security = security(variables)
        self.processes = [cluster.scheduler, *cluster.servers.values(), *cluster.workers.values()]
        status = self.status()
        self.addresses = {
            "Scheduler": cluster.address,
            "Server": status.servers[0].address,
            "Worker": status.workers[0].address,
        }

    def connect(self, **options):
        with mock.patch.dict(os.environ, self.variables):
            return psrpc.connect(self.cluster.address, **options)

    def status(self):
        with mock.patch.dict(os.environ, self.variables):
            return ask(self.cluster.address, "GetStatus", scheduler_pb2.GetStatusRequest(), 30)

    def call(self, service, name, /, **fields):
        method = SERVICES[service].methods_by_name[name]
        request = GetMessageClass(method.input_type)(**fields).SerializeToString()
        return call(self.addresses[service], self.security, path_of(method), request)
