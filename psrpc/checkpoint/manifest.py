"""The file that lists a checkpoint's tables and parts. Writing it, last of all, commits the checkpoint."""

import hashlib
import json
import re
import secrets
from typing import Any

from google.protobuf import json_format

from psrpc.checkpoint.folder import NAME, Folder
from psrpc.errors import DataLostError, Error, InvalidArgumentError, ResourceExhaustedError
from psrpc.limits import MAX_SHARDS
from psrpc.spec import TableSpec
from psrpc.v1 import checkpoint_pb2 as pb

FILE = "manifest.json"
RETIRED = "retired.json"
VERSION = 2
MAX_BYTES = 2**28
PARTS_FOLDER = re.compile(r"parts-[0-9a-f]{16}")
PART_FILE = re.compile(rf"{PARTS_FOLDER.pattern}/[0-9-]{{1,80}}\.safetensors")
CALLERS_FILE = re.compile(rf"{PARTS_FOLDER.pattern}/file-[0-9]{{1,9}}")


def new_id() -> str:
    return secrets.token_hex(8)


def parts_folder(saved_id: str) -> str:
    """Each save has its own, so that it cannot harm the checkpoint that it is to replace."""
    return f"parts-{saved_id}"


def id_of(folder_name: str) -> str:
    return folder_name.removeprefix("parts-")


def damaged(folder: Folder, problem: str) -> DataLostError:
    return DataLostError(f"checkpoint {folder.url} is damaged: {problem}; use another checkpoint or a backup")


def write(folder: Folder, manifest: pb.Manifest, file: str = FILE) -> None:
    document = {"version": VERSION, **json_format.MessageToDict(manifest, preserving_proto_field_name=True)}
    content = json.dumps({**document, "sha256": _checksum(document)}, indent=1).encode() + b"\n"
    if len(content) > MAX_BYTES:
        raise ResourceExhaustedError(
            f"the manifest of {folder.url} would pass its limit of {MAX_BYTES} bytes"
        )
    folder.replace(file, content)


def read(folder: Folder, file: str = FILE) -> pb.Manifest:
    """Refuse a checkpoint that is absent, incomplete, damaged or newer. The parts are not looked at."""
    if (content := folder.read(file, MAX_BYTES)) is None:
        raise _absent(folder) if file == FILE else damaged(folder, f"{file} is missing")
    try:
        document = json.loads(content)
        version = int(document["version"])
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        raise damaged(folder, f"{file} is not a whole manifest") from None
    if version > VERSION:
        raise InvalidArgumentError(
            f"checkpoint {folder.url} has format version {version}, which is newer than this psrpc's "
            f"{VERSION}; upgrade psrpc"
        )
    if document.pop("sha256", None) != _checksum(document):
        raise damaged(folder, f"{file} does not match its checksum")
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


def retire(folder: Folder, saved: pb.Manifest) -> None:
    """Copy the manifest in beside its parts, where checkpoints that build on it look once it is replaced."""
    write(folder.child(parts_folder(saved.id)), saved, RETIRED)


def read_retired(folder: Folder, saved_id: str) -> pb.Manifest:
    return read(folder, f"{parts_folder(saved_id)}/{RETIRED}")


def find_fault(folder: Folder, manifest: pb.Manifest) -> str | None:
    """What is wrong with the first file that is missing or has another size than the manifest says."""
    listings: dict[str, dict[str, int | None]] = {}
    for part in files_of(manifest):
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


def files_of(manifest: pb.Manifest) -> list[pb.Part | pb.SavedFile]:
    return [*parts_of(manifest), *manifest.files]


def write_file(folder: Folder, manifest: pb.Manifest, name: str, content: bytes) -> None:
    """Write one of the caller's files, and list it. Its name is not used as a path, where it might be unsafe."""
    file = f"{parts_folder(manifest.id)}/file-{len(manifest.files)}"
    folder.write(file, content)
    manifest.files.add(
        name=name, file=file, size_bytes=len(content), sha256=hashlib.sha256(content).hexdigest()
    )


def read_files(folder: Folder, manifest: pb.Manifest) -> dict[str, bytes]:
    """The files that the caller saved with the tables."""
    return {file.name: read_file(folder, file) for file in manifest.files}


def read_file(folder: Folder, listed: pb.Part | pb.SavedFile) -> bytes:
    """Refuse a file that is not exactly what the manifest describes."""
    if (content := folder.read(listed.file, listed.size_bytes + 1)) is None:
        raise damaged(folder, f"{listed.file} is missing")
    if hashlib.sha256(content).hexdigest() != listed.sha256:
        raise damaged(folder, f"{listed.file} does not match its checksum")
    return content


def _check_entries(folder: Folder, manifest: pb.Manifest) -> None:
    if len({table.spec.name for table in manifest.tables}) < len(manifest.tables):
        raise damaged(folder, f"{FILE} lists a table twice")
    for listed in files_of(manifest):
        if not (PART_FILE if isinstance(listed, pb.Part) else CALLERS_FILE).fullmatch(listed.file):
            raise damaged(folder, f"{FILE} lists {listed.file!r:.80}, which is not a part of it")
    parents = [table.parent for table in manifest.tables if table.HasField("parent")]
    ids = [parent.id for parent in parents] + [manifest.id] * bool(manifest.id or parents)
    if (
        manifest.shards > MAX_SHARDS
        or not all(PARTS_FOLDER.fullmatch(parts_folder(each)) for each in ids)
        or not all(NAME.fullmatch(p.name) and max(p.aged_ns, default=0) < manifest.shards for p in parents)
    ):
        raise damaged(folder, f"{FILE} has an id, a parent or a number of shards that no save writes")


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
