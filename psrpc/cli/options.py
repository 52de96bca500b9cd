"""Flags that several commands share."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from psrpc.observe import logs
from psrpc.transport import addresses

Command = TypeVar("Command", bound=Callable[..., Any])

_SIZE = re.compile(r"(\d{1,18}(?:\.\d+)?) *(?:([kmgt])(i?)(b?)|b?)")
_SECURITY = {
    "token-file": "A file with the cluster's token. PSRPC_TOKEN may hold the token itself.",
    "read-token-file": "A file with a second token, which admits only reads. PSRPC_READ_TOKEN may hold it.",
    "tls-ca": "Use TLS, and trust certificates signed by this PEM file.",
    "tls-cert": "This process's certificate chain, in PEM.",
    "tls-key": "That certificate's key, in PEM.",
    "tls-server-name": "The name to expect in peers' certificates, in place of their addresses.",
    "tls-mutual": "Require a certificate from every caller. It needs --tls-ca, --tls-cert and --tls-key.",
    "insecure": "Let a service listen beyond loopback with no token and no mutual TLS.",
}


def setting(flag: str, *names: str, **options: Any) -> Callable[[Command], Command]:
    """A flag that is also a PSRPC_* variable."""
    return click.option(f"--{flag}", *names, envvar=_variable(flag), show_envvar=True, **options)


def scheduler_option(command: Command) -> Command:
    text = "The scheduler's address. Separate several with commas."
    return setting("scheduler", required=True, metavar="HOST:PORT", help=text)(command)


def table_option(text: str) -> Callable[[Command], Command]:
    return setting("table", "tables", multiple=True, metavar="NAME", help=f"{text} Repeatable.")


def listen_options(command: Command) -> Command:
    advertise = setting(
        "advertise", metavar="HOST[:PORT]", help="The address that others use, if it differs from --listen."
    )
    listen = setting(
        "listen",
        default="127.0.0.1:0",
        metavar="HOST:PORT",
        help="The address to serve on. Port 0 takes a free one.",
    )
    return listen(advertise(command))


def metrics_options(command: Command) -> Command:
    port = setting(
        "metrics-port",
        type=click.IntRange(0, 65535),
        help="Serve Prometheus metrics on this port. They need no token.",
    )
    host = setting(
        "metrics-host",
        metavar="HOST",
        help="The address that serves metrics.  [default: the host of --listen]",
    )
    return port(host(command))


def metrics_address(listen: str, host: str | None, port: int | None) -> tuple[str, int] | None:
    if port is None:
        return None
    from psrpc.transport.grpc.serving import check_address
    from psrpc.transport.security import Security

    host = host.strip("[]") if host else addresses.split(listen)[0]
    check_address(host, port, Security.from_environment(), "--metrics-port and --metrics-host")
    return host, port


def log_options(command: Command) -> Command:
    """Like `security_options`, these reach child processes through their variables."""

    def apply(context: click.Context, parameter: click.Parameter, value: str | None) -> None:
        _export(context, parameter, value)
        logs.configure(is_command=True)

    for flag, choices, text in (
        (
            "log-level",
            logs.LEVELS,
            "The lowest level to log. PS_VERBOSE=1 lowers it to info, and 2 to debug.  [default: warning]",
        ),
        ("log-format", logs.FORMATS, "The format of log lines, which go to stderr.  [default: text]"),
    ):
        kind = click.Choice(choices, case_sensitive=False)
        add = setting(flag, type=kind, help=text, expose_value=False, is_eager=True, callback=apply)
        command = add(command)
    return command


def trace_option(command: Command) -> Command:
    text = "Write a timeline of every process here, for Perfetto."
    kind = click.Path(dir_okay=False, path_type=Path)
    return click.option("--trace", "trace_path", type=kind, metavar="FILE", help=text)(command)


def security_options(command: Command) -> Command:
    """These set their variables, which is where every channel, listener and child process finds them."""
    for flag, text in reversed(_SECURITY.items()):
        kind: dict[str, Any] = {"metavar": "NAME" if flag.endswith("name") else "FILE"}
        if flag in ("tls-mutual", "insecure"):
            kind = {"is_flag": True}
        command = setting(flag, help=text, expose_value=False, callback=_export, **kind)(command)
    return command


class Size(click.ParamType):  # type: ignore[type-arg]
    """Bytes, written as 512MB, 1.5GiB or 4G. KB, MB, ... are powers of 1000; the rest, of 1024."""

    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        if not (match := _SIZE.fullmatch(str(value).strip().lower())):
            self.fail(f"{value!r} is not a size; write one such as 512MB or 4GiB", param, ctx)
        number, unit, binary, is_spelled = match.groups()
        base = 1000 if is_spelled and not binary else 1024
        return min(int(float(number) * base ** " kmgt".index(unit or " ")), 2**63)


def _variable(flag: str) -> str:
    return "PSRPC_" + flag.upper().replace("-", "_")


def _export(context: click.Context, parameter: click.Parameter, value: str | bool | None) -> None:
    if value and context.get_parameter_source(parameter.name or "") is click.core.ParameterSource.COMMANDLINE:
        os.environ[str(parameter.envvar)] = "1" if value is True else value
        if parameter.name in ("token_file", "read_token_file"):
            os.environ.pop(str(parameter.envvar).removesuffix("_FILE"), None)
