"""psrpc scheduler"""

from functools import partial
from pathlib import Path

import click

from psrpc.cli.options import metrics_address, metrics_options, security_options, setting
from psrpc.cli.plugins import plugin_option


@click.command("scheduler")
@setting("listen", default="127.0.0.1:7400", metavar="HOST:PORT", help="The address to serve on.")
@setting("servers", type=click.IntRange(1, 1024), default=1, help="Serve tables once this many have joined.")
@setting("replicas", type=click.IntRange(1, 8), help="Copies of each shard.  [default: 1]")
@setting("shards", type=click.IntRange(1, 4096), help="Fixed when the cluster is made.  [default: 256]")
@setting("state-dir", type=click.Path(path_type=Path), help="Keep state here, to go on after a restart.")
@setting("checkpoint-dir", metavar="PATH", help="A folder or fsspec URL that every server can write to.")
@setting("checkpoint-every", type=float, metavar="SECONDS", help="Save a checkpoint this often.")
@setting("checkpoint-keep", type=int, default=3, help="Automatic checkpoints to keep.")
@setting("checkpoint-incremental", is_flag=True, help="Automatic checkpoints hold only what has changed.")
@setting("restore", metavar="PATH|latest", help="Start from this checkpoint, unless live shards have tables.")
@setting(
    "follow", metavar="PATH", help="Serve the checkpoints in this folder or URL, read-only, as they come."
)
@metrics_options
@plugin_option
@security_options
def command(
    listen: str,
    servers: int,
    replicas: int | None,
    shards: int | None,
    state_dir: Path | None,
    checkpoint_dir: str | None,
    checkpoint_every: float | None,
    checkpoint_keep: int,
    checkpoint_incremental: bool,
    restore: str | None,
    follow: str | None,
    metrics_port: int | None,
    metrics_host: str | None,
) -> None:
    """Run a cluster's scheduler."""
    from psrpc.runtime.process import run_service
    from psrpc.scheduler.checkpoints import CheckpointSettings
    from psrpc.scheduler.service import SchedulerSettings, serve

    checkpoints = CheckpointSettings(
        checkpoint_dir, checkpoint_every, checkpoint_keep, restore, checkpoint_incremental, follow
    )
    settings = SchedulerSettings(listen, servers, replicas, shards, state_dir, checkpoints)
    run_service(partial(serve, settings=settings), metrics_address(listen, metrics_host, metrics_port))
