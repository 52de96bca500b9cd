"""Importing the modules named by --plugin, which is the only way that users' code enters a service."""

import importlib
import sys
from collections.abc import Iterable
from pathlib import Path

from psrpc.cli.options import Command, setting
from psrpc.errors import InvalidArgumentError

loaded: list[str] = []
"""The plugins that this process has imported."""


def plugin_option(command: Command) -> Command:
    text = "A module or .py file with optimizers, codecs or command handlers. Repeatable."
    add = setting("plugin", multiple=True, metavar="MODULE", help=text, expose_value=False, callback=_load)
    return add(command)


def _load(_: object, __: object, plugins: Iterable[str]) -> None:
    for plugin in plugins:
        path = Path(plugin)
        folder, module = (path.parent, path.stem) if path.suffix == ".py" else (Path(), plugin)
        sys.path.append(str(folder.resolve()))
        try:
            importlib.import_module(module)
        except Exception as error:
            raise InvalidArgumentError(
                f"cannot load --plugin {plugin}: {type(error).__name__}: {error}; "
                "name an importable module or a .py file"
            ) from None
        loaded.append(plugin)
