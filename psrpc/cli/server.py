"""psrpc server"""

from functools import partial

import click

from psrpc.cli.options import Size, listen_options, scheduler_option, security_options, setting


@click.command("server")
@scheduler_option
@setting("name", help="Unique in the cluster.  [default: host name and port]")
@listen_options
@setting("max-memory", type=Size(), help="Refuse new rows once tables hold this much, such as 4GiB.")
@setting("tcp-port", type=click.IntRange(0, 65535), default=0, help="For the tcp lane. 0 takes a free one.")
@setting(
    "plugin", "plugins", multiple=True, metavar="MODULE", help="A module or .py file to import. Repeatable."
)
@security_options
def command(
    scheduler: str,
    name: str | None,
    listen: str,
    advertise: str | None,
    max_memory: int | None,
    tcp_port: int,
    plugins: tuple[str, ...],
) -> None:
    """Run a server, which holds rows in memory.

    It may start before the scheduler. On SIGTERM or Ctrl-C it hands its shards to the others, then exits.
    """
    from psrpc.cli.plugins import load_plugins
    from psrpc.server.service import ServerSettings, serve
    from psrpc.transport.process import run_service

    load_plugins(plugins)
    settings = ServerSettings(scheduler, listen, advertise, name, max_memory or 0, tcp_port)
    run_service(partial(serve, settings=settings))
