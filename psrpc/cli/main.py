"""The `psrpc` command."""

import atexit
import functools
import gc
import importlib
import os
import sys

import click

from psrpc import __version__
from psrpc.cli.options import log_options
from psrpc.errors import Error
from psrpc.observe import logs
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


@functools.cache
def _load(name: str) -> click.Command:
    command: click.Command = importlib.import_module(f"psrpc.cli.{name}").command
    return log_options(command)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _load(cmd_name) if cmd_name in COMMANDS else None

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
    # Imports make many objects and no garbage. Collecting among them, then and at exit, takes 0.2 s a process.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    logs.identify(str(click.get_current_context().invoked_subcommand))
