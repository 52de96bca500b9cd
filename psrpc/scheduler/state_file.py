"""The scheduler's view on disk: one row of a SQLite file, written before anyone hears of it."""

import contextlib
import sqlite3
import zlib
from pathlib import Path

from psrpc.errors import DataLostError, Error, InvalidArgumentError, UnavailableError
from psrpc.v1.common_pb2 import View

FILE_NAME = "scheduler.sqlite"
FORMAT = 1
LOCK_WAIT_S = 2.0
"""A scheduler that has just been killed may still hold the lock."""


class StateFile:
    def __init__(self, directory: Path) -> None:
        self._path = directory / FILE_NAME
        try:
            directory.mkdir(parents=True, exist_ok=True)
            with contextlib.ExitStack() as on_failure:
                self._database = sqlite3.connect(self._path, timeout=LOCK_WAIT_S, isolation_level=None)
                on_failure.callback(self.close)
                self._claim()
                on_failure.pop_all()
        except (OSError, sqlite3.Error) as error:
            raise self._explain(error) from None

    def load(self) -> View | None:
        try:
            row = self._database.execute("SELECT CAST(view AS BLOB), crc32 FROM state").fetchone()
        except sqlite3.Error as error:
            raise self._explain(error) from None
        if row is None:
            return None
        if zlib.crc32(row[0] or b"") != row[1]:  # SQLite does not check what it stores.
            raise self._damaged("its checksum is wrong")
        return View.FromString(row[0])

    def save(self, view: View) -> None:
        data = view.SerializeToString()
        try:
            self._database.execute("REPLACE INTO state VALUES (1, ?, ?)", (data, zlib.crc32(data)))
        except sqlite3.Error as error:
            raise self._explain(error) from None

    def close(self) -> None:
        self._database.close()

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
        if found != FORMAT:
            database.execute(
                "CREATE TABLE state (id INTEGER PRIMARY KEY, view BLOB NOT NULL, crc32 INTEGER NOT NULL)"
            )
            database.execute(f"PRAGMA user_version = {FORMAT}")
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
