"""Recognises the next delta of a run with a strict decoder, so that no Python has to look at its fields."""

from collections import namedtuple
from operator import attrgetter
from typing import Annotated, Any, Literal

import msgspec

from unbroken.dialects.jsontext import REJECTED, Json
from unbroken.dialects.wires.sse import one_event

PIECE = Annotated[str, msgspec.Meta(min_length=1)]
INDEXES = range(64)
"""Those of blocks and calls that get a shape. Each is kept for good, and the provider chooses them."""


class Shape:
    """An event's JSON as a pattern. It may have further fields, but no list may have further items.

    `PIECE` stands for the string that it adds, `None` for a field that is null or absent, and `""` for one
    that may also be empty. Any other value stands for itself.
    """

    def __init__(self, pattern: Json, within: type[msgspec.Struct]) -> None:
        """What the pattern leaves open must still be valid for the struct `within`."""
        self._decode = msgspec.json.Decoder(self._type_of(pattern, (), within)).decode

    def piece_in(self, data: bytes) -> str | None:
        """None unless `data` is exactly one such server-sent event."""
        event = one_event(data)
        try:
            return event and self._piece(self._decode(event[1]))
        except REJECTED:
            return None

    def _type_of(self, pattern: Any, path: tuple[str, ...], base: type = msgspec.Struct) -> Any:
        if isinstance(pattern, dict):
            fields = [
                (
                    name,
                    self._type_of(value, (*path, name)),
                    None if value in (None, "") else msgspec.NODEFAULT,
                )
                for name, value in pattern.items()
            ]
            return msgspec.defstruct("Fields", fields, bases=(base,), kw_only=True, gc=False)
        if isinstance(pattern, list):
            one = namedtuple("one", "item")  # a name, since attrgetter takes no index
            one.__annotations__ = {"item": self._type_of(pattern[0], (*path, "item"))}
            return one
        if pattern is PIECE:
            self._piece: attrgetter[str] = attrgetter(".".join(path))
            return PIECE
        return Literal["", None] if pattern == "" else Literal[pattern]
