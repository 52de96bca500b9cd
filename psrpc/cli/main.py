"""The `psrpc` command."""

import atexit
import functools
import gc
import importlib
import logging
import os
import signal
import sys

import click

from psrpc import __version__
from psrpc.cli.options import log_options
from psrpc.errors import Error
from psrpc.observe import logs
from psrpc.runtime.parent import follow_parent

COMMANDS = (
    "demo",
    "train",
    "predict",
    "recommend",
    "scheduler",
    "server",
    "worker",
    "status",
    "health",
    "drain",
    "checkpoint",
    "checkpoints",
    "restore",
    "launch",
    "bench",
    "chaos",
)
# These have temporary files or tables to remove. Services and `launch` handle signals themselves.
_TIDYING = ("demo", "train", "bench", "chaos")


class _Stopped(KeyboardInterrupt):
    """Unwinds as Ctrl-C does. Its argument is the signal's number."""


def _stop(number: int, _: object) -> None:
    raise _Stopped(number)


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
        except BrokenPipeError:
            raise  # Click ends quietly, as `| head` expects.
        except OSError as error:
            _abandon_stdout()
            raise click.ClickException(str(error)) from None
        except KeyboardInterrupt as stop:
            sys.exit(128 + (stop.args[0] if isinstance(stop, _Stopped) else signal.SIGINT))


def _abandon_stdout() -> None:
    """If it is what failed, Python would try it again at exit, and print a second error."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@click.group(
    "psrpc", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True}
)
@click.version_option(__version__)
def main() -> None:
    """A parameter server for very large sparse tables."""
    follow_parent()
    # Imports make many objects and no garbage. Collecting among them slows every start.
    gc.set_threshold(50_000)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    logs.identify(name := str(click.get_current_context().invoked_subcommand))
    for number in (signal.SIGTERM, signal.SIGHUP):
        if name in _TIDYING and signal.getsignal(number) is signal.SIG_DFL:  # Not under nohup.
            signal.signal(number, _stop)


def run() -> None:
    """The whole life of a process. It skips the interpreter's teardown, which gRPC's threads may crash in."""
    codes: list[int] = []

    @atexit.register  # First, so that it runs last.
    def leave() -> None:
        if codes:
            logging.shutdown()
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
            os._exit(codes[0])

    try:
        main()
    except SystemExit as stop:
        if isinstance(stop.code, int):
            codes.append(stop.code)
        raise
