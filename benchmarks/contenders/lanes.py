"""psrpc on one lane."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psrpc
from benchmarks.contenders import Server
from psrpc.bench.drivers import temporary_driver


@contextmanager
def launch(lane: str) -> Iterator[Server]:
    with ExitStack() as stack:
        cluster = stack.enter_context(psrpc.LocalCluster(servers=1))
        ps = stack.enter_context(psrpc.connect(cluster.address, transport=lane))
        (server,) = cluster.servers.values()
        yield Server(server.pid, lambda load: stack.enter_context(temporary_driver(ps, load)))
