"""One JSON document to a line."""

from collections.abc import Iterable

from unbroken.dialects.jsontext import Json, dumps
from unbroken.dialects.wires.base import Frame, Framer, Wire


class LineFramer(Framer):
    def feed(self, data: bytes) -> Iterable[Frame]:
        self.buffer += data
        if b"\n" not in data:
            return ()
        *lines, rest = bytes(self.buffer).split(b"\n")
        self.buffer[:] = rest
        return [(line + b"\n", line.strip() or None, None) for line in lines]

    def tail(self, terminate: bool) -> Frame | None:
        line = bytes(self.buffer)
        self.buffer.clear()
        return (line + b"\n" * terminate, line.strip() or None, None) if line else None


class Ndjson(Wire):
    content_type = "application/x-ndjson"
    new_framer = LineFramer

    def encode(self, payload: Json) -> bytes:
        return dumps(payload) + b"\n"

    def carries(self, content_type: str, start: bytes, asked: bool) -> bool:
        # A whole JSON answer is a stream of one line.
        return content_type == self.content_type or (asked and not start.startswith(b"<"))
