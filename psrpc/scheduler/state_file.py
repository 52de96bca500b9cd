"""The scheduler's view on disk: one row of a SQLite file, written before anyone hears of it."""

import sqlite3
from pathlib import Path

from google.protobuf.message import DecodeError

from psrpc.errors import DataLostError, Error, InvalidArgumentError, UnavailableError
from psrpc.v1.common_pb2 import View

FILE_NAME = "scheduler.sqlite"
FORMAT = 1


class StateFile:
    def __init__(self, directory: Path) -> None:
        self._path = directory / FILE_NAME
        try:
            directory.mkdir(parents=True, exist_ok=True)
            self._database = database = sqlite3.connect(self._path, timeout=2, isolation_level=None)
            # The lock is held for good, so that two schedulers cannot share the file.
            database.execute("PRAGMA locking_mode = EXCLUSIVE")
            database.execute("PRAGMA journal_mode = WAL")
            database.execute("PRAGMA synchronous = FULL")
            database.execute("BEGIN EXCLUSIVE")
            (found,) = database.execute("PRAGMA user_version").fetchone()
            if found > FORMAT:
                database.close()
                raise InvalidArgumentError(
                    f"{self._path} has format {found}, from a newer psrpc; upgrade this one"
                )
            database.execute("CREATE TABLE IF NOT EXISTS state (id INTEGER PRIMARY KEY, view BLOB NOT NULL)")
            database.execute(f"PRAGMA user_version = {FORMAT}")
            database.execute("COMMIT")
        except (OSError, sqlite3.Error) as error:
            raise self._explain(error) from None

    def load(self) -> View | None:
        try:
            row = self._database.execute("SELECT view FROM state").fetchone()
            return View.FromString(row[0]) if row else None
        except (sqlite3.Error, DecodeError) as error:
            raise self._explain(error) from None

    def save(self, view: View) -> None:
        try:
            self._database.execute("REPLACE INTO state VALUES (1, ?)", (view.SerializeToString(),))
        except sqlite3.Error as error:
            raise self._explain(error) from None

    def close(self) -> None:
        self._database.close()

    def _explain(self, error: Exception) -> Error:
        if getattr(error, "sqlite_errorname", "") == "SQLITE_BUSY":
            return UnavailableError(
                f"another scheduler is using {self._path}; stop it, or choose another --state-dir"
            )
        if isinstance(error, OSError | sqlite3.OperationalError):
            return Error(
                f"cannot write {self._path}: {error}; give --state-dir a writable folder with free space"
            )
        return DataLostError(
            f"{self._path} is damaged ({error}); move it away, and start afresh with --restore"
        )
