"""The flight recorder: what happened to every request, and the responses that a client may come back for."""

from pathlib import Path

from unbroken import folders
from unbroken.config import JournalSettings
from unbroken.journal.store import Store


def default_path() -> Path:
    return folders.state() / "journal.sqlite3"


def open_store(settings: JournalSettings, read_only: bool = False) -> Store | None:
    """Touches neither disk nor network: a store connects at its first use, and again after a failure."""
    place = settings.store
    if place is False:
        return None
    if isinstance(place, str):
        from unbroken.journal.redis import RedisStore

        return RedisStore(place, settings, read_only)
    from unbroken.journal.sqlite import SqliteStore

    return SqliteStore(default_path() if place is True else place, settings, read_only)
