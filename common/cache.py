"""Results on disk by what was asked, so that a job that is run again repeats no finished work."""

import hashlib
import json
import shutil
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

from .errors import UserError
from .files import NO_ROOM, locked, remove

VERSION = 1


@contextmanager
def work_folder(out: Path) -> Iterator[Path]:
    """A hidden folder beside `out`, with one writer. It outlasts only a stopped job that finished a piece."""
    folder = out.absolute().with_name(f".{out.absolute().name}.work")
    with ExitStack() as after, locked(folder):
        try:
            yield folder
            for piece in folder.glob("[!.]*"):
                remove(piece)
        except OSError as error:
            if error.errno in NO_ROOM:  # name what the user knows
                error.filename = out if folder.name in str(error.filename or folder) else error.filename
            raise
        finally:
            if not any(folder.glob("[!.]*")):
                # Once the lock is closed: a network file system keeps an open file, and so its folder.
                after.callback(shutil.rmtree, folder, ignore_errors=True)


class Cache(AbstractContextManager["Cache"]):
    """A map from JSON to JSON in an SQLite file. Threads may share it.

    A kill loses what was put in the last `delay` seconds; a delay saves a disk flush for each.
    """

    def __init__(self, path: Path, delay: float = 0) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path, self._delay, self._lock = path, delay, threading.Lock()
        self._saved, self._waiting = time.monotonic(), list[tuple[bytes, str]]()
        with self._using():
            self._database = database = sqlite3.connect(path, timeout=60, check_same_thread=False)
            if (found := database.execute("PRAGMA user_version").fetchone()[0]) not in (0, VERSION):
                raise UserError(f"{path}: has format version {found}, and this moemix reads {VERSION}")
            database.execute("CREATE TABLE IF NOT EXISTS results (name BLOB PRIMARY KEY, value TEXT)")
            database.execute(f"PRAGMA user_version = {VERSION}")

    @staticmethod
    def name(question: Any) -> bytes:
        return hashlib.sha256(json.dumps(question).encode()).digest()

    def get(self, name: bytes) -> Any:
        """What was put, or None."""
        with self._using():
            row = self._database.execute("SELECT value FROM results WHERE name = ?", (name,)).fetchone()
        return row and json.loads(row[0])

    def put(self, name: bytes, value: Any) -> None:
        self._waiting.append((name, json.dumps(value)))
        with self._using():
            while self._waiting:  # with those of the threads that queue behind, for one flush in all
                self._database.execute("INSERT OR REPLACE INTO results VALUES (?, ?)", self._waiting.pop(0))
            if time.monotonic() - self._saved >= self._delay:
                self._database.commit()
                self._saved = time.monotonic()

    @contextmanager
    def _using(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except sqlite3.Error as error:
            raise UserError(f"{self._path}: this cache cannot be used: {error}") from None

    def close(self) -> None:
        with self._using():
            self._database.commit()
            self._database.close()

    def __exit__(self, *_: object) -> None:
        self.close()
