"""psrpc restore"""

import os

import click

from psrpc.cli.options import scheduler_option, security_options, table_option


@click.command("restore")
@click.argument("path")
@scheduler_option
@table_option("Restore only this table.")
@security_options
def command(path: str, scheduler: str, tables: tuple[str, ...]) -> None:
    """Replace every table, or the chosen ones, with a checkpoint's.

    PATH is a path or URL under the scheduler's --checkpoint-dir, a checkpoint's name, or "latest". Nothing
    changes until the whole checkpoint has been checked. Then every session ends, so writers must connect
    again. With --table, or if the checkpoint holds only chosen tables, other tables and every session go on.
    Prints the path that was restored.
    """
    from psrpc.client import checkpoints
    from psrpc.client.control import REACH_S, ask, with_control
    from psrpc.v1 import checkpoint_pb2 as pb

    if os.sep in path and os.path.exists(path):
        path = os.path.abspath(path)  # The scheduler has another working folder.
    request = checkpoints.restore_request(path, tables or None)
    request.skip_files = True
    if tables:
        restored = with_control(scheduler, lambda control: checkpoints.restore(control, request, REACH_S))
    else:  # Which a scheduler of any age takes.
        restored = ask(scheduler, "RestoreCheckpoint", pb.RestoreCheckpointRequest(path=path), None)
    click.echo(restored.path)
