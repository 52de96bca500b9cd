"""The scheduler's calls that save and restore, for clients and for the command line."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from psrpc.client.control import Control
from psrpc.errors import InvalidArgumentError
from psrpc.protocol.wire import files as wire
from psrpc.spec import check_name
from psrpc.v1 import checkpoint_pb2 as pb
from psrpc.v1 import common_pb2


class Restored(NamedTuple):
    path: str
    """Empty if there was no such checkpoint."""
    view: common_pb2.View
    cleared: bool
    files: dict[str, bytes]


def save_request(name: str, incremental: bool, tables: Iterable[str] | None) -> pb.SaveRequest:
    if not isinstance(incremental, bool):
        raise InvalidArgumentError(f"incremental must be True or False, not {incremental!r:.80}")
    return pb.SaveRequest(name=_text(name), incremental=incremental, tables=_table_names(tables))


def restore_request(name: str | os.PathLike[str], tables: Iterable[str] | None) -> pb.RestoreRequest:
    path = os.path.abspath(name) if isinstance(name, os.PathLike) else name
    return pb.RestoreRequest(path=_text(path), tables=_table_names(tables))


async def save(control: Control, first: pb.SaveRequest, files: Mapping[str, bytes], reach_s: float) -> str:
    def messages() -> Iterator[pb.SaveRequest]:
        yield first
        yield from (pb.SaveRequest(piece=piece) for piece in wire.pieces(files))
        yield pb.SaveRequest(last=True)

    if first.incremental or first.HasField("tables") or files:
        return str((await control.call("Save", messages, math.inf, reach_s)).path)
    plain = pb.SaveCheckpointRequest(name=first.name)  # Which a scheduler of any age takes.
    return str((await control.call("SaveCheckpoint", plain, math.inf, reach_s)).path)


async def restore(control: Control, request: pb.RestoreRequest, reach_s: float) -> Restored:
    first, *rest = await control.call("Restore", request, math.inf, reach_s)
    assembly = wire.Assembly()
    rest.reverse()
    while rest:  # Each piece and each buffer is freed once it has been copied.
        assembly.add(rest.pop().piece)
    return Restored(first.path, first.view, first.cleared, assembly.files())


def _text(name: object) -> str:
    """The scheduler checks the rest."""
    if not isinstance(name, str) or not name.isprintable():
        raise InvalidArgumentError(f"a checkpoint's name is text, not {name!r:.80}")
    return name


def _table_names(tables: Iterable[str] | None) -> pb.TableNames | None:
    if tables is None:
        return None
    if isinstance(tables, str | bytes) or not isinstance(tables, Iterable):
        raise InvalidArgumentError(f'tables must be a list of names, such as ["users"], not {tables!r:.80}')
    for name in (names := list(tables)):
        check_name(name)
    return pb.TableNames(names=dict.fromkeys(names))
