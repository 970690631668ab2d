"""Which writers live. Each locks a file of its own, and the system lets go when it dies, however it dies.

The files are empty databases: SQLite's locks work on every platform, and within one process too.
"""

import os
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

from unbroken.journal.sqlite.file import BUSY_PATIENCE, connect

_TIME_TO_LOCK = 60.0


class Writers:
    def __init__(self, journal: Path) -> None:
        self._folder = Path(f"{os.path.realpath(journal)}-writers")
        self._own: tuple[Path, sqlite3.Connection] | None = None

    def join(self, writer: str) -> None:
        path = self._folder / writer
        if self._own and path.exists():
            return
        self.leave()
        self._folder.mkdir(mode=0o700, exist_ok=True)
        path.touch(0o600)
        lock = connect(path, "mode=rw", BUSY_PATIENCE)
        lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        self._own = path, lock

    def leave(self) -> None:
        if self._own:
            (path, lock), self._own = self._own, None
            lock.close()
            path.unlink(missing_ok=True)

    def lives(self, writer: str) -> bool:
        if self._own and self._own[0].name == writer:
            return True  # SQLite would keep the probe's file open, since closing it drops our lock
        try:
            with closing(connect(self._folder / writer, "mode=ro", 0)) as probe:
                probe.execute("PRAGMA schema_version")
        except sqlite3.Error as error:
            return error.sqlite_errorcode == sqlite3.SQLITE_BUSY
        return False

    def living(self) -> list[str]:
        return [path.name for path in self._folder.glob("*") if self.lives(path.name)]

    def forget_the_dead(self) -> None:
        for path in self._folder.glob("*"):
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < time.time() - _TIME_TO_LOCK and not self.lives(path.name):
                    path.unlink()
