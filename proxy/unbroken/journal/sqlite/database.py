"""A connection that is opened at its first use and again after a failure. All its I/O is on one thread."""

import asyncio
import sqlite3
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from unbroken.config import JournalSettings
from unbroken.journal.sqlite import file
from unbroken.journal.sqlite.writers import Writers
from unbroken.journal.store import Store, StoreError

D = TypeVar("D", bound="Database")
P = ParamSpec("P")
T = TypeVar("T")


def on_its_thread(
    method: Callable[Concatenate[D, sqlite3.Connection, P], T],
) -> Callable[Concatenate[D, P], Coroutine[Any, Any, T]]:
    """Makes a coroutine of a method that blocks, and hands it the connection."""

    async def run(self: D, /, *args: P.args, **kwargs: P.kwargs) -> T:
        attempt = self._thread.submit(self._attempt, lambda db: method(self, db, *args, **kwargs))
        return await asyncio.wrap_future(attempt)

    return run


class Database(Store):
    def __init__(self, path: Path, settings: JournalSettings, read_only: bool = False) -> None:
        super().__init__()
        self.name = str(path)
        self._path = path
        self._settings = settings
        self._read_only = read_only
        self._writers = Writers(path)
        self._thread = ThreadPoolExecutor(1, "journal")
        self._db: sqlite3.Connection | None = None
        self._inode: int | None = None

    async def close(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._close))
        self._thread.shutdown(wait=False)

    def _attempt(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            return work(self._connection())
        except OSError as error:
            raise StoreError(f"{error.strerror}: {error.filename}") from None
        except sqlite3.Error as error:
            raise StoreError(self._recover_from(error)) from None

    def _connection(self) -> sqlite3.Connection:
        if self._db is not None and self._inode != self._current_inode():
            self._disconnect()  # someone removed or replaced the file
        if self._db is None:
            self._db = (file.open_for_reading if self._read_only else file.open_for_writing)(self._path)
            self._inode = self._current_inode()
            if not self._read_only:
                self._join()
        return self._db

    def _join(self) -> None:
        try:
            self._writers.join(self.writer)
        except (OSError, sqlite3.Error):
            self._disconnect()  # what we wrote without the lock would read as interrupted
            raise

    def _recover_from(self, error: sqlite3.Error) -> str:
        """Returns what to tell the operator."""
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code not in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL):
            self._disconnect()
        if code == sqlite3.SQLITE_NOTADB:  # it may be a file that was named by mistake, so it stays
            return "it is not a journal, or is damaged; move it away, and a new one will be started"
        if code == sqlite3.SQLITE_CORRUPT and not self._read_only:
            with suppress(OSError):
                return f"it was damaged, and has been moved to {file.set_aside(self._path)}"
        return str(error)

    def _current_inode(self) -> int | None:
        try:
            return self._path.stat().st_ino
        except OSError:
            return None

    def _disconnect(self) -> None:
        if self._db is not None:
            db, self._db = self._db, None
            db.close()

    def _close(self) -> None:
        with suppress(OSError, sqlite3.Error):
            self._disconnect()
            self._writers.leave()
