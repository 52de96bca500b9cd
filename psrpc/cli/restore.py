"""psrpc restore"""

import os

import click

from psrpc.cli.options import scheduler_option, security_options


@click.command("restore")
@click.argument("path")
@scheduler_option
@security_options
def command(path: str, scheduler: str) -> None:
    """Replace every table with a checkpoint's.

    PATH is a path or URL under the scheduler's --checkpoint-dir, a checkpoint's name, or "latest". Nothing
    changes until the whole checkpoint has been checked. Then every session ends, so clients must connect
    again. Prints the path that was restored.
    """
    from psrpc.client.control import ask
    from psrpc.v1 import checkpoint_pb2 as pb

    if os.sep in path and os.path.exists(path):
        path = os.path.abspath(path)  # The scheduler has another working folder.
    click.echo(ask(scheduler, "RestoreCheckpoint", pb.RestoreCheckpointRequest(path=path), None).path)
