"""Keeps everything that took model time, so that no run of `evaluate` does it twice."""

import hashlib
import json
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stbon_engine.evaluation.errors import EvaluationError

FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"STBN")


class Store:
    """A SQLite file of JSON values, each filed under a hash of all that decided it.

    Each `put` is a transaction, so a kill loses only the answers that were still being written.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(path, isolation_level=None, timeout=60)
            try:
                self._check_format()
            except BaseException:
                self.close()
                raise

    def get(self, key: Any) -> Any:
        with self._errors():
            query = "SELECT value FROM entries WHERE key = ?"
            found = self._database.execute(query, (digest(key),)).fetchone()
            return json.loads(zlib.decompress(found[0])) if found else None

    def put(self, key: Any, value: Any) -> None:
        with self._errors():
            packed = zlib.compress(json.dumps(value).encode())
            self._database.execute("REPLACE INTO entries VALUES (?, ?)", (digest(key), packed))

    def close(self) -> None:
        self._database.close()

    def _check_format(self) -> None:
        owner, version, tables = self._database.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if (owner, version, tables) == (0, 0, 0):
            self._database.executescript(
                f"BEGIN; PRAGMA application_id = {_APPLICATION_ID};"
                f"PRAGMA user_version = {FORMAT_VERSION};"
                "CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value BLOB); COMMIT"
            )
        elif owner != _APPLICATION_ID:
            raise EvaluationError(f"{self._path} is not a recording of stbon eval.")
        elif version != FORMAT_VERSION:
            raise EvaluationError(
                f"{self._path} has format {version}, and this stbon reads format "
                f"{FORMAT_VERSION}. Choose another output folder."
            )

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, zlib.error) as error:
            raise EvaluationError(f"Cannot use the recording {self._path}: {error}.") from error


def digest(key: Any) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
