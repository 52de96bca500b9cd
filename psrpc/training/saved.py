"""A model's files, in a folder or at an fsspec URL."""

import json
import os
import re
import tempfile
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from psrpc.checkpoint.folder import Folder
from psrpc.data import Schema
from psrpc.errors import DataLostError, Error, InvalidArgumentError
from psrpc.kernels.jit import Array
from psrpc.training.losses import loss_for

VERSION = 2
SETTINGS, _ARRAYS, _STATE = "model.json", "model.safetensors", "state.safetensors"
_PROBE = ".write-test"
Location = str | os.PathLike[str]
Arrays = dict[str, Array]


@dataclass(frozen=True, eq=False)
class Saved:
    """All that a model holds. Version 1 has no item ids, no settings and no state.

    Attributes:
        arrays: Ascending `keys`, their `weights` and perhaps their `factors`. For mf, also `item_keys` and
            `item_ids`, which is a JSON list.
        settings: The fields of `Recipe` that further training inherits.
        state: What prediction does not need. For the tables "weights" and "factors": ascending `TABLE.keys`, and
            each column of the optimizer's state, such as `TABLE.sum`. For the implicit task, `Pairs.to_arrays`.
    """

    kind: str
    schema: Schema
    arrays: Arrays
    settings: dict[str, Any] = field(default_factory=dict)
    state: Arrays = field(default_factory=dict)

    @property
    def rank(self) -> int | None:
        factors = self.arrays.get("factors")
        return None if factors is None else int(factors.shape[1] // self.arrays["weights"].shape[1])

    def to_json(self) -> str:
        """All but the arrays, and their checksums."""
        fields = {
            "version": VERSION,
            "kind": self.kind,
            "crc32": checksum(self.arrays),
            "state_crc32": checksum(self.state) if self.state else None,
            "settings": self.settings,
            "features": json.loads(self.schema.to_json()),
        }
        return json.dumps(fields, indent=1)

    @classmethod
    def from_json(cls, fields: dict[str, Any], arrays: Arrays, state: Arrays, where: str) -> "Saved":
        _check_version(fields, where)
        schema = Schema.from_json(json.dumps(fields["features"]))
        if checksum(arrays) != fields["crc32"]:
            raise ValueError(f"{_ARRAYS} does not match {SETTINGS}")
        if state and checksum(state) != fields["state_crc32"]:
            raise ValueError(f"{_STATE} does not match {SETTINGS}")
        return cls(fields["kind"], schema, arrays, dict(fields.get("settings", {})), state)


def folder_at(location: Location) -> Folder:
    if isinstance(location, str | os.PathLike) and re.match(r"[a-z][a-z0-9+]+:/(?!/)", os.fspath(location)):
        raise InvalidArgumentError(
            f"{os.fspath(location)} looks like a URL that has lost a slash, as in a pathlib.Path; "
            "give it as a string, with ://"
        )
    return Folder.at(location or os.curdir)


def check_writable(location: Location) -> None:
    """A place that cannot hold the model should not be found out after hours of training."""
    folder = folder_at(location)
    try:
        if _is_local(folder):
            nearest = next(path for path in (Path(folder.path), *Path(folder.path).parents) if path.exists())
            tempfile.TemporaryFile(dir=nearest).close()
        else:
            folder.write(_PROBE, b"psrpc")
            with suppress(Error):  # A save needs no right to delete.
                folder.remove(_PROBE)
    except (Error, OSError) as error:
        raise InvalidArgumentError(
            f"cannot write the model to {folder.url} ({getattr(error, 'strerror', error)}); "
            "give --out a folder that can be written"
        ) from None


def _is_local(folder: Folder) -> bool:
    return "://" not in folder.url


def write(saved: Saved, location: Location) -> None:
    folder = folder_at(location)
    files = {_ARRAYS: saved.arrays} | ({_STATE: saved.state} if saved.state else {})
    try:
        if _is_local(folder):
            _write_locally(Path(folder.path), files, saved.to_json())
        else:
            for name, arrays in files.items():
                folder.write(name, safetensors.numpy.save(arrays))
            folder.write(SETTINGS, saved.to_json().encode())
        if not saved.state and folder.size(_STATE) is not None:
            folder.remove(_STATE)
    except (Error, OSError, safetensors.SafetensorError) as error:
        raise InvalidArgumentError(f"cannot save the model in {folder.url}: {error}") from None


def _write_locally(folder: Path, files: dict[str, Arrays], settings: str) -> None:
    """Every file is written before any replaces an earlier model's, so that a full disk spares that."""
    drafts = {name: folder / f".{name}.{os.getpid()}" for name in (*files, SETTINGS)}
    folder.mkdir(parents=True, exist_ok=True)
    try:
        drafts[SETTINGS].write_text(settings)
        for name, arrays in files.items():
            safetensors.numpy.save_file(arrays, drafts[name])
            drafts[name].chmod(drafts[SETTINGS].stat().st_mode)
        for name, draft in drafts.items():
            draft.replace(folder / name)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def read(location: Location, *, with_state: bool) -> Saved | None:
    """None if there is no model. A missing state is no fault, since a model may be shipped without it."""
    folder = folder_at(location)
    folder = folder.parent if folder.name in (SETTINGS, _ARRAYS) else folder
    try:
        if (text := folder.read(SETTINGS, 2**31)) is None:
            return None
        _check_version(fields := json.loads(text), folder.url)
        if (arrays := _read_arrays(folder, _ARRAYS)) is None:
            raise InvalidArgumentError(
                f"there is no model in {folder.url}, only its {SETTINGS}; copy {_ARRAYS} too"
            )
        state = _read_arrays(folder, _STATE) if with_state and fields.get("state_crc32") is not None else None
        saved = Saved.from_json(fields, arrays, state or {}, folder.url)
        if arrays["weights"].shape[1] != loss_for(saved.schema).outputs:
            raise ValueError(f"{_ARRAYS} does not match {SETTINGS}")
    except InvalidArgumentError:
        raise
    except (Error, OSError) as error:
        if isinstance(error, DataLostError):
            raise
        raise InvalidArgumentError(f"cannot read the model in {folder.url} ({error})") from None
    except (ValueError, TypeError, LookupError, RecursionError, safetensors.SafetensorError) as error:
        raise DataLostError(
            f"the model in {folder.url} is damaged ({error}); copy it or train it again"
        ) from None
    return saved


def _read_arrays(folder: Folder, name: str) -> Arrays | None:
    if (size := folder.size(name)) is None:
        return None
    if _is_local(folder):
        return safetensors.numpy.load_file(Path(folder.path, name))
    return safetensors.numpy.load(folder.read(name, size) or b"")


def _check_version(fields: dict[str, Any], where: str) -> None:
    if (version := fields["version"]) not in range(1, VERSION + 1):
        raise InvalidArgumentError(
            f"the model in {where} has version {version!r:.20} and this psrpc reads up to version {VERSION}; "
            "use the psrpc release that wrote it"
        )


def checksum(arrays: Arrays) -> int:
    total = 0
    for name in sorted(arrays):
        total = zlib.crc32(arrays[name].data, zlib.crc32(f"{name}{arrays[name].shape}".encode(), total))
    return total


def look_up(stored: Array, keys: Array, *columns: Array) -> list[Array]:
    """Each column's entries for `keys`, and zeros for those that are not among the ascending `stored`."""
    if not len(stored):
        return [np.zeros((len(keys), *column.shape[1:]), column.dtype) for column in columns]
    places = stored.searchsorted(keys)
    unknown = stored.take(places, mode="clip") != keys
    found = [column.take(places, axis=0, mode="clip") for column in columns]
    for entries in found:
        entries[unknown] = 0
    return found
