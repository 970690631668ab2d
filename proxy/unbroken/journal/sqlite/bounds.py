"""Keeps the file within its age and size, in steps so short that no other writer waits long."""

import time
from sqlite3 import Connection

from unbroken.config import JournalSettings
from unbroken.journal.store import ALIAS_AGE

_ROWS_A_STEP = {"turns": 500, "captures": 8, "responses": 8, "aliases": 500}
_LONGEST = 0.05
_PAGES_A_STEP = 2048


def tidy(db: Connection, settings: JournalSettings) -> bool:
    """Returns whether more is due."""
    deadline = time.monotonic() + _LONGEST
    while _drop_old(db, settings.age) or _drop_excess(db, settings.size) or _shrink(db, settings.size):
        if time.monotonic() > deadline:
            return True
    return False


def _drop_old(db: Connection, age: float) -> int:
    now = time.time()
    ages = {"turns": age, "captures": age, "aliases": ALIAS_AGE}
    dropped = sum(_drop_first(db, table, now - age) for table, age in ages.items())
    expired = "SELECT rowid FROM responses WHERE expires < ? LIMIT ?"
    values = now, _ROWS_A_STEP["responses"]
    return dropped + db.execute(f"DELETE FROM responses WHERE rowid IN ({expired})", values).rowcount


def _drop_excess(db: Connection, size: int) -> int:
    """The oldest goes first, whatever it is. Aliases go last: they are tiny, and conversations need them."""
    total, free = _sizes(db)
    if total - free <= size:
        return 0
    oldest = {
        table: row[0]
        for table in ("turns", "captures", "responses")
        if (row := db.execute(f"SELECT time FROM {table} ORDER BY rowid LIMIT 1").fetchone())
    }
    table, *others = sorted(oldest, key=oldest.__getitem__) or ["aliases"]
    return _drop_first(db, table, oldest[others[0]] if others else float("inf"))


def _drop_first(db: Connection, table: str, until: float) -> int:
    first = f"SELECT rowid FROM {table} ORDER BY rowid LIMIT {_ROWS_A_STEP[table]}"
    return db.execute(f"DELETE FROM {table} WHERE rowid IN ({first}) AND time <= ?", (until,)).rowcount


def _shrink(db: Connection, size: int) -> bool:
    """Give space back, unless it is so little that the next writes will fill it."""
    total, free = _sizes(db)
    if not free or (total <= size and free < total / 4):
        return False
    db.executescript(f"PRAGMA incremental_vacuum({_PAGES_A_STEP})")
    return _sizes(db)[0] < total


def _sizes(db: Connection) -> tuple[int, int]:
    """The file's bytes, and how many of them are free."""
    pages, free, page = db.execute(
        "SELECT * FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
    ).fetchone()
    return pages * page, free * page
