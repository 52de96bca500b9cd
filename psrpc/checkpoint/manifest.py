"""The file that lists a checkpoint's tables and parts. Writing it, last of all, commits the checkpoint."""

import hashlib
import json
import re
import secrets
from typing import Any

from google.protobuf import json_format

from psrpc.checkpoint.folder import Folder
from psrpc.errors import DataLostError, Error, InvalidArgumentError, ResourceExhaustedError
from psrpc.spec import TableSpec
from psrpc.v1 import checkpoint_pb2 as pb

FILE = "manifest.json"
VERSION = 1
MAX_BYTES = 2**28
PARTS_FOLDER = re.compile(r"parts-[0-9a-f]{16}")
PART_FILE = re.compile(rf"{PARTS_FOLDER.pattern}/[0-9-]{{1,80}}\.safetensors")


def new_parts_folder() -> str:
    """Each save has its own, so that it cannot harm the checkpoint that it is to replace."""
    return f"parts-{secrets.token_hex(8)}"


def damaged(folder: Folder, problem: str) -> DataLostError:
    return DataLostError(f"checkpoint {folder.url} is damaged: {problem}; use another checkpoint or a backup")


def write(folder: Folder, manifest: pb.Manifest) -> None:
    document = {"version": VERSION, **json_format.MessageToDict(manifest, preserving_proto_field_name=True)}
    content = json.dumps({**document, "sha256": _checksum(document)}, indent=1).encode() + b"\n"
    if len(content) > MAX_BYTES:
        raise ResourceExhaustedError(
            f"the manifest of {folder.url} would pass its limit of {MAX_BYTES} bytes"
        )
    folder.replace(FILE, content)


def read(folder: Folder) -> pb.Manifest:
    """Refuse a checkpoint that is absent, incomplete, damaged or newer. The parts are not looked at."""
    if (content := folder.read(FILE, MAX_BYTES)) is None:
        raise _absent(folder)
    try:
        document = json.loads(content)
        version = int(document["version"])
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        raise damaged(folder, f"{FILE} is not a whole manifest") from None
    if version > VERSION:
        raise InvalidArgumentError(
            f"checkpoint {folder.url} has format version {version}, which is newer than this psrpc's "
            f"{VERSION}; upgrade psrpc"
        )
    if document.pop("sha256", None) != _checksum(document):
        raise damaged(folder, f"{FILE} does not match its checksum")
    del document["version"]
    try:
        manifest = json_format.ParseDict(document, pb.Manifest())
        for table in manifest.tables:
            TableSpec.from_proto(table.spec)
    except (json_format.ParseError, InvalidArgumentError) as error:
        raise InvalidArgumentError(
            f"checkpoint {folder.url} may be from a newer psrpc; upgrade. This one cannot read it: "
            + str(error).partition("\n")[0]
        ) from None
    _check_entries(folder, manifest)
    return manifest


def find_fault(folder: Folder, manifest: pb.Manifest) -> str | None:
    """What is wrong with the first part that is missing or has another size than the manifest says."""
    listings: dict[str, dict[str, int | None]] = {}
    for part in parts_of(manifest):
        inner, name = part.file.split("/")
        if inner not in listings:
            listings[inner] = folder.child(inner).list()
        if listings[inner].get(name) == part.size_bytes:
            continue
        if (size := folder.size(part.file)) is None:  # The listing saves requests, but it may lag.
            return f"{part.file} is missing"
        if size != part.size_bytes:
            return f"{part.file} has {size} bytes, not {part.size_bytes}"
    return None


def read_complete(folder: Folder) -> pb.Manifest:
    """As `read`, and every part must be there at its full size."""
    manifest = read(folder)
    if fault := find_fault(folder, manifest):
        raise damaged(folder, fault)
    return manifest


def parts_of(manifest: pb.Manifest) -> list[pb.Part]:
    return [part for table in manifest.tables for part in table.parts]


def _check_entries(folder: Folder, manifest: pb.Manifest) -> None:
    if len({table.spec.name for table in manifest.tables}) < len(manifest.tables):
        raise damaged(folder, f"{FILE} lists a table twice")
    for part in parts_of(manifest):
        if not PART_FILE.fullmatch(part.file):
            raise damaged(folder, f"{FILE} lists {part.file!r:.80}, which is not a part of it")


def _checksum(document: dict[str, Any]) -> str:
    """Of the content and not its spelling, so that other line ends or indents change nothing."""
    return hashlib.sha256(json.dumps(document, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _absent(folder: Folder) -> Error:
    names = folder.list()
    if any(map(PARTS_FOLDER.fullmatch, names)):
        return DataLostError(
            f"checkpoint {folder.url} is incomplete: it has no {FILE}, so its save or copy never finished; "
            "use another checkpoint"
        )
    inside = sorted(name for name, size in names.items() if size is None)
    hint = f"; if it is a folder of checkpoints, name one, such as {inside[-1]}" if inside else ""
    return InvalidArgumentError(f"there is no checkpoint at {folder.url}{hint}")
