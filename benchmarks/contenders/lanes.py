"""psrpc on one lane."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psrpc
from benchmarks.contenders import Server
from psrpc.bench.drivers import temporary_driver
from psrpc.bench.workloads import Driver, Load


@contextmanager
def launch(lane: str) -> Iterator[Server]:
    with ExitStack() as stack:
        cluster = stack.enter_context(psrpc.LocalCluster(servers=1))
        ps = stack.enter_context(psrpc.connect(cluster.address, transport=lane))
        (server,) = cluster.servers.values()

        def driver(load: Load) -> Driver:
            client = ps
            if limit := load.workload.max_memory:
                limited = psrpc.LocalCluster(servers=1, server_args=[f"--max-memory={limit}"])
                client = stack.enter_context(
                    psrpc.connect(stack.enter_context(limited).address, transport=lane)
                )
            return stack.enter_context(temporary_driver(client, load))

        yield Server(server.pid, driver)
