"""The user's folders. A process may have no home, as under a container's made-up user, and must still run."""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from platformdirs import user_config_path, user_state_path

_NOWHERE = Path(os.devnull, "HOME-is-not-set")
"""Nothing below it can be read or written, which every caller is ready for."""


def home() -> Path:
    return _or_nowhere(Path.home)


def state() -> Path:
    return _or_nowhere(lambda: user_state_path("unbroken", appauthor=False))


def config() -> Path:
    return _or_nowhere(lambda: user_config_path("unbroken", appauthor=False))


def temporary() -> str:
    """A container with a read-only root can write only to memory."""
    try:
        return tempfile.gettempdir()
    except FileNotFoundError:
        if os.access("/dev/shm", os.W_OK):
            return "/dev/shm"
        raise


def _or_nowhere(find: Callable[[], Path]) -> Path:
    with suppress(RuntimeError):
        if (folder := find()).parts[:1] != ("~",):
            return folder
    return _NOWHERE
