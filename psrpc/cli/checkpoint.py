"""psrpc checkpoint"""

import click

from psrpc.cli.options import scheduler_option, security_options, setting, table_option


@click.command("checkpoint")
@click.argument("name")
@scheduler_option
@setting("incremental", is_flag=True, help="Write only what has changed since the last save or restore.")
@table_option("Save only this table.")
@security_options
def command(name: str, scheduler: str, incremental: bool, tables: tuple[str, ...]) -> None:
    """Save every table, or the chosen ones, and print the checkpoint's path.

    It goes to NAME under the scheduler's --checkpoint-dir. An earlier one of that name is replaced once this
    one is complete.
    """
    from psrpc.client import checkpoints
    from psrpc.client.control import REACH_S, with_control

    request = checkpoints.save_request(name, incremental, tables or None)
    click.echo(with_control(scheduler, lambda control: checkpoints.save(control, request, {}, REACH_S)))
