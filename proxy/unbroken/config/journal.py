"""The `journal` key: where the flight recorder writes, and what it keeps."""

from importlib.util import find_spec
from pathlib import Path

from yarl import URL

from unbroken.config import values
from unbroken.config.model import JournalSettings, Secret, StorePlace
from unbroken.config.nodes import Node

_SCHEMES = {"redis": "redis", "rediss": "rediss", "valkey": "redis", "valkeys": "rediss"}
_LEAST_SIZE = 1_000_000


def read_journal(node: Node | None) -> JournalSettings:
    if node is None:
        return JournalSettings()

    def store(text: str) -> StorePlace:
        place = store_place(text)
        return node.source.folder / place if isinstance(place, Path) else place

    if node.is_value:
        return JournalSettings(store=node.read(store))
    parsers = {"age": values.positive_duration, "size": _size, "capture": values.switch, "resume": _resume}
    return JournalSettings(**node.values({"store": store, **parsers}))


def store_place(text: str) -> StorePlace:
    """A path, a Redis URL, `true` for the default file, or `false`."""
    plain = text.strip()
    if plain.lower() in (*values.OFF, "0"):
        return False
    if plain.lower() in ("true", "yes", "on", "1"):
        return True
    if "://" in plain:
        return _redis_url(plain)
    if not plain or "\0" in plain:
        raise ValueError("is not a path; give a file, a redis:// URL, or false")
    try:
        return Path(plain).expanduser()
    except RuntimeError:
        raise ValueError("starts with a home folder that does not exist; write the path in full") from None


def _redis_url(text: str) -> Secret:
    # The value stays out of these messages: it can hold a password.
    scheme, _, rest = text.partition("://")
    try:
        url = URL(text)
        valid = scheme.lower() in _SCHEMES and url.host and url.port != 0
        valid = valid and (url.path.strip("/") or "0").isdecimal()
    except ValueError:
        valid = False
    if not valid:
        raise ValueError(
            "is not a Redis URL; write it like redis://:password@host:6379/0, with any '/', '#', '?' or '@' "
            "in the password percent-encoded. A file needs no scheme"
        )
    if find_spec("redis") is None:
        raise ValueError("needs a Redis client; install unbroken with its 'redis' extra")
    return Secret(f"{_SCHEMES[scheme.lower()]}://{rest}")


def _size(text: str) -> int:
    if (size := values.size(text)) < _LEAST_SIZE:
        raise ValueError(f"{text!r} is too small for a journal; give at least 1MB")
    return size


def _resume(text: str) -> float | None:
    return None if text.strip().lower() in values.OFF else values.duration(text) or None
