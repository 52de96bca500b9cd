"""psrpc demo"""

import tempfile
from pathlib import Path
from typing import Any

import click

from psrpc.cli.train import job_options, train_in_view
from psrpc.errors import InvalidArgumentError


@click.command("demo")
@click.option("--rows", type=click.IntRange(100, 10**7), default=200_000, help="Rows to train on.")
@click.option(
    "--data-dir",
    envvar="PSRPC_DATA_DIR",
    type=click.Path(exists=True, file_okay=False, writable=True),
    help="A folder for the generated files, which are removed afterwards. With --scheduler, the workers must be "
    "able to read it.  [default: a temporary folder or, with --scheduler, the current one]",
)
@job_options
def command(rows: int, data_dir: str | None, as_json: bool, **options: Any) -> None:
    """Train on a generated click log, and compare the loss with the best possible."""
    from psrpc.cli.progress import show_result
    from psrpc.training.clicklog import write_click_log

    data_dir = data_dir or ("." if options["scheduler"] else tempfile.gettempdir())
    try:
        scratch = tempfile.TemporaryDirectory(prefix="psrpc-demo-", dir=data_dir)
    except OSError as error:
        raise InvalidArgumentError(f"cannot write in {data_dir} ({error.strerror}); use --data-dir") from None
    with scratch as folder:
        Path(folder).chmod(0o755)  # The workers may run as another user.
        train, test = Path(folder, "train.csv"), Path(folder, "test.csv")
        best = write_click_log(train, test, rows, rows // 4, seed=0)
        click.echo(
            f"This click log is generated, so its true click rates are known. They score the best log-loss "
            f"possible, {best:.4f}.",
            err=True,
        )
        result = train_in_view(train, test, label="click", checkpoint_dir=None, resume=False, **options)
    show_result(result, as_json, best)
