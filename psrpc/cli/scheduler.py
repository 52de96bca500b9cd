"""psrpc scheduler"""

from functools import partial
from pathlib import Path

import click

from psrpc.cli.options import metrics_address, metrics_options, security_options, setting
from psrpc.cli.plugins import plugin_option
from psrpc.limits import MAX_SHARDS

_PREFIX = "/psrpc"
_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command("scheduler")
@setting("listen", default="127.0.0.1:7400", metavar="HOST:PORT", help="The address to serve on.")
@setting(
    "servers",
    type=click.IntRange(1, 1024),
    default=1,
    help="Serve tables once this many servers have joined.",
)
@setting(
    "replicas",
    type=click.IntRange(1, 8),
    help="Copies of each shard.  [default: as in the stored state, or 1]",
)
@setting(
    "shards",
    type=click.IntRange(1, MAX_SHARDS),
    help="The number of shards, fixed when the cluster is made.  [default: 256]",
)
@setting(
    "state-dir",
    type=click.Path(path_type=Path),
    help="Keep state in this folder, so that the cluster survives a restart of the scheduler.",
)
@setting("etcd", metavar="URL[,URL...]", help="Keep state in etcd, with other schedulers. One of them leads.")
@setting("etcd-prefix", default=_PREFIX, metavar="KEY", help="The prefix of this cluster's keys in etcd.")
@setting(
    "etcd-ca", type=_FILE, metavar="FILE", help="Trust etcd's certificates if this PEM file signed them."
)
@setting("etcd-cert", type=_FILE, metavar="FILE", help="The certificate to show to etcd, in PEM.")
@setting("etcd-key", type=_FILE, metavar="FILE", help="That certificate's key, in PEM.")
@setting("etcd-user", metavar="NAME", help="The user in etcd.")
@setting("etcd-password-file", type=_FILE, metavar="FILE", help="A file with that user's password.")
@setting(
    "advertise",
    metavar="HOST[:PORT]",
    help="With --etcd: the address that others use, if it differs from --listen.",
)
@setting(
    "checkpoint-dir",
    metavar="PATH",
    help="A folder or fsspec URL for checkpoints. The scheduler and every server write to it. "
    "An automatic checkpoint is saved at shutdown.",
)
@setting("checkpoint-every", type=float, metavar="SECONDS", help="Save an automatic checkpoint this often.")
@setting("checkpoint-keep", type=int, default=3, help="Automatic checkpoints to keep.")
@setting("checkpoint-incremental", is_flag=True, help="Automatic checkpoints hold only what has changed.")
@setting(
    "restore",
    metavar="PATH|latest",
    help="Start from this checkpoint, unless live servers still hold the tables. "
    "With latest and no checkpoint yet, start empty.",
)
@setting(
    "follow",
    metavar="PATH",
    help="Be a follower: serve the newest checkpoint in this folder or URL, read-only.",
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
    etcd: str | None,
    etcd_prefix: str,
    etcd_ca: Path | None,
    etcd_cert: Path | None,
    etcd_key: Path | None,
    etcd_user: str | None,
    etcd_password_file: Path | None,
    advertise: str | None,
    checkpoint_dir: str | None,
    checkpoint_every: float | None,
    checkpoint_keep: int,
    checkpoint_incremental: bool,
    restore: str | None,
    follow: str | None,
    metrics_port: int | None,
    metrics_host: str | None,
) -> None:
    """Run a cluster's scheduler.

    With both --etcd and --state-dir, it first moves the folder's state to etcd.
    """
    from psrpc.observe import logs
    from psrpc.runtime.process import run_service
    from psrpc.scheduler.checkpoints import CheckpointSettings
    from psrpc.scheduler.service import SchedulerSettings, serve

    checkpoints = CheckpointSettings(
        checkpoint_dir, checkpoint_every, checkpoint_keep, restore, checkpoint_incremental, follow
    )
    settings = SchedulerSettings(listen, servers, replicas, shards, state_dir, checkpoints)
    main = partial(serve, settings=settings)
    if etcd:
        from psrpc.scheduler import standby
        from psrpc.scheduler.etcd import EtcdSettings

        reach = EtcdSettings(etcd, etcd_prefix, etcd_ca, etcd_cert, etcd_key, etcd_user, etcd_password_file)
        main = partial(standby.serve, settings=settings, etcd_settings=reach, advertise=advertise)
    elif (
        etcd == ""
        or etcd_prefix != _PREFIX
        or any((etcd_ca, etcd_cert, etcd_key, etcd_user, etcd_password_file))
    ):
        raise click.UsageError("give --etcd the URLs of etcd, or leave out all the --etcd flags")
    logs.identify("scheduler")
    run_service(main, metrics_address(listen, metrics_host, metrics_port))
