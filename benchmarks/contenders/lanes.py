"""psrpc on one lane."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psrpc
from benchmarks.contenders import System
from psrpc.bench.drivers import temporary_driver
from psrpc.bench.workloads import Driver, Load


@contextmanager
def launch(servers: int, lane: str) -> Iterator[System]:
    with ExitStack() as stack:
        cluster = stack.enter_context(psrpc.LocalCluster(servers))
        ps = stack.enter_context(psrpc.connect(cluster.address, transport=lane))

        def driver(load: Load) -> Driver:
            client = ps
            if limit := load.workload.max_memory:
                limited = psrpc.LocalCluster(servers, server_args=[f"--max-memory={limit}"])
                client = stack.enter_context(
                    psrpc.connect(stack.enter_context(limited).address, transport=lane)
                )
            return stack.enter_context(temporary_driver(client, load))

        yield System([server.pid for server in cluster.servers.values()], driver)
