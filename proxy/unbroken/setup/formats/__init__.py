"""Changing one value in a settings file, and nothing else in it. Each module is one `Format`."""

from typing import Any, Protocol

Key = tuple[str, ...]


class Format(Protocol):
    def parse(self, text: str) -> Any:
        """Raises `ValueError`, which names the place and quotes nothing: the file may hold a key."""

    def put(self, text: str, key: Key, value: str) -> str: ...

    def drop(self, text: str, key: Key) -> str: ...


def newline_of(text: str) -> str:
    return "\r\n" if "\r\n" in text else "\n"


def with_line(text: str, line: str) -> str:
    newline = newline_of(text)
    return text + newline * (text[-1:] not in ("", "\n")) + line + newline


def without(text: str, start: int, end: int) -> str:
    """A line that held nothing else goes too."""
    line_start, line_end = text.rfind("\n", 0, start) + 1, text.find("\n", end) + 1 or len(text)
    if not (text[line_start:start] + text[end:line_end]).strip():
        start, end = line_start, line_end
    return text[:start] + text[end:]


def nested(key: Key, value: str) -> Any:
    return {key[0]: nested(key[1:], value)} if key else value
