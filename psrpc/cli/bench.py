"""psrpc bench"""

import json
from dataclasses import asdict

import click

from psrpc.cli.options import scheduler_option, security_options
from psrpc.transport import registry


@click.command("bench")
@scheduler_option
@click.option(
    "--workload",
    "names",
    multiple=True,
    type=click.Choice(["embedding", "scalar", "dense", "tiny", "pipelined"]),
    help="Run only this workload. Repeatable.",
)
@click.option("--transport", type=click.Choice(registry.TRANSPORTS), default=registry.AUTO, help="The lane.")
@click.option("--seconds", type=float, default=2, help="How long to run each workload, up to 3600.")
@click.option("--full-size", is_flag=True, help="Use tables ten times as large.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@security_options
def command(
    scheduler: str, names: tuple[str, ...], transport: str, seconds: float, full_size: bool, as_json: bool
) -> None:
    """Measure a running cluster from this machine, on tables that are dropped afterwards."""
    if not 0 < seconds <= 3600:  # Click's own range lets NaN through.
        raise click.BadParameter(f"{seconds} is not above 0 and up to 3600", param_hint="--seconds")
    from psrpc.bench.drivers import temporary_driver
    from psrpc.bench.workloads import WORKLOADS, Load, WrongResultError
    from psrpc.client.blocking import connect

    results = {}
    with connect(scheduler, workers=0, transport=transport) as ps:
        if not as_json:
            click.echo(f"{'workload':<12}{'steps/s':>10}{'p99 ms':>10}")
        for name in names or WORKLOADS:
            workload = WORKLOADS[name].shrunk(1 if full_size else 10)
            with temporary_driver(ps, Load(workload)) as driver:
                try:
                    timing = driver.measure(seconds)
                except WrongResultError as error:
                    raise click.ClickException(str(error)) from None
            results[name] = {"rows": workload.rows, "dim": workload.dim, **asdict(timing)}
            if not as_json:
                click.echo(f"{name:<12}{timing.steps_per_s:>10,.0f}{timing.p99_ms:>10.2f}")
    if as_json:
        click.echo(json.dumps({"workloads": results}))
