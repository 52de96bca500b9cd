"""The pulls of lookups, some of which start before the forward pass that needs them."""

import threading
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from psrpc.client.blocking import Client, Table
from psrpc.kernels.lookups import distinct
from psrpc.protocol.wire.operation import Array

MAX_AHEAD = 16  # Per table. Past it, the oldest is forgotten.


class Pull:
    """The rows of the distinct `keys` among the uint64 `ids`. `positions` are the ids' rows, if any repeats."""

    may_be_stale = has_met_push = False
    answer: Future[dict[Any, Array]] | None = None

    def __init__(self, table: Table, ids: bytes, keys: Array, positions: Array | None) -> None:
        self.table, self.ids, self.keys, self.positions = table, ids, keys, positions


class Pulls:
    """One client's prefetched rows. Each is used once, by a lookup of the same ids in the same order."""

    def __init__(self, ps: Client) -> None:
        self._ps = ps
        self._lock = threading.Lock()
        self._ahead: dict[Table, list[Pull]] = {}

    @property
    def is_ahead(self) -> bool:
        return bool(self._ahead)

    def prefetch(self, tables: list[Table], ids: list[bytes], stale: bool, start: bool) -> None:
        pulls = _new(tables, ids)
        with self._lock:
            if start:
                self._start(pulls)
            for pull in pulls:
                pull.may_be_stale = stale
                (ahead := self._ahead.setdefault(pull.table, [])).append(pull)
                if len(ahead) > MAX_AHEAD:
                    del ahead[0]

    def rows(self, tables: list[Table], ids: list[bytes]) -> tuple[list[Pull], list[Array]]:
        with self._lock:
            found = list(map(self._take, tables, ids))
            pulls = [pull for pull in found if pull]
            # A prefetch that is needed before its step has ended takes the others along.
            along = self._all() if None in [pull.answer for pull in pulls] else []
            if len(pulls) < len(found):
                missing = [at for at, pull in enumerate(found) if not pull]
                new = iter(_new([tables[at] for at in missing], [ids[at] for at in missing]))
                pulls = [pull or next(new) for pull in found]
            self._start(pulls + along)
        return pulls, [pull.answer.result()[pull.table] for pull in pulls if pull.answer]

    def after_push(self, tables: Iterable[Table]) -> None:
        """Ask again for what the push changes, and start what was waiting for it."""
        with self._lock:
            for table in tables if self._ahead else ():
                for pull in self._ahead.pop(table, ()):
                    if not pull.has_met_push:
                        pull.has_met_push = True
                        if not pull.may_be_stale:
                            pull.answer = None
                        self._ahead.setdefault(table, []).append(pull)
            self._start(self._all())

    def _all(self) -> list[Pull]:
        return [pull for ahead in self._ahead.values() for pull in ahead]

    def _take(self, table: Table, ids: bytes) -> Pull | None:
        for pull in (ahead := self._ahead.get(table, [])):
            if pull.ids == ids:
                ahead.remove(pull)
                if not ahead:
                    del self._ahead[table]
                return pull
        return None

    def _start(self, pulls: list[Pull]) -> None:
        # A call names a table once, so a table's second pull goes in a second call.
        while call := {pull.table: pull for pull in pulls if pull.answer is None}:
            answer = self._ps.pull_many_async({table: pull.keys for table, pull in call.items()}, copy=False)
            for pull in call.values():
                pull.answer = answer


def _new(tables: list[Table], ids: list[bytes]) -> list[Pull]:
    return list(map(Pull, tables, ids, *distinct(ids)))
