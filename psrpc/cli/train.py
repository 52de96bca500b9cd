"""psrpc train"""

import csv
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from psrpc.cli.options import Command, security_options, setting, trace_option
from psrpc.cli.reading import training_reading_options
from psrpc.spec import CONSISTENCIES

if TYPE_CHECKING:
    from psrpc.training.result import Result

_option = click.option


def _choice(*names: str) -> click.Choice[str]:
    return click.Choice(names, case_sensitive=False)


def _names(_: object, __: object, texts: tuple[str, ...]) -> list[str]:
    """Separated by commas. As in CSV, double quotes go round a name that holds one."""
    try:
        return [name for row in csv.reader(texts, skipinitialspace=True) for name in row if name]
    except csv.Error as error:
        raise click.BadParameter(str(error)) from None


list_option = partial(click.option, multiple=True, callback=_names)


def job_options(command: Command) -> Command:
    """The options that `train` and `demo` share."""
    options = [
        _option(
            "--model",
            type=_choice("linear", "fm", "mf"),
            help="fm adds pairs of features, and mf is for users and items.  [default: linear]",
        ),
        _option(
            "--epochs", type=int, help="Passes over the data.  [default: until validation stops improving]"
        ),
        _option(
            "--validation",
            type=float,
            metavar="SHARE",
            help="The share of rows to hold out, up to 0.5.  [default: 0.2, but at most 50,000 rows; 0 with --epochs]",
        ),
        _option("--batch-size", type=int, help="Rows in a worker's step.  [default: from the data]"),
        _option("--lr", type=float, help="The weights' learning rate.  [default: from the data]"),
        _option("--l1", type=float, help="L1 penalty, by FTRL. 1 drops most rare features.  [default: 0]"),
        _option("--l2", type=float, help="L2 penalty, by FTRL.  [default: 0]"),
        _option(
            "--rank", type=int, help="The number of factors for each key.  [default: 8 for fm, 32 for mf]"
        ),
        _option(
            "--factor-lr",
            type=float,
            help="The factors' learning rate.  [default: from the data; 0.15 for mf]",
        ),
        _option(
            "--factor-l2",
            type=float,
            help="L2 penalty on each use of a key's factors.  [default: 0.01; 0.1 for mf]",
        ),
        _option(
            "--seed",
            type=int,
            default=0,
            show_default=True,
            help="Decides the held-out rows, the shuffle and the factors' initial values.",
        ),
        _option(
            "--consistency",
            type=_choice(*CONSISTENCIES),
            default="async",
            show_default=True,
            help="sync sums the workers' gradients at every step, and makes a run repeatable.",
        ),
        _option("--max-staleness", type=int, help="Steps that a bounded worker may lead by.  [default: 2]"),
        _option("--servers", type=int, envvar="PSRPC_SERVERS", help="Servers to start.  [default: 2]"),
        _option(
            "--workers",
            type=int,
            envvar="PSRPC_WORKERS",
            help="Workers to start [default: 2] or, with --scheduler, to wait for [default: 1].",
        ),
        _option(
            "--scheduler", envvar="PSRPC_SCHEDULER", metavar="HOST:PORT", help="Use this running cluster."
        ),
        _option("--out", metavar="DIR", help="A folder or URL for the model, metrics.json and curves.png."),
        _option("--json", "as_json", is_flag=True, help="Print the result as one JSON object."),
        trace_option,
        security_options,
    ]
    for option in reversed(options):
        command = option(command)
    return command


def train_in_view(data: Any, test: Any, trace_path: Path | None, **options: Any) -> "Result":
    from psrpc.cli.progress import Display
    from psrpc.launch.training import run_training

    display = Display()
    try:
        result = run_training(data, test, watcher=display, download=False, trace=trace_path, **options)
    finally:
        display.close()
    if result.model:
        display.say(f"Saved a model of {result.model.size:,} keys in {options['out']}")
    return result


@click.command("train")
@click.argument("data", nargs=-1, required=True)
@_option(
    "--test",
    multiple=True,
    metavar="FILE",
    help="Report metrics on this. It never influences training, and may be repeated.",
)
@_option("--label", metavar="COLUMN", help="The column to predict, by name or by position from 1.")
@_option(
    "--task",
    type=_choice("binary", "multiclass", "regression", "implicit"),
    help="What to learn. implicit is for pairs with no rating.  [default: from the labels]",
)
@list_option("--categorical", metavar="COLUMNS", help="Hash these columns; separate with commas.")
@list_option("--numeric", metavar="COLUMNS", help="Read these columns as numbers.")
@list_option("--ignore", metavar="COLUMNS", help="Leave these columns out.")
@_option("--positive", metavar="CLASS", help="The positive class of a binary task.")
@list_option("--classes", metavar="CLASSES", help="Every class, if some are too rare to be found.")
@training_reading_options
@setting("init-from", metavar="MODEL", help="Go on from this saved model, with its features and settings.")
@job_options
@_option("--checkpoint-dir", metavar="DIR", help="Save checkpoints here as the job goes, for --resume.")
@_option("--resume", is_flag=True, help="Continue the interrupted job with the same files and settings.")
def command(data: tuple[str, ...], test: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Train a model on DATA: files, folders, globs or URLs, or - for standard input.

    Reads CSV, TSV, JSON Lines, Parquet, ratings, LIBSVM, libffm and Vowpal Wabbit's format.
    Starts a cluster on this machine, unless --scheduler names a running one.
    """
    from psrpc.cli.progress import show_result

    show_result(train_in_view(data, test, **options), as_json)
