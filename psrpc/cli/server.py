"""psrpc server"""

from functools import partial

import click

from psrpc.cli.options import (
    Size,
    listen_options,
    metrics_address,
    metrics_options,
    scheduler_option,
    security_options,
    setting,
)
from psrpc.cli.plugins import loaded, plugin_option
from psrpc.transport.settings import wants_rdma


@click.command("server")
@scheduler_option
@setting("name", help="A name that is unique in the cluster.  [default: host name and port]")
@setting("zone", help="The server's rack or availability zone. A shard's replicas go to different zones.")
@setting(
    "host-name",
    help="The machine, if this is a container on it. With no zones, replicas go to different machines as far as "
    "balance allows.  [default: the host name]",
)
@listen_options
@setting(
    "max-memory",
    type=Size(),
    help="Refuse new rows, or with --spill-dir move rows to disk, once the server holds this much. 0 is no limit.  "
    "[default: 0, or in a container with a memory limit, 0.8 x (limit - 256MiB) but at least limit / 4]",
)
@setting(
    "spill-dir",
    metavar="DIR",
    help="A folder on a local SSD, for the rows that do not fit --max-memory. They do not outlive the server.",
)
@setting(
    "max-disk",
    type=Size(),
    help="Refuse new rows before the files in --spill-dir take more than this.  [default: no limit]",
)
@setting(
    "threads", type=click.IntRange(1, 256), default=1, help="Cores that work together on a large request."
)
@setting(
    "tcp-port",
    type=click.IntRange(0, 65535),
    help="Offer the tcp lane on this port, to clients and servers on other hosts. 0 takes a free one.",
)
@setting(
    "rdma", is_flag=True, help="Offer the rdma lane to other hosts. It needs UCX, and InfiniBand or RoCE."
)
@metrics_options
@plugin_option
@security_options
def command(
    scheduler: str,
    name: str | None,
    zone: str | None,
    host_name: str | None,
    listen: str,
    advertise: str | None,
    max_memory: int | None,
    spill_dir: str | None,
    max_disk: int | None,
    threads: int,
    tcp_port: int | None,
    rdma: bool,
    metrics_port: int | None,
    metrics_host: str | None,
) -> None:
    """Run a server, which holds rows.

    It may start before the scheduler. On SIGTERM or Ctrl-C it hands its shards to the others, then exits.
    """
    from psrpc.runtime.process import run_service
    from psrpc.server.service import ServerSettings, serve

    rdma = rdma or wants_rdma()
    settings = ServerSettings(
        scheduler,
        listen,
        advertise,
        name,
        max_memory,
        tcp_port,
        zone=zone,
        host_name=host_name,
        has_plugins=bool(loaded),
        rdma=rdma,
        spill_dir=spill_dir,
        max_disk_bytes=max_disk or 0,
        threads=threads,
    )
    run_service(partial(serve, settings=settings), metrics_address(listen, metrics_host, metrics_port))
