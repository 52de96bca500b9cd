"""psrpc checkpoint"""

import click

from psrpc.cli.options import scheduler_option, security_options


@click.command("checkpoint")
@click.argument("name")
@scheduler_option
@security_options
def command(name: str, scheduler: str) -> None:
    """Save every table, and print the checkpoint's path.

    It goes to NAME under the scheduler's --checkpoint-dir. An earlier one of that name is replaced once this
    one is complete.
    """
    from psrpc.client.control import ask
    from psrpc.v1 import checkpoint_pb2 as pb

    click.echo(ask(scheduler, "SaveCheckpoint", pb.SaveCheckpointRequest(name=name), None).path)
