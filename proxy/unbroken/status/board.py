"""A private folder in which each of a user's proxies keeps a file that says what it is doing.

A reader opens no connection, so a proxy that is dead or stopped cannot hold it up.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from unbroken import folders
from unbroken.status.progress import Present

POST_EVERY = 1.0
_FRESH_FOR = 30.0
_KEPT_FOR = 600.0


class Posting(Present, kw_only=True):
    pid: int
    version: str
    command: str
    """`serve`, or `run` and its program. Arguments are left out, since they can hold a prompt."""
    folder: str
    url: str | None = None
    """Its base URL, if other programs may use it."""
    started: float
    has_served: bool = False
    journal: str | None = None
    """Its name, which has no password."""


_POSTING = msgspec.json.Decoder(Posting)


def folder() -> Path:
    return folders.state() / "proxies"


def read() -> list[Posting]:
    """The oldest proxy first."""
    postings = []
    for path in _files():
        with suppress(OSError, OverflowError, ValueError):
            posting = _POSTING.decode(path.read_bytes()) if _age(path) < _FRESH_FOR else None
            if posting and path.suffix == ".json" and psutil.pid_exists(posting.pid):
                postings.append(posting)
    for turn in (turn for posting in postings for turn in posting.live if turn.wait):
        turn.activity = str(turn.wait)  # its countdown has gone on
    return sorted(postings, key=lambda posting: posting.started)


class Slot:
    """One proxy's file. Where the folder cannot be written, the proxy goes on unseen."""

    def __init__(self) -> None:
        self._path = folder() / f"{os.urandom(8).hex()}.json"
        self._posted, self._posted_at = b"", 0.0

    def is_due(self, data: bytes) -> bool:
        """An idle proxy posts too, to keep its file fresh."""
        return data != self._posted or abs(time.time() - self._posted_at) > _FRESH_FOR / 2

    def post(self, data: bytes) -> None:
        """It blocks."""
        self._posted, self._posted_at = data, time.time()
        with suppress(OSError):
            if not self._path.exists():
                self._make_room()
            draft = self._path.with_suffix(".draft")
            draft.touch(0o600)
            draft.write_bytes(data)
            draft.replace(self._path)

    def clear(self) -> None:
        with suppress(OSError):
            self._path.unlink()

    def _make_room(self) -> None:
        for each in (self._path.parent.parent, self._path.parent):
            each.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path in _files():
            with suppress(OSError):
                if _age(path) > _KEPT_FOR:
                    path.unlink()


def _files() -> list[Path]:
    try:
        return [path for path in folder().iterdir() if path.is_file()]
    except OSError:
        return []


def _age(path: Path) -> float:
    """A clock may have been set back."""
    return abs(time.time() - path.stat().st_mtime)
