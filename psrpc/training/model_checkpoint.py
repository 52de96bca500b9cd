"""A checkpoint that is also a model: its tables hold the rows, and its own files the rest."""

import json
from contextlib import suppress
from dataclasses import replace

import safetensors.numpy

from psrpc.checkpoint import manifest
from psrpc.checkpoint.folder import Folder
from psrpc.checkpoint.reader import read_checkpoint
from psrpc.client.blocking import Client
from psrpc.errors import DataLostError, InvalidArgumentError
from psrpc.training.saved import SETTINGS, Saved
from psrpc.training.tables import NAMES, ModelTables, model_arrays, model_state

# A job with its own cluster saves under this name, and each save replaces the last.
CHECKPOINT = "train"
_ARRAYS, _STATE = "ids.safetensors", "seen.safetensors"
_ATTEMPTS = 3


def save(ps: Client, name: str, tables: ModelTables, rest: Saved, *, alone: bool) -> str:
    """Writes only the rows that have changed. `alone` leaves out the cluster's other tables. Returns the path."""
    files = {
        SETTINGS: rest.to_json().encode(),
        _ARRAYS: safetensors.numpy.save(rest.arrays),
        _STATE: safetensors.numpy.save(rest.state),
    }
    return ps.checkpoint(name, incremental=True, tables=tables.names if alone else None, files=files)


def read(folder: Folder) -> Saved | None:
    """From the checkpoint, or from the folder given as --checkpoint-dir. None if it is not such a checkpoint."""
    for place in (folder, folder.child(CHECKPOINT)):
        if place.size(manifest.FILE) is not None:
            for _ in range(_ATTEMPTS - 1):
                with suppress(DataLostError, InvalidArgumentError):  # The job may have replaced it meanwhile.
                    return _read(place)
            return _read(place)
    return None


def _read(folder: Folder) -> Saved | None:
    files = manifest.read_files(folder, manifest.read_complete(folder))
    if not files.keys() >= {SETTINGS, _ARRAYS, _STATE}:
        return None
    arrays, state = (safetensors.numpy.load(files[name]) for name in (_ARRAYS, _STATE))
    rest = Saved.from_json(json.loads(files[SETTINGS]), arrays, state, folder.url)
    by_name = {name.rpartition("/")[2]: table for name, table in read_checkpoint(folder.url).items()}
    weights, *factors = tables = [by_name[name] for name in NAMES if name in by_name]
    return replace(
        rest,
        arrays=arrays | model_arrays(weights.keys, weights.values, *(table.pull for table in factors)),
        state=state | model_state([{"keys": table.keys, **table.state} for table in tables]),
    )
