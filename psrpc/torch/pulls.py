"""Pulls that start before the forward pass that needs them."""

import threading
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from psrpc.client.blocking import Client, Table
from psrpc.protocol.wire.operation import Array

MAX_AHEAD = 16  # Per table. Past it, the oldest is forgotten.


@dataclass(eq=False)
class Pull:
    keys: Array
    may_be_stale: bool = False
    has_met_push: bool = False
    rows: Future[dict[Any, Array]] | None = None


class Pulls:
    """One client's prefetched rows. Each is used once, by a lookup of the same keys in the same order."""

    def __init__(self, ps: Client) -> None:
        self._ps = ps
        self._lock = threading.Lock()
        self._ahead: WeakKeyDictionary[Table, deque[Pull]] = WeakKeyDictionary()

    def prefetch(self, wanted: list[tuple[Table, Array]], stale: bool, start: bool) -> None:
        pulls = [(table, Pull(keys, stale)) for table, keys in wanted]
        with self._lock:
            if start:
                self._start(pulls)
            for table, pull in pulls:
                self._ahead.setdefault(table, deque(maxlen=MAX_AHEAD)).append(pull)

    def rows(self, wanted: list[tuple[Table, Array]]) -> list[Array]:
        with self._lock:
            found = [self._take(table, keys) for table, keys in wanted]
            pulls = [(table, pull or Pull(keys)) for (table, keys), pull in zip(wanted, found, strict=True)]
            # A prefetch that is needed before its step has ended takes the others along.
            is_early = any(pull and pull.rows is None for pull in found)
            self._start(pulls + (self._all() if is_early else []))
        return [pull.rows.result()[table] for table, pull in pulls if pull.rows]

    def after_push(self, tables: Iterable[Table]) -> None:
        """Ask again for what the push changes, and start what was waiting for it."""
        with self._lock:
            for table in tables:
                if ahead := self._ahead.get(table):
                    kept = [pull for pull in ahead if not pull.has_met_push]
                    for pull in kept:
                        pull.has_met_push = True
                        if not pull.may_be_stale:
                            pull.rows = None
                    self._ahead[table] = deque(kept, MAX_AHEAD)
            self._start(self._all())

    def _all(self) -> list[tuple[Table, Pull]]:
        return [(table, pull) for table, ahead in self._ahead.items() for pull in ahead]

    def _take(self, table: Table, keys: Array) -> Pull | None:
        for pull in self._ahead.get(table, ()):
            if np.array_equal(pull.keys, keys):
                self._ahead[table].remove(pull)
                return pull
        return None

    def _start(self, pulls: list[tuple[Table, Pull]]) -> None:
        # A call names a table once, so a table's second pull goes in a second call.
        while call := {table: pull for table, pull in pulls if pull.rows is None}:
            rows = self._ps.pull_many_async({table: pull.keys for table, pull in call.items()}, copy=False)
            for pull in call.values():
                pull.rows = rows
