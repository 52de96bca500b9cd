"""Saving and loading tables together with every rank's own state."""

import io
import json
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from psrpc import errors
from psrpc.client.blocking import Client
from psrpc.errors import Error, InvalidArgumentError
from psrpc.runtime import loop
from psrpc.torch import rank_zero
from psrpc.torch.updates import updater_of

_INDEX = "torch.json"


class _Message(NamedTuple):
    """A rank's request, or the reply to it."""

    fields: dict[str, Any]
    state: bytes = b""

    def encode(self) -> bytes:
        return json.dumps(self.fields).encode() + b"\n" + self.state

    @classmethod
    def decode(cls, data: bytes) -> "_Message":
        fields, _, state = data.partition(b"\n")
        return cls(json.loads(fields), state)

    @classmethod
    def of_error(cls, error: Exception) -> "_Message":
        kind = next(base for base in (*type(error).__mro__, Error) if base.__module__ == errors.__name__)
        return cls({"error": kind.__name__, "text": str(error) if isinstance(error, Error) else repr(error)})

    def checked(self) -> "_Message":
        if "error" in self.fields:
            raise getattr(errors, self.fields["error"])(self.fields["text"])
        return self


def save(ps: Client, name: str, state: Any) -> str:
    """Save the tables of this client's modules, and every rank's `state`, as one checkpoint. Returns its path.

    Every rank calls it, between steps. `state` holds state dicts, tensors and numbers.
    """
    updater = updater_of(ps)
    tables = [each.table.name for each in (*updater.modules, *updater.parameters)]
    try:
        request = _Message({"call": f"save {name!r}", "tables": tables}, _serialized(state))
    except InvalidArgumentError as error:  # The other ranks must hear of it too.
        request = _Message.of_error(error)
    return str(_ask(ps, name, request, partial(_save, ps, name)).fields["path"])


def load(ps: Client, name: str) -> Any:
    """Put back the tables that `save` saved, and return this rank's `state`, or None if there is no checkpoint.

    Every rank calls it, before its first forward pass or between steps.
    """
    updater = updater_of(ps)
    reply = _ask(ps, name, _Message({"call": f"load {name!r}"}), partial(_load, ps, name))
    if not reply.state:
        return None
    updater.after_restore()
    return _deserialized(reply.state)


def _ask(
    ps: Client, name: str, request: _Message, answer: Callable[[list[_Message]], list[_Message]]
) -> _Message:
    def serve(given: list[bytes]) -> list[bytes]:
        try:
            requests = [_Message.decode(data).checked() for data in given]
            if len(calls := sorted({each.fields["call"] for each in requests})) > 1:
                raise InvalidArgumentError(f"every rank must make the same call, not {' and '.join(calls)}")
            if name == "latest":
                raise InvalidArgumentError(
                    "'latest' stands for the newest checkpoint of the whole cluster, so load would never find "
                    "this one; use another name"
                )
            return [reply.encode() for reply in answer(requests)]
        except Exception as error:
            return [_Message.of_error(error).encode()] * len(given)

    return _Message.decode(rank_zero.ask(ps, request.encode(), serve)).checked()


def _save(ps: Client, name: str, requests: list[_Message]) -> list[_Message]:
    wanted = {table for request in requests for table in request.fields["tables"]}
    tables = loop.run(ps._connection.existing_tables(sorted(wanted)))  # A module may outlive its table.
    # Equal states share a file, as those of DistributedDataParallel often can.
    names: dict[bytes, str] = {}
    ranks = [names.setdefault(request.state, f"rank-{rank}.pt") for rank, request in enumerate(requests)]
    files = {file: state for state, file in names.items()}
    files[_INDEX] = json.dumps({"tables": tables, "ranks": ranks}).encode()
    return [_Message({"path": ps.checkpoint(name, tables=tables, files=files)})] * len(requests)


def _load(ps: Client, name: str, requests: list[_Message]) -> list[_Message]:
    # The files alone at first, so that a checkpoint that does not fit changes no table.
    if (files := loop.run(ps._connection.restore(name, [], missing_ok=True))) is None:
        return [_Message({})] * len(requests)
    if _INDEX not in files:
        raise InvalidArgumentError(f"checkpoint {name!r} is not one of psrpc.torch.save; use ps.restore")
    index = json.loads(files[_INDEX])
    if len(index["ranks"]) != len(requests):
        raise InvalidArgumentError(
            f"checkpoint {name!r} has the states of {len(index['ranks'])} ranks, and there are {len(requests)}; "
            "start as many, or call ps.restore, which returns the states as files such as 'rank-0.pt'"
        )
    loop.run(ps._connection.restore(name, index["tables"], skip_files=True))
    return [_Message({}, files[file]) for file in index["ranks"]]


def _serialized(state: Any) -> bytes:
    if state is None:
        raise InvalidArgumentError(
            "a state of None would look like no checkpoint; pass a dict, even an empty one"
        )
    try:
        torch.save(state, file := io.BytesIO())
        _deserialized(file.getvalue(), "meta")  # Now, and not after a crash.
    except (pickle.PickleError, AttributeError, TypeError, Error) as error:
        raise InvalidArgumentError(
            f"the state must hold only state dicts, tensors and Python's numbers, to be read with weights_only: {error}"
        ) from None
    return file.getvalue()


def _deserialized(data: bytes, device: str | None = None) -> Any:
    return torch.load(io.BytesIO(data), device, weights_only=True)
