"""The default store: one SQLite file, which several processes can share. All its I/O is on one thread."""

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from unbroken.config import JournalSettings
from unbroken.journal.sqlite import bounds, file, history, responses
from unbroken.journal.sqlite.survey import Count, survey
from unbroken.journal.sqlite.writers import Writers
from unbroken.journal.store import Batch, Entry, Query, Response, Store, StoreError
from unbroken.telemetry.record import Record

T = TypeVar("T")


class SqliteStore(Store):
    patience = 5.0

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

    async def write(self, batch: Batch) -> None:
        await self._run(lambda db: history.write(db, self.writer, batch))

    async def records(self, query: Query) -> list[Entry]:
        return await self._run(lambda db: history.records(db, self._writers, query))

    async def survey(self, since: float | None, note: Callable[[Record], None]) -> list[Count]:
        return await self._run(lambda db: survey(db, self._writers, since, note))

    async def record(self, request: str) -> Record | None:
        return await self._run(lambda db: history.record(db, self._writers, request))

    async def capture(self, request: str) -> bytes | None:
        return await self._run(lambda db: history.capture(db, request))

    async def alias(self, clients_id: str) -> tuple[str, str] | None:
        return await self._run(lambda db: history.alias(db, clients_id))

    async def holder(self, key: str) -> Response | None:
        return await self._run(lambda db: responses.holder(db, self._writers, key))

    async def claim(self, key: str, response: Response, keep: float) -> Response:
        return await self._run(
            lambda db: responses.claim(db, self._writers, self.writer, key, response, keep)
        )

    async def save(self, key: str, response: Response, start: int, data: bytes, keep: float) -> int:
        return await self._run(
            lambda db: responses.save(db, self._writers, self.writer, key, response, start, data, keep)
        )

    async def read(self, request: str, offset: int) -> tuple[Response, bytes] | None:
        return await self._run(lambda db: responses.read(db, self._writers, request, offset))

    async def tidy(self) -> bool:
        return await self._run(self._tidy)

    async def close(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._close))
        self._thread.shutdown(wait=False)

    def _tidy(self, db: sqlite3.Connection) -> bool:
        self._writers.join(self.writer)
        self._writers.forget_the_dead()
        return bounds.tidy(db, self._settings)

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(self._attempt, work))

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
