"""psrpc launch"""

import asyncio
import shlex
import sys
from pathlib import Path

import click

from psrpc.cli.options import security_options, setting, trace_option
from psrpc.errors import InvalidArgumentError


def _words(_: object, parameter: click.Parameter, text: str | None) -> list[str]:
    try:
        return shlex.split(text or "")
    except ValueError as error:
        raise click.BadParameter(str(error), param=parameter) from None


@click.command(
    "launch",
    short_help="Run a cluster and copies of your program.",
    context_settings={"allow_interspersed_args": False},
)
@setting("servers", type=click.IntRange(1, 1024), default=2, help="Servers to start.")
@setting("workers", type=click.IntRange(1, 4096), default=1, help="Copies of COMMAND to start.")
@setting("replicas", type=click.IntRange(1, 8), default=1, help="Copies of each shard.")
@setting(
    "checkpoint-dir",
    metavar="PATH",
    help="A folder or URL for checkpoints. A last one is saved at the end, unless the job fails.",
)
@setting("restore", metavar="PATH|latest", help="Start from this checkpoint.")
@click.option(
    "--plugin",
    "plugins",
    multiple=True,
    metavar="MODULE",
    help="A plugin for the scheduler and the servers. Repeatable.",
)
@click.option("--scheduler-args", metavar="FLAGS", callback=_words, help="More flags for `psrpc scheduler`.")
@click.option("--server-args", metavar="FLAGS", callback=_words, help="More flags for `psrpc server`.")
@click.option("--address", metavar="HOST", help="Without --hosts, listen here and not on loopback.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, help="The scheduler's port. 0 takes a free one."
)
@setting("hosts", type=click.Path(path_type=Path), help="Run over ssh on the hosts in this file.")
@setting(
    "ssh",
    default="ssh",
    metavar="COMMAND",
    callback=_words,
    help="The ssh command and its flags, such as 'ssh -i KEY'.",
)
@setting(
    "python", metavar="PATH", help="The Python that has psrpc on the hosts.  [default: the same path as here]"
)
@click.option(
    "--env",
    "extras",
    multiple=True,
    metavar="NAME[=VALUE]",
    help="Set a variable in every process. NAME alone passes on its value here. Repeatable.",
)
@trace_option
@security_options
@click.argument("program", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
def command(
    servers: int,
    workers: int,
    replicas: int,
    checkpoint_dir: str | None,
    restore: str | None,
    plugins: tuple[str, ...],
    scheduler_args: list[str],
    server_args: list[str],
    address: str | None,
    port: int,
    hosts: Path | None,
    ssh: list[str],
    python: str | None,
    extras: tuple[str, ...],
    trace_path: Path | None,
    program: tuple[str, ...],
) -> None:
    """Run a cluster and copies of COMMAND, in which `psrpc.connect()` finds the cluster and its rank.

    If a copy fails, the rest are stopped, and its exit status is this command's.
    """
    from psrpc.launch.environment import Environments
    from psrpc.launch.hosts import Host, read_hosts
    from psrpc.launch.launcher import Launch, Launcher
    from psrpc.observe import trace

    if replicas > servers:
        raise InvalidArgumentError(f"--replicas {replicas} needs --servers {replicas} or more")
    if address and hosts:
        raise InvalidArgumentError("with --hosts, write address=IP in the file in place of --address")
    shared = [f"--plugin={plugin}" for plugin in plugins]
    saving = {"checkpoint-dir": checkpoint_dir, "restore": restore}
    scheduler_args += [f"--{flag}={value}" for flag, value in saving.items() if value]
    with trace.collect(trace_path):
        launch = Launch(
            command=program,
            servers=servers,
            workers=workers,
            replicas=replicas,
            hosts=read_hosts(hosts) if hosts else [Host(address=address)],
            port=port,
            ssh=ssh or ["ssh"],
            python=python or sys.executable,
            environments=Environments.make(extras),
            scheduler_args=shared + scheduler_args,
            server_args=shared + server_args,
        )
        status, cause = asyncio.run(Launcher(launch).run())
    if status:
        click.echo(f"Error: {cause}", err=True)
        sys.exit(status)
