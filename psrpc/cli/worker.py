"""psrpc worker"""

from functools import partial

import click

from psrpc.cli.options import (
    listen_options,
    metrics_address,
    metrics_options,
    scheduler_option,
    security_options,
    setting,
)
from psrpc.cli.plugins import plugin_option


@click.command("worker")
@scheduler_option
@setting("name", help="The name shown in status and progress.  [default: from its address]")
@setting(
    "data-root",
    metavar="DIR|URL",
    default=".",
    help="Jobs may read only files under this folder or URL.",
)
@listen_options
@metrics_options
@plugin_option
@security_options
def command(
    scheduler: str,
    name: str | None,
    data_root: str,
    listen: str,
    advertise: str | None,
    metrics_port: int | None,
    metrics_host: str | None,
) -> None:
    """Run a Worker service, which trains for `psrpc train --scheduler`.

    It may start before the scheduler, and may join or leave while a job runs. It must see a job's files at
    the same paths as `psrpc train` does.
    """
    from psrpc.client import meter
    from psrpc.observe import logs, metrics
    from psrpc.runtime.process import run_service
    from psrpc.worker.service import serve

    logs.identify("worker", name)
    main = partial(
        serve, scheduler=scheduler, name=name, address=listen, advertise=advertise, data_root=data_root
    )
    with metrics.reporting(meter.report):
        run_service(main, metrics_address(listen, metrics_host, metrics_port))
