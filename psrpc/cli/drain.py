"""psrpc drain"""

import click

from psrpc.cli.options import scheduler_option, security_options


@click.command("drain")
@click.argument("name")
@scheduler_option
@security_options
def command(name: str, scheduler: str) -> None:
    """Move the shards of server NAME to the others. It then exits."""
    from psrpc.client.control import ask
    from psrpc.v1.scheduler_pb2 import DrainRequest

    ask(scheduler, "Drain", DrainRequest(name=name), None)
    click.echo(f"{name} is drained", err=True)
