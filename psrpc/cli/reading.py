"""The options that say how data files are read. Each is a keyword of `psrpc.data.infer_schema`."""

import click

from psrpc.cli.options import Command, setting

# As `psrpc.data.schema.FORMATS`, which would take too long to import for --help.
_FORMATS = ("libsvm", "libffm", "vw", "csv", "tsv", "jsonl", "parquet")


def reading_options(command: Command) -> Command:
    """What is left out is as in the model's training files, or is told from the content."""
    options = [
        click.option(
            "--format",
            type=click.Choice(_FORMATS, case_sensitive=False),
            help="The files' format.  [default: from the content]",
        ),
        setting("encoding", metavar="NAME", help="Such as cp1252 or utf-16.  [default: UTF-8]"),
        click.option(
            "--header/--no-header",
            default=None,
            envvar="PSRPC_HEADER",
            show_envvar=True,
            help="Whether the first row names the columns.  [default: from the content]",
        ),
        setting(
            "delimiter",
            metavar="C",
            help="What separates cells, such as ';', tab or space.  [default: from the content]",
        ),
        setting(
            "quote",
            metavar="C|none",
            help="What encloses cells, or none if quotes are text.  [default: the double quote]",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def training_reading_options(command: Command) -> Command:
    weight = setting("weight", metavar="COLUMN", help="Weigh each row by this column.")
    skip = setting(
        "skip-bad-rows",
        type=int,
        default=0,
        metavar="N",
        help="Pass over up to N bad rows, and report them.",
    )
    return reading_options(weight(skip(command)))
