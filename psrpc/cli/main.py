"""The `psrpc` command."""

import importlib
import logging
import os
import sys

import click

from psrpc import __version__
from psrpc.errors import Error
from psrpc.transport.parent import follow_parent

COMMANDS = (
    "demo",
    "train",
    "predict",
    "scheduler",
    "server",
    "worker",
    "status",
    "health",
    "drain",
    "checkpoint",
    "restore",
    "launch",
    "bench",
    "chaos",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"psrpc.cli.{cmd_name}").command if cmd_name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except Error as error:
            raise click.ClickException(str(error)) from None
        except KeyboardInterrupt:
            sys.exit(130)


@click.group(
    "psrpc", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True}
)
@click.version_option(__version__)
def main() -> None:
    """A parameter server for very large sparse tables."""
    follow_parent()
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    level = {"1": "INFO", "2": "DEBUG"}.get(
        os.environ.get("PS_VERBOSE", ""), os.environ.get("PSRPC_LOG_LEVEL", "WARNING")
    )
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("psrpc").setLevel(level.upper())
