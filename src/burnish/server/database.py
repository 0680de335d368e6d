"""The server's SQLite file. It knows who and what waits; all else is in the runs' folders."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from burnish.serving.address import ServerError

_APPLICATION_ID = 0x4255524E  # "BURN"

# The schema's version is the number of these that a file has had. Add one, and never edit one.
MIGRATIONS = [
    """
    CREATE TABLE keys (
        id TEXT PRIMARY KEY, digest TEXT NOT NULL UNIQUE, user TEXT NOT NULL, role TEXT NOT NULL,
        created TEXT NOT NULL, revoked TEXT);
    CREATE TABLE sessions (
        digest TEXT PRIMARY KEY, key TEXT NOT NULL REFERENCES keys, expires REAL NOT NULL);
    CREATE TABLE environments (
        owner TEXT NOT NULL, name TEXT NOT NULL, version TEXT NOT NULL, pushed TEXT NOT NULL,
        files INTEGER NOT NULL, bytes INTEGER NOT NULL, bundle TEXT NOT NULL,
        PRIMARY KEY (owner, name, version));
    CREATE TABLE jobs (
        id TEXT PRIMARY KEY, kind TEXT NOT NULL, name TEXT NOT NULL, owner TEXT NOT NULL,
        fingerprint TEXT NOT NULL, slots INTEGER NOT NULL, is_local INTEGER NOT NULL,
        algorithm TEXT, model TEXT, state TEXT NOT NULL, is_checked INTEGER NOT NULL,
        places TEXT NOT NULL DEFAULT '[]', starts INTEGER NOT NULL DEFAULT 0,
        created TEXT NOT NULL, started TEXT, ended TEXT);
    CREATE INDEX jobs_by_state ON jobs (state);
    CREATE INDEX jobs_by_name ON jobs (name);
    CREATE TABLE claims (thing TEXT PRIMARY KEY, job TEXT NOT NULL REFERENCES jobs);
    CREATE TABLE owners (thing TEXT PRIMARY KEY, user TEXT NOT NULL);
    CREATE TABLE deployments (
        name TEXT PRIMARY KEY, run TEXT NOT NULL, base TEXT NOT NULL, owner TEXT NOT NULL,
        folder TEXT NOT NULL, created TEXT NOT NULL);
    """,
]


class Database:
    """One connection, which threads take in turn: a server has its folder to itself."""

    def __init__(self, path: Path) -> None:
        self._turn = threading.RLock()
        try:
            self._connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            self._connection.row_factory = sqlite3.Row
            self._migrate(path)
        except sqlite3.Error as error:
            cause = f"Cannot open the database {path}: {error}."
            raise ServerError(cause, mend="Restore it, or choose another --data.") from None

    def rows(self, query: str, *values: Any) -> list[dict[str, Any]]:
        with self._turn:
            return [*map(dict, self._connection.execute(query, values))]

    def row(self, query: str, *values: Any) -> dict[str, Any] | None:
        return next(iter(self.rows(query, *values)), None)

    def insert(self, table: str, replace: bool = False, **fields: Any) -> None:
        names, marks = ", ".join(fields), ", ".join("?" * len(fields))
        verb = "REPLACE" if replace else "INSERT"
        self.rows(f"{verb} INTO {table} ({names}) VALUES ({marks})", *fields.values())

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._turn, self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield

    def close(self) -> None:
        with self._turn:
            self._connection.close()

    def _migrate(self, path: Path) -> None:
        """Each step is one transaction, so a kill leaves the file whole at some version."""
        (version,) = self._connection.execute("PRAGMA user_version").fetchone()
        (mark,) = self._connection.execute("PRAGMA application_id").fetchone()
        if mark != _APPLICATION_ID and self.row("SELECT 1 FROM sqlite_master"):
            cause = f"{path} is another program's database, and has been left as it is."
            raise ServerError(cause, mend="Choose another --data.")
        if version > len(MIGRATIONS):
            cause = (
                f"{path} has schema version {version}, and this Burnish knows {len(MIGRATIONS)}."
            )
            raise ServerError(cause, mend="Upgrade Burnish. The file has been left as it is.")
        for number, script in enumerate(MIGRATIONS[version:], start=version + 1):
            marks = f"PRAGMA application_id = {_APPLICATION_ID}; PRAGMA user_version = {number}"
            with self._connection:
                self._connection.executescript(f"BEGIN; {script}; {marks}; COMMIT")
