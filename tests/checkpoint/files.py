"""Checkpoints made with no cluster."""

import numpy as np

from psrpc.checkpoint import manifest, parts
from psrpc.checkpoint.folder import Folder
from psrpc.v1 import checkpoint_pb2 as pb


def random_columns(spec, keys, seed=0):
    rng = np.random.default_rng(seed)
    columns = parts.empty_columns(spec, len(keys))
    for column in columns.values():
        column[...] = rng.uniform(1, 100, column.shape)
    columns["keys"][:] = keys
    return columns


def write_parts(location, tables):
    """`tables` maps each spec to its parts' columns. Returns the manifest, unwritten."""
    folder, inner, saved = (
        Folder.at(location),
        manifest.parts_folder(saved_id := manifest.new_id()),
        pb.Manifest(id=saved_id),
    )
    for number, (spec, pieces) in enumerate(tables.items()):
        table = saved.tables.add(spec=spec.to_proto(), lr=spec.optimizer.lr if spec.optimizer else None)
        for index, columns in enumerate(pieces):
            table.parts.append(parts.write(folder, f"{inner}/{number}-{index}.safetensors", spec, columns))
    return saved


def write_checkpoint(location, tables, saved_at=0):
    saved = write_parts(location, tables)
    saved.saved_at.FromSeconds(saved_at)
    manifest.write(Folder.at(location), saved)
    return saved


def files_under(path):
    return {str(file.relative_to(path)) for file in path.rglob("*") if file.is_file()}


def flip_last_byte(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)
