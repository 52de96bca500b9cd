"""The scheduler's view on disk: a SQLite file with a whole view and the changes since.

Format 1 is the view alone, and format 2 adds the changes. A file is marked 2 only while it has any, so that
after a clean stop an older scheduler can read it.
"""

import contextlib
import os
import sqlite3
import zlib
from pathlib import Path

from psrpc.errors import DataLostError, Error, InvalidArgumentError, UnavailableError
from psrpc.protocol.cluster.state_store import StateStore

FILE_NAME = "scheduler.sqlite"
MOVED_NAME = f"{FILE_NAME}.moved"
FORMAT = 2
LOCK_WAIT_S = 2.0
"""A scheduler that has just been killed may still hold the lock."""


class StateFile(StateStore):
    def __init__(self, directory: Path) -> None:
        self._path = directory / FILE_NAME
        self._changes = 0
        if os.path.exists(directory / MOVED_NAME) and not os.path.exists(self._path):
            raise InvalidArgumentError(
                f"the state in {directory} has moved to etcd; give --etcd or, for a new cluster, remove {MOVED_NAME}"
            )
        try:
            directory.mkdir(parents=True, exist_ok=True)
            with contextlib.ExitStack() as on_failure:
                self._database = sqlite3.connect(self._path, timeout=LOCK_WAIT_S, isolation_level=None)
                on_failure.callback(self.close)
                self._claim()
                on_failure.pop_all()
        except (OSError, sqlite3.Error) as error:
            raise self._explain(error) from None

    def confirm(self) -> None:
        """The lock is held for good."""

    def close(self) -> None:
        with contextlib.suppress(Error):  # The changes are as safe where they are.
            if self._changes and (view := self.load()):
                self.save_whole(view)
        self._database.close()

    def _read(self) -> list[bytes]:
        try:
            rows = self._database.execute(
                "SELECT CAST(view AS BLOB), crc32, id FROM state ORDER BY id"
            ).fetchall()
        except sqlite3.Error as error:
            raise self._explain(error) from None
        for expected, (data, crc32, number) in enumerate(rows, 1):
            # SQLite does not check what it stores.
            if zlib.crc32(data or b"") != crc32 or number != expected:
                raise self._damaged("its checksum is wrong")
        return [data for data, _, _ in rows]

    def _append(self, record: bytes) -> None:
        first = [] if self._changes else [f"PRAGMA user_version = {FORMAT}"]
        self._write(self._changes + 2, record, *first)
        self._changes += 1

    def _replace(self, record: bytes) -> None:
        self._write(1, record, "DELETE FROM state", "PRAGMA user_version = 1")
        self._changes = 0

    def _write(self, number: int, data: bytes, *first: str) -> None:
        """Row 1 is the whole view, and the rest are its changes."""
        try:
            with self._database as database:
                for statement in ("BEGIN", *first):
                    database.execute(statement)
                database.execute("INSERT INTO state VALUES (?, ?, ?)", (number, data, zlib.crc32(data)))
        except sqlite3.Error as error:
            raise self._explain(error) from None

    def _claim(self) -> None:
        database = self._database
        # The lock is held for good, so that two schedulers cannot share the file.
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        (found,) = database.execute("PRAGMA user_version").fetchone()
        if found > FORMAT:
            raise InvalidArgumentError(
                f"{self._path} has format {found}, from a newer psrpc; upgrade this one"
            )
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("PRAGMA synchronous = FULL")
        database.execute("BEGIN EXCLUSIVE")
        if not found:
            database.execute(
                "CREATE TABLE state (id INTEGER PRIMARY KEY, view BLOB NOT NULL, crc32 INTEGER NOT NULL)"
            )
            database.execute("PRAGMA user_version = 1")
        database.execute("COMMIT")

    def _explain(self, error: Exception) -> Error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_BUSY:
            return UnavailableError(
                f"another scheduler is using {self._path}; stop it, or choose another --state-dir"
            )
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
            return self._damaged(str(error))
        return Error(
            f"cannot write {self._path}: {error}; give --state-dir a writable folder with free space"
        )

    def _damaged(self, cause: str) -> Error:
        return DataLostError(
            f"{self._path} is damaged ({cause}); empty its folder, then restart the servers, and the scheduler "
            "with --restore"
        )
