"""Importing this fails unless psrpc comes from the job's tree. Servers load it as a plugin."""

import os
from pathlib import Path

import psrpc
from benchmarks.environments import TREE_VARIABLE

_found, _wanted = Path(psrpc.__file__).resolve().parent.parent, Path(os.environ[TREE_VARIABLE]).resolve()
if _found != _wanted:
    raise ImportError(f"psrpc was imported from {_found}, but the job is to measure {_wanted}")
