"""Importing the modules named by --plugin, which is the only way that users' code enters a service."""

import importlib
import sys
from collections.abc import Iterable
from pathlib import Path

from psrpc.errors import InvalidArgumentError


def load_plugins(plugins: Iterable[str]) -> None:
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
